"""Tiny MiniCPM-V models."""

from functools import partial

import transformers as hf

from tests.support.checkpoints.parts import VISION, byte_tokenizer, edit_tensors, publish, template, text_config
from tests.support.checkpoints.qwen3_5 import DENSE, FULL, LINEAR, MOE, as_trained, layers

TOKENS = {
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "image_start_token": "<image>",
    "image_end_token": "</image>",
    "slice_start_token": "<slice>",
    "slice_end_token": "</slice>",
    "image_id_start_token": "<image_id>",
    "image_id_end_token": "</image_id>",
}
# With a position table of 40 x 40, float32 gives a crop that is 20 patches long some rows before the exact ones.
TOWER = VISION | {"patch_size": 8, "image_size": 320}
CROPS = {"patch_size": 8, "scale_resolution": 104}  # about 11 embeddings each


def write(folder, model_class, processor_class, tokenizer, text, **fields):
    tokenizer.pad_token = tokenizer.eos_token  # the processor always pads
    images = hf.MiniCPMV4_6ImageProcessor(**CROPS, max_slice_nums=4)
    videos = hf.MiniCPMV4_6VideoProcessor(**CROPS, max_slice_nums=2)
    chat_template = template("<|im_start|>", "<|image_pad|>{{ '\\n' }}", "<|im_end|>", "<|video_pad|>")
    processor = processor_class(images, videos, tokenizer, chat_template)
    published = {
        "model_type": model_class.config_class.model_type,
        "image_token_id": processor.image_token_id,
        "video_token_id": processor.video_token_id,
        "insert_layer_id": 1,
        "text_config": text_config(tokenizer, **text) | layers(LINEAR, FULL),
        "vision_config": TOWER,
    }
    publish(folder, model_class, published | fields, processor)
    edit_tensors(folder, with_a_trained_decoder)


def with_a_trained_decoder(tensors):
    """It changes the tensors in place."""
    as_trained({name: tensor for name, tensor in tensors.items() if "language_model" in name})


def minicpmv_4_6(folder):
    tokenizer = byte_tokenizer("<|im_start|>", "<|im_end|>", **TOKENS)
    model_class = hf.MiniCPMV4_6ForConditionalGeneration
    write(folder, model_class, hf.MiniCPMV4_6Processor, tokenizer, DENSE, tie_word_embeddings=True)


def minicpmv_4_7(folder, text=DENSE):
    tokenizer = byte_tokenizer("<|im_start|>", "<|im_end|>", **TOKENS)
    brackets = ("image_start", "image_end", "slice_start", "slice_end")
    markers = {f"{name}_id": tokenizer.convert_tokens_to_ids(TOKENS[f"{name}_token"]) for name in brackets}
    (markers["newline_id"],) = tokenizer.encode("\n")
    write(folder, hf.MiniCPMV4_7ForConditionalGeneration, hf.MiniCPMV4_7Processor, tokenizer, text, **markers)


BUILDERS = {"MiniCPMV46": minicpmv_4_6, "MiniCPMV47": minicpmv_4_7}
SIBLINGS = {"MiniCPMV47-MoE": partial(minicpmv_4_7, text=MOE)}
MODALITIES = dict.fromkeys(BUILDERS, ("image", "video"))
