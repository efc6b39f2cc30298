"""Tiny models that choose a grid of tiles for each image."""

import transformers as hf

from tests.support.checkpoints.parts import (
    LLAVA_NAMES,
    SIGLIP,
    TOWER_NAMES,
    VISION,
    byte_tokenizer,
    publish,
    sentencepiece_tokenizer,
    template,
    text_config,
)

CHAT = template("", "<image>\n", "", "<video>\n")


def llava_next(folder, video=False):
    tokenizer = sentencepiece_tokenizer("<image>", "<video>")
    grids = [[32, 64], [64, 32], [64, 64]]
    sizes = {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}
    parts = {"image_processor": hf.LlavaNextImageProcessor(image_grid_pinpoints=grids, **sizes), "chat_template": CHAT}
    parts |= {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    published = {
        "model_type": "llava_next",
        "image_grid_pinpoints": grids,
        "image_token_index": tokenizer.convert_tokens_to_ids("<image>"),
        "text_config": text_config(tokenizer, model_type="mistral", sliding_window=None),
        "vision_config": VISION | {"model_type": "clip_vision_model", "image_size": 32, "patch_size": 8},
    }
    if not video:
        processor = hf.LlavaNextProcessor(tokenizer=tokenizer, **parts)
        return publish(folder, hf.LlavaNextForConditionalGeneration, published, processor, TOWER_NAMES)
    processor = hf.LlavaNextVideoProcessor(hf.LlavaNextVideoVideoProcessor(**sizes), tokenizer=tokenizer, **parts)
    published |= {"model_type": "llava_next_video", "video_token_index": processor.video_token_id}
    published["text_config"] = text_config(
        tokenizer, model_type="llama", rope_scaling={"factor": 2.5, "type": "linear"}
    )
    publish(folder, hf.LlavaNextVideoForConditionalGeneration, published, processor, TOWER_NAMES)


def llava_onevision(folder):
    """As on the hub, a tile has an odd count of patches a side, and pixels to spare. A grid over 2 tiles is scaled."""
    tokenizer = byte_tokenizer("<image>", "<video>")
    size = {"height": 44, "width": 44}
    grids = [[44 * down, 44 * across] for down in (1, 2, 3) for across in (1, 2, 3)]
    images = hf.LlavaOnevisionImageProcessor(size=size, image_grid_pinpoints=grids)
    videos = hf.LlavaOnevisionVideoProcessor(size=size)
    bound = {"vision_aspect_ratio": "anyres_max_2"}
    processor = hf.LlavaOnevisionProcessor(images, tokenizer, videos, 25, "full", CHAT, **bound)
    published = bound | {
        "model_type": "llava_onevision",
        "image_grid_pinpoints": grids,
        "image_token_index": processor.image_token_id,
        "video_token_index": processor.video_token_id,
        "tie_word_embeddings": False,
        "text_config": text_config(tokenizer, model_type="qwen2", tie_word_embeddings=True),
        "vision_config": SIGLIP | {"image_size": 44},
    }
    publish(folder, hf.LlavaOnevisionForConditionalGeneration, published, processor, TOWER_NAMES)


def internvl(folder, **tower):
    tokens = {"start_image_token": "<img>", "end_image_token": "</img>", "context_image_token": "<IMG_CONTEXT>"}
    tokenizer = byte_tokenizer(video_token="<video>", **tokens)
    size = {"height": 32, "width": 32}
    images = hf.GotOcr2ImageProcessor(size=size, max_patches=4)
    videos = hf.InternVLVideoProcessor(size=size)
    processor = hf.InternVLProcessor(images, tokenizer, videos, 4, CHAT.replace("<image>", "<IMG_CONTEXT>"))
    vision = {"model_type": "internvl_vision", "image_size": [32, 32], "patch_size": [8, 8], "attention_bias": True}
    published = {
        "model_type": "internvl",
        "image_seq_length": 4,
        "image_token_id": processor.image_token_id,
        "text_config": text_config(tokenizer, model_type="qwen2", rope_scaling={"factor": 2.0, "rope_type": "dynamic"}),
        "vision_config": VISION | vision | tower,
    }
    publish(folder, hf.InternVLForConditionalGeneration, published, processor, LLAVA_NAMES, tie_word_embeddings=False)


def internvl_6b(folder):
    """The large tower's norms."""
    internvl(folder, norm_type="rms_norm", use_qk_norm=True, attention_bias=False, use_mean_pooling=False)
