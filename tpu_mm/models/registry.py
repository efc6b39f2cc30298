"""Which family runs which checkpoint."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from tpu_mm.errors import CheckpointError
from tpu_mm.models.contract import Model
from tpu_mm.models.families.glm4v import Glm4v
from tpu_mm.models.families.idefics3 import Idefics3
from tpu_mm.models.families.llama import Llama
from tpu_mm.models.families.llava import Llava
from tpu_mm.models.families.pixtral import Pixtral
from tpu_mm.models.families.qwen2_5_vl import Qwen25VL
from tpu_mm.models.families.qwen2_audio import Qwen2Audio
from tpu_mm.models.families.qwen2_vl import Qwen2VL
from tpu_mm.models.families.qwen3_vl import Qwen3VL
from tpu_mm.models.families.ultravox import Ultravox

FAMILIES: tuple[type[Model], ...] = (
    Glm4v,
    Idefics3,
    Llama,
    Llava,
    Pixtral,
    Qwen2Audio,
    Qwen2VL,
    Qwen25VL,
    Qwen3VL,
    Ultravox,
)


@dataclass(frozen=True)
class Blueprint:
    """All that another process needs to build the same model."""

    family: Callable[[Any], Model]
    config: Any
    towers: bool = True

    def build(self) -> Model:
        model = self.family(self.config)
        if not self.towers:
            model.drop_towers()
        return model


def family_of(name: str, config: Mapping[str, Any]) -> type[Model]:
    """From config.json as it lies, so that a checkpoint is refused before anything else of it is read."""
    vision = config.get("vision_config")
    tower = vision.get("model_type") if isinstance(vision, Mapping) else None
    # A family that asks for this tower replaces one that asks for none.
    fitting = [family for wanted in (None, tower) for family in FAMILIES if family.tower_type == wanted]
    known = {architecture: family for family in fitting for architecture in family.architectures}
    architectures = config.get("architectures")
    architecture = str(architectures[0]) if isinstance(architectures, list) and architectures else None
    if architecture not in known:
        what = f"the architecture {architecture}" if architecture else "no architectures in config.json"
        raise CheckpointError(f"{name} has {what}, which is not supported; {', '.join(known)} are")
    if config.get("quantization_config"):
        raise CheckpointError(f"{name} is quantised (its config has quantization_config); use the original checkpoint")
    return known[architecture]
