"""Which replica gets a prompt."""

from collections import Counter
from dataclasses import replace

import pytest

from tests.scheduling.test_scheduler import item, request
from tpu_mm.engine.router import Router
from tpu_mm.scheduling.limits import SchedulerLimits

LIMITS = SchedulerLimits(
    max_num_seqs=128,
    max_num_batched_tokens=256,
    max_num_encoder_embeds=256,
    page_size=4,
    num_kv_pages=1000,
    num_encoder_pages=8,
)


def text(name, length=40):
    return [1000 * name + position for position in range(length)]


def prompt(*parts):
    return request("", parts, max_tokens=1).prompt


def answered(router, *prompts):
    """Each one ends before the next comes."""
    indices = []
    for each in prompts:
        indices.append(router.route(each, num_answers=1))
        router.finish_answer(indices[-1])
    return indices


def test_new_prompts_take_turns_though_they_share_a_template():
    prompts = [prompt(text(0, 4), text(name, 60)) for name in range(1, 7)]
    assert answered(Router(3, LIMITS), *prompts) == [0, 1, 2, 0, 1, 2]


def test_a_new_prompt_goes_to_the_fewest_open_answers():
    router = Router(2, LIMITS)
    assert router.route(prompt(text(0)), num_answers=4) == 0
    assert [router.route(prompt(text(name)), num_answers=1) for name in (1, 2, 3)] == [1, 1, 1]
    router.finish_answer(0)
    router.finish_answer(0)
    assert router.route(prompt(text(4)), num_answers=1) == 0


def test_a_chats_next_turn_goes_where_its_prefix_is():
    chats = [prompt(text(name)) for name in range(3)]
    next_turns = [prompt(text(name), text(9)) for name in (2, 2, 1, 0)]
    assert answered(Router(3, LIMITS), *chats, *next_turns) == [0, 1, 2, 2, 2, 1, 0]


def test_an_image_goes_where_it_was_encoded_whatever_comes_before_it():
    cat, dog = item("cat", 32), item("dog", 32)
    prompts = [prompt(text(name, 5), image) for name, image in enumerate([cat, dog, dog, cat, cat])]
    assert answered(Router(2, LIMITS), *prompts) == [0, 1, 1, 0, 0]


def test_the_same_tokens_are_no_prefix_with_another_image_or_key_or_with_no_prefix_cache():
    with_cat, with_dog = prompt(item("cat", 32), text(0)), prompt(item("dog", 32), text(0))
    assert with_cat.token_ids == with_dog.token_ids
    assert answered(Router(2, LIMITS), with_cat, with_dog) == [0, 1]
    plain = prompt(text(0))
    assert answered(Router(2, LIMITS), plain, replace(plain, cache_salt="another")) == [0, 1]
    assert answered(Router(2, replace(LIMITS, prefix_caching=False)), plain, plain) == [0, 1]


@pytest.mark.parametrize(("others_load", "num_kept"), [(0, 5), (40, 15)])
def test_a_far_busier_replica_loses_its_prompt(others_load, num_kept):
    router = Router(2, LIMITS)
    for name in (1, 2):
        router.route(prompt(text(name)), num_answers=others_load)
    assert [router.route(prompt(text(0)), num_answers=1) for _ in range(num_kept + 1)] == [0] * num_kept + [1]


def test_a_replica_with_no_free_slot_loses_its_prompt():
    router = Router(2, replace(LIMITS, max_num_seqs=2))
    assert [router.route(prompt(text(0)), num_answers=1) for _ in range(3)] == [0, 0, 1]


def test_a_system_prompt_that_all_share_spreads_over_every_replica():
    router = Router(8, LIMITS)
    loads = Counter(router.route(prompt(text(0, 200), text(name, 8)), num_answers=1) for name in range(1, 81))
    assert loads == dict.fromkeys(range(8), 10)


@pytest.mark.parametrize("make", [lambda name: text(name, 64), lambda name: item(str(name), 64)], ids=["text", "image"])
def test_what_a_replica_has_had_to_evict_is_forgotten(make):
    limits = replace(LIMITS, num_kv_pages=32)  # both caches hold two of these prompts
    assert answered(Router(2, limits), *(prompt(make(name)) for name in (0, 1, 2, 0))) == [0, 1, 0, 0]
    assert answered(Router(2, limits), *(prompt(make(name)) for name in (0, 1, 2, 3, 4, 0))) == [0, 1, 0, 1, 0, 1]
