"""The part of an engine's configuration that turns prompts into requests, and tokens into text."""

from functools import cached_property
from typing import Any

from tpu_mm.config.options import Config
from tpu_mm.engine.grammars import Grammars
from tpu_mm.inputs.multimodal import MultiModalProcessor
from tpu_mm.inputs.preprocess import InputPreprocessor
from tpu_mm.loader.checkpoint import Checkpoint
from tpu_mm.models.encoder_inputs.base import MediaBudget
from tpu_mm.models.interfaces import Model
from tpu_mm.models.registry import ModelDefinition
from tpu_mm.runner.shapes import Shapes
from tpu_mm.scheduling.limits import SchedulerLimits


class InputConfig:
    """It needs no device and no weight, so it can go to another process. An `EngineConfig` arrives there as one."""

    config: Config
    checkpoint: Checkpoint
    model_definition: ModelDefinition
    model: Model
    mm_processor: MultiModalProcessor
    shapes: Shapes
    device_waits_for_host: bool  # the other processes then give way to the engine's

    @property
    def supported_tasks(self) -> tuple[str, ...]:
        if self.model.pooler:
            return ("embed", "score")
        if self.model.num_labels:
            return ("classify", "score") if self.model.num_labels == 1 else ("classify",)
        return ("generate",)

    @cached_property
    def limits(self) -> SchedulerLimits:
        return self.shapes.limits(self.config)

    @cached_property
    def preprocessor(self) -> InputPreprocessor:
        """Made on demand, since compiling needs no tokenizer."""
        return InputPreprocessor(self.checkpoint, self.model, self.config, self.mm_processor, self.shapes.max_model_len)

    @cached_property
    def grammars(self) -> Grammars:
        return Grammars(self.checkpoint, self.model.decoder.vocab_size, self.config.grammar_timeout)

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = (self.config, self.checkpoint, self.model_definition, self.shapes, self.mm_processor.budget)
        return _rebuild, arguments, {"device_waits_for_host": self.device_waits_for_host}


def _rebuild(
    config: Config, checkpoint: Checkpoint, definition: ModelDefinition, shapes: Shapes, media_budget: MediaBudget
) -> InputConfig:
    rebuilt = InputConfig()
    rebuilt.config = config
    rebuilt.checkpoint = checkpoint
    rebuilt.model_definition = definition
    rebuilt.model = definition.build()
    rebuilt.mm_processor = MultiModalProcessor(checkpoint, rebuilt.model, config, media_budget)
    rebuilt.shapes = shapes
    return rebuilt
