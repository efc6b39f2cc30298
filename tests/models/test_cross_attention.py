"""Llama 3.2 Vision: what each token sees of the images, and the cache group that holds their keys and values."""

import pytest
import torch

from scripts.plan_families import CONFIGS
from tests.support.asking import assert_same, chat, greedy, limited, photo
from tests.support.conversations import conversations
from tests.support.fixtures import SMALL, few_quick_graphs
from tests.support.shallow import planned_for
from tpu_mm import LLM
from tpu_mm.distributed.serialization import decode_message, encode_message
from tpu_mm.engine.router import Router
from tpu_mm.inputs.chat import Chat
from tpu_mm.runner.memory_plan import cache_shares, plan_memory

PUBLISHED = CONFIGS / "llama-3.2-11b-vision"
FEW_GRAPHS = SMALL | {"max_num_batched_tokens": 16, "max_num_seqs": 4}
BY_TILES = {
    1: photo("rocket", (60, 40)),
    2: photo("cat", (130, 60)),
    3: photo("coffee", (60, 200)),
    4: photo("astronaut", (140, 140)),
}
PREAMBLE = "Here is a preamble that fills more than two pages. "


def with_images(text, *images):
    return {"prompt": text, "multi_modal_data": {"image": list(images)}}


def num_encoded(steps):
    return sum(len(step.encoder_inputs) for step in steps)


@pytest.mark.parametrize(
    ("text", "tile_counts"),
    [
        ("<|image|><|image|>One run, before a BOS that the processor adds", [2, 1]),
        ("<|image|><|begin_of_text|>As the base model is asked", [3]),
        ("A <|image|> then a run <|image|><|image|> and last <|image|>", [4, 1, 3, 2]),
    ],
)
def test_a_token_sees_the_real_tiles_of_the_latest_run_of_images(text, tile_counts, llm_of, transformers_of):
    reference = transformers_of("Mllama")
    images = [BY_TILES[count] for count in tile_counts]
    inputs = reference.from_text(text, images)
    assert inputs["aspect_ratio_mask"].sum(-1).tolist() == [tile_counts]
    (output,) = llm_of("Mllama").generate(with_images(text, *images), greedy())
    reference.assert_matches(output, inputs)


def test_text_beside_images_skips_their_layers_and_gets_the_processors_bos(llm_of, transformers_of):
    llm, reference = llm_of("Mllama"), transformers_of("Mllama")
    text = "A typed <|image|> is a token past the head"  # which transformers' processor refuses
    with limited(llm) as steps:
        _, plain, typed = llm.generate([with_images("<|image|>Hi", BY_TILES[1]), "Hi", text], greedy())
    assert len(steps[-1].slots) == 3
    assert plain.prompt_token_ids[:2] == [llm.get_tokenizer().bos_token_id] * 2
    reference.assert_matches(plain, reference.from_text("Hi"))
    assert llm.get_tokenizer().convert_tokens_to_ids("<|image|>") in typed.prompt_token_ids
    reference.assert_matches(typed, {"input_ids": torch.tensor([typed.prompt_token_ids])})


def test_text_before_an_image_is_a_prefix_only_for_the_same_images(llm_of, transformers_of):
    llm, reference = llm_of("Mllama"), transformers_of("Mllama")
    rounds = [(), (BY_TILES[1],), (BY_TILES[2],), (BY_TILES[2], " and ", BY_TILES[1]), (BY_TILES[2], "Why?")]
    num_cached = []
    for parts in rounds:
        messages = chat(PREAMBLE, *parts)
        (output,) = llm.chat(messages, greedy(2))
        reference.assert_matches(output, reference.inputs(messages))
        num_cached.append(output.num_cached_tokens)
    assert num_cached[:-1] == [0] * 4 and num_cached[-1] >= 32


def test_answers_and_a_second_question_share_one_encoding(llm_of):
    llm = llm_of("Mllama")
    second = chat(BY_TILES[3], "And its colour?")
    expected = llm.chat(second, greedy())
    with limited(llm, num_encoder_pages=1) as steps:
        llm.chat(chat(BY_TILES[3], "What is it?"), greedy(n=3, temperature=1))
        assert_same(llm.chat(second, greedy()), expected)
    assert max(len(step.slots) for step in steps) == 3 and num_encoded(steps) == 1


