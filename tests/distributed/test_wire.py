"""What crosses between hosts, and how much of it."""

import pickle
from dataclasses import dataclass
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.asking import chat, greedy, limited, photo
from tpu_mm.distributed import serialization
from tpu_mm.sampling_params import SamplingParams, StructuredOutputsParams


@st.composite
def arrays(draw):
    dtype = draw(st.sampled_from(list(serialization.DTYPES.values())))
    shape = draw(st.lists(st.integers(0, 3), max_size=3))
    array = np.random.default_rng(draw(st.integers(0, 9))).integers(0, 9, shape).astype(dtype)
    return draw(st.sampled_from([array, array.T, array[::2] if shape else array[()]]))


leaves = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary() | arrays()
nests = st.recursive(
    leaves,
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(st.text() | st.integers(), inner),
    max_leaves=12,
)


def crossed(message):
    return serialization.decode_message([bytes(frame) for frame in serialization.encode_message(message)])


def described(value):
    """With every type and bit, so that equal descriptions mean the same value."""
    if isinstance(value, np.ndarray | np.generic):
        return type(value), value.dtype, value.shape, value.tobytes()
    if isinstance(value, list | tuple):
        return type(value), [described(each) for each in value]
    if hasattr(value, "__dataclass_fields__"):
        return type(value), [described(getattr(value, name)) for name in value.__dataclass_fields__]
    if isinstance(value, dict):
        return {key: described(each) for key, each in value.items()}
    return value if isinstance(value, frozenset) else repr(value)


def size(plan):
    return sum(len(frame) for frame in serialization.encode_message(["step", 0, plan]))


@given(nests)
def test_any_nesting_arrives_as_it_left(message):
    assert described(crossed(message)) == described(message)


def test_bfloat16_crosses_as_two_bytes_a_value_without_a_copy():
    pixels = np.linspace(-1, 1, 4096).astype(ml_dtypes.bfloat16)
    head, data = serialization.encode_message({"pixels": [(pixels,)]})
    assert len(head) < 50 and len(data) == 2 * 4096 and np.shares_memory(data, pixels)


@pytest.mark.parametrize(
    ("value", "name"), [(object(), "object"), (np.array([{}]), "array of object"), (len, "builtin")]
)
def test_what_would_need_pickle_is_refused_by_name(value, name):
    with pytest.raises(TypeError, match=f"{name}.* cannot be sent"):
        serialization.encode_message({"kwargs": [value]})


def test_a_pickle_is_not_a_message():
    with pytest.raises(ValueError, match="extra data"):
        serialization.decode_message([pickle.dumps({"a": 1})])


def test_sampling_params_arrive_with_huge_integers_and_lone_surrogates():
    schema = StructuredOutputsParams(json={"type": "integer", "maximum": 10**30})
    params = SamplingParams(seed=2**70, top_k=2**64, stop=["\ud800"], structured_outputs=schema)
    assert crossed(params) == params


def test_a_set_of_token_ids_stays_valid():
    params = SamplingParams(stop_token_ids={1}, allowed_token_ids={1, 2})
    assert crossed(params) == params
    assert [type(value) for value in crossed([{1}, frozenset({1})])] == [set, frozenset]


def test_records_are_found_by_their_annotations_at_any_depth():
    class Pages(NamedTuple):
        slot: int
        pages: list[int]

    @dataclass
    class Step:
        new_pages: dict[str, list[Pages]] | None

    assert serialization._find_records(Step) == {Step: ["new_pages"], Pages: ["slot", "pages"]}


@pytest.mark.parametrize("family", ["Idefics3", "Qwen2VL"])
def test_plans_arrive_whole_an_item_crosses_once_and_a_decode_step_is_small(family, llm_of):
    llm, cat = llm_of(family), photo("cat")
    chats = [chat(cat, "What is this?"), chat("And this? ", cat), chat("Hi")]
    lengths = [40, 40, 220]
    params = [greedy(tokens, logit_bias={5: 0.5}, stop=["never"]) for tokens in lengths]
    with limited(llm, max_num_batched_tokens=16, prefix_caching=False) as plans:
        llm.chat(chats, params)
    for plan in plans:
        assert described(crossed(plan)) == described(plan)

    (item,) = llm._engine.engine_config.mm_processor.items({"image": [cat]})
    assert sum(encode.unit.num_embeds for plan in plans for encode in plan.encoder_inputs) == item.num_embeds
    assert item.nbytes < sum(map(size, plans)) < 1.2 * item.nbytes

    decodes = [
        plan for plan in plans if not plan.new_requests and set(plan.num_scheduled_tokens) == {1} and not plan.embeds
    ]
    assert len(decodes) > 200 and any(plan.new_pages for plan in decodes)
    assert max(size(plan) / len(plan.slots) for plan in decodes) < 50
