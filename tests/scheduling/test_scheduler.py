"""The scheduler against a simulated device, which checks that every token reads what it should."""

import random
import time
from collections import deque
from dataclasses import replace
from itertools import groupby

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tpu_mm import SamplingParams
from tpu_mm.errors import RequestError
from tpu_mm.request import TEXT, EncoderUnit, EngineCoreRequest, MultiModalItem, Placeholder, Prompt, SeenItems
from tpu_mm.scheduling.cache_groups import FULL_ATTENTION, RECURRENT, CacheGroup
from tpu_mm.scheduling.limits import SchedulerLimits
from tpu_mm.scheduling.output import NO_STATE, NON_FINITE
from tpu_mm.scheduling.request import Request
from tpu_mm.scheduling.request_queue import FairRequestQueue, FCFSRequestQueue, PriorityRequestQueue
from tpu_mm.scheduling.scheduler import MediaShare, Scheduler, StepBudget

PLACEHOLDER, BREAK, EOS = 1, 2, 0
LIMITS = SchedulerLimits(
    max_num_seqs=4,
    max_num_batched_tokens=64,
    max_num_encoder_embeds=64,
    page_size=4,
    num_kv_pages=64,
    num_encoder_pages=8,
)


def item(name, *unit_sizes):
    """Each unit's embeddings are followed by a text token, as in a tiled layout."""
    ids = np.array([token for rows in unit_sizes for token in [PLACEHOLDER] * rows + [BREAK]])
    units = tuple(EncoderUnit({"name": (name, index)}, rows) for index, rows in enumerate(unit_sizes))
    gather = np.where(ids == PLACEHOLDER, (ids == PLACEHOLDER).cumsum() - 1, TEXT)
    return MultiModalItem("image", name.encode(), units, ids, gather, "image")


ITEMS = [item("a", 5), item("b", 5), item("c", 6, 6, 4), item("d", 16), item("e", 3, 3)]


def attended_item(name, num_padding, num_tokens=1):
    """For a model that cross-attends. It may have no placeholder, as a clip for Whisper has none."""
    unit = EncoderUnit({"name": (name, 0)}, ITEM_SIZE)
    ids, gather = np.full(num_tokens, PLACEHOLDER), np.full(num_tokens, TEXT)
    return MultiModalItem("image", name.encode(), (unit,), ids, gather, "image", num_padding_embeds=num_padding)


ITEM_SIZE = 8
ATTENDED = [attended_item("p", 0), attended_item("q", 5), attended_item("r", 2), attended_item("s", 0, num_tokens=0)]
CROSS_LIMITS = replace(LIMITS, encoder_page_size=ITEM_SIZE, num_encoder_pages=2)


def cross_attending(asked):
    """A token sees the latest item. Those before the first see every item, with its padding."""
    prompt = asked.prompt
    if not prompt.placeholders:
        return asked
    starts = [each.start for each in prompt.placeholders]
    num_before = np.searchsorted(starts, np.arange(len(prompt.token_ids)), side="right")
    seen = SeenItems(np.maximum(num_before - 1, 0), np.where(num_before, num_before, len(starts)), num_before == 0)
    return replace(asked, prompt=replace(prompt, seen_items=seen))


def attend(token, index, seen, keys_by_item, num_real_keys):
    first, end, sees_padding = (by_token[min(index, len(by_token) - 1)] for by_token in seen)
    keys = [keys_by_item[each][: None if sees_padding else num_real_keys[each]] for each in range(first, end)]
    return hash((token, *map(tuple, keys)))


def request(name, parts, max_tokens, whole_items=False, turn="", constrained=False):
    ids, placeholders = [], []
    for part in parts:
        if isinstance(part, MultiModalItem):
            placeholders.append(Placeholder(part, len(ids)))
        ids += part.token_ids.tolist() if isinstance(part, MultiModalItem) else part
    spans = tuple((each.start, each.end) for each in placeholders if whole_items)
    bidirectional_ends = np.zeros(len(ids), np.int32)
    for start, end in spans:
        bidirectional_ends[start:end] = end
    prompt = Prompt(ids, np.arange(len(ids))[None], tuple(placeholders), bidirectional_ends, has_bans=constrained)
    return EngineCoreRequest(name, prompt, SamplingParams(), 0, max_tokens, frozenset([EOS]), turn_id=turn)


def next_token(context):
    return hash(tuple(context)) % 23


def embedding(unit, row):
    name, index = unit.kwargs["name"]
    return 1000 * ord(name) + 100 * index + row