def test_preempted_equals_not_with_fewer_pages_than_images(llm_of):
    llm = llm_of("Mllama")
    chats = [chat(image, "Hi") for image in BY_TILES.values()]
    params = [greedy(tokens) for tokens in (50, 50, 4, 4)]
    expected = llm.chat(chats, params)
    with limited(llm, num_kv_pages=5, num_encoder_pages=2):
        assert_same(llm.chat(chats, params), expected)
        assert llm._engine.core.scheduler.num_preemptions > 0


def test_steps_run_on_another_host_and_a_decode_names_no_item(llm_of):
    llm = llm_of("Mllama")
    messages = chat(PREAMBLE, BY_TILES[2], " and ", BY_TILES[4], "Compare.")
    with limited(llm) as steps:
        expected = llm.chat(messages, greedy(4))
    sent = [[bytes(frame) for frame in encode_message(step)] for step in steps]
    assert sum(map(len, sent[-1])) < 100

    runner = llm._engine.core.executor
    runner.reset()
    results = [runner.execute_model(decode_message(frames)).result() for frames in sent]
    assert [int(result.token[0]) for result in results if result] == expected[0].outputs[0].token_ids


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        (with_images("<|image|>" * 9, *[BY_TILES[1]] * 9), "has 9 images.* holds 8; raise --encoder-cache-size to 612"),
        (with_images("<|image|>", torch.zeros(68, 96)), "reads images by cross-attention takes none"),
        (with_images("<|image|>", BY_TILES[1]) | {"mm_processor_kwargs": {"max_image_tiles": 2}}, "must be 4"),
    ],
)
def test_what_the_model_cannot_take_is_refused(prompt, message, llm_of):
    with pytest.raises(ValueError, match=message):
        llm_of("Mllama").generate(prompt)


def test_a_second_question_goes_to_the_replica_that_has_the_image(llm_of):
    engine = llm_of("Mllama")._engine
    router = Router(2, engine.engine_config.limits)
    chats = [chat(BY_TILES[1], PREAMBLE), chat(BY_TILES[2], PREAMBLE), chat(BY_TILES[2], "Why?")]
    assert [router.route(engine.preprocessor.prepare(Chat(messages)), 1) for messages in chats] == [0, 1, 1]


@pytest.mark.parametrize("options", [{}, {"limit_mm_per_prompt": {"image": 999}}], ids=["default", "a high limit"])
def test_the_groups_fill_together(options):
    engine_config = planned_for("v5e-4", PUBLISHED, **options)
    own, cross = cache_shares(engine_config.shapes, 4)
    assert (own.layers, cross.group, cross.layers) == (32, "cross-attention", 8)
    assert cross.bytes_per_request == pytest.approx(8 * 4 * 1601 * 2 * 8 * 128 * 2 / 4, rel=0.05)
    assert 0 <= cross.pages - own.bytes / own.bytes_per_request < 1
    plan = plan_memory(engine_config.model, engine_config.layout, engine_config.shapes)
    assert plan.kv_pages == own.bytes + cross.bytes and plan.embedding_pool == 0
    assert 0.89 < plan.resident / engine_config.target.chip.memory <= 0.9


def test_an_engine_that_takes_no_images_holds_nothing_for_their_layers():
    engine_config = planned_for("v5e-4", PUBLISHED, limit_mm_per_prompt={"image": 0})
    assert [share.group for share in cache_shares(engine_config.shapes, 4)] == ["full attention"]
    assert not any(name.startswith("decoder.layers.3.") for name in engine_config.layout.tensors)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"tensor_parallel_size": 2},
        {"tensor_parallel_size": 2, "kernels": "interpret"},
        {"limit_mm_per_prompt": {"image": 0}},
    ],
    ids=["two devices", "interpreted", "no images"],
)
def test_other_engines_match_transformers(options, checkpoint_of, transformers_of):
    with few_quick_graphs():
        llm = LLM(checkpoint_of("Mllama"), **FEW_GRAPHS, **options)
    reference = transformers_of("Mllama")
    chats = conversations("Mllama")[: 1 if "limit_mm_per_prompt" in options else 3]
    for output, messages in zip(llm.chat(chats, greedy(3)), chats, strict=True):
        reference.assert_matches(output, reference.inputs(messages))
