"""A tiny DeepSeek-OCR 2. transformers fixes its numbers of queries, so an image takes as many tokens as on the hub."""

import torch
import transformers as hf

from tests.support.checkpoints.experts import separate_experts
from tests.support.checkpoints.parts import edit_tensors, publish, sentencepiece_tokenizer, template, text_config

VIEW = 416  # 52 patches a side: the fewest that give the view its own queries, and a tile whole patches
TILE = 312
SAM = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2, "mlp_dim": 24, "global_attn_indexes": [1]}
SAM |= {"image_size": VIEW, "patch_size": 8, "window_size": 7, "output_channels": 8, "downsample_channels": [12, 32]}
READER = {"hidden_size": 32, "intermediate_size": 50, "num_hidden_layers": 2, "rope_theta": 1e2}
READER |= {"num_attention_heads": 4, "num_key_value_heads": 2}
EXPERTS = {"n_routed_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 44, "routed_scaling_factor": 1.5}
HUB_NAMES = {
    r"vision_tower\.sam_encoder": "sam_model",
    r"sam_model\.layers": "sam_model.blocks",
    r"(blocks\.\d+)\.layer_norm": r"\1.norm",
    r"patch_embed\.projection": "patch_embed.proj",
    r"neck\.conv1": "neck.0",
    r"neck\.layer_norm1": "neck.1",
    r"neck\.conv2": "neck.2",
    r"neck\.layer_norm2": "neck.3",
    r"proj\.conv1": "net_2",
    r"proj\.conv2": "net_3",
    r"vision_tower\.vision_encoder": "qwen2_model.model.model",
    r"vision_tower\.(query_\d+)_resolution": r"qwen2_model.\1",
    r"multi_modal_projector": "projector.layers",
    r"view_separator": "view_seperator",
    r"language_model\.": "",
}


def deepseek_ocr2(folder):
    """The windows divide neither the view nor a tile."""
    tokenizer = sentencepiece_tokenizer("<image>")
    images = hf.DeepseekOcr2ImageProcessor(size={"height": VIEW, "width": VIEW}, tile_size=TILE)
    # The processor reads patch_size only to count the queries.
    processor = hf.DeepseekOcr2Processor(images, tokenizer, template("", "<image>\n", ""), 13, downsample_ratio=2)
    published = {
        "model_type": "deepseek_ocr2",
        "image_token_id": processor.image_token_id,
        "text_config": text_config(tokenizer, mlp_layer_types=["dense", "sparse"], **EXPERTS),
        "vision_config": {"sam_config": SAM, "encoder_config": READER},
    }
    publish(folder, hf.DeepseekOcr2ForConditionalGeneration, published, processor, HUB_NAMES)
    edit_tensors(folder, separate_experts)
    table = torch.randn(1, 52, 52, 16)  # large enough to matter
    edit_tensors(folder, lambda tensors: tensors.update({"model.sam_model.pos_embed": table}))


BUILDERS = {"DeepseekOcr2": deepseek_ocr2}
MODALITIES = {"DeepseekOcr2": ("image",)}
ENGINE_OPTIONS = {"DeepseekOcr2": {"max_model_len": 1280, "max_num_batched_tokens": 1280}}
