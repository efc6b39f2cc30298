"""One suite over every registered family."""

import inspect

import numpy as np
import pytest
import torch

from tests.support.asking import assert_same, chat, chosen_logprobs, greedy, limited, photo
from tests.support.checkpoints import BUILDERS, CLASSIFIERS, MODALITIES, ONE_IMAGE
from tests.support.checkpoints.embedding import EMBEDDERS
from tests.support.checkpoints.whisper import TRANSCRIBERS
from tests.support.conversations import MULTIMODAL, alike, conversations, min_encoder_pages, min_step_tokens, samples
from tpu_mm.loader.checkpoint import Checkpoint
from tpu_mm.models.encoder_inputs.base import SEGMENT_IDS
from tpu_mm.models.registry import FAMILIES
from tpu_mm.request import TEXT

pytestmark = pytest.mark.families
every_family = pytest.mark.parametrize("family", BUILDERS)
multimodal = pytest.mark.parametrize("family", MULTIMODAL)
each_modality = pytest.mark.parametrize(("family", "modality"), [(f, m) for f in BUILDERS for m in MODALITIES[f]])


@every_family
def test_matches_transformers(family, llm_of, transformers_of, compiles):
    """In a batch whose steps hold chunks of prompts beside other requests' decodes."""
    llm = llm_of(family)
    reference = transformers_of(family)
    chats = conversations(family)
    compiles.clear()
    with limited(llm, max_num_batched_tokens=max(min_step_tokens(llm, chats) + 2, 14)) as steps:
        outputs = llm.chat(chats, greedy(12))
    assert compiles == []
    assert any(min(step.num_scheduled_tokens) == 1 < max(step.num_scheduled_tokens) for step in steps if step.slots)
    for output, messages in zip(outputs, chats, strict=True):
        reference.assert_matches(output, reference.inputs(messages))


def test_every_architecture_has_a_checkpoint_here(checkpoint_of):
    found = [Checkpoint(str(checkpoint_of(family))) for family in BUILDERS | CLASSIFIERS | EMBEDDERS | TRANSCRIBERS]
    covered = {(checkpoint.family, checkpoint.hf_adapter.fields["architectures"][0]) for checkpoint in found}
    assert covered == {(family, architecture) for family in FAMILIES for architecture in family.architectures}


@each_modality
def test_other_media_changes_the_logprobs(family, modality, llm_of):
    first, second = llm_of(family).chat([chat(item, "Hi") for item in alike(modality)], greedy(1, logprobs=20))
    assert first.prompt_token_ids == second.prompt_token_ids
    ours, theirs = (output.outputs[0].logprobs[0] for output in (first, second))
    assert max(abs(ours[token].logprob - theirs[token].logprob) for token in ours.keys() & theirs.keys()) > 0.01


@each_modality
def test_an_encoder_cache_for_one_item_serves_a_prompt_with_several(family, modality, llm_of):
    llm = llm_of(family)
    first, second = alike(modality)
    items = [first, second] if family.startswith("LlavaNext") else [first, second, first]  # as many as fit the context
    messages = chat(*items, "Hi")
    if (family, modality) == ("SmolVLM2", "video"):
        messages = chat(photo("cat", (20, 9)), first)
    if llm._engine.engine_config.model.encoders[modality].max_items:
        with pytest.raises(ValueError, match=f"the prompt has 3 {modality}s, and this model takes 1"):
            llm.chat(messages, greedy())
        return
    expected = llm.chat(messages, greedy())
    with limited(llm, num_encoder_pages=min_encoder_pages(llm, [messages])):
        assert_same(llm.chat(messages, greedy()), expected)


@each_modality
def test_every_form_of_prompt_gives_transformers_answer(family, modality, llm_of, transformers_of):
    """Text, its token ids, and the ids after the processor has expanded them."""
    llm = llm_of(family)
    reference = transformers_of(family)
    media = samples(modality)[1]
    text = llm.chat(chat("Look ", media, "\nWhat is it?"), greedy(1))[0].prompt
    inputs = reference.from_text(text, **{modality: [media[0] if modality == "audio" else media]})
    given = {"multi_modal_data": {modality: media}}
    forms = llm.get_tokenizer().encode(text), inputs["input_ids"][0].tolist()
    outputs = llm.generate([{"prompt": text} | given, *({"prompt_token_ids": ids} | given for ids in forms)], greedy())
    reference.assert_matches(outputs[0], inputs)
    assert_same(outputs, outputs[:1] * 3)
    assert [output.prompt for output in outputs] == [text, None, None]