def expected_answer(asked):
    context, answer = list(asked.prompt.token_ids), []
    for each in asked.prompt.placeholders:
        rows = [embedding(unit, row) for unit in each.item.units for row in range(unit.num_embeds)]
        for offset in np.flatnonzero(each.item.gather != TEXT):
            context[each.start + offset] = rows[each.item.gather[offset]]
    items = [each.item for each in asked.prompt.placeholders]
    keys = [[embedding(each.units[0], row) for row in range(ITEM_SIZE)] for each in items]
    num_real_keys = [ITEM_SIZE - each.num_padding_embeds for each in items]
    while len(answer) < asked.max_tokens and EOS not in answer:
        kv = context + answer
        if seen := asked.prompt.seen_items:
            kv = [attend(token, index, seen, keys, num_real_keys) for index, token in enumerate(kv)]
        answer.append(next_token(kv))
    return answer


class Simulation:
    """Steps overlap as in the engine. A sampled token is a hash of all that its request's pages hold.

    A window's page holds each token's whole context, and a state is the context so far, so a wrong one never passes.
    """

    def __init__(self, limits, queue=FCFSRequestQueue, chance=lambda: False):
        """`chance` says whether a bitmask is late, and how much media a step takes."""
        self.limits, self.scheduler, self.chance = limits, Scheduler(limits, queue()), chance
        self.kv, self.encoder_cache, self.slots = {}, {}, {}
        self.in_flight, self.steps, self.answers, self.finished = deque(), [], {}, set()
        self.read = {}  # each request's positions, in the order in which they were read

    def step(self):
        earlier = len(self.in_flight)
        self.scheduler.park([name for name in self.scheduler.deferred_ids if self.chance()])
        resumed = [name for name in self.scheduler.deferred_ids if not self.chance()]
        media = MediaShare.NONE if self.chance() else MediaShare.ONE_UNIT if self.chance() else MediaShare.FULL
        if step := self.scheduler.schedule(resumed, media):
            self.steps.append(step)
            late = [row for row in step.constrained if self.chance()]
            self.in_flight.append(self.run(step, late))
            self.scheduler.defer_sampling(late)
        if earlier:
            step_tokens = self.scheduler.update_from_output(self.in_flight.popleft())
            for name, token in zip(step_tokens.request_ids, step_tokens.token_ids, strict=True):
                if name:
                    assert name not in self.finished
                    self.answers.setdefault(name, []).append(token)
            self.finished |= step_tokens.finish_reasons.keys()

    def drain(self):
        for _ in range(3000):
            if not (self.scheduler.num_unfinished or self.in_flight):
                return
            self.step()
        pytest.fail("the scheduler makes no progress")

    def run(self, step, late):
        limits = self.limits
        assert sum(step.num_scheduled_tokens) <= limits.max_num_batched_tokens
        batches = [
            [each.unit.num_embeds for each in run] for _, run in groupby(step.encoder_inputs, lambda each: each.batch)
        ]
        if buckets := limits.encoder_buckets.get("image"):
            assert all(sum(batch) <= buckets[-1] for batch in batches)
        else:
            assert len(batches) <= 1 or sum(map(sum, batches)) <= limits.max_num_encoder_embeds
        for new_request in step.new_requests:
            assert 0 <= new_request.slot < limits.max_num_seqs
            self.slots[new_request.slot] = {
                "tokens": new_request.token_ids.tolist(),
                "done": new_request.num_computed_tokens,
                "pages": [[] for _ in limits.cache_groups],
                "held": new_request.held_items,
            }
        for slot, pages, group in step.new_pages:
            assert all(0 <= page < limits.cache_sizes.num_pages(limits.cache_groups[group]) for page in pages)
            self.slots[slot]["pages"][group] += pages
        for encode in step.encoder_inputs:
            assert encode.cache_rows.max() < limits.encoder_cache_size
            self.encoder_cache |= {place: embedding(encode.unit, row) for row, place in enumerate(encode.cache_rows)}

        embedded = {
            at + i: self.encoder_cache[row] for at, rows in step.embeds for i, row in enumerate(rows) if row != TEXT
        }
        places = iter(range(sum(step.num_scheduled_tokens)))
        for slot, count in zip(step.slots, step.num_scheduled_tokens):
            state = self.slots[slot]
            assert state["done"] + count <= len(state["tokens"]), "a token runs once"
            for index in range(state["done"], state["done"] + count):
                token = embedded.get(next(places), state["tokens"][index])
                if held := state["held"]:
                    rows = [range(page * ITEM_SIZE, (page + 1) * ITEM_SIZE) for page in held.pages]
                    keys = [[self.encoder_cache[row] for row in each] for each in rows]
                    token = attend(token, index, held.seen, keys, held.num_real_keys)
                self.kv[self.address(state, index)] = token
            state["done"] += count
        positions = [position for _, context, start in self.chunks(step) for position in range(start, len(context))]
        for read in step.prompt_reads:
            self.read.setdefault(read.request_id, []).extend(positions[index] for index in read.batch_indices)
        for index, group in enumerate(limits.cache_groups):
            if group.recurrent:
                self.run_states(step)
            elif group.window:
                self.run_window(step, index, group.window)
        sampled = []
        for state in (self.slots[slot] for slot in step.slots + step.resumed_slots):
            if state["done"] == len(state["tokens"]):
                token = next_token(self.kv[self.address(state, index)] for index in range(state["done"]))
                if len(sampled) not in late:
                    state["tokens"].append(token)
                sampled.append([token])
        return sampled

    def chunks(self, step):
        for slot, count in zip(step.slots, step.num_scheduled_tokens):
            state = self.slots[slot]
            context = [self.kv[self.address(state, index)] for index in range(state["done"])]
            yield state, context, state["done"] - count

    def run_window(self, step, group, window):
        for state, context, start in self.chunks(step):
            for index in range(start, len(context)):
                self.kv[self.address(state, index, group)] = context[: index + 1]
        for state, context, start in self.chunks(step):
            seen = range(max(start - window + 1, 0), len(context))
            assert all(self.kv[self.address(state, index, group)] == context[: index + 1] for index in seen)
            num_pages = len({index // self.limits.page_size for index in seen})
            assert num_pages <= self.limits.cache_sizes.max_pages_in_step(self.limits.cache_groups[group])

    def run_states(self, step):
        segments = {segment.end: segment[1:] for segment in step.state_segments}
        place = 0
        for state, context, start in self.chunks(step):
            for end in range(start + 1, len(context) + 1):
                place += 1
                if place in segments or end == len(context):
                    source, target = segments.pop(place, state["pages"][-1] * 2)
                    assert ([] if source == NO_STATE else self.kv["state", source]) == context[:start]
                    self.kv["state", target] = context[:end]
                    start = end
        assert not segments

    def address(self, state, index, group=0):
        return group, state["pages"][group][index // self.limits.page_size], index % self.limits.page_size


WINDOW = (FULL_ATTENTION, CacheGroup(window=6))
HYBRID = (FULL_ATTENTION, RECURRENT)
EVERY_KIND = (FULL_ATTENTION, CacheGroup(window=2), CacheGroup(window=9), RECURRENT)
parts = st.lists(st.sampled_from([*ITEMS, [3], [4, 5, 6, 7], [PLACEHOLDER] * 5 + [BREAK]]), min_size=1, max_size=4)
events = st.one_of(
    st.tuples(st.just("add"), parts, st.integers(1, 20), st.booleans(), st.sampled_from("aaabc"), st.booleans()),
    st.tuples(st.just("add"), parts, st.integers(1, 20), st.just(False), st.sampled_from("aaabc"), st.booleans()),
    st.tuples(st.just("step"), st.integers(1, 6)),
    st.tuples(st.just("abort"), st.integers(0, 12)),
)
any_limits = st.builds(
    SchedulerLimits,
    max_num_seqs=st.integers(1, 5),
    max_num_batched_tokens=st.sampled_from([1, 3, 8, 21, 80]),
    max_num_encoder_embeds=st.sampled_from([1, 8, 64]),
    page_size=st.sampled_from([2, 4]),
    num_kv_pages=st.integers(10, 30),
    num_encoder_pages=st.sampled_from([1, 1, 2, 4, 9]),
    token_buckets=st.sampled_from([(), (1, 4, 8, 16, 32, 80)]),
    encoder_buckets=st.sampled_from([{}, {"image": (8, 16, 32)}]),
    step_cost=st.sampled_from([0, 4]),
    prefix_caching=st.booleans(),
    chunk_prompts=st.sampled_from([True, True, False]),
    chunk_items=st.sampled_from([True, True, False]),
    cache_groups=st.sampled_from([(FULL_ATTENTION,), WINDOW, HYBRID, EVERY_KIND]),
)


@settings(max_examples=900)
@given(
    any_limits,
    st.lists(events, min_size=6, max_size=30),
    st.sampled_from([FCFSRequestQueue, FairRequestQueue, PriorityRequestQueue]),
    st.sampled_from([0, 0.3]),
)
def test_every_request_ends_with_the_right_tokens_and_everything_comes_back(limits, history, queue, odds):
    check_history(limits, history, queue, odds, request)


@settings(max_examples=200)
@given(
    any_limits,
    st.lists(events, min_size=6, max_size=30),
    st.sampled_from([FCFSRequestQueue, FairRequestQueue, PriorityRequestQueue]),
    st.sampled_from([0, 0.3]),
)
def test_so_it_does_with_cross_attention(limits, history, queue, odds):
    in_place_of = dict(zip(ITEMS, ATTENDED * 2))

    def make_request(name, parts, max_tokens, _, *more):
        parts = [part if isinstance(part, list) else in_place_of[part] for part in parts]
        return cross_attending(request(name, [*parts, [3]], max_tokens, False, *more))

    limits = replace(limits, encoder_page_size=ITEM_SIZE, num_encoder_pages=min(limits.num_encoder_pages + 1, 4))
    check_history(limits, history, queue, odds, make_request)


def check_history(limits, history, queue, odds, make_request):
    rng = random.Random(len(history))
    simulation, asked, aborted = Simulation(limits, queue, lambda: rng.random() < odds), {}, set()
    scheduler = simulation.scheduler
    for kind, *details in history:
        if kind == "add":
            new = make_request(str(len(asked)), *details)
            num_tokens = len(new.prompt.token_ids)
            read_positions = np.arange(rng.randrange(num_tokens), num_tokens, 2) if rng.random() < 0.3 else None
            new = replace(new, priority=rng.randrange(3), read_positions=read_positions)
            try:
                scheduler.add_request(new)
            except RequestError:
                continue
            asked[new.request_id] = new
        elif kind == "step":
            for _ in range(details[0]):
                simulation.step()
        elif (name := str(details[0])) in asked and name not in simulation.finished:
            scheduler.finish_request(name)
            aborted.add(name)
    simulation.drain()

    assert simulation.finished == asked.keys() - aborted
    for name, each in asked.items():
        answer = simulation.answers.get(name, [])
        assert answer == expected_answer(each)[: len(answer) if name in aborted else None]
        if each.read_positions is not None and name not in aborted:
            assert simulation.read[name] == each.read_positions.tolist()
    longest = Request(request("z", [[9] * (limits.num_kv_pages * limits.page_size)], 1), [])
    assert scheduler.kv_cache_manager.usage == 0
    longest.slot = scheduler.kv_cache_manager.allocate(longest)
    assert sorted(scheduler.kv_cache_manager.page_tables(longest)[0].pages) == list(range(limits.num_kv_pages))
    num_embeds = limits.encoder_cache_size
    largest = Request(request("z", [item("z", num_embeds)], 1), [])
    assert sorted(scheduler.encoder_cache_manager.schedule_chunk(largest, num_embeds)) == list(range(num_embeds))
    assert sorted(scheduler._free_slots) == list(range(limits.max_num_seqs))


def steps_for(limits, *rounds):
    simulation = Simulation(limits)
    for number, prompts in enumerate(rounds):
        for index, each in enumerate(prompts):
            simulation.scheduler.add_request(
                each if isinstance(each, EngineCoreRequest) else request(f"{number}.{index}", each, 1)
            )
        simulation.drain()
    return simulation.steps


def encoded(steps):
    return [encode.unit.kwargs["name"] for step in steps for encode in step.encoder_inputs]


def test_a_step_is_scheduled_before_the_last_ones_token_is_known():
    scheduler = Scheduler(LIMITS)
    scheduler.add_request(request("r", [[3, 4, 5]], 2))
    assert [scheduler.schedule().num_scheduled_tokens, scheduler.schedule().num_scheduled_tokens] == [[3], [1]]
    scheduler.update_from_output([[9]])
    assert scheduler.schedule() is None, "both tokens are scheduled already"


def test_a_chunk_ends_inside_an_item_where_the_encoder_budget_does():
    steps = steps_for(replace(LIMITS, max_num_encoder_embeds=6), [[[3], ITEMS[2]]])
    assert [(step.num_scheduled_tokens, encoded([step])) for step in steps] == [
        ([8], [("c", 0)]),
        ([7], [("c", 1)]),
        ([5], [("c", 2)]),
    ]


def test_items_stay_whole_when_asked():
    steps = steps_for(replace(LIMITS, max_num_batched_tokens=8, chunk_items=False), [[[3, 4, 5], ITEMS[0], ITEMS[1]]])
    assert [step.num_scheduled_tokens for step in steps] == [[3], [6], [6]]


def test_a_shared_item_is_encoded_once():
    steps = steps_for(LIMITS, [[[3], ITEMS[0]], [[4], ITEMS[0]]], [[[5], ITEMS[0], ITEMS[0]]])
    assert encoded(steps) == [("a", 0)]


def test_the_least_recently_used_item_is_evicted():
    a, b, _, d, _ = ITEMS
    steps = steps_for(
        replace(LIMITS, num_encoder_pages=2, prefix_caching=False), [[a]], [[b]], [[a]], [[d]], [[a]], [[b]]
    )
    assert [name for name, _ in encoded(steps)] == ["a", "b", "d", "b"]


def test_units_under_a_cached_prefix_are_not_encoded_again():
    steps = steps_for(replace(LIMITS, num_encoder_pages=1), [[ITEMS[2]]], [[ITEMS[3]]], [[ITEMS[2]]])
    assert steps[-1].new_requests[0].num_computed_tokens == 16
    assert encoded(steps[-1:]) == [("c", 2)]


def test_a_cache_hit_does_not_split_a_span_that_the_model_needs_whole():
    first, second = (request(name, [[3] * 5, ITEMS[0], [token] * 3], 1, True) for name, token in [("x", 4), ("y", 5)])
    assert steps_for(LIMITS, [first], [second])[-1].new_requests[0].num_computed_tokens == 4


@pytest.mark.parametrize(
    ("limits", "prompt", "message"),
    [
        ({"num_encoder_pages": 1}, [[3], item("z", 17)], "image 1 needs 17 rows of the encoder cache, which has 16"),
        ({"num_encoder_pages": 1, "chunk_prompts": False}, ITEMS[:2], "2 items must run in one step and need 32 rows"),
        (
            {"max_num_batched_tokens": 16, "chunk_items": False},
            [ITEMS[3]],
            "tokens 0 to 17 of the prompt must run in one step",
        ),
        ({"num_kv_pages": 2}, [[3] * 9], "needs 9 tokens of KV cache, which holds 8"),
    ],
)
def test_a_request_that_could_never_finish_is_refused(limits, prompt, message):
    with pytest.raises(RequestError, match=message):
        Scheduler(replace(LIMITS, **limits)).add_request(request("r", prompt, 1))


def test_a_waiting_requests_unit_fills_the_padding_and_is_no_cache_hit():
    simulation = Simulation(replace(LIMITS, max_num_seqs=1, encoder_buckets={"image": (10, 32)}))
    for name, each in zip("xy", ITEMS):
        simulation.scheduler.add_request(request(name, [each], 1))
    simulation.drain()
    assert [encoded([step]) for step in simulation.steps] == [[("a", 0), ("b", 0)], []]
    assert simulation.scheduler.encoder_cache_stats.hits == 0


def test_an_answers_pages_serve_the_next_turn():
    simulation = Simulation(LIMITS)
    simulation.scheduler.add_request(replace(request("x", [[3, 4, 5]], 10), eos_token_ids=frozenset()))
    simulation.drain()
    simulation.scheduler.add_request(request("y", [[3, 4, 5], simulation.answers["x"], [6]], 1))
    simulation.drain()
    assert simulation.steps[-1].new_requests[0].num_computed_tokens == 12


def test_aborting_does_not_search_the_waiting_queue():
    def seconds_to_abort_the_last(num_waiting):
        scheduler = Scheduler(LIMITS)
        template = request("", [[3]], 1)
        for index in range(num_waiting):
            scheduler.add_request(replace(template, request_id=str(index)))
        seconds = []
        for index in reversed(range(num_waiting - 100, num_waiting)):
            start = time.perf_counter()
            scheduler.finish_request(str(index))
            seconds.append(time.perf_counter() - start)
        assert len(scheduler.waiting) == num_waiting - 100
        return min(seconds)

    assert seconds_to_abort_the_last(20000) < 10 * seconds_to_abort_the_last(200)


@pytest.mark.parametrize("preempted", [False, True])
def test_non_finite_logits_end_that_request_alone_and_its_pages_serve_nobody(preempted):
    scheduler = Scheduler(replace(LIMITS, num_kv_pages=5 if preempted else 64))
    prompts = {"sound": [4] * 8, "broken": [3] * 12}
    for name, token_ids in prompts.items():
        scheduler.add_request(request(name, [token_ids], 3))
    scheduler.schedule()
    scheduler.schedule()
    assert scheduler.num_preemptions == preempted

    assert scheduler.update_from_output([[7], [NON_FINITE]]) == (["sound", "broken"], [7, 0], {"broken": "error"})
    second = scheduler.update_from_output([[8], [NON_FINITE]])
    assert second.request_ids[0] == "sound" and not any(second.request_ids[1:]) and second.token_ids[0] == 8
    scheduler.finish_request("sound")

    for name, num_cached_tokens in {"sound": 4, "broken": 0}.items():
        scheduler.add_request(request("again", [prompts[name]], 1))
        assert scheduler.schedule().new_requests[0].num_computed_tokens == num_cached_tokens
        scheduler.update_from_output([[5]])


def test_a_request_that_meets_nan_in_borrowed_pages_runs_once_more_on_its_own():
    scheduler = Scheduler(LIMITS)
    for name, last in {"broken": 9, "borrower": 8}.items():
        scheduler.add_request(request(name, [[3, 4, 5, 6, last]], 9))
    assert [new.num_computed_tokens for new in scheduler.schedule().new_requests] == [0, 4]
    scheduler.schedule()
    assert scheduler.update_from_output([[NON_FINITE]] * 2) == (["broken", None], [0, 0], {"broken": "error"})
    (again,) = scheduler.schedule().new_requests
    assert (again.num_computed_tokens, again.token_ids.tolist()) == (0, [3, 4, 5, 6, 8])
    assert scheduler.update_from_output([[NON_FINITE]] * 2).request_ids == [None, None]
    assert scheduler.update_from_output([[NON_FINITE]]).finish_reasons == {"borrower": "error"}
    assert scheduler.kv_cache_manager.usage == 0


def num_encoded(steps):
    return sum(len(step.encoder_inputs) for step in steps)


def test_answers_and_later_questions_share_an_attended_items_page():
    first = [cross_attending(request(str(n), [[4], ATTENDED[0], [5]], 3)) for n in range(3)]
    later = cross_attending(request("later", [[6], ATTENDED[0], [7]], 3))
    steps = steps_for(replace(CROSS_LIMITS, num_encoder_pages=1), first, [later])
    assert len(steps[0].slots) == 3 and num_encoded(steps) == 1


def test_clips_with_no_placeholder_share_no_kv_page():
    clips = [attended_item(name, 0, num_tokens=0) for name in "sts"]
    rounds = [[cross_attending(request(str(n), [clip, [4] * 9], 1))] for n, clip in enumerate(clips)]
    started = [each for step in steps_for(CROSS_LIMITS, *rounds) for each in step.new_requests]
    assert [each.num_computed_tokens for each in started] == [0, 0, 8]


def test_a_preempted_request_encodes_its_item_again_though_its_whole_prompt_is_cached():
    simulation = Simulation(CROSS_LIMITS)
    scheduler = simulation.scheduler
    asked = replace(cross_attending(request("a", [ATTENDED[1], [4]], 12)), eos_token_ids=frozenset())
    scheduler.add_request(asked)
    for _ in range(6):
        simulation.step()
    scheduler._preempt(scheduler.running[0], StepBudget(MediaShare.FULL))
    scheduler.update_from_output(simulation.in_flight.popleft())
    scheduler.encoder_cache_manager.reset()
    simulation.step()
    (resumed,) = simulation.steps[-1].new_requests
    assert resumed.num_computed_tokens > resumed.num_prompt_tokens and num_encoded(simulation.steps[-1:]) == 1


def test_text_goes_on_and_is_not_preempted_while_an_image_waits_for_a_page():
    simulation = Simulation(replace(CROSS_LIMITS, num_encoder_pages=1, max_num_seqs=5), FairRequestQueue)
    prompts = [("a", ATTENDED[0]), ("b", ATTENDED[1]), *[("c", [5])] * 3]
    for n, (turn, part) in enumerate(prompts):
        asked = cross_attending(request(str(n), [part, [4]], 9, turn=turn))
        simulation.scheduler.add_request(replace(asked, eos_token_ids=frozenset()))
    simulation.drain()
    assert len(simulation.steps[0].slots) == 4 and simulation.scheduler.num_preemptions == 0


def test_a_prompt_with_more_attended_items_than_pages_is_refused():
    with pytest.raises(RequestError, match=r"has 3 images.* cache holds 2; raise --encoder-cache-size to 24"):
        Scheduler(CROSS_LIMITS).add_request(cross_attending(request("a", ATTENDED[:3], 1)))
