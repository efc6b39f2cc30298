"""Batching, chunking, caching, preemption and padding change no answer, in any family."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from tests.support.asking import assert_same, chat, greedy, limited
from tests.support.checkpoints import BIDIRECTIONAL, BUILDERS, CROSS_ATTENDING, MODALITIES
from tests.support.conversations import MULTIMODAL, conversations, min_encoder_pages, min_step_tokens, of_any_size
from tests.support.tiers import exhaustive_unless
from tpu_mm import SamplingParams
from tpu_mm.request import TEXT
from tpu_mm.scheduling.limits import padded_size

pytestmark = pytest.mark.features
# Text, tiles, packed patches with video, bidirectional spans with a window, audio, and recurrent layers.
QUICK = ["Llama", "Idefics3", "Qwen3VL", "Gemma3", "Qwen2Audio", "Qwen35"]
# Only windows, experts, shared caches, cross-attention, the other kinds of span, and items that depend on their place.
SLOW = ["Mistral", "Qwen35Moe", "Gemma4E", "Gemma4Moe", "Mllama", "PaliGemma", "Molmo2", "MiniCPMV47", "LlavaOnevision"]
every_family = pytest.mark.parametrize("family", exhaustive_unless(QUICK, SLOW, BUILDERS))


def alone(llm, chats, params):
    with limited(llm, prefix_caching=False):
        return [llm.chat(messages, params)[0] for messages in chats]


@every_family
def test_batched_equals_alone(family, llm_of):
    llm = llm_of(family)
    chats = conversations(family)
    with limited(llm) as steps:
        batched = llm.chat(chats, [greedy(4 + 3 * n) for n in range(len(chats))])
    assert max(len(step.slots) for step in steps) >= len(chats) - 1
    assert_same(batched, [alone(llm, [messages], greedy(4 + 3 * n))[0] for n, messages in enumerate(chats)])


@every_family
def test_chunked_equals_whole(family, llm_of):
    llm = llm_of(family)
    chats = conversations(family)
    with limited(llm, chunk_prompts=False, prefix_caching=False) as steps:
        whole = llm.chat(chats, greedy())
    assert sorted(n for step in steps for n in step.num_scheduled_tokens if n > 1) == sorted(
        len(o.prompt_token_ids) for o in whole
    )
    num_tokens = min_step_tokens(llm, chats)
    with limited(llm, max_num_batched_tokens=num_tokens, max_num_encoder_embeds=1) as steps:
        assert_same(llm.chat(chats, greedy()), whole)
    assert max(sum(step.num_scheduled_tokens) for step in steps) == num_tokens
    for step in steps:
        if not step.encoder_inputs:
            continue
        first, *early = step.encoder_inputs  # those that are encoded early may only fill the first's padding
        bucket = padded_size(llm._engine.engine_config.shapes.encoder_buckets[first.encoder], first.unit.num_embeds)
        assert sum(later.unit.num_embeds for later in early) <= bucket - first.unit.num_embeds
        assert all(later.batch == first.batch for later in early)
    if family in MULTIMODAL and family not in (*BIDIRECTIONAL, *CROSS_ATTENDING):
        assert any(rows[0] != TEXT and rows[0] % 16 for step in steps for _, rows in step.embeds), (
            "none began in an item"
        )


@every_family
def test_cached_equals_uncached(family, llm_of):
    llm = llm_of(family)
    chats = conversations(family)
    uncached = alone(llm, chats, greedy())
    llm.chat(chats, greedy())
    with limited(llm):
        llm.chat(chats, greedy(2))
        cached = llm.chat(chats, greedy())
    assert_same(cached, uncached)
    if family not in BIDIRECTIONAL:  # test_spans.py has theirs
        assert [o.num_cached_tokens for o in cached] == [(len(o.prompt_token_ids) - 1) // 16 * 16 for o in cached]
    assert not any(output.num_cached_tokens for output in uncached)


@every_family
@pytest.mark.parametrize("caching", [True, False])
def test_preempted_equals_not(family, caching, llm_of):
    """With seeded sampling and penalties, which must survive too."""
    llm = llm_of(family)
    chats = conversations(family)
    if family == "DeepseekOcr2":  # its tiled image leaves pages for only a very short prompt to start beside it
        chats = [chat("Hi"), chats[1]]
    params = greedy(40, temperature=0.8, seed=5, repetition_penalty=1.3, frequency_penalty=0.5)
    expected = llm.chat(chats, params)
    pages = max(len(output.prompt_token_ids) + 40 for output in expected) // 16 + 1
    with limited(
        llm, num_kv_pages=pages, num_encoder_pages=max(min_encoder_pages(llm, chats), 5), prefix_caching=caching
    ):
        assert_same(llm.chat(chats, params), expected)
        assert llm._engine.core.scheduler.num_preemptions > 0


@every_family
def test_padding_changes_nothing(family, llm_of, monkeypatch):
    llm = llm_of(family)
    chats = conversations(family)
    expected = alone(llm, chats, greedy())
    runner = llm._engine.core.executor
    largest = replace(
        runner.shapes,
        token_buckets=runner.shapes.token_buckets[-1:],
        request_buckets=runner.shapes.request_buckets[-1:],
        encoder_buckets={modality: buckets[-1:] for modality, buckets in runner.shapes.encoder_buckets.items()},
    )
    if family == "DeepseekOcr2":  # its buckets are two shapes of input, and neither is padded
        largest = replace(largest, encoder_buckets=runner.shapes.encoder_buckets)
    monkeypatch.setattr(runner, "shapes", largest)
    assert_same(alone(llm, chats, greedy()), expected)


@every_family
def test_nothing_compiles_after_warm_up(family, llm_of, compiles):
    llm = llm_of(family)
    random = np.random.default_rng(0)
    options = [
        {"temperature": 0},
        {"top_k": 5, "logprobs": 20},
        {"top_p": 0.5, "min_p": 0.1, "seed": 1, "n": 3},
        {"repetition_penalty": 1.2, "presence_penalty": 1, "frequency_penalty": -1, "logit_bias": {7: 5}},
        {"min_tokens": 3, "stop": ["e"], "stop_token_ids": [9], "allowed_token_ids": [8, 9, 10]},
    ]
    for count in (1, 2, 5, 11):
        kinds = MODALITIES[family]
        media = [[of_any_size(kinds[n % len(kinds)], random)] if kinds else [] for n in range(count)]
        chats = [chat(*items, "a" * random.integers(1, 50)) for items in media]
        outputs = llm.chat(chats, [SamplingParams(**options[n % 5]) for n in range(count)])
        assert all(output.finished for output in outputs)
    assert compiles == []
    jax.jit(lambda x: x + 1)(1)
    assert len(compiles) == 1, "the listener would have heard a compile"
