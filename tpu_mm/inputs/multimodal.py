"""All the media that an engine takes: each modality's options and buckets, and a prompt's items."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from precompile.target import GIB
from tpu_mm.config.options import Config
from tpu_mm.errors import CheckpointError, OptionError, RequestError, suggest
from tpu_mm.inputs.audio import AudioProcessor
from tpu_mm.inputs.base import ItemCache, MediaLimits, ModalityProcessor
from tpu_mm.inputs.image import Embeddings, ImageProcessor, are_embeddings, load_embeddings
from tpu_mm.inputs.prompt_budget import PromptBudget
from tpu_mm.inputs.video import VideoProcessor
from tpu_mm.loader.checkpoint import Checkpoint
from tpu_mm.models.encoder_inputs.base import (
    PRECOMPUTED,
    PRECOMPUTED_BUCKET,
    MediaBudget,
    Options,
    PrecomputedEmbeddings,
)
from tpu_mm.models.interfaces import Model
from tpu_mm.request import MultiModalItem

PROCESSORS: tuple[type[ModalityProcessor], ...] = (ImageProcessor, VideoProcessor, AudioProcessor)
GROUPS = {"image": "images_kwargs", "video": "videos_kwargs", "audio": "audio_kwargs"}  # options for one modality
RIVALS = {"fps": ("num_frames",), "num_frames": ("fps",), "size": ("min_pixels", "max_pixels")}  # set the same thing


class MultiModalProcessor:
    def __init__(self, checkpoint: Checkpoint, model: Model, config: Config, room: MediaBudget) -> None:
        self._limits, self._given = config.limit_mm_per_prompt or {}, config.mm_processor_kwargs or {}
        self.cache, limits = ItemCache(int(config.mm_processor_cache_gb * GIB)), MediaLimits.of(config)
        self._all = {
            maker.modality: maker(checkpoint, model.encoders[maker.modality], room, self.cache, limits)
            for maker in PROCESSORS
            if maker.modality in model.encoders
        }
        self.processors = {modality: each for modality, each in self._all.items() if self._limits.get(modality) != 0}
        self._ready = (
            PrecomputedEmbeddings(model.row_width) if config.enable_mm_embeds and "image" in self.processors else None
        )
        try:
            self.engine_options = self.shares(self._given) if self.processors else {}
            self.buckets = self._share_graphs() | ({PRECOMPUTED: (PRECOMPUTED_BUCKET,)} if self._ready else {})
            for modality, maker in self.processors.items():
                if self.engine_options[modality]:
                    maker.make(maker.sample(), f"a trial {modality}", self.engine_options[modality])
        except CheckpointError:
            raise
        except (TypeError, ValueError) as error:
            raise OptionError(f"--mm-processor-kwargs: {error}") from error

    def items(
        self,
        sources: Mapping[str, Sequence[Any]],
        overrides: Any = None,
        *,
        token_ids: Sequence[int] = (),
        cache_salt: str = "",
    ) -> Iterator[MultiModalItem]:
        """One at a time, so that the caller can stop when there are too many. `token_ids` are their prompt's."""
        sources = {modality: _each(modality, given) for modality, given in sources.items()}
        for modality, each in sources.items():
            self.check_count(modality, len(each))
        if not isinstance(overrides, Mapping | None):
            raise RequestError("mm_processor_kwargs must be a dict")
        try:
            shares = self.shares(overrides) if overrides else {}
            options = {modality: _over(self.engine_options[modality], shares.get(modality, {})) for modality in sources}
            makers = {modality: self.processors[modality].salted(cache_salt) for modality in sources}
            budget = PromptBudget(makers, sources, options, token_ids)
            for modality in budget.order:
                each = sources[modality]
                givens = budget.bounded(modality, _for_each(options[modality], len(each)))
                for number, (source, given) in enumerate(zip(each, givens), 1):
                    item = self._make(makers[modality], source, f"{modality} {number}", given, len(each) == 1)
                    budget.spend(item)
                    yield item
        except (RequestError, CheckpointError):
            raise
        except (TypeError, ValueError) as error:
            raise RequestError(f"mm_processor_kwargs: {error}") from error

    def reset_cache(self) -> None:
        self.cache.clear()

    def _make(self, maker: ModalityProcessor, source: Any, name: str, given: Options, alone: bool) -> MultiModalItem:
        if not isinstance(maker, ImageProcessor):
            return maker.make(source, name, given)
        if not isinstance(source, Embeddings):
            return maker.make(source, name, given, alone)
        if not self._ready:
            raise RequestError(f"{name} is embeddings, and --enable-mm-embeds is off")
        return maker.from_embeddings(source, name, given, self._ready, alone)

    def check_count(self, modality: str, count: int) -> None:
        if modality not in self._all:
            raise RequestError(f"the prompt has {refusal(modality, self._all)}")
        if count > (most := self._limits.get(modality, count)):
            raise RequestError(f"the prompt has {count} {modality}(s); --limit-mm-per-prompt allows {most}")
        if count > (most := self._all[modality].layout.most_items or count):
            raise RequestError(f"the prompt has {count} {modality}s, and this model takes {most}")

    def shares(self, given: Options) -> dict[str, dict[str, Any]]:
        """As in transformers, an option goes to each modality that knows it. transformers would only warn of others."""
        groups = {GROUPS[modality]: [maker] for modality, maker in self._all.items()}
        shares: dict[str, dict[str, Any]] = {modality: {} for modality in self._all}
        flat = {name: value for name, value in given.items() if name not in groups}
        listed = [(flat, list(self._all.values())), *((given[name], groups[name]) for name in groups if name in given)]
        for options, makers in listed:
            if not isinstance(options, Mapping):
                raise ValueError(f"{GROUPS[makers[0].modality]} must be a dict")
            for name, value in options.items():
                if not (takers := [maker for maker in makers if name in maker.known_options]):
                    known = {option for maker in makers for option in maker.known_options}
                    raise ValueError(f"this model's processor has no option {name}{suggest(str(name), known)}")
                for maker in takers:
                    shares[maker.modality][name] = value
        return shares

    def _share_graphs(self) -> dict[str, tuple[int, ...]]:
        """A set of graphs for each tower, named for the first modality that uses it."""
        buckets: dict[str, tuple[int, ...]] = {}
        for modality, maker in self.processors.items():
            own = tuple(maker.layout.buckets(maker.options(self.engine_options[modality]), maker.budget))
            inputs = maker.layout.shapes(own[0])
            maker.graphs = next(name for name, each in self.processors.items() if each.layout.shapes(own[0]) == inputs)
            buckets[maker.graphs] = max(own, buckets.get(maker.graphs, own), key=max)
        for maker in self.processors.values():
            maker.largest_bucket = buckets[maker.graphs][-1]
        return buckets


