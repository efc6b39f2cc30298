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
from tests.support.checkpoints import BIDIRECTIONAL, BUILDERS, CLASSIFIERS, MODALITIES, ONE_IMAGE, SIBLINGS
from tests.support.fixtures import SMALL, few_quick_graphs
from tpu_mm import LLM, SamplingParams
from tpu_mm.cli.check import BOUNDS
from tpu_mm.inputs.chat import Chat
from tpu_mm.kernels import flash_attention, paged_attention
from tpu_mm.kernels.portable_attention import ragged_paged_attention
from tpu_mm.models.checkpoint import Checkpoint
from tpu_mm.models.encoders.encoder import SEGMENT_IDS
from tpu_mm.models.registry import FAMILIES
from tpu_mm.records.request import TEXT
from tpu_mm.runner.shapes import TPU
from tpu_mm.scheduling.buckets import fitting
from tpu_mm.scheduling.limits import POOL_PAGE, pages_for

FEW_GRAPHS = SMALL | {"max_num_batched_tokens": 16, "max_num_seqs": 4}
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


def of_any_size(modality, random):
    size = tuple(random.integers(20, 400, 2))
    if modality == "video":
        return film("cat", random.integers(1, 4), size)
    return photo("cat", size) if modality == "image" else sound(random.uniform(0.001, 4.5))


def alike(modality):
    """Two of one size."""
    if modality == "audio":
        return sound(1), sound(1, start=1)
    return [photo(name, (80, 80)) if modality == "image" else film(name, 2, (80, 80)) for name in ("cat", "coffee")]


def conversations(family):
    family = family.partition("-")[0]
    texts = ["Hi", "What is the weather like there at this time of the year, in the hills?", "Ünïcödé 猫"]
    if family not in MULTIMODAL:
        return [[{"role": "user", "content": text}] for text in [*texts, texts[1] * 2]]
    large, middling, small = samples(MODALITIES[family][0])
    several = chat("First ", middling, *([] if family in ONE_IMAGE else [" then ", small, middling]), "Compare.")
    chats = [chat(texts[1]), chat(large, texts[1]), several, chat(small, texts[2]), chat(large, texts[0])]
    if "video" in MODALITIES[family]:
        long, tall, short = samples("video")
        chats += [chat(long, texts[0]), chat("See ", tall, "Go")]
        short = film("rocket", 4, (60, 40), fps=30) if family.startswith(("Llava", "InternVL")) else short  # it stacks
        # transformers takes no image beside a video for these two.
        chats += [chat(short, small, " and ", tall, "?")] * (family not in ("SmolVLM2", "Molmo2"))
    return chats


def least_step(llm, chats):
    """7 tokens, unless a span needs more."""
    prompts = [llm._engine.prompts.prepare(Chat(each)) for each in chats]
    return max([7, *(end - start for prompt in prompts for start, end in prompt.unsplittable)])


def least_pool(llm, chats):
    """In pages: what the largest item needs, or all the items of a prompt if a span may hold them."""
    together = sum if llm._engine.setup.model.longest_span else max
    prompts = [llm._engine.prompts.prepare(Chat(each)) for each in chats]
    return max(together([0, *(pages_for(p.item.rows, POOL_PAGE) for p in prompt.placeholders)]) for prompt in prompts)


def alone(llm, chats, params):
    with limited(llm, prefix_caching=False):
        return [llm.chat(each, params)[0] for each in chats]


@every_family
def test_matches_transformers(family, llm_of, transformers_of):
    reference, chats = transformers_of(family), conversations(family)
    for output, messages in zip(llm_of(family).chat(chats, greedy(12)), chats, strict=True):
        reference.assert_matches(output, reference.inputs(messages))


def test_every_architecture_has_a_checkpoint_here(checkpoint_of):
    found = [Checkpoint(str(checkpoint_of(family))) for family in BUILDERS | CLASSIFIERS]
    covered = {(each.family, each.reader.fields["architectures"][0]) for each in found}
    assert covered == {(family, architecture) for family in FAMILIES for architecture in family.architectures}


@pytest.mark.slow
@pytest.mark.parametrize("family", ["Idefics3", "Glm4v", "Qwen2Audio"])
def test_matches_transformers_over_three_devices(family, checkpoint_of, transformers_of):
    """Three divides neither the towers' heads, nor an MLP's width, nor the vocabulary. The next test has four."""
    with few_quick_graphs():
        llm = LLM(checkpoint_of(family), **FEW_GRAPHS, tensor_parallel_size=3)
    reference, chats = transformers_of(family), conversations(family)
    for output, messages in zip(llm.chat(chats, greedy(12)), chats, strict=True):
        reference.assert_matches(output, reference.inputs(messages))


