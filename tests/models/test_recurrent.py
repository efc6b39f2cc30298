"""Recurrent layers in an engine, on Qwen3.5. test_features.py preempts it, and test_layouts.py pads it."""

import shutil

import jax
import numpy as np
import pytest
import transformers as hf

from tests.support.asking import assert_same, chat, greedy, limited, photo
from tests.support.checkpoints.parts import edit_config, weights_of
from tests.support.conversations import conversations
from tests.support.fixtures import SMALL, few_quick_graphs
from tpu_mm import LLM
from tpu_mm.errors import CheckpointError
from tpu_mm.layers.kv_cache import RecurrentSpec
from tpu_mm.models.decoder import Decoder

PAGE_SIZE = 16


def fill_states(llm, value):
    runner = llm._engine.core.executor
    specs = llm._engine.engine_config.model.decoder.cache_specs

    def filled(array):
        return jax.device_put(np.full(array.shape, value, array.dtype), array.sharding)

    layers = zip(specs, runner._pages, strict=True)
    runner._pages = type(runner._pages)(
        jax.tree.map(filled, arrays) if isinstance(spec, RecurrentSpec) else arrays for spec, arrays in layers
    )


@pytest.mark.parametrize("num_tokens", [1, 2, 17, 65])
def test_state_crosses_chunks_of_any_size(num_tokens, llm_of, transformers_of):
    """The first two are shorter than the convolution's history."""
    llm = llm_of("Qwen35")
    reference = transformers_of("Qwen35")
    chats = conversations("Qwen35")[:2]
    with limited(llm, max_num_batched_tokens=num_tokens, token_buckets=()) as steps:
        outputs = llm.chat(chats, greedy(4))
    assert max(sum(step.num_scheduled_tokens) for step in steps) == num_tokens
    for output, messages in zip(outputs, chats, strict=True):
        reference.assert_matches(output, reference.inputs(messages))


@pytest.mark.parametrize("caching", [True, False])
def test_a_request_inherits_nothing_from_its_slot_or_its_page(caching, llm_of):
    """They take turns in one slot and a few pages, which start as NaN. A prompt of one token looks like a decode."""
    llm = llm_of("Qwen35")
    prompts = [{"prompt_token_ids": list(range(start, start + size))} for start, size in enumerate([1, 40, 2, 17, 1])]
    expected = []
    for prompt in prompts:
        fill_states(llm, 0)
        with limited(llm, prefix_caching=False):
            expected += llm.generate([prompt], greedy(4))
    fill_states(llm, np.nan)
    with limited(llm, max_num_seqs=1, num_kv_pages=3, prefix_caching=caching):
        assert_same(llm.generate(prompts, greedy(4)), expected)


@pytest.mark.parametrize("together", [False, True], ids=["later", "in one step"])
def test_a_second_question_about_an_image_starts_at_its_last_page(together, llm_of, transformers_of):
    llm = llm_of("Qwen35")
    reference = transformers_of("Qwen35")
    questions = ["What is in this picture, and where was it taken?", "Is it asleep?", "How old is the animal?"]
    chats = [chat(photo("cat"), question) for question in questions]
    with limited(llm) as steps:
        outputs = llm.chat(chats, greedy()) if together else [llm.chat(messages, greedy())[0] for messages in chats]

    image_token = llm._engine.engine_config.model.encoders["image"].token_id
    image_end = np.flatnonzero(np.array(outputs[0].prompt_token_ids) == image_token)[-1] + 1
    num_cached = image_end // PAGE_SIZE * PAGE_SIZE
    assert num_cached >= 3 * PAGE_SIZE
    assert [output.num_cached_tokens for output in outputs] == [0, num_cached, num_cached]
    num_tokens = sum(len(output.prompt_token_ids) + len(output.outputs[0].token_ids) - 1 for output in outputs)
    assert sum(sum(step.num_scheduled_tokens) for step in steps) == num_tokens - 2 * num_cached
    for output, messages in zip(outputs, chats, strict=True):
        reference.assert_matches(output, reference.inputs(messages))


def test_a_shared_start_is_saved_by_the_second_prompt_that_has_it(llm_of, transformers_of):
    llm = llm_of("Qwen35")
    reference = transformers_of("Qwen35")
    chats = [chat("Answer in as few words as you can, and be kind. " + letter * 40) for letter in "xyz"]
    outputs = [llm.chat(messages, greedy(4))[0] for messages in chats]
    assert [output.num_cached_tokens for output in outputs] == [0, 0, 3 * PAGE_SIZE]
    reference.assert_matches(outputs[2], reference.inputs(chats[2]))


@pytest.mark.slow
@pytest.mark.features
def test_states_are_split_over_two_devices_and_saved_there(checkpoint_of, transformers_of):
    with few_quick_graphs():
        options = SMALL | {"max_num_batched_tokens": 16, "enable_mm_embeds": False}
        llm = LLM(checkpoint_of("Qwen35Moe"), **options, tensor_parallel_size=2)
    reference = transformers_of("Qwen35Moe")
    chats = conversations("Qwen35Moe")[:5]
    for _ in range(2):
        outputs = llm.chat(chats, greedy())
        for output, messages in zip(outputs, chats, strict=True):
            reference.assert_matches(output, reference.inputs(messages))
    assert outputs[1].num_cached_tokens >= 3 * PAGE_SIZE
    for array in llm._engine.core.executor._pages[0]:
        assert 2 * array.addressable_shards[0].data.size == array.size


def test_the_text_model_loads_from_the_whole_models_files(checkpoint_of, tmp_path):
    folder = shutil.copytree(checkpoint_of("Qwen35"), tmp_path / "model")
    text_config = hf.AutoConfig.from_pretrained(folder).text_config
    text_config.save_pretrained(folder)
    edit_config(folder, architectures=["Qwen3_5ForCausalLM"], tie_word_embeddings=True)
    whole = weights_of(checkpoint_of("Qwen35"))
    np.testing.assert_equal(weights_of(folder), {name: whole[name] for name in whole if name.startswith("decoder.")})


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"hidden_act": "gelu"}, "hidden_act set to gelu is not supported"),
        ({"linear_num_value_heads": 24}, "linear_num_value_heads is 24, which is no multiple"),
        ({"linear_conv_kernel_dim": 1}, "linear_conv_kernel_dim is 1"),
        ({"layer_types": ["linear_attention", "sliding_attention"]}, "layer 1 has the type sliding_attention"),
    ],
)
def test_what_the_layers_cannot_do_is_refused(fields, message):
    with pytest.raises(CheckpointError, match=message):
        Decoder(hf.Qwen3_5TextConfig(num_hidden_layers=2, **fields), tied=True)
