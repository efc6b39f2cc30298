"""The sampler's narrow tables, against plain dense ones."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest

from scripts.plan_families import CONFIGS
from tests.support.asking import assert_same, greedy
from tests.support.fixtures import SMALL
from tests.support.shallow import planned_for
from tpu_mm import LLM, SamplingParams
from tpu_mm.kernels import sampler
from tpu_mm.request import TokenArrays
from tpu_mm.runner import graphs
from tpu_mm.runner.input_batch import SamplingBatch, sampling_packing
from tpu_mm.runner.memory_plan import plan_memory
from tpu_mm.runner.penalties import BiasRows, has_penalties, penalties_of
from tpu_mm.runner.shapes import slot_state_shapes
from tpu_mm.scheduling.output import NewRequestData

SLOTS, VOCAB, MAX_LENGTH = 8, 9000, 4096  # each list has two parts or more
SHAPES = slot_state_shapes(num_slots=SLOTS, vocab_size=VOCAB, max_length=MAX_LENGTH)


def new_request(slot, prompt=(0,), output=(), **options):
    params = SamplingParams(temperature=0, **options)
    return NewRequestData(
        slot=slot,
        token_ids=np.array([*prompt, *output], np.int32),
        positions=np.zeros((1, len(prompt)), np.int32),
        num_computed_tokens=0,
        params=params,
        seed=0,
        eos_token_ids=frozenset(),
        token_arrays=TokenArrays.of(params),
    )


def test_gemma_3s_tables_take_under_a_quarter_of_dense_ones():
    engine_config = planned_for("v6e-1", CONFIGS / "gemma-3-4b", max_num_seqs=128, max_model_len=8192)
    dense_bytes = 128 * engine_config.model.decoder.vocab_size * (4 + 4)  # an int32 count and a float32 bias
    assert dense_bytes >= 256 * 2**20
    assert plan_memory(engine_config.model, engine_config.layout, engine_config.shapes).sampler < dense_bytes / 4


class DenseRequest:
    """vLLM's formulas, with an int64 count and a float32 bias for every token."""

    def __init__(self, request):
        self.params = request.params
        prompt, output = np.split(request.token_ids, [request.num_prompt_tokens])
        self.in_prompt = np.isin(np.arange(VOCAB), prompt)
        self.counts = np.bincount(output, minlength=VOCAB)
        self.bias = np.zeros(VOCAB, np.float32)
        self.bias[request.token_arrays.biased_token_ids] = request.token_arrays.biases

    def scores(self, logits):
        params = self.params
        scores = logits + self.bias
        penalised = np.where(scores > 0, scores / params.repetition_penalty, scores * params.repetition_penalty)
        scores = np.where(self.in_prompt | (self.counts > 0), penalised, scores)
        penalty = self.counts * params.frequency_penalty + (self.counts > 0) * params.presence_penalty
        return scores - penalty.astype(np.float32)


def random_request(rng, slot, favourites):
    """Its penalties are powers of two, so that no order of the operations rounds differently."""
    counts = rng.choice([0, 1, 126, 127, 128, 255, 256, 900], len(favourites))
    biased = np.unique([*rng.choice(favourites, 2), *rng.choice(VOCAB, rng.choice([0, 20, VOCAB]))])
    options = {
        "repetition_penalty": rng.choice([0.5, 1, 2]),
        "presence_penalty": rng.choice([0, 0.5]),
        "frequency_penalty": rng.choice([-(2**-8), 0, 2**-8]),
        "logit_bias": dict(zip(biased.tolist(), rng.normal(0, 1, len(biased)).tolist())) if rng.random() < 0.7 else {},
    }
    return new_request(
        slot, rng.choice(VOCAB, 500), favourites.repeat(counts), **(options if rng.random() < 0.8 else {})
    )


