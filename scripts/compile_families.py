"""Compiles each family's smallest published model for v5e with the default options, and prints a Markdown table.

It needs no TPU and no weights. A run that is interrupted resumes from the bundle.
"""

import argparse
import json
import shutil
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from precompile.target import named
from tpu_mm.config.sources import load_config
from tpu_mm.engine.config import EngineConfig
from tpu_mm.loader.origins import origin_of
from tpu_mm.runner.graphs import decode_name, encode_name
from tpu_mm.runner.memory_plan import account, gib


class Case(NamedTuple):
    config_folder: str | None  # our copy of the model's config files, if we keep one
    target: str


CONFIGS = Path(__file__).parents[1] / "configs" / "models"
MODELS = {  # by their published names
    "HuggingFaceTB/SmolVLM-256M-Instruct": Case(None, "v5e-1"),
    "HuggingFaceTB/SmolVLM2-256M-Video-Instruct": Case(None, "v5e-1"),
    "llava-hf/llava-1.5-7b-hf": Case("llava-1.5-7b", "v5e-4"),
    "llava-hf/llava-v1.6-mistral-7b-hf": Case("llava-next-7b", "v5e-4"),
    "llava-hf/LLaVA-NeXT-Video-7B-hf": Case("llava-next-video-7b", "v5e-4"),
    "llava-hf/llava-onevision-qwen2-0.5b-ov-hf": Case("llava-onevision-0.5b", "v5e-1"),
    "mistral-community/pixtral-12b": Case("pixtral-12b", "v5e-4"),
    "Qwen/Qwen2-VL-2B-Instruct": Case("qwen2-vl-2b", "v5e-1"),
    "Qwen/Qwen2.5-VL-3B-Instruct": Case("qwen2.5-vl-3b", "v5e-1"),
    "Qwen/Qwen3-VL-2B-Instruct": Case("qwen3-vl-2b", "v5e-1"),
    "zai-org/GLM-4.1V-9B-Thinking": Case("glm-4.1v-9b", "v5e-4"),
    "OpenGVLab/InternVL3-1B-hf": Case("internvl3-1b", "v5e-1"),
    "google/paligemma-3b-mix-224": Case("paligemma-3b", "v5e-1"),
    "google/gemma-3-4b-it": Case("gemma-3-4b", "v5e-1"),
    "allenai/Molmo2-4B": Case("molmo2-4b", "v5e-4"),
    "Salesforce/blip2-opt-2.7b": Case("blip2-opt-2.7b", "v5e-1"),
    "adept/fuyu-8b": Case("fuyu-8b", "v5e-4"),
    "facebook/chameleon-7b": Case("chameleon-7b", "v5e-4"),
    "Qwen/Qwen2-Audio-7B-Instruct": Case("qwen2-audio-7b", "v5e-4"),
    "fixie-ai/ultravox-v0_5-llama-3_2-1b": Case("ultravox-1b", "v5e-1"),
    "HuggingFaceTB/SmolLM2-135M-Instruct": Case(None, "v5e-1"),
    "mistralai/Mistral-7B-Instruct-v0.3": Case("mistral-7b", "v5e-4"),
    "Qwen/Qwen2.5-0.5B-Instruct": Case("qwen2.5-0.5b", "v5e-1"),
    "Qwen/Qwen3-0.6B": Case("qwen3-0.6b", "v5e-1"),
    "google/gemma-3-270m": Case("gemma-3-270m", "v5e-1"),
    "facebook/opt-125m": Case("opt-125m", "v5e-1"),
    "adept/persimmon-8b-chat": Case("persimmon-8b", "v5e-4"),
    "openai-community/gpt2": Case(None, "v5e-1"),
    "Skywork/Skywork-Reward-V2-Qwen3-0.6B": Case("skywork-reward-0.6b", "v5e-1"),
}
COLUMNS = "Model", "Family", "Target", "Graphs", "Largest bucket", "KV tokens", "Weights", "Temporaries", "Total"
DEPTH_FIELDS = ("num_hidden_layers", "depth", "encoder_layers", "n_layer", "num_res_blocks")


def one_layer(folder: Path, scratch: Path) -> Path:
    """A copy of a model's config files, and of its companions', with one layer in the decoder and in the tower."""

    def shorten(fields: dict[str, Any]) -> dict[str, Any]:
        for name, value in fields.items():
            if name.endswith("_config") and isinstance(value, dict):
                fields_are_at_the_top = value.keys() == {"model_type"} and "num_hidden_layers" in fields
                if not fields_are_at_the_top:
                    fields[name] = shorten(value) | {"num_hidden_layers": 1}
            elif name.endswith("_model_id") and value:
                fields[name] = str(one_layer(folder / value, scratch))
        replacements: dict[str, Any] = {
            **dict.fromkeys(DEPTH_FIELDS, 1),
            "deepstack_visual_indexes": [0],
            "vision_feature_layer": -1,
            "vit_layers": [-1, -1],
            "layer_types": fields.get("layer_types", [])[:1],
        }
        return fields | {name: value for name, value in replacements.items() if name in fields}

    copy = Path(tempfile.mkdtemp(dir=scratch))
    for file in folder.glob("*config.json"):
        shutil.copyfile(file, copy / file.name)
    config = json.loads((folder / "config.json").read_bytes())
    (copy / "config.json").write_text(json.dumps(shorten(config)))
    return copy


def compile_model(name: str, quick: bool, scratch: Path) -> list[object]:
    """Returns the model's row of the table."""
    case = MODELS[name]
    folder = CONFIGS / case.config_folder if case.config_folder else origin_of(name, None, None).folder
    if quick:
        folder = one_layer(folder, scratch)
    engine_config = EngineConfig(load_config({"model": folder}), named(case.target))
    shapes = engine_config.shapes
    graphs = engine_config.graphs()
    if quick:
        wanted = {encode_name(encoder, buckets[-1]) for encoder, buckets in shapes.encoder_buckets.items()}
        wanted.add(decode_name(shapes.token_buckets[0]))
        graphs = [graph for graph in graphs if graph.name in wanted]
    reports = engine_config.builder().store(graphs)
    memory = account(engine_config.model, engine_config.layout, shapes, target=engine_config.target, reports=reports)
    if memory["total"] > memory["capacity"]:
        sys.exit(f"{name} needs {gib(memory['total'])} GiB of a device of {case.target}")
    largest_units = [
        f"{modality} {shapes.encoder_buckets[processor.graphs][-1]:,}"
        for modality, processor in engine_config.mm_processor.processors.items()
    ]
    return [
        name,
        type(engine_config.model).__name__,
        case.target,
        len(graphs),
        ", ".join(largest_units),
        f"{shapes.num_kv_tokens:,}",
        gib(memory["weights"]),
        gib(memory["temporaries"]),
        gib(memory["total"]),
    ]


def print_row(cells: Iterable[object]) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[""], metavar="NAME", help="only models whose names have this")
    parser.add_argument("--quick", action="store_true", help="one layer, one decode bucket and each encoder's largest")
    arguments = parser.parse_args()
    print_row(COLUMNS)
    print("|---" * len(COLUMNS) + "|")
    with tempfile.TemporaryDirectory() as scratch:
        for name in MODELS:
            if any(part in name for part in arguments.models):
                print_row(compile_model(name, arguments.quick, Path(scratch)))


if __name__ == "__main__":
    main()