def refusal(modality: str, taken: Collection[str]) -> str:
    what, (*others, last) = {"image": "an image", "video": "a video"}.get(modality, modality), ["text", *taken]
    return f"{what}, but this model takes only {', '.join(others)}{' and ' * bool(others)}{last}"


def _over(engines: Options, requests: Options) -> Options:
    replaced = {rival for name, value in requests.items() if value is not None for rival in RIVALS.get(name, ())}
    return {name: value for name, value in engines.items() if name not in replaced} | dict(requests)


def _for_each(given: Options, count: int) -> list[Options]:
    """Qwen's own tools give a list with each video's fps."""
    if not isinstance(rates := given.get("fps"), list | tuple):
        return [given] * count
    if len(rates) != count:
        raise ValueError(f"fps lists {len(rates)} rate(s) for {count} video(s)")
    return [{**given, "fps": rate} for rate in rates]


def _each(modality: str, sources: Sequence[Any]) -> list[Any]:
    """One tensor of embeddings may stand for several images."""
    parts = (load_embeddings(x) if modality == "image" and are_embeddings(x) else [x] for x in sources)
    return [each for part in parts for each in part]


SIZES = ("size", "min_pixels", "max_pixels")  # up to the engine's, or the published
COUNTS = ("min_patches", "max_patches", "max_crops", "pan_and_scan_max_num_crops")  # the same
# These only choose among what the file holds, and the limits on frames apply after them.
FREE = ("fps", "num_frames", "min_frames", "max_frames")
SWITCHES = ("do_sample_frames", "do_image_splitting", "crop_to_patches", "do_pan_and_scan")
MOST_FRAMES = 10_000  # for any of FREE: a processor lists its frames before we can count them


def check_processor_options(
    media: MultiModalProcessor, given: Mapping[str, Any] | None, modalities: Collection[str]
) -> None:
    if not given:
        return
    try:
        shares = media.shares(given)
    except ValueError as error:
        raise RequestError(f"mm_processor_kwargs: {str(error)[:200]}") from error
    for modality in modalities:
        maker, engines = media.processors[modality], media.engine_options[modality]
        for name, value in shares[modality].items():
            if name in SWITCHES and not isinstance(value, bool):
                raise RequestError(f"mm_processor_kwargs: {name} must be true or false")
            if name in SWITCHES or value == engines.get(name, getattr(maker.hf_preprocessor, name, None)):
                continue
            if name not in (*SIZES, *COUNTS, *FREE):
                raise RequestError(f"mm_processor_kwargs: {name} can be changed only at start, not by a request")
            most = MOST_FRAMES if name in FREE else _ceiling(maker, engines, SIZES if name in SIZES else COUNTS)
            if name == "size" and not isinstance(value, dict):
                raise RequestError('mm_processor_kwargs: size must be an object, such as {"longest_edge": 512}')
            if not all(0 < each <= most for each in _numbers(value)):
                raise RequestError(f"mm_processor_kwargs: {name} may be at most {most} here, and must be above 0")


def _ceiling(maker: ModalityProcessor, engines: Mapping[str, Any], names: Collection[str]) -> float:
    known = [(maker.options(engines).get(name), getattr(maker.hf_preprocessor, name, None)) for name in names]
    return max(_numbers(known), default=0)


def _numbers(value: Any) -> Iterator[float]:
    if isinstance(value, int | float):
        yield value
    elif isinstance(value, str):
        yield from [float(value)] if value.isdecimal() else []
    elif value is not None:
        for each in value.values() if isinstance(value, Mapping) else value:  # transformers' sizes give pairs
            yield from _numbers(each)