@pytest.mark.features
def test_every_score_is_that_of_dense_tables_to_the_last_bit():
    rng = np.random.default_rng(0)
    favourites = np.array([0, 31, 4000, VOCAB - 1])
    batch, bias_rows, dense = SamplingBatch(SLOTS, VOCAB), BiasRows(SHAPES), {}
    state = jax.tree.map(lambda table: np.zeros(table.shape, table.dtype), SHAPES)
    init_penalties, load_bias = jax.jit(sampler.init_penalties), jax.jit(sampler.load_bias)

    @jax.jit
    def step(logits, state, metadata, bitmask):
        scores = sampler._apply_penalties(logits, state, metadata, bitmask)
        return scores, state._replace(penalties=sampler._count(state.penalties, metadata, scores.argmax(-1)))

    num_carries = 0
    for index in range(200):
        for slot in range(SLOTS) if index == 0 else np.flatnonzero(rng.random(SLOTS) < 0.05).tolist():
            request = random_request(rng, slot, favourites)
            dense[slot] = DenseRequest(request)
            batch.add_request(request)
            bias_rows.add_request(request)
            if has_penalties(request):
                state = init_penalties(state, slot, penalties_of(request, SHAPES))
        slots = rng.permutation(SLOTS)[: rng.integers(1, SLOTS + 1)]
        inputs = batch.prepare_inputs(slots, np.zeros(len(slots), int), SLOTS)
        metadata = sampling_packing(SLOTS, SLOTS).unpack(inputs.packed_metadata)
        for each in bias_rows.plan_rounds(metadata.slot):
            metadata.bias_row[each.rows] = each.bias_rows
            for bias_row, bias in each.loads.items():
                state = load_bias(state, bias_row, bias)
        logits = rng.standard_normal((SLOTS, VOCAB), np.float32)
        logits[:, favourites] += 8
        is_allowed = rng.random((SLOTS, -(-VOCAB // 32) * 32)) < 0.8
        scores, state = step(logits, state, metadata, np.packbits(is_allowed, -1, "little").view("<u4"))

        for row, slot in enumerate(slots):
            expected = np.where(is_allowed[row, :VOCAB], dense[slot].scores(logits[row]), -np.inf)
            np.testing.assert_array_equal(np.asarray(scores)[row], expected)
            dense[slot].counts[expected.argmax()] += 1
            num_carries += dense[slot].counts[expected.argmax()] % sampler.COUNT_BASE == 0
    assert num_carries > 10


@pytest.mark.features
def test_a_count_goes_on_past_128_while_a_request_runs(llm_of):
    """Each use costs a token 2, so 6 gets a turn once 5 has used up its bias. The logits shift that by a few tokens."""
    options = {"logit_bias": {5: 300}, "allowed_token_ids": [5, 6], "frequency_penalty": 2}
    (output,) = llm_of("Llama").generate("a", greedy(240, **options))
    tokens = output.outputs[0].token_ids
    assert tokens[:135] == [5] * 135
    assert tokens.count(5) - tokens.count(6) == pytest.approx(300 / 2, abs=10)


def test_a_slot_has_room_for_one_token_repeated_to_the_models_length():
    penalties = penalties_of(new_request(0, output=[7] * (MAX_LENGTH - 1), frequency_penalty=1), SHAPES)
    assert penalties.seen[7] // 2 + sampler.COUNT_BASE * penalties.num_carried == MAX_LENGTH - 1
    assert penalties.num_carried < len(penalties.carried_tokens)  # a step may run one token past the end


def test_equal_long_biases_share_a_row_and_are_sent_once():
    bias_rows = BiasRows(SHAPES._replace(bias_rows=SimpleNamespace(shape=(2, VOCAB))))
    for slot, value in enumerate([1, 2, 1, 1, 2, 3]):
        bias_rows.add_request(new_request(slot, logit_bias=dict.fromkeys(range(100), value)))

    def loads(*slots):
        return [[bias[0] for bias in each.loads.values()] for each in bias_rows.plan_rounds(np.array(slots))]

    assert loads(0, 1, 2, 3, 4, SLOTS) == [[1, 2]]
    assert loads(4, 3, 2) == [[]]
    assert loads(5, 0) == [[3]]
    assert loads(1, 0, 5) == [[], [2]]
    bias_rows.add_request(new_request(0, logit_bias={1: 1}))
    assert loads(0, SLOTS) == []


@pytest.mark.parametrize("num_bias_rows", [1, 2, 8])
def test_a_batch_may_have_more_long_biases_than_the_device_has_rows(
    num_bias_rows, checkpoint_of, scripted, monkeypatch
):
    vocab_size = LLM(checkpoint_of("Llama"), **SMALL)._engine.core.executor._model.decoder.vocab_size
    monkeypatch.setattr("tpu_mm.runner.shapes.BIAS_ROWS_BYTES", 4 * vocab_size * num_bias_rows)
    llm = LLM(checkpoint_of("Llama"), **SMALL)
    runner = llm._engine.core.executor
    load_bias = runner.executables[graphs.LOAD_BIAS]
    rows_written = set()

    def record_and_load(state, bias_row, bias):
        rows_written.add(int(bias_row))
        return load_bias(state, bias_row, bias)

    runner.executables[graphs.LOAD_BIAS] = record_and_load
    ranges = [range(40, 60), range(60, 80), range(80, 100), range(40, 60), range(100, 120), range(120, 122)]
    params = [greedy(4 + index, logit_bias=dict.fromkeys(tokens, 50)) for index, tokens in enumerate(ranges)]
    params.append(greedy())
    together = llm.generate(["Hi"] * len(params), params)
    assert len(rows_written) == min(num_bias_rows, 4)
    for output, tokens in zip(together, ranges):
        assert set(output.outputs[0].token_ids) <= set(tokens)
    runner.reset()  # the rows are empty again
    llm.reset_prefix_cache()
    assert_same([llm.generate("Hi", each)[0] for each in reversed(params)], together[::-1])
