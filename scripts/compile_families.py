"""Compiles each family's smallest published model for v5e with the default options, and prints a Markdown table.

It needs no TPU and no weights. A run that is interrupted resumes from the bundle.
"""

import argparse
import json
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

from precompile.target import named
from tpu_mm.config.sources import load_config
from tpu_mm.engine.config import EngineConfig
from tpu_mm.loader.origins import origin_of
from tpu_mm.runner.graphs import decode_name, encode_name
from tpu_mm.runner.memory_plan import account, gib

CONFIGS = Path(__file__).parents[1] / "configs" / "models"
MODELS = {  # the published name -> our copy of its config files, if we keep one, and the slice
    "HuggingFaceTB/SmolVLM-256M-Instruct": (None, "v5e-1"),
    "HuggingFaceTB/SmolVLM2-256M-Video-Instruct": (None, "v5e-1"),
    "llava-hf/llava-1.5-7b-hf": ("llava-1.5-7b", "v5e-4"),
    "llava-hf/llava-v1.6-mistral-7b-hf": ("llava-next-7b", "v5e-4"),
    "llava-hf/LLaVA-NeXT-Video-7B-hf": ("llava-next-video-7b", "v5e-4"),
    "llava-hf/llava-onevision-qwen2-0.5b-ov-hf": ("llava-onevision-0.5b", "v5e-1"),
    "mistral-community/pixtral-12b": ("pixtral-12b", "v5e-4"),
    "Qwen/Qwen2-VL-2B-Instruct": ("qwen2-vl-2b", "v5e-1"),
    "Qwen/Qwen2.5-VL-3B-Instruct": ("qwen2.5-vl-3b", "v5e-1"),
    "Qwen/Qwen3-VL-2B-Instruct": ("qwen3-vl-2b", "v5e-1"),
    "zai-org/GLM-4.1V-9B-Thinking": ("glm-4.1v-9b", "v5e-4"),
    "OpenGVLab/InternVL3-1B-hf": ("internvl3-1b", "v5e-1"),
    "google/paligemma-3b-mix-224": ("paligemma-3b", "v5e-1"),
    "google/gemma-3-4b-it": ("gemma-3-4b", "v5e-1"),
    "allenai/Molmo2-4B": ("molmo2-4b", "v5e-4"),
    "Salesforce/blip2-opt-2.7b": ("blip2-opt-2.7b", "v5e-1"),
    "adept/fuyu-8b": ("fuyu-8b", "v5e-4"),
    "facebook/chameleon-7b": ("chameleon-7b", "v5e-4"),
    "Qwen/Qwen2-Audio-7B-Instruct": ("qwen2-audio-7b", "v5e-4"),
    "fixie-ai/ultravox-v0_5-llama-3_2-1b": ("ultravox-1b", "v5e-1"),
    "HuggingFaceTB/SmolLM2-135M-Instruct": (None, "v5e-1"),
    "mistralai/Mistral-7B-Instruct-v0.3": ("mistral-7b", "v5e-4"),
    "Qwen/Qwen2.5-0.5B-Instruct": ("qwen2.5-0.5b", "v5e-1"),
    "Qwen/Qwen3-0.6B": ("qwen3-0.6b", "v5e-1"),
    "google/gemma-3-270m": ("gemma-3-270m", "v5e-1"),
    "facebook/opt-125m": ("opt-125m", "v5e-1"),
    "adept/persimmon-8b-chat": ("persimmon-8b", "v5e-4"),
    "openai-community/gpt2": (None, "v5e-1"),
    "Skywork/Skywork-Reward-V2-Qwen3-0.6B": ("skywork-reward-0.6b", "v5e-1"),
}
COLUMNS = "Model", "Family", "Target", "Graphs", "Largest piece", "KV tokens", "Weights", "Temporaries", "Total"
DEPTHS = ("num_hidden_layers", "depth", "encoder_layers", "n_layer", "num_res_blocks")


def one_layer(folder: Path, scratch: Path) -> Path:
    """A copy of a model's config files, and of its companions', with one layer in the decoder and in the tower."""

    def cut(fields: dict[str, Any]) -> dict[str, Any]:
        for name, value in fields.items():
            if name.endswith("_config") and isinstance(value, dict):
                bare = value.keys() == {"model_type"} and "num_hidden_layers" in fields  # its fields are at the top
                fields[name] = value if bare else cut(value) | {"num_hidden_layers": 1}
            elif name.endswith("_model_id") and value:
                fields[name] = str(one_layer(folder / value, scratch))
        picks: dict[str, Any] = {"deepstack_visual_indexes": [0], "vision_feature_layer": -1, "vit_layers": [-1, -1]}
        picks["layer_types"] = fields.get("layer_types", [])[:1]
        fields |= {name: value for name, value in (dict.fromkeys(DEPTHS, 1) | picks).items() if name in fields}
        return fields

    copy = Path(tempfile.mkdtemp(dir=scratch))
    for file in folder.glob("*config.json"):
        shutil.copyfile(file, copy / file.name)
    (copy / "config.json").write_text(json.dumps(cut(json.loads((folder / "config.json").read_text()))))
    return copy


def row(name: str, quick: bool, scratch: Path) -> list[object]:
    kept, target = MODELS[name]
    folder = CONFIGS / kept if kept else origin_of(name, None, None).folder
    engine_config = EngineConfig(load_config({"model": one_layer(folder, scratch) if quick else folder}), named(target))
    shapes, graphs = engine_config.shapes, engine_config.graphs()
    largest = {
        modality: shapes.encoder_buckets[maker.graphs][-1]
        for modality, maker in engine_config.mm_processor.processors.items()
    }
    if quick:
        ends = {encode_name(encoder, buckets[-1]) for encoder, buckets in shapes.encoder_buckets.items()}
        graphs = [graph for graph in graphs if graph.name in {decode_name(shapes.token_buckets[0]), *ends}]
    memory = account(
        engine_config.model, engine_config.layout, shapes, engine_config.target, engine_config.builder().store(graphs)
    )
    if memory["total"] > memory["capacity"]:
        sys.exit(f"{name} needs {gib(memory['total'])} GiB of a device of {target}")
    sizes = [gib(memory[part]) for part in ("weights", "temporaries", "total")]
    pieces = ", ".join(f"{modality} {rows:,}" for modality, rows in largest.items())
    return [
        name,
        type(engine_config.model).__name__,
        target,
        len(graphs),
        pieces,
        f"{shapes.num_kv_pages * shapes.page_size:,}",
        *sizes,
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[""], metavar="NAME", help="only models whose names have this")
    parser.add_argument("--quick", action="store_true", help="one layer, one decode bucket and each encoder's largest")
    arguments = parser.parse_args()
    print("| " + " | ".join(COLUMNS) + " |\n" + "|---" * len(COLUMNS) + "|")
    with tempfile.TemporaryDirectory() as scratch:
        for name in [name for name in MODELS if any(part in name for part in arguments.models)]:
            print("| " + " | ".join(map(str, row(name, arguments.quick, Path(scratch)))) + " |", flush=True)


if __name__ == "__main__":
    main()
