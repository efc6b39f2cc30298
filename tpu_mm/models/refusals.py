"""Why a checkpoint does not run, and which one would. All from its small files, so that no weight is downloaded."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tpu_mm.errors import CheckpointError

ADAPTER = "adapter_config.json"
OWN_CODE = "runs only with code of its own, which tpu-mm never runs"
OTHERS = {  # a regex over the architecture -> the reason, and a model that runs
    "InternVLChatModel": (OWN_CODE, "its -hf twin, such as OpenGVLab/InternVL3-1B-hf"),
    "ChatGLM.*|GLM4VForCausalLM": (OWN_CODE, "zai-org/GLM-4.1V-9B-Thinking"),
    "MolmoForCausalLM": (OWN_CODE, "allenai/Molmo2-4B"),
    "QWenLMHeadModel": (OWN_CODE, "Qwen/Qwen2.5-VL-3B-Instruct"),
    "Llava(Llama|Mistral|Qwen)ForCausalLM": ("is in LLaVA's own format", "its twin from llava-hf"),
    "MiniCPM[VO]": (OWN_CODE, None),
    "Mllama.*": ("reads images by cross-attention, which tpu-mm lacks", None),
}
DENSE = {  # of a mixture of experts
    "Mixtral": "mistralai/Mistral-7B-Instruct-v0.3",
    "Qwen2Moe": "Qwen/Qwen2.5-7B-Instruct",
    "Qwen3Moe": "Qwen/Qwen3-32B",
    "Qwen3VLMoe": "Qwen/Qwen3-VL-32B-Instruct",
    "Glm4vMoe": "zai-org/GLM-4.1V-9B-Thinking",
    "InternVL": "OpenGVLab/InternVL3-8B-hf",
}
EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
QUANTISED = ("quantization_config", "compression_config", "quantization")
MARKS = re.compile(r"([-_.](awq|gptq|n?v?fp[48]|int[48]|bnb|[48]bit|quantized|w\da\d+|dynamic))+$", re.IGNORECASE)


def refuse_format(name: str, folder: Path) -> None:
    if (folder / ADAPTER).exists():
        raise CheckpointError(
            f"{name} has a PEFT adapter ({ADAPTER}), which tpu-mm does not apply; merge it into the weights with "
            "PEFT's merge_and_unload, and save the model to a folder of its own"
        )
    if (folder / "params.json").exists() and not (folder / "config.json").exists():
        twin = "its twin in transformers' format, such as mistral-community/pixtral-12b"
        raise CheckpointError(f"{name} has params.json and no config.json, so it is in its maker's format{_use(twin)}")


def refuse_kind(name: str, architecture: str, config: Mapping[str, Any]) -> None:
    """For an architecture that no family of another package takes."""
    for pattern, (reason, twin) in OTHERS.items():
        if re.fullmatch(pattern, architecture):
            raise CheckpointError(f"{name} has the architecture {architecture}, which {reason}{_use(twin)}")
    if any(isinstance(count := part.get(field), int) and count > 1 for part in _parts(config) for field in EXPERTS):
        twin = DENSE.get(architecture.partition("For")[0])
        raise CheckpointError(f"{name} is a mixture of experts, and tpu-mm runs dense models only{_use(twin)}")


def refuse_quantised(name: str, config: Mapping[str, Any]) -> None:
    for field in [field for part in _parts(config) for field in QUANTISED if part.get(field)]:
        last = name.rstrip("/").rpartition("/")[2]
        guess = f", probably named {original}" if (original := MARKS.sub("", last)) != last else ""
        raise CheckpointError(f"{name} is quantised (its config has {field}); use the original checkpoint{guess}")


def _parts(config: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    return [config, *(value for value in config.values() if isinstance(value, Mapping))]


def _use(twin: str | None) -> str:
    return f"; use {twin}" if twin else ""
