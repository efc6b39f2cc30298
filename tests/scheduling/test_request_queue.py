"""Who gets a turn, on the simulated device."""

from dataclasses import replace

import pytest

from tests.scheduling.test_scheduler import LIMITS, Simulation, expected_answer, item, request
from tpu_mm.scheduling.request_queue import FairRequestQueue, FCFSRequestQueue, PriorityRequestQueue
from tpu_mm.scheduling.scheduler import MediaShare, Scheduler


def endless(name, parts, max_tokens, turn):
    return replace(request(name, parts, max_tokens, turn=turn), eos_token_ids=frozenset())


def steps_until_answered(simulation, name):
    start = len(simulation.steps)
    while name not in simulation.finished:
        simulation.step()
    return len(simulation.steps) - start


@pytest.mark.parametrize("scarce", [{}, {"max_num_seqs": 64, "num_kv_pages": 16}], ids=["slots", "pages"])
@pytest.mark.parametrize(("queue", "is_quick"), [(FairRequestQueue, True), (FCFSRequestQueue, False)])
def test_a_short_request_does_not_wait_for_anothers_256_answers(queue, is_quick, scarce):
    simulation = Simulation(replace(LIMITS, **scarce), queue)
    for index in range(256):
        simulation.scheduler.add_request(endless(f"many.{index}", [[3]], 12, turn="many"))
    simulation.step()
    simulation.scheduler.add_request(endless("short", [[4]], 2, turn="short"))
    assert (steps_until_answered(simulation, "short") < 8) == is_quick


def test_callers_with_one_answer_each_are_served_in_order_and_never_preempted():
    simulation = Simulation(LIMITS, FairRequestQueue)
    for name in "abcdefgh":
        simulation.scheduler.add_request(endless(name, [[3]], 5, turn=name))
    simulation.drain()
    assert list(simulation.answers) == list("abcdefgh") and simulation.scheduler.num_preemptions == 0


def test_the_lowest_priority_starts_first_and_equals_keep_their_order():
    simulation = Simulation(replace(LIMITS, max_num_seqs=1), PriorityRequestQueue)
    for name, priority in zip("abcde", [2, 0, -1, 0, 2]):
        simulation.scheduler.add_request(replace(endless(name, [[3]], 3, turn=name), priority=priority))
    simulation.drain()
    assert list(simulation.answers) == list("cbdae") and simulation.scheduler.num_preemptions == 0


def test_text_passes_photos_even_one_whose_prefill_is_under_way():
    simulation = Simulation(replace(LIMITS, max_num_batched_tokens=8), FairRequestQueue)
    photos = [request(name, [item(name, *[7] * 16)], 1, turn=name) for name in "abcdefghijkl"]
    for photo in photos:
        simulation.scheduler.add_request(photo)
    simulation.step()
    simulation.scheduler.add_request(endless("text", [[4, 5, 6]], 2, turn="text"))
    assert steps_until_answered(simulation, "text") <= 3
    assert simulation.finished == {"text"}
    simulation.drain()
    assert [simulation.answers[photo.request_id] for photo in photos] == list(map(expected_answer, photos))


def test_a_stream_of_text_does_not_starve_a_photo_that_needs_many_pages():
    simulation = Simulation(replace(LIMITS, num_kv_pages=10), FairRequestQueue)
    for number in range(100):
        if number == 5:
            simulation.scheduler.add_request(request("photo", [item("p", 35)], 1, turn="photo"))
        simulation.scheduler.add_request(endless(str(number), [[number % 19 + 3]], 3, turn=str(number)))
        simulation.step()
    assert "photo" in simulation.finished


def test_a_step_may_give_a_request_several_tokens():
    scheduler = Scheduler(replace(LIMITS, page_size=16))
    for name in ("goes on", "stops", "is cut"):
        scheduler.add_request(request(name, [[3]], 2 if name == "is cut" else 9))
    scheduler.schedule()
    tokens = scheduler.update_from_output([[5, 6, 7], [5, 0, 7], [5, 6, 7]])
    assert tokens.request_ids == ["goes on"] * 3 + ["stops", "stops", None] + ["is cut", "is cut", None]
    assert tokens.finish_reasons == {"stops": "stop", "is cut": "length"}
    assert scheduler.running[0].token_ids == [3, 5, 6, 7]
    assert scheduler.schedule().num_scheduled_tokens == [1]


def test_with_one_unit_a_step_the_chunk_waits_for_all_of_its_units():
    scheduler = Scheduler(LIMITS)
    scheduler.add_request(request("r", [item("p", 6, 6, 6)], 1))
    steps = [scheduler.schedule(media=MediaShare.ONE_UNIT) for _ in range(3)]
    assert [(len(step.encoder_inputs), step.num_scheduled_tokens) for step in steps] == [(1, []), (1, []), (1, [21])]
