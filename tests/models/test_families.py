"""One suite over every registered family."""

import inspect
from dataclasses import replace

import jax
import numpy as np
import pytest
import torch
from jax.experimental.pallas.ops.tpu.flash_attention import mha_reference_no_custom_vjp
from jax.experimental.pallas.ops.tpu.ragged_paged_attention.kernel import get_min_heads_per_blk, static_validate_inputs

from precompile.accelerators import CHIPS
from precompile.target import Target
from tests.support.asking import assert_same, chat, chosen_logprobs, film, greedy, limited, photo, sound
from tests.support.checkpoints import BUILDERS, MODALITIES
from tests.support.fixtures import SMALL
from tpu_mm import LLM, SamplingParams
from tpu_mm.cli.check import BOUNDS, compare
from tpu_mm.cli.peers import reference_for
from tpu_mm.kernels import flash_attention, paged_attention
from tpu_mm.kernels.portable_attention import ragged_paged_attention
from tpu_mm.models.encoders.encoder import SEGMENT_IDS
from tpu_mm.models.registry import FAMILIES
from tpu_mm.records.request import TEXT

MULTIMODAL = [family for family in BUILDERS if MODALITIES[family]]
every_family = pytest.mark.parametrize("family", BUILDERS)
multimodal = pytest.mark.parametrize("family", MULTIMODAL)
each_modality = pytest.mark.parametrize(("family", "modality"), [(f, m) for f in BUILDERS for m in MODALITIES[f]])


def samples(modality):
    """A large, a middling and a small one. Two videos have an odd count of frames, and one clip is over a window."""
    if modality == "image":
        return photo("cat"), photo("coffee", (90, 200)), photo("rocket", (60, 40))
    if modality == "video":
        return film("cat", 3, (140, 90)), film("coffee", 4, (56, 90), fps=0.7), film("rocket", 2, (60, 40), fps=30)
    return sound(2.53), sound(1.01, start=0.5), sound(0.25, start=1)


def conversations(family):
    texts = ["Hi", "What is the weather like there at this time of the year, in the hills?", "Ünïcödé 猫"]
    if family not in MULTIMODAL:
        return [[{"role": "user", "content": text}] for text in [*texts, texts[1] * 2]]
    large, middling, small = samples(MODALITIES[family][0])
    several = chat("First ", middling, " then ", small, middling, "Compare.")
    chats = [chat(texts[1]), chat(large, texts[1]), several, chat(small, texts[2]), chat(large, texts[0])]
    if "video" in MODALITIES[family]:
        long, tall, short = samples("video")
        chats += [chat(long, texts[0]), chat("See ", tall, "Go")]
        # SmolVLM2's words for a video fill half the context, and its reference takes no image beside one.
        chats += [chat(short, small, " and ", tall, "?")] * (family != "SmolVLM2")
    return chats


def alone(llm, chats, params):
    with limited(llm, prefix_caching=False):
        return [llm.chat(each, params)[0] for each in chats]


@every_family
def test_matches_transformers(family, llm_of, transformers_of):
    reference, chats = transformers_of(family), conversations(family)
    for output, messages in zip(llm_of(family).chat(chats, greedy(12)), chats, strict=True):
        reference.assert_matches(output, reference.inputs(messages))


@pytest.mark.slow
@multimodal
def test_matches_transformers_over_three_devices(family, checkpoint_of, transformers_of):
    """Three divides neither the towers' heads, nor an MLP's width, nor the vocabulary. The next test has four."""
    llm = LLM(checkpoint_of(family), **SMALL | {"max_num_batched_tokens": 4, "max_num_seqs": 4}, tensor_parallel_size=3)
    reference, chats = transformers_of(family), conversations(family)
    for output, messages in zip(llm.chat(chats, greedy(12)), chats, strict=True):
        reference.assert_matches(output, reference.inputs(messages))


@pytest.mark.parametrize(
    ("family", "dtype", "ways", "heads"),
    [(family.__name__, "float32", 4, ((2, 128), (2, 128))) for family in FAMILIES]
    + [(family, "bfloat16", 1, ((8, 128), (8, 128))) for family in MULTIMODAL],
)
def test_matches_transformers_in_the_tpu_layout(family, dtype, ways, heads, checkpoint_of, monkeypatch):
    layouts = set()

    def kernel(q, pages, *layout, num_kv_pages_per_block, num_queries_per_block, **options):
        static_validate_inputs(q, pages, *layout, num_kv_pages_per_block=num_kv_pages_per_block, **options)
        get_min_heads_per_blk(q.shape[1], pages.shape[2], q.dtype, pages.dtype)  # raises for heads it cannot tile
        layouts.add((q.shape[1:], pages.shape[2:]))
        return ragged_paged_attention(q, pages, *layout, **options)

    def tower_kernel(*operands, block_sizes, **options):
        assert operands[0].shape[2] % block_sizes.block_q == 0
        return mha_reference_no_custom_vjp(*(x.astype("float32") for x in operands), **options).astype(dtype)

    monkeypatch.setattr(paged_attention, "pallas_attention", kernel)
    monkeypatch.setattr(flash_attention, "pallas_attention", tower_kernel)
    monkeypatch.setattr(
        "tpu_mm.engine.setup.attached", lambda _: Target("v5e", tuple(jax.devices()[:ways]), CHIPS["v5e"])
    )
    monkeypatch.setattr("precompile.bundle.Bundle.read", lambda *_: None)  # so that the kernel above is traced
    llm = LLM(checkpoint_of(family), **SMALL | {"max_num_batched_tokens": 16, "max_num_seqs": 4, "dtype": dtype})
    assert layouts == {heads}

    questions = [("Tell me the time in the hills.", [])]
    if family in MULTIMODAL:
        questions += [("What is this?", [photo("cat")]), ("And these?", [photo("rocket", (60, 40)), photo("coffee")])]
    reference = reference_for(llm._engine.setup)
    outputs = llm.chat([chat(*images, text) for text, images in questions], greedy(12))
    for output, question in zip(outputs, questions, strict=True):
        assert (result := compare(family, output, reference, question)).within(*BOUNDS[dtype]), result


