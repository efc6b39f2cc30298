"""Tokens that attend in both directions, against chunk edges and the prefix cache."""

import numpy as np
import pytest

from tests.support.asking import assert_same, chat, greedy, limited, photo
from tests.support.checkpoints import BIDIRECTIONAL
from tests.support.fixtures import SMALL
from tpu_mm.config.sources import load_config
from tpu_mm.engine.config import EngineConfig
from tpu_mm.inputs.chat import Chat

pytestmark = pytest.mark.parametrize("family", BIDIRECTIONAL)
CAT, COFFEE, ROCKET = (photo(name, (40, 40)) for name in ("cat", "coffee", "rocket"))
PAGE = 16


def spans_of(llm, messages):
    return llm._engine.preprocessor.prepare(Chat(messages)).atomic_spans


def splits(edge, spans):
    return any(start < edge < end for start, end in spans)


def test_a_span_moves_across_a_chunk_edge(family, llm_of, transformers_of):
    """Another request takes more and more of the first step, so the edge passes over every token of the span."""
    llm = llm_of(family)
    reference = transformers_of(family)
    messages = chat("Look ", CAT, " and say")
    ((start, end),) = spans_of(llm, messages)
    (whole,) = llm.chat(messages, greedy(3))
    reference.assert_matches(whole, reference.inputs(messages))
    budget = end + 2
    prompt = {"prompt_token_ids": whole.prompt_token_ids, "multi_modal_data": {"image": CAT}}
    for edge in range(max(start - 1, 1), end + 2):
        with limited(llm, max_num_batched_tokens=budget, prefix_caching=False, token_buckets=()) as steps:
            _, output = llm.generate([{"prompt_token_ids": [7] * (budget - edge)}, prompt], [greedy(1), greedy(3)])
        assert_same([output], [whole])
        slot = [request.slot for step in steps for request in step.new_requests][1]
        edges = np.cumsum(
            [count for step in steps for each, count in zip(step.slots, step.num_scheduled_tokens) if each == slot]
        )
        assert not any(splits(each, [(start, end)]) for each in edges)
        assert sum(steps[0].num_scheduled_tokens) == budget - edge + (
            start if start < edge < end else min(edge, len(prompt["prompt_token_ids"]))
        )


def test_a_span_moves_across_a_cached_prefix(family, llm_of, transformers_of):
    """Each prompt shares more with the one before: the first image, both, and at last all of it."""
    llm = llm_of(family)
    reference = transformers_of(family)
    tail = " and say what they have in common"
    hits = set()
    for lead in range(0, 2 * PAGE, 5):
        endings = [COFFEE, tail], [ROCKET, tail], [ROCKET, tail + "?"], [ROCKET, tail + "?"], [ROCKET]
        for ending in endings:
            messages = chat("x" * lead, CAT, " ", *ending)
            (output,) = llm.chat(messages, greedy(2))
            spans = spans_of(llm, messages)
            reference.assert_matches(output, reference.inputs(messages))
            assert not splits(output.num_cached_tokens, spans)
            if output.num_cached_tokens >= spans[0][1]:
                hits.add("past")
            else:
                hits.add("before" if output.num_cached_tokens else "")
    # PaliGemma's span is its whole prompt, and a prompt's last token always runs.
    assert hits == ({""} if family == "PaliGemma" else {"", "before", "past"})


def test_a_span_too_long_for_a_step_is_refused_by_name(family, llm_of):
    llm = llm_of(family)
    messages = chat(CAT, "Hi")
    ((start, end),) = spans_of(llm, messages)
    message = f"tokens {start} to {end} of the prompt attend in both directions, .* raise --max-num-batched-tokens"
    with limited(llm, max_num_batched_tokens=end - start - 1), pytest.raises(ValueError, match=message):
        llm.chat(messages)
    with limited(llm, max_num_batched_tokens=end - start):
        assert llm.chat(messages, greedy(2))[0].finished


def test_the_default_step_holds_any_span(family, checkpoint_of):
    engine_config = EngineConfig(
        load_config({"model": checkpoint_of(family), **SMALL, "max_num_batched_tokens": None, "max_model_len": 1024})
    )
    assert engine_config.limits.max_num_batched_tokens == (256 if family == "Gemma3" else 1024)
