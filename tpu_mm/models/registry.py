"""Which family runs which checkpoint."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from tpu_mm.errors import CheckpointError
from tpu_mm.models.contract import Model
from tpu_mm.models.families.idefics3 import Idefics3
from tpu_mm.models.families.llama import Llama
from tpu_mm.models.families.llava import Llava
from tpu_mm.models.families.qwen2_vl import Qwen2VL

FAMILIES: tuple[type[Model], ...] = (Idefics3, Llama, Llava, Qwen2VL)


@dataclass(frozen=True)
class Blueprint:
    """All that another process needs to build the same model."""

    family: Callable[[Any], Model]
    config: Any

    def build(self) -> Model:
        return self.family(self.config)


def family_of(name: str, config: Mapping[str, Any]) -> type[Model]:
    """From config.json as it lies, so that a checkpoint is refused before anything else of it is read."""
    known = {architecture: family for family in FAMILIES for architecture in family.architectures}
    architectures = config.get("architectures")
    architecture = str(architectures[0]) if isinstance(architectures, list) and architectures else None
    if architecture not in known:
        what = f"the architecture {architecture}" if architecture else "no architectures in config.json"
        raise CheckpointError(f"{name} has {what}, which is not supported; {', '.join(known)} are")
    if config.get("quantization_config"):
        raise CheckpointError(f"{name} is quantised (its config has quantization_config); use the original checkpoint")
    return known[architecture]
