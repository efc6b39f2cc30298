"""Published models' config files at their full width, with few layers."""

import json
import shutil
import tempfile
from pathlib import Path

from precompile.described import described
from tpu_mm.config.sources import load_config
from tpu_mm.engine.config import EngineConfig

NUM_LAYERS = 2  # so that a model with windows has a layer of each kind
DEPTH_FIELDS = ("num_hidden_layers", "depth", "encoder_layers", "num_global_layers", "n_layer")


def few_layers(folder, scratch):
    """A copy of a model's config files, and of its companions', with NUM_LAYERS in the decoder and in the tower."""

    def shorten(fields):
        for name, value in fields.items():
            if name.endswith("_config") and isinstance(value, dict):
                fields_are_at_the_top = value.keys() == {"model_type"} and "num_hidden_layers" in fields
                if not fields_are_at_the_top:
                    fields[name] = shorten(value) | {"num_hidden_layers": NUM_LAYERS}
            elif name.endswith("_model_id") and value:
                fields[name] = str(few_layers(folder / value, scratch))
        replacements = {
            **dict.fromkeys(DEPTH_FIELDS, NUM_LAYERS),
            "num_res_blocks": 1,
            "insert_layer_id": 0,
            "deepstack_visual_indexes": [0],
            "cross_attention_layers": [1],
            "intermediate_layers_indices": [1] * len(fields.get("intermediate_layers_indices", [])),
            "fullatt_block_indexes": [1],
            "global_attn_indexes": [1],
            "mlp_layer_types": ["dense", "sparse"],
            "num_kv_shared_layers": 0,
            "vision_feature_layer": -1,
            "vit_layers": [-1, -2],
            "layer_types": fields.get("layer_types", [])[-NUM_LAYERS:],
        }
        shortened = fields | {name: value for name, value in replacements.items() if name in fields}
        if fields.get("model_type") == "whisper":  # each of its blocks is two of our layers
            shortened["decoder_layers"] = NUM_LAYERS // 2
        if fields.get("model_type") == "gemma3_text":
            shortened["layer_types"] = ["sliding_attention", "full_attention"]
        return shortened

    copy = Path(tempfile.mkdtemp(dir=scratch))
    for file in folder.glob("*config.json"):
        shutil.copyfile(file, copy / file.name)
    config = json.loads((folder / "config.json").read_bytes())
    (copy / "config.json").write_text(json.dumps(shorten(config)))
    return copy


def planned_for(target, model, **options):
    return EngineConfig(load_config({"model": model, **options}), described(target))
