"""All that follows from the options, the model's small files and the target: no weight and no compile."""

import logging
from collections.abc import Iterable

from precompile.build import Builder
from precompile.bundle import Bundle
from precompile.graph import Graph
from precompile.target import GIB, Target, attached
from tpu_mm.config.options import Config
from tpu_mm.inputs.items import ImageItems
from tpu_mm.inputs.prompts import Prompts
from tpu_mm.models.checkpoint import Checkpoint
from tpu_mm.models.registry import Blueprint
from tpu_mm.runner.graphs import list_graphs
from tpu_mm.runner.shapes import choose_shapes, defaults, wanted_length

log = logging.getLogger(__name__)


class Setup:
    def __init__(self, config: Config, target: Target | None = None) -> None:
        _show_logs()
        self.config, self.target = config, target or attached()
        self.checkpoint = Checkpoint(config.model, config.revision, config.download_dir)
        self.blueprint = Blueprint(self.checkpoint.family, self.checkpoint.config, self.target.chip is not None)
        with self.checkpoint.reading("config.json"):
            self.model = self.blueprint.build()
        self.images = self._image_items()
        encoder_buckets = {"image": tuple(self.images.buckets)} if self.images else {}
        self.shapes = choose_shapes(config, self.model, self.target, encoder_buckets)
        self.limits = self.shapes.limits(config)
        self.prompts = Prompts(self.checkpoint, self.model, config, self.images, self.shapes.max_length)

    def graphs(self) -> list[Graph]:
        return list_graphs(self.blueprint, self.model, self.checkpoint.graph_fields(), self.shapes)

    def builder(self) -> Builder:
        return Builder(self.target, Bundle(self.config.bundle_path), self.config.require_bundle)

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
        }
        if self.images:
            size = self.images.options.get("size") or self.checkpoint.processor.image_processor.size
            chosen |= {
                "encoder-cache-size": shapes.pool_rows,
                "image-size": dict(size) if isinstance(size, Iterable) else size,
            }
        return chosen

    def announce(self) -> None:
        chosen = ", ".join(f"{name} {value}" for name, value in self.summary().items())
        log.info("%s for %s: %s", self.config.model, self.target.name, chosen)

    def _image_items(self) -> ImageItems | None:
        config, usual = self.config, defaults(self.target)
        if "image" not in self.model.encoders or (config.limit_mm_per_prompt or {}).get("image") == 0:
            return None
        # An image whose size is free leaves half the context to the text, and fits the pool.
        length = wanted_length(config, self.model, self.target)
        most_rows = min(usual.image_rows, length // 2, config.encoder_cache_size or length)
        return ImageItems(
            self.checkpoint.processor,
            self.model.encoders["image"],
            config.mm_processor_kwargs or {},
            most_rows,
            usual.encoder_batch_rows,
            int(config.mm_processor_cache_gb * GIB),
        )


def _show_logs() -> None:
    """On standard error, unless the program has set up logging itself."""
    for logger in map(logging.getLogger, ("tpu_mm", "precompile")):
        if not logger.hasHandlers():
            logger.addHandler(handler := logging.StreamHandler())
            handler.setFormatter(logging.Formatter("tpu-mm: %(levelname)s: %(message)s"))
            logger.setLevel(logger.level or logging.INFO)
            logger.propagate = False
