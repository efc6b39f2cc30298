"""Windows and recurrent states. The simulation checks that each token reads the right ones."""

from dataclasses import replace

import pytest

from tests.scheduling.test_scheduler import EVERY_KIND, HYBRID, ITEMS, LIMITS, WINDOW, Simulation, request, steps_for
from tpu_mm.scheduling.cache_groups import RECURRENT

TEXT = list(range(3, 103))


def cached_tokens(steps):
    return [new.num_computed_tokens for step in steps for new in step.new_requests]


def endless(name, parts, max_tokens):
    return replace(request(name, parts, max_tokens), eos_token_ids=frozenset())


def test_a_request_that_decodes_holds_only_its_window():
    simulation = Simulation(replace(LIMITS, cache_groups=WINDOW, max_num_batched_tokens=16))
    simulation.scheduler.add_request(endless("r", [TEXT], 100))
    pool = simulation.scheduler.kv_cache_manager._groups[1].pool
    num_pages = simulation.limits.cache_sizes.num_pages(WINDOW[1])
    held = []
    while not simulation.finished:
        simulation.step()
        held.append(round(pool.usage * num_pages))
    assert num_pages == 6
    assert set(held[7:-1]) == {2, 3}  # six tokens lie on two or three pages of four


@pytest.mark.parametrize("groups", [WINDOW, HYBRID, EVERY_KIND])
def test_the_groups_hold_as_many_of_the_longest_requests_as_each_other(groups):
    limits = replace(LIMITS, cache_groups=groups, max_model_len=64, num_kv_pages=48, max_num_batched_tokens=8)
    simulation = Simulation(limits)
    for number in range(3):
        simulation.scheduler.add_request(endless(str(number), [[number] * 30], 34))
    simulation.drain()
    assert max(len(step.slots) for step in simulation.steps) == 3
    assert not simulation.scheduler.num_preemptions
    sizes = limits.cache_sizes
    for group in groups:
        for_one_prefill = 0 if group.recurrent else sizes.max_pages_in_step(group) - sizes.pages_per_request(group)
        assert sizes.num_pages(group) - for_one_prefill == 3 * sizes.pages_per_request(group)


def test_a_prefix_needs_only_its_last_window_in_the_cache():
    limits = replace(LIMITS, cache_groups=WINDOW, max_num_batched_tokens=16)
    steps = steps_for(limits, [[TEXT]], [[TEXT[:97], [1, 1]]], [[TEXT[:41], [1]]])
    assert cached_tokens(steps) == [0, 96, 0]  # the window at 40 has been reused


def test_a_long_prompt_does_not_flush_the_windows_that_others_end_in():
    limits = replace(LIMITS, cache_groups=WINDOW, max_num_batched_tokens=16, max_model_len=400, num_kv_pages=400)
    assert limits.cache_sizes.num_pages(WINDOW[1]) == 15
    steps = steps_for(limits, [[TEXT]], [[[1], TEXT * 3]], [[TEXT, [1]]])
    assert cached_tokens(steps) == [0, 0, 100]


def test_a_second_question_starts_from_the_state_after_the_image():
    image = ITEMS[2]  # it ends at token 20
    steps = steps_for(replace(LIMITS, cache_groups=HYBRID), [[[3], image, TEXT[:9]]], [[[3], image, TEXT[9:20]]])
    assert cached_tokens(steps) == [0, 20]
    assert len(steps) == 2, "saving costs no step"


def test_a_state_serves_a_prompt_in_the_step_that_saves_it():
    (step,) = steps_for(replace(LIMITS, cache_groups=HYBRID, max_model_len=32), [[TEXT[:18]]] * 3)
    assert cached_tokens([step]) == [0, 16, 16]


def test_a_state_is_saved_where_two_prompts_parted():
    limits = replace(LIMITS, cache_groups=HYBRID, max_model_len=32)
    steps = steps_for(limits, *([[TEXT[:13], [last] * 9]] for last in (3, 4, 5)))
    assert cached_tokens(steps) == [0, 0, 12]


def test_a_long_prompt_saves_states_along_the_way():
    limits = replace(LIMITS, cache_groups=HYBRID, num_kv_pages=2500, max_num_batched_tokens=5000)
    assert limits.cache_sizes.num_pages(RECURRENT) == 5
    assert cached_tokens(steps_for(limits, [[TEXT * 90]], [[TEXT * 85, [1]]])) == [0, 8192]
