"""The published Smol models against transformers, in float32."""

import pytest

from tests.support.asking import PHOTOS, chat, flags, greedy, photo, run_command
from tests.support.transformers_side import Transformers
from tpu_mm import LLM, SamplingParams

SMOLVLM, SMOLLM = "HuggingFaceTB/SmolVLM-256M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
FEW_BUCKETS = {"max_model_len": 2048, "max_num_batched_tokens": 16, "max_num_seqs": 4}
ONE_TILE = {"size": {"longest_edge": 512}}


@pytest.fixture(scope="module")
def smolvlm():
    return LLM(SMOLVLM, **FEW_BUCKETS), Transformers(SMOLVLM)


@pytest.mark.parametrize(
    ("content", "options"),
    [
        pytest.param(["What is the capital of France?"], {}, id="text"),
        pytest.param([photo("cat"), "What is in this picture?"], ONE_TILE, id="one image"),
        pytest.param([photo("coffee"), "and", photo("rocket"), "How do they differ?"], ONE_TILE, id="several images"),
        pytest.param([photo("rocket"), "Describe this."], {}, id="default tiling", marks=pytest.mark.slow),
    ],
)
def test_smolvlm_matches_transformers(smolvlm, content, options):
    llm, reference = smolvlm
    (output,) = llm.chat(chat(*content), greedy(16), mm_processor_kwargs=options)
    reference.assert_matches(output, reference.inputs(chat(*content), **options))


def test_the_command_describes_a_photo_as_the_library_does(smolvlm):
    question, size = "What is in this picture?", '{"size": {"longest_edge": 512}}'
    params = SamplingParams(temperature=0, max_tokens=99)
    answer = smolvlm[0].chat(chat(photo("cat"), question), params, mm_processor_kwargs=ONE_TILE)[0].outputs[0]
    assert "cat" in answer.text.lower() and answer.finish_reason == "stop"

    options = flags(FEW_BUCKETS | {"mm_processor_kwargs": size})
    done = run_command("generate", *options, "--require-bundle", "--image", PHOTOS / "cat.jpg", question)
    assert (done.returncode, done.stdout) == (0, answer.text.lstrip() + "\n"), done.stderr


def test_smollm_matches_transformers():
    llm, reference = LLM(SMOLLM, **FEW_BUCKETS), Transformers(SMOLLM)
    chats = [[{"role": "user", "content": text}] for text in ("Name three rivers.", "Write a haiku about snow. " * 8)]
    for output, messages in zip(llm.chat(chats, greedy(24)), chats, strict=True):
        reference.assert_matches(output, reference.inputs(messages))


@pytest.mark.slow
def test_smolvlm_in_bfloat16_passes_the_check():
    options = flags(FEW_BUCKETS | {"mm_processor_kwargs": '{"size": {"longest_edge": 512}}'})
    done = run_command("check", "--dtype", "bfloat16", *options)
    assert done.returncode == 0, done.stdout + done.stderr
