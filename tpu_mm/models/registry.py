"""Which family runs which checkpoint."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from tpu_mm.errors import CheckpointError
from tpu_mm.models.contract import Model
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
from tpu_mm.models.refusals import refuse_kind, refuse_quantised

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
class Blueprint:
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
