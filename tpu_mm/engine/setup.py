"""All that follows from the options, the model's small files and the target: no weight and no compile."""

import logging
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from precompile.build import Builder
from precompile.bundle import Bundle
from precompile.graph import Graph
from precompile.target import Target, attached
from tpu_mm.config.options import Config, flag
from tpu_mm.engine.grammars import Grammars
from tpu_mm.engine.logs import show_logs
from tpu_mm.errors import OptionError
from tpu_mm.hosts.group import Group
from tpu_mm.inputs.fitting import largest_image, video_room
from tpu_mm.inputs.media import Media
from tpu_mm.inputs.prompts import Prompts
from tpu_mm.models.checkpoint import Checkpoint
from tpu_mm.models.encoders.encoder import Room
from tpu_mm.models.registry import Blueprint
from tpu_mm.runner.graphs import list_graphs
from tpu_mm.runner.layout import Layout
from tpu_mm.runner.shapes import Shapes, defaults
from tpu_mm.runner.sizing import choose_shapes, wanted_length

log = logging.getLogger(__name__)


class Setup:
    def __init__(self, config: Config, target: Target | None = None) -> None:
        show_logs()
        self.config, self.target = config, target or attached(config.tensor_parallel_size)
        self.checkpoint = Checkpoint(config.model, config.revision, config.download_dir)
        self.blueprint = Blueprint(self.checkpoint.family, self.checkpoint.config)
        with self.checkpoint.reading("config.json"):
            self.model = self.blueprint.build()
        self._check_task()
        self._media_length = wanted_length(config, self.model, self.target.chip)
        self.media = Media(self.checkpoint, self.model, config, self._room(self._media_length))
        if self.model.encoders and not self.media.makers:
            self.blueprint = replace(self.blueprint, towers=False)
            self.model.drop_towers()
        self.shapes = self._choose_shapes()
        self.limits = self.shapes.limits(config)
        int8 = config.quantization == "int8"
        self.layout = Layout(self.model, len(self.target.devices), self.target.chip is not None, int8)
        self.grammars = Grammars(self.checkpoint, self.model.decoder.vocab)

    @cached_property
    def prompts(self) -> Prompts:
        """On demand, since compiling needs no tokenizer."""
        return Prompts(self.checkpoint, self.model, self.config, self.media, self.shapes.max_length)

    def graphs(self) -> list[Graph]:
        fields = self.checkpoint.graph_fields()
        return list_graphs(self.blueprint, self.model, fields, self.layout, self.shapes, self.target)

    def builder(self, group: Group | None = None) -> Builder:
        bundle = Bundle(self.config.bundle_location)
        return Builder(self.target, bundle, self.config.require_bundle, group.gather if group else None)

    def summary(self) -> dict[str, object]:
        """What the options came to, under the options' names."""
        shapes = self.shapes
        chosen: dict[str, object] = {
            "dtype": shapes.dtype,
            "max-model-len": shapes.max_length,
            "max-num-batched-tokens": shapes.token_buckets[-1],
            "max-num-seqs": shapes.slots,
            "block-size": shapes.page_size,
            "kv-pages": shapes.kv_pages,
            "tensor-parallel-size": self.layout.ways,
        }
        if self.layout.int8:
            chosen["quantization"] = "int8"
        if shapes.fp8:
            chosen["kv-cache-dtype"] = "fp8"
        if self.media.makers:
            chosen["encoder-cache-size"] = shapes.pool_rows
        if images := self.media.makers.get("image"):
            size = images.options(self.media.given["image"]).get("size") or images.preprocessor.size
            chosen["image-size"] = dict(size) if isinstance(size, Iterable) else size
        return chosen

    def announce(self) -> None:
        chosen = ", ".join(f"{name} {value}" for name, value in self.summary().items())
        log.info("%s for %s: %s", self.config.model, self.target.name, chosen)

    def _check_task(self) -> None:
        """vLLM's options can convert a model. Here they can only agree with its architecture."""
        own = ("classify", "pooling") if self.model.labels else ("generate",)
        for name in ("task", "runner", "convert"):
            if (value := getattr(self.config, name)) not in ("auto", "none", *own):
                kind = "a classifier" if self.model.labels else "no ForSequenceClassification"
                raise OptionError(f"{flag(name)} is {value}, but {self.config.model} is {kind}")

    def _choose_shapes(self) -> Shapes:
        """The default length follows the largest image, and the media's sizes follow the length that memory holds."""
        image_rows = 0
        if images := self.media.makers.get("image"):
            # Users give a huge size to mean no bound, and that must not ask for a huge context.
            image_rows = min(largest_image(images, self.media.given["image"]), largest_image(images, {}))
        self._size_media_for(wanted_length(self.config, self.model, self.target.chip, image_rows))
        shapes = choose_shapes(self.config, self.model, self.target, self.media.buckets, image_rows)
        self._size_media_for(shapes.max_length)
        return replace(shapes, encoder_buckets=self.media.buckets)

    def _size_media_for(self, length: int) -> None:
        if length != self._media_length:
            self.media = Media(self.checkpoint, self.model, self.config, self._room(length))
            self._media_length = length

    def _room(self, length: int) -> Room:
        """An item whose size is free fits the context, the pool, and a step if it may not be split."""
        config = self.config
        step_tokens = config.max_num_batched_tokens if config.disable_chunked_mm_input else None
        most = min(length, config.encoder_cache_size or length, step_tokens or length)
        return Room(
            image=most,
            video=min(most, video_room(length)),
            item=min(most, length // 2),
            batch=defaults(self.target.chip).encoder_batch_rows,
            prompt=length,
        )


def set_up(config: Config) -> Setup:
    """For this machine. A required bundle that was built for one of its chips runs on one, unless the options say."""
    setup = Setup(config)
    free = config.tensor_parallel_size is None and setup.layout.ways > 1 and setup.target.hosts == 1
    if free and config.require_bundle and not setup.builder().holds(setup.graphs()[0]):
        with suppress(OptionError):  # such as that it does not fit one
            single = Setup(replace(config, tensor_parallel_size=1))
            if single.builder().holds(single.graphs()[0]):
                log.warning(
                    "the bundle is for %s, so only one device of %s is used", single.target.name, setup.target.name
                )
                return single
    return setup
