"""Which family runs a checkpoint, or why none does."""

import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from tpu_mm.errors import CheckpointError
from tpu_mm.models.families.blip2 import Blip2
from tpu_mm.models.families.chameleon import Chameleon
from tpu_mm.models.families.fuyu import Fuyu
from tpu_mm.models.families.gemma3 import Gemma3
from tpu_mm.models.families.glm4v import Glm4v
from tpu_mm.models.families.idefics3 import Idefics3
from tpu_mm.models.families.internvl import InternVL
from tpu_mm.models.families.llava import Llava
from tpu_mm.models.families.llava_next import LlavaNext
from tpu_mm.models.families.llava_onevision import LlavaOnevision
from tpu_mm.models.families.molmo2 import Molmo2
from tpu_mm.models.families.paligemma import PaliGemma
from tpu_mm.models.families.pixtral import Pixtral
from tpu_mm.models.families.qwen2_5_vl import Qwen25VL
from tpu_mm.models.families.qwen2_audio import Qwen2Audio
from tpu_mm.models.families.qwen2_vl import Qwen2VL
from tpu_mm.models.families.qwen3_vl import Qwen3VL
from tpu_mm.models.families.text import Classifier, LanguageModel
from tpu_mm.models.families.ultravox import Ultravox
from tpu_mm.models.interfaces import Model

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


ENTRY_POINTS = "tpu_mm.families"  # each is named for an architecture
FAMILIES: tuple[type[Model], ...] = (
    Blip2,
    Chameleon,
    Classifier,
    Fuyu,
    Gemma3,
    Glm4v,
    Idefics3,
    InternVL,
    LanguageModel,
    Llava,
    LlavaNext,
    LlavaOnevision,
    Molmo2,
    PaliGemma,
    Pixtral,
    Qwen25VL,
    Qwen2Audio,
    Qwen2VL,
    Qwen3VL,
    Ultravox,
)


@dataclass(frozen=True)
class ModelDefinition:
    """All that another process needs to build the same model."""

    family: type[Model]
    config: Any
    towers: bool = True

    def build(self) -> Model:
        model = self.family(self.config)
        if not self.towers:
            model.drop_towers()
        return model

    @property
    def sources(self) -> list[Path]:
        """Of a family from another package: that package's folders, or its one file."""
        if self.family in FAMILIES:
            return []
        top = sys.modules[self.family.__module__.partition(".")[0]]
        return [Path(each) for each in getattr(top, "__path__", None) or [str(top.__file__)]]


def family_of(name: str, config: Mapping[str, Any]) -> type[Model]:
    """From config.json as it lies, so that a checkpoint is refused before anything else of it is read."""
    architectures = config.get("architectures")
    if not (isinstance(architectures, list) and architectures):
        raise CheckpointError(f"{name} has no architectures in config.json, so it is not in transformers' format")
    refuse_quantised(name, config)
    if outside := metadata.entry_points(group=ENTRY_POINTS, name=(architecture := str(architectures[0]))):
        return _load(*outside)
    refuse_kind(name, architecture, config)

    vision = config.get("vision_config")
    tower = vision.get("model_type") if isinstance(vision, Mapping) else None
    # A family that asks for this tower replaces one that asks for none.
    fitting = [family for wanted in (None, tower) for family in FAMILIES if family.tower_type == wanted]
    known = {each: family for family in fitting for each in family.architectures}
    if architecture not in known:
        code = ", and tpu-mm never runs a checkpoint's own code" if config.get("auto_map") else ""
        raise CheckpointError(
            f"{name} has the architecture {architecture}, which is not supported{code}; "
            "docs/models.md lists those that are"
        )
    return known[architecture]


def _load(entry: metadata.EntryPoint, *rivals: metadata.EntryPoint) -> type[Model]:
    """Only for a checkpoint that needs it, so that a broken package costs no other model anything."""
    what = f"the {ENTRY_POINTS} entry point {entry.name} = {entry.value}"
    for rival in [rival for rival in rivals if rival.value != entry.value]:
        raise CheckpointError(f"{what} has a rival, {rival.value}; uninstall one")
    try:
        family = entry.load()
    except Exception as error:
        raise CheckpointError(f"cannot load {what}: {error!r}") from error
    if not (isinstance(family, type) and issubclass(family, Model)):
        raise CheckpointError(f"{what} is not a subclass of tpu_mm.extend.MultiModalModel")
    return family
