"""Tiny models whose towers take tiles."""

import json

import torch
import transformers as hf
from safetensors.torch import save_file
from transformers.models.smolvlm.processing_smolvlm import DEFAULT_CHAT_TEMPLATE

from tests.support.checkpoints.parts import (
    TEXT,
    TOWER_NAMES,
    VISION,
    byte_tokenizer,
    save,
    sentencepiece_tokenizer,
    template,
    text_config,
)


def idefics3(folder):
    """In bfloat16, with 38 patches a side: a size at which transformers' positions round down."""
    grid = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    tokenizer = byte_tokenizer("<|im_start|>", "<global-img>", *grid)
    images = hf.Idefics3ImageProcessor(size={"longest_edge": 152}, max_image_size={"longest_edge": 76})
    chat = template("<|im_start|>", "<image>", "<end_of_utterance>")
    processor = hf.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=chat)
    config = hf.Idefics3Config(
        text_config=text_config(tokenizer, model_type="llama", pad_token_id=0),
        vision_config=VISION | {"image_size": 76, "patch_size": 2},
        scale_factor=19,
        image_token_id=processor.image_token_id,
    )
    save(folder, hf.Idefics3ForConditionalGeneration, config, processor, dtype=torch.bfloat16)


def smolvlm2(folder):
    """As on the hub, the tokenizer has no token for a video, and the template knows only images."""
    grid = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    tokenizer = byte_tokenizer("<|im_start|>", "<global-img>", "<image>", "<fake_token_around_image>", *grid)
    tile = {"longest_edge": 32}
    images = hf.SmolVLMImageProcessor(size={"longest_edge": 64}, max_image_size=tile)
    videos = hf.SmolVLMVideoProcessor(size=tile, max_image_size=tile, fps=1, num_frames=4)
    chat = DEFAULT_CHAT_TEMPLATE.replace("{% elif line['type'] == 'video' %}{{ '<video>' }}", "")
    assert "video" not in chat
    processor = hf.SmolVLMProcessor(images, tokenizer, videos, image_seq_len=4, chat_template=chat)
    config = hf.SmolVLMConfig(
        text_config=text_config(tokenizer, model_type="llama", pad_token_id=0),
        vision_config=VISION | {"image_size": 32, "patch_size": 8, "num_hidden_layers": 1},
        image_token_id=processor.image_token_id,
    )
    save(folder, hf.SmolVLMForConditionalGeneration, config, processor)


def llava(folder):
    """As llava-1.5-7b-hf lies on the hub: sharded float16, with a config that omits defaults."""
    tokenizer = sentencepiece_tokenizer("<image>")
    images = hf.CLIPImageProcessor(size={"shortest_edge": 70}, crop_size={"height": 70, "width": 70})
    chat = template("", "<image>\n", "")
    processor = hf.LlavaProcessor(images, tokenizer, 14, "default", chat, num_additional_image_tokens=1)
    published = {
        "architectures": ["LlavaForConditionalGeneration"],
        "model_type": "llava",
        "torch_dtype": "float16",
        "image_token_index": processor.image_token_id,
        "text_config": TEXT | {"model_type": "llama", "vocab_size": len(tokenizer) + 3},
        "vision_config": VISION | {"model_type": "clip_vision_model", "image_size": 70, "patch_size": 14},
    }
    config = hf.LlavaConfig.from_dict(json.loads(json.dumps(published)))
    weights = save(folder, hf.LlavaForConditionalGeneration, config, processor, TOWER_NAMES, torch.float16)
    (folder / "config.json").write_text(json.dumps(published))
    (folder / "model.safetensors").unlink()
    shards = {name: f"model-0000{index % 3 + 1}-of-00003.safetensors" for index, name in enumerate(weights)}
    for shard in set(shards.values()):
        save_file({name: weights[name] for name in weights if shards[name] == shard}, folder / shard, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shards}))
