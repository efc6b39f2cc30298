"""The sampler under Whisper's rules, against transformers' logits processors."""

from functools import partial

import jax
import numpy as np
import pytest
import torch
import transformers as hf

from tpu_mm.kernels import sampler
from tpu_mm.kernels.transcript_rules import Mode, Progress, Stage, TranscriptMetadata, TranscriptRules
from tpu_mm.runner.input_batch import all_allowed, empty_sampling_metadata
from tpu_mm.runner.shapes import slot_state_shapes

pytestmark = pytest.mark.features
VOCAB = 64
ROWS = 48
NUM_STEPS = 24
PROMPT = [21]


def rules_with(max_initial_timestamp):
    return TranscriptRules(
        eos_token_id=20,
        start_token_id=PROMPT[0],
        no_timestamps_token_id=29,
        is_multilingual=False,
        suppress_tokens=(1, 7, 21, 28),
        begin_suppress_tokens=(2, 3, 4, 20),
        max_initial_timestamp=max_initial_timestamp,
    )


def their_token(rules, mode, answer, logits):
    settings = hf.GenerationConfig(
        eos_token_id=rules.eos_token_id,
        no_timestamps_token_id=rules.no_timestamps_token_id,
        max_initial_timestamp_index=rules.max_initial_timestamp,
    )
    processors = hf.LogitsProcessorList()
    if mode != Mode.FREE:
        processors.append(hf.SuppressTokensAtBeginLogitsProcessor(rules.begin_suppress_tokens, len(PROMPT)))
        processors.append(hf.SuppressTokensLogitsProcessor(rules.suppress_tokens))
    if mode == Mode.TIMED:
        processors.append(hf.WhisperTimeStampLogitsProcessor(settings, len(PROMPT)))
    return int(processors(torch.tensor([PROMPT + answer]), torch.tensor(logits[None])).argmax())


@pytest.mark.parametrize(("max_initial_timestamp", "temperature"), [(5, 0), (None, 1)])
def test_random_logits_give_transformers_tokens_wherever_a_request_resumes(max_initial_timestamp, temperature):
    """With a top-k of 1, random sampling must choose as greedy sampling does."""
    rules = rules_with(max_initial_timestamp)
    random = np.random.default_rng(0)
    shapes = slot_state_shapes(num_slots=ROWS, vocab_size=VOCAB, max_length=NUM_STEPS)
    state = jax.tree.map(lambda table: np.zeros(table.shape, table.dtype), shapes)
    state = state._replace(progress=Progress(*np.zeros((2, ROWS), np.int32)))
    modes = random.choice([Mode.FREE, Mode.TEXT, *[Mode.TIMED] * 6], ROWS)
    sample = jax.jit(partial(sampler.sample, radix=2, rules=rules))
    answers = [[] for _ in range(ROWS)]
    resumed_stages = set()
    for step in range(NUM_STEPS):
        if step % 5 == 0:  # each request takes another's slot
            slots = random.permutation(ROWS)
            known = np.array([rules.progress_of(PROMPT, answer) for answer in answers], np.int32)
            resumed_stages.update(known[modes == Mode.TIMED, 0].tolist())
            transcript = TranscriptMetadata(modes, np.full(ROWS, step), Progress(*known.T))
        metadata = empty_sampling_metadata(ROWS, ROWS)._replace(
            slot=slots,
            num_output_tokens=np.full(ROWS, step),
            temperature=np.full(ROWS, temperature, np.float32),
            top_k=np.ones(ROWS, np.int32),
            transcript=transcript,
        )
        logits = 2 * random.standard_normal((ROWS, VOCAB), np.float32)
        output, state = sample(logits, state, metadata, all_allowed(ROWS, VOCAB))
        assert output.token.tolist() == list(map(partial(their_token, rules), modes, answers, logits))
        for answer, token in zip(answers, output.token.tolist()):
            answer.append(token)
    assert resumed_stages == set(Stage)