@pytest.mark.parametrize("family", [family for family in MULTIMODAL if family not in ("Ultravox", "Molmo2", "Mllama")])
def test_placeholder_without_media_is_an_ordinary_token(family, llm_of, transformers_of):
    """Both typed and generated, beside a request that has media. The three left out cannot write theirs."""
    llm = llm_of(family)
    reference = transformers_of(family)
    modality = MODALITIES[family][0]
    token = str(getattr(reference.processor, f"{modality}_token"))
    media = samples(modality)[1]
    token_id = llm.get_tokenizer().convert_tokens_to_ids(token)
    text = " b" if family in ONE_IMAGE else f"{token} b"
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
    llm = llm_of(family)
    media = samples(modality)[2]
    token = str(getattr(llm._engine.engine_config.checkpoint.processor, f"{modality}_token"))
    tokenizer = llm.get_tokenizer()
    if family == "Fuyu":  # its placeholder is an ordinary piece, which no mark keeps apart
        with pytest.raises(ValueError, match=r"the text beside an image may not have \|SPEAKER\|"):
            llm.chat(chat(media, f"is {token} a tag?"))
        return
    chats = [chat(media, "x"), chat(media, f"is {token} a tag?"), chat(media, token[:3], token[3:])]
    plain, typed, split = (output.prompt_token_ids for output in llm.chat(chats, greedy(1)))
    # The added tokens, other than line breaks.
    added = {token_id for token_id, text in tokenizer.added_tokens_decoder.items() if str(text).strip()}
    special = [[token_id for token_id in ids if token_id in added] for ids in (plain, typed, split)]
    assert special[0] == special[1] == special[2]
    assert f"is {token} a tag?" in tokenizer.decode(typed, skip_special_tokens=True)


@every_family
def test_follows_the_contract(family, llm_of):
    engine_config = llm_of(family)._engine.engine_config
    model = engine_config.model
    assert all(parameter.is_meta for parameter in model.parameters())
    forward = list(inspect.signature(model.forward).parameters)
    assert forward[:2] == ["input_ids", "positions"]
    assert {"inputs_embeds", "is_multimodal", "multimodal_embeddings"} <= set(forward)
    assert (model.positions(5, []) - (family == "PaliGemma")).tolist() == [[0, 1, 2, 3, 4]] * model.position_axes
    assert tuple(model.encoders) == MODALITIES[family]
    for modality, encoder in model.encoders.items():
        (item,) = engine_config.mm_processor.items({modality: samples(modality)[:1]})
        taken = sorted(item.gather[item.gather != TEXT])
        if encoder.max_spare_embeds is None:
            assert 0 <= taken[0] < taken[-1] < item.num_embeds
        else:
            assert taken in [list(range(item.num_embeds - n)) for n in range(encoder.max_spare_embeds + 1)]
        inputs = engine_config.mm_processor.processors[modality].inputs
        for unit in item.units:
            declared = {name: shape for name, shape in inputs.shapes(unit.num_embeds).items() if name != SEGMENT_IDS}
            assert {name: (array.shape, array.dtype.name) for name, array in unit.kwargs.items()} == declared


@multimodal
def test_merge_reads_the_mask_and_not_the_ids(family, llm_of):
    model = llm_of(family)._engine.engine_config.model_definition.build()
    for table in filter(None, [model.decoder.embed_tokens, model.decoder.extra_tokens]):
        table.weight = torch.nn.Parameter(torch.randn(table.weight.shape))
    placeholder = min(model.encoders[MODALITIES[family][0]].token_id, model.decoder.input_vocab_size - 1)
    ids = torch.tensor([placeholder, 0, 5])
    embeds = torch.randn(3, model.embeds_width)
    mask = torch.tensor([0, 1, 0]).bool()
    expected = model.get_input_embeddings(ids)
    assert len(expected.unique(dim=0)) == 3
    if family == "Molmo2":
        expected[1] += embeds[1, : model.decoder.width]
    else:
        expected[1] = embeds[1, : model.decoder.width]

    assert torch.equal(model.get_input_embeddings(ids, embeds, is_multimodal=mask), expected)
    outside = torch.tensor([placeholder, 10**6, 5])
    merged = model.get_input_embeddings(outside, embeds, is_multimodal=mask, do_language_embed_multimodal=False)
    assert torch.equal(merged, expected)
