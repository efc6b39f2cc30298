"""Tiny models whose towers take any resolution."""

import torch
import transformers as hf

from tests.support.checkpoints.parts import (
    LLAVA_NAMES,
    VISION,
    byte_tokenizer,
    edit_tensors,
    publish,
    template,
    text_config,
)
from tests.support.checkpoints.text import MINISTRAL_ROPE

QWEN_TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
GLM_TOKENS = {
    "image_start_token_id": "<|begin_of_image|>",
    "image_end_token_id": "<|end_of_image|>",
    "video_start_token_id": "<|begin_of_video|>",
    "video_end_token_id": "<|end_of_video|>",
    "image_token_id": "<|image|>",
    "video_token_id": "<|video|>",
}
FLAT_NAMES = {r"^model\.visual": "visual", r"^model\.language_model": "model"}
MROPE = {"rope_theta": 1e4, "rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}}
TOWER = {"depth": 2, "hidden_size": 32, "num_heads": 2, "intermediate_size": 50, "out_hidden_size": 96}


def area(min_pixels, max_pixels):
    return {"shortest_edge": min_pixels, "longest_edge": max_pixels}


def qwen_parts(processor_class, images, videos):
    tokenizer = byte_tokenizer("<|im_start|>", "<|im_end|>", *QWEN_TOKENS.values())
    image, video = (f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("image", "video"))
    processor = processor_class(images, tokenizer, videos, template("<|im_start|>", image, "<|im_end|>", video))
    ids = {name: tokenizer.convert_tokens_to_ids(token) for name, token in QWEN_TOKENS.items()}
    return processor, text_config(tokenizer), ids


def qwen2_vl(folder):
    """With the hub's flat config, and its pixel bounds in the older spelling."""
    images = hf.Qwen2VLImageProcessor(min_pixels=56 * 56, max_pixels=28 * 28 * 72)
    videos = hf.Qwen2VLVideoProcessor(min_pixels=56 * 56, max_pixels=28 * 28 * 72)
    processor, text, ids = qwen_parts(hf.Qwen2VLProcessor, images, videos)
    vision = {"depth": 2, "embed_dim": 32, "num_heads": 2, "in_chans": 3, "hidden_size": 96}
    published = text | ids | MROPE | {"model_type": "qwen2_vl", "vision_config": vision}
    publish(folder, hf.Qwen2VLForConditionalGeneration, published, processor, FLAT_NAMES)


def qwen2_5_vl(folder):
    """Windows of 2 x 2 embeddings, which few images' sides divide by."""
    images = hf.Qwen2VLImageProcessor(min_pixels=56 * 56, max_pixels=28 * 28 * 60)
    videos = hf.Qwen2VLVideoProcessor(min_pixels=56 * 56, max_pixels=28 * 28 * 60)
    processor, text, ids = qwen_parts(hf.Qwen2_5_VLProcessor, images, videos)
    vision = TOWER | {"window_size": 56, "fullatt_block_indexes": [1], "tokens_per_second": 2}
    published = text | ids | MROPE | {"model_type": "qwen2_5_vl", "vision_config": vision, "tie_word_embeddings": True}
    publish(folder, hf.Qwen2_5_VLForConditionalGeneration, published, processor, FLAT_NAMES)


def qwen3_vl(folder):
    images = hf.Qwen2VLImageProcessor(size=area(64 * 64, 32 * 32 * 60), patch_size=16)
    videos = hf.Qwen3VLVideoProcessor(size=area(64 * 64, 32 * 32 * 120))
    processor, text, ids = qwen_parts(hf.Qwen3VLProcessor, images, videos)
    rope = {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [4, 2, 2]}
    text |= {"model_type": "qwen3_vl_text", "head_dim": 16, "rope_theta": 1e2, "rope_scaling": rope}
    vision = TOWER | {"model_type": "qwen3_vl", "num_position_embeddings": 36, "deepstack_visual_indexes": [0, 1]}
    published = ids | {"model_type": "qwen3_vl", "text_config": text, "vision_config": vision}
    publish(folder, hf.Qwen3VLForConditionalGeneration, published, processor)


def glm_parts(processor_class, images_class, videos_class):
    tokenizer = byte_tokenizer("<|user|>", *GLM_TOKENS.values())
    images = images_class(size=area(56 * 56 * 2, 28 * 28 * 120))
    videos = videos_class(size=area(56 * 56 * 2, 28 * 28 * 120))
    image, video = (f"<|begin_of_{kind}|><|{kind}|><|end_of_{kind}|>" for kind in ("image", "video"))
    processor = processor_class(images, tokenizer, videos, template("<|user|>", image, "", video))
    ids = {name: tokenizer.convert_tokens_to_ids(token) for name, token in GLM_TOKENS.items()}
    return processor, text_config(tokenizer, pad_token_id=0), ids


def glm4v(folder):
    processor, text, ids = glm_parts(hf.Glm4vProcessor, hf.Glm4vImageProcessor, hf.Glm4vVideoProcessor)
    rope = {"rope_theta": 1e2, "rope_scaling": {"type": "default", "mrope_section": [2, 1, 1]}}
    published = ids | {"text_config": text | rope | {"partial_rotary_factor": 0.5}}
    published |= {"model_type": "glm4v", "vision_config": TOWER | {"image_size": 84}}
    publish(folder, hf.Glm4vForConditionalGeneration, published, processor)


def glm_ocr(folder):
    """With a head size of its own, and a part of the draft layer that the hub's has."""
    processor, text, ids = glm_parts(hf.Glm46VProcessor, hf.Glm46VImageProcessor, hf.Glm46VVideoProcessor)
    rope = {"rope_type": "default", "rope_theta": 1e2, "mrope_section": [4, 4, 4], "partial_rotary_factor": 1.0}
    text |= {"head_dim": 24, "rope_parameters": rope}
    published = ids | {"model_type": "glm_ocr", "text_config": text, "vision_config": TOWER}
    publish(folder, hf.GlmOcrForConditionalGeneration, published, processor)
    draft = ("eh_proj", "mlp.gate_up_proj", "shared_head.head")
    add_unused(folder, [f"model.language_model.layers.16.{name}.weight" for name in draft])


def paddleocr_vl(folder):
    """With the hub's flat config and unused tensors. The heads are twice as wide as the decoder, as there."""
    tokenizer = byte_tokenizer("<|IMAGE_START|>", "<|IMAGE_END|>", image_token="<|IMAGE_PLACEHOLDER|>")
    images = hf.PaddleOCRVLImageProcessor(min_pixels=84 * 84, max_pixels=28 * 28 * 60)
    chat_template = template("", "<|IMAGE_START|><|IMAGE_PLACEHOLDER|><|IMAGE_END|>", "")
    processor = hf.PaddleOCRVLProcessor(images, tokenizer, chat_template)
    published = text_config(tokenizer, head_dim=32, tie_word_embeddings=False) | {
        "model_type": "paddleocr_vl",
        "image_token_id": processor.image_token_id,
        "rope_theta": 1e2,
        "rope_scaling": {"rope_type": "default", "mrope_section": [4, 6, 6]},
        "vision_config": VISION | {"model_type": "paddleocr_vl", "num_hidden_layers": 2, "image_size": 120},
    }
    names = {r"^model\.projector": "mlp_AR"} | FLAT_NAMES
    publish(folder, hf.PaddleOCRVLForConditionalGeneration, published, processor, names)
    head = torch.randn(published["vocab_size"], 96) * 0.13  # transformers ties it to the table, unless it is stored
    edit_tensors(folder, lambda tensors: tensors.update({"lm_head.weight": head}))
    unused = ("embeddings.packing_position_embedding.weight", "head.probe", "head.attention.out_proj.weight")
    add_unused(folder, [f"visual.vision_model.{name}" for name in unused])


def add_unused(folder, names):
    edit_tensors(folder, lambda tensors: tensors.update({name: torch.ones(2, 2) for name in names}))


def pixtral(folder):
    """With a head size of its own, as on the hub, and a sliding window."""
    tokenizer = byte_tokenizer("[INST]", "[/INST]", "[IMG]", "[IMG_BREAK]", "[IMG_END]")
    images = hf.PixtralImageProcessor(size={"longest_edge": 112})
    processor = hf.PixtralProcessor(images, tokenizer, chat_template=template("[INST]", "[IMG]", "[/INST]"))
    published = {
        "model_type": "llava",
        "image_token_index": processor.image_token_id,
        "vision_feature_layer": -1,
        "vision_feature_select_strategy": "full",
        "text_config": text_config(tokenizer, model_type="mistral", head_dim=24, sliding_window=40),
        "vision_config": VISION | {"model_type": "pixtral", "num_hidden_layers": 2, "hidden_act": "silu"},
    }
    publish(folder, hf.LlavaForConditionalGeneration, published, processor, LLAVA_NAMES)


def mistral3(folder, decoder="ministral3", **unsaid):
    """The image processor knows only the patch's size, and the decoder's epsilon is far from the tower's."""
    tokenizer = byte_tokenizer("[INST]", "[/INST]", "[IMG]", "[IMG_BREAK]", "[IMG_END]")
    images = hf.PixtralImageProcessor(size={"longest_edge": 196}, patch_size=14)
    processor = hf.PixtralProcessor(images, tokenizer, 14, 2, template("[INST]", "[IMG]", "[/INST]"))
    text = text_config(tokenizer, model_type=decoder, head_dim=24, sliding_window=None, rms_norm_eps=0.05)
    published = {
        "model_type": "mistral3",
        "image_token_index": processor.image_token_id,
        "text_config": text | ({"rope_parameters": MINISTRAL_ROPE} if decoder == "ministral3" else {}),
        "vision_config": VISION | {"model_type": "pixtral", "num_hidden_layers": 2, "patch_size": 14},
    }
    publish(folder, hf.Mistral3ForConditionalGeneration, published, processor, LLAVA_NAMES, **unsaid)


def mistral_small(folder):
    """With Mistral's decoder, and a head of its own that the config does not mention."""
    mistral3(folder, decoder="mistral", tie_word_embeddings=False)


BUILDERS = {"Mistral3": mistral3, "PaddleOCRVL": paddleocr_vl, "GlmOcr": glm_ocr}
SIBLINGS = {"Mistral3-Small": mistral_small}
MODALITIES = {"Mistral3": ("image",), "PaddleOCRVL": ("image",), "GlmOcr": ("image", "video")}
