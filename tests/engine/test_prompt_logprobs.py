"""`prompt_logprobs` against transformers, however the prompt is scheduled."""

import asyncio

import numpy as np
import pytest
import torch

from tests.support.asking import assert_same, greedy, limited, sound
from tests.support.checkpoints import BUILDERS
from tests.support.conversations import conversations, min_step_tokens
from tests.support.fixtures import SMALL
from tests.support.tiers import exhaustive_unless
from tests.support.transformers_side import TOLERANCE
from tests.support.whisper_side import UNTIMED, heard
from tpu_mm import LLM, AsyncLLM, EngineArgs, RequestOutputKind, StructuredOutputsParams
from tpu_mm.config.sources import load_config
from tpu_mm.engine.config import EngineConfig
from tpu_mm.inputs.chat import Chat
from tpu_mm.runner.shapes import LOGPROB_BLOCK

# Text, video, bidirectional spans, recurrent layers, layers that skip tokens, and cross-attention.
QUICK = ["Llama", "Qwen3VL", "Gemma3", "Qwen35", "Gemma4E", "Mllama"]
TEXT = "What is the weather like there at this time of the year, in the hills? "


def assert_matches(output, expected, num_top, media_positions=()):
    """`expected` is [tokens, vocab]: the logprobs after each token."""
    entries = output.prompt_logprobs
    assert len(entries) == len(output.prompt_token_ids) == len(expected)
    assert {position for position, entry in enumerate(entries) if entry is None} == {0, *media_positions}
    for token_id, entry, theirs in zip(output.prompt_token_ids[1:], entries[1:], expected):
        if entry is None:
            continue
        assert next(iter(entry)) == token_id and num_top <= len(entry) <= num_top + 1
        assert {logprob.rank for logprob in entry.values()} >= set(range(1, num_top + 1))
        ours = [logprob.logprob for logprob in entry.values()]
        np.testing.assert_allclose(ours, theirs[list(entry)], atol=TOLERANCE, rtol=0)
        at_rank = np.sort(theirs)[::-1][[logprob.rank - 1 for logprob in entry.values()]]
        np.testing.assert_allclose(ours, at_rank, atol=TOLERANCE, rtol=0)


def reference_for(output, transformers):
    return transformers.read({"input_ids": torch.tensor([output.prompt_token_ids])}).logprobs


@pytest.mark.parametrize("family", exhaustive_unless(QUICK, [], BUILDERS))
def test_they_match_transformers_whole_and_in_chunks_with_the_prompt_cached(family, llm_of, transformers_of, compiles):
    llm = llm_of(family)
    reference = transformers_of(family)
    chats = conversations(family)[2:4] + conversations(family)[5:6]
    params = [greedy(2, prompt_logprobs=num_top) for num_top in (3, 0, 20)[: len(chats)]]
    compiles.clear()
    whole = llm.chat(chats, params)
    with limited(llm, max_num_batched_tokens=max(min_step_tokens(llm, chats) + 2, 30)):
        plain = llm.chat(chats, greedy(2))
        chunked = llm.chat(chats, params)
    assert compiles == [] and plain[0].prompt_logprobs is None
    assert_same(whole + chunked, plain * 2)

    for messages, own_params, *outputs in zip(chats, params, whole, chunked):
        placeholders = llm._engine.preprocessor.prepare(Chat(messages)).placeholders
        media_positions = [position for each in placeholders for position in range(each.start, each.end)]
        expected = reference.read(reference.inputs(messages)).logprobs
        for output in outputs:
            assert_matches(output, expected, own_params.prompt_logprobs, media_positions)


@pytest.mark.parametrize("family", ["Llama"])
@pytest.mark.parametrize("caching", [True, False])
def test_a_prompt_that_is_preempted_halfway_has_each_token_read_once(family, caching, llm_of, transformers_of):
    llm = llm_of(family)
    with limited(llm, num_kv_pages=9, max_num_batched_tokens=5, prefix_caching=caching) as steps:
        _, output = llm.generate([[5] * 5, list(range(10, 130))], [greedy(20), greedy(4, prompt_logprobs=2)])
    starts = [new for step in steps for new in step.new_requests if new.num_prompt_tokens == 120]
    assert [len(new.token_ids) for new in starts] == [120, 120]
    assert (starts[1].num_computed_tokens > 0) == caching
    assert [position for step in steps for read in step.prompt_reads for position in read.positions] == [*range(119)]
    assert_matches(output, reference_for(output, transformers_of(family)), num_top=2)


@pytest.mark.parametrize("family", ["Llama"])
def test_they_come_with_several_answers_a_grammar_or_a_prompt_of_one_token(family, llm_of, transformers_of):
    llm = llm_of(family)
    choice = StructuredOutputsParams(choice=["yes", "no"])
    params = [
        greedy(3, prompt_logprobs=1, n=3, temperature=1),
        greedy(9, prompt_logprobs=1, ignore_eos=False, structured_outputs=choice),
        greedy(1, prompt_logprobs=1),
        greedy(1, prompt_logprobs=1, detokenize=False),
    ]
    outputs = llm.generate([TEXT * 3, TEXT, [5], [5, 6]], params)
    for output in outputs:
        assert_matches(output, reference_for(output, transformers_of(family)), num_top=1)
    several, constrained, _, without_text = outputs
    assert len(several.prompt_token_ids) > 2 * LOGPROB_BLOCK and constrained.outputs[0].text in ("yes", "no")
    assert "".join(next(iter(entry.values())).decoded_token for entry in constrained.prompt_logprobs[1:]) == TEXT[1:]
    assert without_text.prompt_logprobs[1][6].decoded_token is None


@pytest.mark.parametrize("family", ["Whisper"])
def test_whisper_scores_a_transcript_of_its_clip(family, llm_of, transformers_of):
    reference = transformers_of(family)
    clip = sound(2.53)
    (output,) = llm_of(family).generate(heard(f"{UNTIMED} some words", clip), greedy(1, prompt_logprobs=2))
    with torch.inference_mode():
        token_ids = torch.tensor([output.prompt_token_ids])
        logits = reference.model(reference.features(clip), decoder_input_ids=token_ids).logits[0]
    assert_matches(output, logits.log_softmax(-1).numpy(), num_top=2)


def test_a_stream_of_deltas_has_them_whole_in_its_first_output(checkpoint_of, scripted):
    options = SMALL | {"max_num_batched_tokens": 16}
    params = greedy(150, prompt_logprobs=1, n=2, temperature=1, output_kind=RequestOutputKind.DELTA)
    (expected,) = LLM(checkpoint_of("Llama"), **options).generate(TEXT, params)
    engine = AsyncLLM.from_engine_args(EngineArgs(checkpoint_of("Llama"), **options))

    async def lists_as_they_arrive():
        return [list(output.prompt_logprobs or ()) async for output in engine.generate(TEXT, params, "r")]

    try:
        first, *later = asyncio.run(lists_as_they_arrive())
    finally:
        engine.shutdown()
    assert first == expected.prompt_logprobs and all(first[1:]) and later and not any(later)


def test_one_graph_has_the_logits_of_one_block_whatever_the_prompt_or_the_step(checkpoint_of):
    def head_inputs(**options):
        graphs = EngineConfig(load_config({"model": checkpoint_of("Llama"), **options})).graphs()
        (graph,) = [graph for graph in graphs if graph.name.startswith("logprobs")]
        return graph.args[1].shape

    large = head_inputs(max_model_len=2048, max_num_batched_tokens=2048)
    assert large == head_inputs(**SMALL) == (LOGPROB_BLOCK, 96)
