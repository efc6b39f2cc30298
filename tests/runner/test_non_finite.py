"""A request whose activations are not finite ends, and costs no other request anything."""

import shutil

import pytest
from safetensors.torch import load_file, save_file

from tests.support.asking import greedy
from tests.support.fixtures import SMALL, few_quick_graphs
from tests.support.tiers import slow_unless
from tpu_mm import LLM

BROKEN_TOKEN = 7


@pytest.mark.features
@pytest.mark.parametrize("kernels", slow_unless(["auto"], ["auto", "interpret"]))
def test_a_nan_in_a_prompt_ends_that_request_alone(kernels, checkpoint_of, tmp_path):
    folder = shutil.copytree(checkpoint_of("Mistral"), tmp_path / "model")  # its head is not tied to its table
    for file in folder.glob("*.safetensors"):
        tensors = load_file(file)
        if "model.embed_tokens.weight" in tensors:
            tensors = {name: tensor.clone() for name, tensor in tensors.items()}
            tensors["model.embed_tokens.weight"][BROKEN_TOKEN] = float("nan")
            save_file(tensors, file)
    with few_quick_graphs():
        llm = LLM(folder, **SMALL, kernels=kernels)

    def generate(*prompts):
        params = greedy(4, logit_bias={BROKEN_TOKEN: -100})
        outputs = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params)
        return [output.outputs[0] for output in outputs]

    sound = [10, 11, 12]
    broken = [10, 11, 12, 13, 14, BROKEN_TOKEN, *range(20, 50)]
    (expected,) = generate(sound)
    # The second broken request starts from the first one's pages, and runs only tokens that are sound themselves.
    first, neighbour, second = generate(broken, sound, broken)
    assert (first.finish_reason, second.finish_reason) == ("error", "error")
    assert min(first.token_ids + second.token_ids, default=0) >= 0
    for completion in [neighbour, *generate(sound, sound, sound, sound)]:  # these take over the broken pages
        assert (completion.token_ids, completion.finish_reason) == (expected.token_ids, "length")

    scored = llm.generate([broken, sound], greedy(1, prompt_logprobs=0))
    assert [output.outputs[0].finish_reason for output in scored] == ["error", "length"]

    prefix = list(range(50, 90))  # more than a page
    (expected,) = generate([*prefix, 10])
    llm.reset_prefix_cache()
    lender, borrower = generate([*prefix, BROKEN_TOKEN], [*prefix, 10])
    assert (lender.finish_reason, borrower.token_ids) == ("error", expected.token_ids)
