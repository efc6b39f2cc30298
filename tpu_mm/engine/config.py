"""All that follows from the options, the model's small files and the target: no weight and no compile."""

import logging
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from precompile.bundle import Bundle
from precompile.compile import Builder
from precompile.graph import Graph
from precompile.target import Target, attached
from tpu_mm.config.options import Config, flag
from tpu_mm.distributed.group import Group
from tpu_mm.engine.structured_output import Grammars
from tpu_mm.errors import OptionError
from tpu_mm.inputs.multimodal import MultiModalProcessor
from tpu_mm.inputs.preprocess import InputPreprocessor
from tpu_mm.inputs.prompt_budget import largest_image, video_room
from tpu_mm.loader.checkpoint import Checkpoint
from tpu_mm.models.encoder_inputs.base import MediaBudget
from tpu_mm.models.registry import ModelDefinition
from tpu_mm.process import show_logs
from tpu_mm.runner.graphs import list_graphs
from tpu_mm.runner.memory_plan import choose_shapes, wanted_length
from tpu_mm.runner.shapes import Shapes, defaults
from tpu_mm.runner.weight_layout import WeightLayout

log = logging.getLogger(__name__)


class EngineConfig:
    def __init__(self, config: Config, target: Target | None = None) -> None:
        show_logs()
        self.config, self.target = config, target or attached(config.tensor_parallel_size)
        self.checkpoint = Checkpoint(config.model, config.revision, config.download_dir)
        self.model_definition = ModelDefinition(self.checkpoint.family, self.checkpoint.config)
        with self.checkpoint.reading("config.json"):
            self.model = self.model_definition.build()
        self._check_task()
        self._media_length = wanted_length(config, self.model, self.target.chip)
        self.mm_processor = MultiModalProcessor(self.checkpoint, self.model, config, self._room(self._media_length))
        if self.model.encoders and not self.mm_processor.processors:
            self.model_definition = replace(self.model_definition, towers=False)
            self.model.drop_towers()
        self.shapes = self._choose_shapes()
        self.limits = self.shapes.limits(config)
        int8 = config.quantization == "int8"
        self.layout = WeightLayout(self.model, len(self.target.devices), self.target.chip is not None, int8)
        self.grammars = Grammars(self.checkpoint, self.model.decoder.vocab_size)

    @cached_property
    def preprocessor(self) -> InputPreprocessor:
        """On demand, since compiling needs no tokenizer."""
        return InputPreprocessor(self.checkpoint, self.model, self.config, self.mm_processor, self.shapes.max_model_len)

    def graphs(self) -> list[Graph]:
        fields = self.checkpoint.graph_fields()
        return list_graphs(self.model_definition, self.model, fields, self.layout, self.shapes, self.target)

    def builder(self, group: Group | None = None) -> Builder:
        bundle = Bundle(self.config.bundle_location)
        return Builder(self.target, bundle, self.config.require_bundle, group.gather if group else None)

    def summary(self) -> dict[str, object]:
        """What the options came to, under the options' names."""
        shapes = self.shapes
        chosen: dict[str, object] = {
            "dtype": shapes.dtype,
            "max-model-len": shapes.max_model_len,
            "max-num-batched-tokens": shapes.token_buckets[-1],
            "max-num-seqs": shapes.max_num_seqs,
            "block-size": shapes.page_size,
            "kv-pages": shapes.num_kv_pages,
            "tensor-parallel-size": self.layout.tp_size,
        }
        if self.layout.int8:
            chosen["quantization"] = "int8"
        if shapes.fp8:
            chosen["kv-cache-dtype"] = "fp8"
        if self.mm_processor.processors:
            chosen["encoder-cache-size"] = shapes.encoder_cache_size
        if images := self.mm_processor.processors.get("image"):
            size = images.options(self.mm_processor.engine_options["image"]).get("size") or images.hf_preprocessor.size
            chosen["image-size"] = dict(size) if isinstance(size, Iterable) else size
        return chosen

    def announce(self) -> None:
        chosen = ", ".join(f"{name} {value}" for name, value in self.summary().items())
        log.info("%s for %s: %s", self.config.model, self.target.name, chosen)

    def _check_task(self) -> None:
        """vLLM's options can convert a model. Here they can only agree with its architecture."""
        own = ("classify", "pooling") if self.model.num_labels else ("generate",)
        for name in ("task", "runner", "convert"):
            if (value := getattr(self.config, name)) not in ("auto", "none", *own):
                kind = "a classifier" if self.model.num_labels else "no ForSequenceClassification"
                raise OptionError(f"{flag(name)} is {value}, but {self.config.model} is {kind}")

    def _choose_shapes(self) -> Shapes:
        """The default length follows the largest image, and the media's sizes follow the length that memory holds."""
        image_rows = 0
        if images := self.mm_processor.processors.get("image"):
            # Users give a huge size to mean no bound, and that must not ask for a huge context.
            image_rows = min(
                largest_image(images, self.mm_processor.engine_options["image"]), largest_image(images, {})
            )
        self._size_media_for(wanted_length(self.config, self.model, self.target.chip, image_rows))
        shapes = choose_shapes(self.config, self.model, self.target, self.mm_processor.buckets, image_rows)
        self._size_media_for(shapes.max_model_len)
        return replace(shapes, encoder_buckets=self.mm_processor.buckets)

    def _size_media_for(self, length: int) -> None:
        if length != self._media_length:
            self.mm_processor = MultiModalProcessor(self.checkpoint, self.model, self.config, self._room(length))
            self._media_length = length

    def _room(self, length: int) -> MediaBudget:
        """An item whose size is free fits the context, the pool, and a step if it may not be split."""
        config = self.config
        step_tokens = config.max_num_batched_tokens if config.disable_chunked_mm_input else None
        most = min(length, config.encoder_cache_size or length, step_tokens or length)
        return MediaBudget(
            image=most,
            video=min(most, video_room(length)),
            item=min(most, length // 2),
            batch=defaults(self.target.chip).encoder_batch_rows,
            prompt=length,
        )


def create_engine_config(config: Config) -> EngineConfig:
    """For this machine. A required bundle that was built for one of its chips runs on one, unless the options say."""
    engine_config = EngineConfig(config)
    free = config.tensor_parallel_size is None and engine_config.layout.tp_size > 1 and engine_config.target.hosts == 1
    if free and config.require_bundle and not engine_config.builder().holds(engine_config.graphs()[0]):
        with suppress(OptionError):  # such as that it does not fit one
            single = EngineConfig(replace(config, tensor_parallel_size=1))
            if single.builder().holds(single.graphs()[0]):
                log.warning(
                    "the bundle is for %s, so only one device of %s is used",
                    single.target.name,
                    engine_config.target.name,
                )
                return single
    return engine_config