@pytest.mark.parametrize(
    ("family", "dtype", "ways"),
    [(family, "float32", 4) for family in BUILDERS | SIBLINGS]
    + [(family, "bfloat16", 1) for family in ("Llava", "Qwen3VL", "Ultravox", "Gemma3")],
)
def test_matches_transformers_in_the_tpu_layout(family, dtype, ways, checkpoint_of, transformers_of, monkeypatch):
    layouts = set()

    def kernel(q, pages, *layout, num_kv_pages_per_block, num_queries_per_block, **options):
        static_validate_inputs(q, pages, *layout, num_kv_pages_per_block=num_kv_pages_per_block, **options)
        get_min_heads_per_blk(q.shape[1], pages.shape[2], q.dtype, pages.dtype)  # raises for heads it cannot tile
        layouts.add((q.shape[1:], pages.shape[2:]))
        return ragged_paged_attention(q, pages, *layout, **options)

    def our_kernel(q, pages, *layout, num_kv_pages_per_block, ahead, **options):
        """It has tests of its own, in Pallas's interpreter."""
        pages = pages.reshape(*pages.shape[:2], -1, q.shape[-1])
        layouts.add((q.shape[1:], pages.shape[2:]))
        return ragged_paged_attention(q, pages, *layout, ahead[1], **options)

    def tower_kernel(*operands, block_sizes, **options):
        assert operands[0].shape[2] % block_sizes.block_q == 0
        return mha_reference_no_custom_vjp(*(x.astype("float32") for x in operands), **options).astype(dtype)

    monkeypatch.setattr(paged_attention, "pallas_attention", kernel)
    monkeypatch.setattr(paged_attention, "row_attention", our_kernel)
    monkeypatch.setattr(flash_attention, "pallas_attention", tower_kernel)
    monkeypatch.setattr(
        "tpu_mm.engine.setup.attached", lambda _: Target("v5e", tuple(jax.devices()[:ways]), CHIPS["v5e"])
    )
    monkeypatch.setattr("precompile.bundle.Bundle.read", lambda *_: None)  # so that the kernel above is traced
    monkeypatch.setattr("tpu_mm.runner.shapes.TPU", replace(TPU, encoder_batch_rows=8))  # two tile buckets at most
    step = {"max_num_batched_tokens": 128} if family.startswith(BIDIRECTIONAL) else {}
    with few_quick_graphs(), monkeypatch.context() as patch:
        patch.setattr("tpu_mm.runner.sizing.ladder", lambda _, largest, gap=0: (largest,))
        llm = LLM(checkpoint_of(family), **FEW_GRAPHS | step, dtype=dtype, enable_mm_embeds=False)
    # 3 KV heads, each with 2 queries, become 4. Without groups, 6 become 8.
    grouped = llm._engine.setup.model.decoder.heads.kv == 3
    assert layouts == {((8 // ways, 128), ((8 if grouped else 16) // ways, 128))}

    reference, chats = transformers_of(family), conversations(family)
    for output, messages in zip(
        llm.chat(chats, greedy(12 if dtype == "float32" else 1, logprobs=5)), chats, strict=True
    ):
        if dtype == "float32":
            reference.assert_matches(output, reference.inputs(messages))
        else:  # a near tie may go either way, so only the first token's logprobs compare
            (ours,), (theirs,) = output.outputs[0].logprobs, reference.greedy(reference.inputs(messages), 1)[1]
            differences = np.abs([each.logprob - theirs[token] for token, each in ours.items()])
            assert differences.max() <= BOUNDS[dtype][0] and differences.mean() <= BOUNDS[dtype][1]


@every_family
def test_batched_equals_alone(family, llm_of):
    llm, chats = llm_of(family), conversations(family)
    with limited(llm) as plans:
        batched = llm.chat(chats, [greedy(4 + 3 * n) for n in range(len(chats))])
    assert max(len(plan.slots) for plan in plans) >= len(chats) - 1
    assert_same(batched, [alone(llm, [each], greedy(4 + 3 * n))[0] for n, each in enumerate(chats)])


@every_family
def test_chunked_equals_whole(family, llm_of):
    llm, chats = llm_of(family), conversations(family)
    with limited(llm, chunk_prompts=False, prefix_caching=False) as plans:
        whole = llm.chat(chats, greedy())
    assert sorted(n for plan in plans for n in plan.counts if n > 1) == sorted(len(o.prompt_token_ids) for o in whole)
    with limited(llm, step_tokens=(step := least_step(llm, chats)), step_rows=1) as plans:
        assert_same(llm.chat(chats, greedy()), whole)
    assert max(sum(plan.counts) for plan in plans) == step
    for first, *early in (plan.encodes for plan in plans if plan.encodes):  # they may only fill the first's padding
        bucket = fitting(llm._engine.setup.shapes.encoder_buckets[first.encoder], first.piece.rows)
        assert sum(each.piece.rows for each in early) <= bucket - first.piece.rows
        assert all(each.batch == first.batch for each in early)
    if family in MULTIMODAL and family not in BIDIRECTIONAL:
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
    if family not in BIDIRECTIONAL:  # test_spans.py has theirs
        assert [o.num_cached_tokens for o in cached] == [(len(o.prompt_token_ids) - 1) // 16 * 16 for o in cached]
    assert not any(output.num_cached_tokens for output in uncached)


@every_family
@pytest.mark.parametrize("caching", [True, False])
def test_preempted_equals_not(family, caching, llm_of):
    """With seeded draws and penalties, which must survive too."""
    llm, chats = llm_of(family), conversations(family)
    params = greedy(40, temperature=0.8, seed=5, repetition_penalty=1.3, frequency_penalty=0.5)
    expected = llm.chat(chats, params)
    pages = max(len(output.prompt_token_ids) + 40 for output in expected) // 16 + 1
    with limited(llm, kv_pages=pages, pool_pages=max(least_pool(llm, chats), 5), prefix_caching=caching):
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
        kinds = MODALITIES[family]
        media = [[of_any_size(kinds[n % len(kinds)], random)] if kinds else [] for n in range(count)]
        chats = [chat(*each, "a" * random.integers(1, 50)) for each in media]
        outputs = llm.chat(chats, [SamplingParams(**options[n % 5]) for n in range(count)])
        assert all(output.finished for output in outputs)
    assert compiles == []
    jax.jit(lambda x: x + 1)(1)
    assert len(compiles) == 1, "the listener would have heard a compile"


@each_modality
def test_other_media_changes_the_logprobs(family, modality, llm_of):
    first, second = llm_of(family).chat([chat(each, "Hi") for each in alike(modality)], greedy(1, logprobs=20))
    assert first.prompt_token_ids == second.prompt_token_ids
    ours, theirs = (output.outputs[0].logprobs[0] for output in (first, second))
    assert max(abs(ours[token].logprob - theirs[token].logprob) for token in ours.keys() & theirs.keys()) > 0.01


@each_modality
def test_a_pool_for_one_item_serves_a_prompt_with_several(family, modality, llm_of):
    llm, (first, second) = llm_of(family), alike(modality)
    messages = chat(first, second, *[first] * (not family.startswith("LlavaNext")), "Hi")  # as many as fit the context
    if (family, modality) == ("SmolVLM2", "video"):
        messages = chat(photo("cat", (20, 9)), first)
    if llm._engine.setup.model.encoders[modality].most_items:
        with pytest.raises(ValueError, match=f"the prompt has 3 {modality}s, and this model takes 1"):
            llm.chat(messages, greedy())
        return
    expected = llm.chat(messages, greedy())
    with limited(llm, pool_pages=least_pool(llm, [messages])):
        assert_same(llm.chat(messages, greedy()), expected)


@each_modality
def test_every_form_of_prompt_gives_transformers_answer(family, modality, llm_of, transformers_of):
    """Text, its token ids, and the ids after the processor has expanded them."""
    llm, reference, media = llm_of(family), transformers_of(family), samples(modality)[1]
    text = llm.chat(chat("Look ", media, "\nWhat is it?"), greedy(1))[0].prompt
    inputs = reference.from_text(text, **{modality: [media[0] if modality == "audio" else media]})
    given = {"multi_modal_data": {modality: media}}
    forms = llm.get_tokenizer().encode(text), inputs["input_ids"][0].tolist()
    outputs = llm.generate([{"prompt": text} | given, *({"prompt_token_ids": ids} | given for ids in forms)], greedy())
    reference.assert_matches(outputs[0], inputs)
    assert_same(outputs, outputs[:1] * 3)
    assert [output.prompt for output in outputs] == [text, None, None]


@pytest.mark.parametrize("family", [family for family in MULTIMODAL if family not in ("Ultravox", "Molmo2")])
def test_placeholder_without_media_is_an_ordinary_token(family, llm_of, transformers_of):
    """Both typed and generated, beside a request that has media. Ultravox and Molmo cannot write theirs."""
    llm, reference, modality = llm_of(family), transformers_of(family), MODALITIES[family][0]
    token, media = str(getattr(reference.processor, f"{modality}_token")), samples(modality)[1]
    token_id, text = llm.get_tokenizer().convert_tokens_to_ids(token), token * (family not in ONE_IMAGE) + " b"
    prompts = [f"a {token} b {token}", {"prompt": text, "multi_modal_data": {modality: media}}]
    typed, generated = llm.generate(prompts, [greedy(), greedy(4, logit_bias={token_id: 100})])

    assert typed.prompt_token_ids.count(token_id) == 2
    reference.assert_matches(typed, {"input_ids": torch.tensor([typed.prompt_token_ids])})
    inputs = reference.from_text(text, **{modality: [media[0] if modality == "audio" else media]})
    tokens, logprobs = reference.greedy(inputs, 4, sequence_bias={(token_id,): 100.0})
    assert generated.outputs[0].token_ids == tokens == [token_id] * 4
    np.testing.assert_allclose(chosen_logprobs(generated), logprobs[:, token_id], atol=1e-3)


@each_modality
def test_placeholder_typed_in_a_chat_stays_text(family, modality, llm_of):
    llm, media = llm_of(family), samples(modality)[2]
    token, tokenizer = str(getattr(llm._engine.setup.checkpoint.processor, f"{modality}_token")), llm.get_tokenizer()
    if family == "Fuyu":  # its placeholder is an ordinary piece, which no mark keeps apart
        with pytest.raises(ValueError, match=r"the text beside an image may not have \|SPEAKER\|"):
            llm.chat(chat(media, f"is {token} a tag?"))
        return
    chats = [chat(media, "x"), chat(media, f"is {token} a tag?"), chat(media, token[:3], token[3:])]
    plain, typed, split = (output.prompt_token_ids for output in llm.chat(chats, greedy(1)))
    special = [[each for each in ids if each in tokenizer.added_tokens_decoder] for ids in (plain, typed, split)]
    assert special[0] == special[1] == special[2]
    assert f"is {token} a tag?" in tokenizer.decode(typed, skip_special_tokens=True)


@every_family
def test_follows_the_contract(family, llm_of):
    setup = llm_of(family)._engine.setup
    model = setup.model
    assert all(parameter.is_meta for parameter in model.parameters())
    forward = list(inspect.signature(model.forward).parameters)
    assert forward[:2] == ["input_ids", "positions"]
    assert {"inputs_embeds", "is_multimodal", "multimodal_embeddings"} <= set(forward)
    assert (model.positions(5, []) - (family == "PaliGemma")).tolist() == [[0, 1, 2, 3, 4]] * model.position_axes
    assert tuple(model.encoders) == MODALITIES[family]
    for modality, encoder in model.encoders.items():
        (item,) = setup.media.items({modality: samples(modality)[:1]})
        taken = sorted(item.gather[item.gather != TEXT])
        if encoder.spare_rows is None:
            assert 0 <= taken[0] < taken[-1] < item.rows
        else:
            assert taken in [list(range(item.rows - n)) for n in {0, encoder.spare_rows}]
        for piece in item.pieces:
            declared = {name: shape for name, shape in encoder.shapes(piece.rows).items() if name != SEGMENT_IDS}
            assert {name: (array.shape, array.dtype.name) for name, array in piece.kwargs.items()} == declared


@multimodal
def test_merge_reads_the_mask_and_not_the_ids(family, llm_of):
    model = llm_of(family)._engine.setup.blueprint.build()
    for table in filter(None, [model.decoder.embed_tokens, model.decoder.extra_tokens]):
        table.weight = torch.nn.Parameter(torch.randn(table.weight.shape))
    placeholder = min(model.encoders[MODALITIES[family][0]].token_id, model.decoder.table_rows - 1)
    ids, rows, mask = torch.tensor([placeholder, 0, 5]), torch.randn(3, model.row_width), torch.tensor([0, 1, 0]).bool()
    expected = model.get_input_embeddings(ids)
    assert len(expected.unique(dim=0)) == 3
    expected[1] = rows[1, : model.decoder.width] + expected[1] * (family == "Molmo2")

    assert torch.equal(model.get_input_embeddings(ids, rows, is_multimodal=mask), expected)
    outside = torch.tensor([placeholder, 10**6, 5])
    merged = model.get_input_embeddings(outside, rows, is_multimodal=mask, do_language_embed_multimodal=False)
    assert torch.equal(merged, expected)
