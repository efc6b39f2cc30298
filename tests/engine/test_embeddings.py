"""Ready embeddings in place of an image."""

import inspect

import numpy as np
import pytest
import torch

from tests.support.asking import assert_same, chat, greedy, limited, photo
from tests.support.checkpoints import BUILDERS, CROSS_ATTENDING, MODALITIES, ONE_IMAGE
from tests.support.fixtures import SMALL
from tpu_mm import LLM


def embeddings_of(reference, image):
    """From transformers' tower, with what the family needs beside them."""
    model, inputs = getattr(reference.model, "model", reference.model), reference.inputs(chat(image, "Hi"))
    inputs["pixel_values"] = inputs.get("pixel_values", inputs.get("image_patches"))  # Fuyu's
    taken = inspect.signature(model.get_image_features).parameters
    with torch.no_grad():
        output = model.get_image_features(**{name: inputs[name] for name in inputs if name in taken})
    rows = output.last_hidden_state if output.pooler_output is None else torch.cat(list(output.pooler_output))
    rows = torch.cat([rows, *(each[0] for each in getattr(output, "deepstack_features", ()))], dim=-1)
    fields = {name: inputs[name] for name in ("image_grid_thw", "image_sizes") if name in inputs}
    return {"image_embeds": rows.flatten(0, -2), **fields}


def with_image(image, text="<image> Hi", **more):
    return {"prompt": text, "multi_modal_data": {"image": image}, **more}


@pytest.mark.parametrize(
    "family", [family for family in BUILDERS if "image" in MODALITIES[family] and family not in CROSS_ATTENDING]
)
def test_embeddings_give_the_images_answer_without_the_tower(family, llm_of, transformers_of):
    llm, image = llm_of(family), photo("coffee", (150, 90))
    ready = embeddings_of(transformers_of(family), image)
    if family in ("Idefics3", "SmolVLM2", "InternVL", "Molmo2", "Fuyu") or family.startswith(("MiniCPMV", "Gemma4")):
        ready["image_sizes"] = [[90, 150]]
    others = [] if family in (*ONE_IMAGE, "LlavaOnevision") else [image]  # company changes OneVision's embeddings
    content = [{"type": "image_embeds", "image_embeds": ready}, *chat(*others, "Hi")[0]["content"]]
    with limited(llm) as plans:
        outputs = llm.chat([{"role": "user", "content": content}], greedy())
    assert {encode.encoder for plan in plans for encode in plan.encoder_inputs} == {
        "embeddings",
        *["image"] * len(others),
    }
    assert_same(outputs, llm.chat(chat(image, *others, "Hi"), greedy()))


def test_vllms_forms(llm_of, transformers_of):
    llm, images = llm_of("Llava"), [photo("cat"), photo("rocket")]
    first, second = (embeddings_of(transformers_of("Llava"), image)["image_embeds"] for image in images)
    both = torch.stack([first, second])
    forms = both, [first, second], both.numpy(), [first[None], images[1]], {"image_embeds": both}, both.double()
    outputs = llm.generate([with_image(form, "<image> and <image>") for form in forms], greedy())
    assert_same(outputs, llm.generate(with_image(images, "<image> and <image>"), greedy()) * len(forms))


def test_a_towers_joined_output_is_cut_by_the_grids(llm_of, transformers_of):
    llm, images, text = llm_of("Qwen25VL"), [photo("cat"), photo("rocket", (60, 90))], "<|image_pad|> <|image_pad|>"
    each = [embeddings_of(transformers_of("Qwen25VL"), image) for image in images]
    joined = {name: torch.cat([one[name] for one in each]) for name in each[0]}
    assert_same(llm.generate(with_image(joined, text), greedy()), llm.generate(with_image(images, text), greedy()))


def test_the_caches_tell_embeddings_apart_and_keep_their_own_copy(llm_of):
    llm, rows = llm_of("Llava"), np.random.default_rng(0).normal(size=(25, 96)).astype(np.float32)
    expected, kept = llm.generate(with_image(rows), greedy()), rows.copy()
    rows += 1
    assert llm.generate(with_image(rows), greedy())[0].num_cached_tokens == 0
    with limited(llm):
        assert_same(llm.generate(with_image(kept), greedy()), expected)


GRID = {"image_grid_thw": [[1, 4, 4]]}


@pytest.mark.parametrize(
    ("family", "given", "message"),
    [
        ("Llava", torch.zeros(25, 95), r"embeddings of image 1 must be \[tokens, 96\], not \[25, 95\]"),
        ("Llava", torch.zeros(1, 24, 96), "image 1 has 24 embeddings, but the model makes 25 for one tile"),
        ("Llava", torch.zeros(0, 96), r"must be a float tensor of \[tokens, width\]"),
        ("Llava", torch.full((25, 96), torch.nan), "must be finite"),
        ("Llava", {"image_embeds": "AAAA"}, "not a str"),
        ("Llava", {"image_embed": torch.zeros(25, 96)}, "did you mean image_embeds?"),
        ("Llava", {"image_embeds": torch.zeros(25, 96)} | GRID, "does not read image_grid_thw"),
        ("Qwen2VL", torch.zeros(4, 96), "need image_grid_thw"),
        ("Qwen2VL", {"image_embeds": torch.zeros(5, 96)} | GRID, r"makes 4 for image_grid_thw \[1, 4, 4\]"),
        ("Qwen2VL", {"image_embeds": torch.zeros(2, 4, 96)} | GRID, r"describes 1 image\(s\), and image_embeds has 2"),
        ("Qwen2VL", {"image_embeds": torch.zeros(4, 96), "image_grid_thw": [[1, 9999, 9999]]}, "too few for"),
        ("Qwen3VL", {"image_embeds": torch.zeros(4, 96)} | GRID, r"must be \[tokens, 288\]"),
        ("Pixtral", torch.zeros(4, 96), "need image_sizes"),
    ],
)
def test_a_wrong_shape_is_refused_by_name(family, given, message, llm_of):
    with pytest.raises(ValueError, match=message):
        llm_of(family).generate(with_image(given))


def test_they_can_be_turned_off(checkpoint_of, llm_of):
    llm_of("Llava")  # fills the bundle
    llm = LLM(checkpoint_of("Llava"), **SMALL, enable_mm_embeds=False, require_bundle=True)
    assert (
        "encode-embeddings-256"
        in llm_of("Llava")._engine.core.executor.executables.keys() - llm._engine.core.executor.executables
    )
    with pytest.raises(ValueError, match="image 1 is embeddings, and --enable-mm-embeds is off"):
        llm.generate(with_image(torch.zeros(25, 96)))