@every_family
def test_batched_equals_alone(family, llm_of):
    llm, chats = llm_of(family), conversations(family)
    with limited(llm) as plans:
        batched = llm.chat(chats, [greedy(4 + 3 * n) for n in range(len(chats))])
    assert max(len(plan.slots) for plan in plans) == len(chats)
    assert_same(batched, [alone(llm, [each], greedy(4 + 3 * n))[0] for n, each in enumerate(chats)])


@every_family
def test_chunked_equals_whole(family, llm_of):
    llm, chats = llm_of(family), conversations(family)
    with limited(llm, chunk_prompts=False, prefix_caching=False) as plans:
        whole = llm.chat(chats, greedy())
    assert sorted(n for plan in plans for n in plan.counts if n > 1) == sorted(len(o.prompt_token_ids) for o in whole)
    with limited(llm, step_tokens=7, step_rows=1) as plans:
        assert_same(llm.chat(chats, greedy()), whole)
    assert max(sum(plan.counts) for plan in plans) == 7
    assert all(len(plan.encodes) <= 1 for plan in plans)
    if family in MULTIMODAL:
        assert any(rows[0] != TEXT and rows[0] % 16 for plan in plans for _, rows in plan.embeds), (
            "none began in an item"
        )


@every_family
def test_cached_equals_uncached(family, llm_of):
    llm, chats = llm_of(family), conversations(family)
    uncached = alone(llm, chats, greedy())
    llm.chat(chats, greedy())
    with limited(llm):
        llm.chat(chats, greedy(2))
        cached = llm.chat(chats, greedy())
    assert_same(cached, uncached)
    assert [o.num_cached_tokens for o in cached] == [(len(o.prompt_token_ids) - 1) // 16 * 16 for o in cached]
    assert not any(output.num_cached_tokens for output in uncached)


@every_family
@pytest.mark.parametrize("caching", [True, False])
def test_preempted_equals_not(family, caching, llm_of):
    """With seeded draws and penalties, which must survive too."""
    llm, chats = llm_of(family), conversations(family)
    params = greedy(70, temperature=0.8, seed=5, repetition_penalty=1.3, frequency_penalty=0.5)
    expected = llm.chat(chats, params)
    pages = max(len(output.prompt_token_ids) + 70 for output in expected) // 16 + 1
    with limited(llm, kv_pages=pages, pool_pages=5, prefix_caching=caching):
        assert_same(llm.chat(chats, params), expected)
        assert llm._engine.scheduler.preemptions > 0


@every_family
def test_padding_changes_nothing(family, llm_of, monkeypatch):
    llm, chats = llm_of(family), conversations(family)
    expected, runner = alone(llm, chats, greedy()), llm._engine.runner
    largest = replace(
        runner.shapes,
        token_buckets=runner.shapes.token_buckets[-1:],
        request_buckets=runner.shapes.request_buckets[-1:],
        encoder_buckets={modality: buckets[-1:] for modality, buckets in runner.shapes.encoder_buckets.items()},
    )
    monkeypatch.setattr(runner, "shapes", largest)
    assert_same(alone(llm, chats, greedy()), expected)


@every_family
def test_nothing_compiles_after_warm_up(family, llm_of, compiles):
    llm, random = llm_of(family), np.random.default_rng(0)
    options = [
        {"temperature": 0},
        {"top_k": 5, "logprobs": 20},
        {"top_p": 0.5, "min_p": 0.1, "seed": 1, "n": 3},
        {"repetition_penalty": 1.2, "presence_penalty": 1, "frequency_penalty": -1, "logit_bias": {7: 5}},
        {"min_tokens": 3, "stop": ["e"], "stop_token_ids": [9], "allowed_token_ids": [8, 9, 10]},
    ]
    for count in (1, 2, 5, 11):
        images = [[photo("cat", tuple(random.integers(20, 400, 2)))] * (family in MULTIMODAL) for _ in range(count)]
        chats = [chat(*each, "a" * random.integers(1, 120)) for each in images]
        outputs = llm.chat(chats, [SamplingParams(**options[n % 5]) for n in range(count)])
        assert all(output.finished for output in outputs)
    assert compiles == []
    jax.jit(lambda x: x + 1)(1)
    assert len(compiles) == 1, "the listener would have heard a compile"


@multimodal
def test_another_image_changes_the_logprobs(family, llm_of):
    first, second = llm_of(family).chat([chat(photo(name, (99, 99)), "Hi") for name in ("cat", "coffee")], greedy(1))
    assert first.prompt_token_ids == second.prompt_token_ids
    assert abs(chosen_logprobs(first) - chosen_logprobs(second)).max() > 0.01


@multimodal
def test_a_pool_for_one_image_serves_a_prompt_with_several(family, llm_of):
    llm, messages = llm_of(family), chat(*(photo(name, (140, 140)) for name in ("cat", "coffee", "cat")), "Hi")
    expected = llm.chat(messages, greedy())
    with limited(llm, pool_pages=2):
        assert_same(llm.chat(messages, greedy()), expected)


@multimodal
def test_placeholder_without_media_is_an_ordinary_token(family, llm_of, transformers_of):
    """Both typed and generated, beside a request that has an image."""
    llm, reference = llm_of(family), transformers_of(family)
    token, token_id = reference.processor.image_token, reference.processor.image_token_id
    prompts = [f"a {token} b {token}", {"prompt": f"{token} b", "multi_modal_data": {"image": photo("cat")}}]
    typed, generated = llm.generate(prompts, [greedy(), greedy(4, logit_bias={token_id: 100})])

    assert typed.prompt_token_ids.count(token_id) == 2
    reference.assert_matches(typed, {"input_ids": torch.tensor([typed.prompt_token_ids])})
    inputs = reference.processor(text=[f"{token} b"], images=[photo("cat")], return_tensors="pt")
    tokens, logprobs = reference.greedy(inputs, 4, sequence_bias={(token_id,): 100.0})
    assert generated.outputs[0].token_ids == tokens == [token_id] * 4
    np.testing.assert_allclose(chosen_logprobs(generated), logprobs[:, token_id], atol=1e-3)


@multimodal
def test_placeholder_typed_in_a_chat_stays_text(family, llm_of, transformers_of):
    llm, processor = llm_of(family), transformers_of(family).processor
    token, image = processor.image_token, photo("rocket", (60, 40))
    chats = [chat(image, "x"), chat(image, f"is {token} a tag?"), chat(image, token[:3], token[3:]), chat(token)]
    plain, typed, split, bare = (output.prompt_token_ids for output in llm.chat(chats, greedy(1)))
    counts = [ids.count(processor.image_token_id) for ids in (typed, split, bare)]
    assert counts == [plain.count(processor.image_token_id)] * 2 + [0]
    assert f"is {token} a tag?" in processor.tokenizer.decode(typed, skip_special_tokens=True)


@every_family
def test_follows_the_contract(family, llm_of):
    setup = llm_of(family)._engine.setup
    model = setup.model
    assert all(parameter.is_meta for parameter in model.parameters())
    forward = list(inspect.signature(model.forward).parameters)
    assert forward[:2] == ["input_ids", "positions"]
    assert {"inputs_embeds", "is_multimodal", "multimodal_embeddings"} <= set(forward)
    assert model.positions(5, []).tolist() == [[0, 1, 2, 3, 4]] * model.position_axes
    assert bool(model.encoders) == (family in MULTIMODAL)
    if not model.encoders:
        return
    item, encoder = setup.images.make(photo("cat"), "a photo", {}), model.encoders["image"]
    assert item.gather[item.gather != TEXT].tolist() == list(range(item.rows))
    for piece in item.pieces:
        declared = {name: shape for name, shape in encoder.shapes(piece.rows).items() if name != SEGMENT_IDS}
        assert {name: (array.shape, array.dtype.name) for name, array in piece.kwargs.items()} == declared


@multimodal
def test_merge_reads_the_mask_and_not_the_ids(family, llm_of):
    model = llm_of(family)._engine.setup.blueprint.build()
    table = model.decoder.embed_tokens.weight = torch.nn.Parameter(
        torch.randn(model.decoder.vocab, model.decoder.width)
    )
    placeholder, rows = model.encoders["image"].token_id, torch.randn(3, model.row_width)
    mask, expected = torch.tensor([False, True, False]), torch.stack([table[placeholder], rows[1], table[5]])

    assert torch.equal(
        model.get_input_embeddings(torch.tensor([placeholder, 7, 5]), rows, is_multimodal=mask), expected
    )
    outside = torch.tensor([placeholder, 10**6, 5])
    merged = model.get_input_embeddings(outside, rows, is_multimodal=mask, do_language_embed_multimodal=False)
    assert torch.equal(merged, expected)
    assert torch.equal(model.get_input_embeddings(torch.tensor([placeholder])), table[[placeholder]])
