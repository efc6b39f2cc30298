"""All the media that an engine takes: each modality's options and buckets, and a prompt's items."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from precompile.target import GIB
from tpu_mm.config.options import Config
from tpu_mm.errors import CheckpointError, OptionError, RequestError, suggest
from tpu_mm.inputs.audio import AudioProcessor
from tpu_mm.inputs.base import ItemCache, MediaLimits, ModalityProcessor
from tpu_mm.inputs.documents import Page
from tpu_mm.inputs.encoder_decoder import WindowProcessor
from tpu_mm.inputs.image import ImageEmbeddings, ImageProcessor, are_embeddings, load_embeddings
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
from tpu_mm.models.encoder_inputs.pixels import RawPixels
from tpu_mm.models.interfaces import Model
from tpu_mm.request import MultiModalItem

PROCESSOR_CLASSES: tuple[type[ModalityProcessor], ...] = (ImageProcessor, VideoProcessor, AudioProcessor)
# The key of mm_processor_kwargs that holds options for only one modality.
MODALITY_KWARGS = {"image": "images_kwargs", "video": "videos_kwargs", "audio": "audio_kwargs"}
# A request's option -> the engine's options that set the same thing, and that it therefore replaces.
REPLACED_OPTIONS = {"fps": ("num_frames",), "num_frames": ("fps",), "size": ("min_pixels", "max_pixels")}

# The options that a client of the server may change. Sizes and tile counts go up to the engine's or the published ones.
SIZE_OPTIONS = ("size", "min_pixels", "max_pixels", "scale_resolution")
TILE_OPTIONS = (
    "min_patches",
    "max_patches",
    "max_crops",
    "pan_and_scan_max_num_crops",
    "max_soft_tokens",
    "max_slice_nums",
)
SWITCH_OPTIONS = (
    "do_sample_frames",
    "do_image_splitting",
    "crop_to_patches",
    "do_pan_and_scan",
    "slice_mode",
    "use_image_id",
)
# These only choose among the frames that a file has, and the limits on frames apply after them.
FRAME_OPTIONS = ("fps", "num_frames", "min_frames", "max_frames", "max_num_frames")
MAX_FRAME_OPTION = 10_000  # since a processor lists its frames before we can count them


class MultiModalProcessor:
    """Holds a processor for each modality, and the cache that they share."""

    def __init__(self, checkpoint: Checkpoint, model: Model, config: Config, budget: MediaBudget) -> None:
        self._limit_mm_per_prompt = config.limit_mm_per_prompt or {}
        self.budget = budget
        self.cache = ItemCache(int(config.mm_processor_cache_gb * GIB))
        self._all_processors: dict[str, ModalityProcessor] = {}  # of each modality that the model takes
        self.processors: dict[str, ModalityProcessor] = {}  # of those that are not turned off
        for processor_class in (WindowProcessor,) if model.is_encoder_decoder else PROCESSOR_CLASSES:
            modality = processor_class.modality
            if modality not in model.encoders:
                continue
            self._all_processors[modality] = processor_class(
                checkpoint,
                layout=model.encoders[modality],
                budget=budget,
                cache=self.cache,
                limits=MediaLimits.of(config),
            )
            if self._limit_mm_per_prompt.get(modality) != 0:
                self.processors[modality] = self._all_processors[modality]

        self._precomputed: PrecomputedEmbeddings | None = None
        self._cross_attends = model.cross_attends
        if config.enable_mm_embeds and "image" in self.processors and not model.cross_attends:
            self._precomputed = PrecomputedEmbeddings(model.embeds_width)

        try:
            # Each modality's share of --mm-processor-kwargs.
            self.engine_options = self.split_by_modality(config.mm_processor_kwargs or {}) if self.processors else {}
            if "video" in self.processors:  # --mm-processor-kwargs wins over --media-io-kwargs
                self.engine_options["video"] = dict(_override(config.video_sampling, self.engine_options["video"]))
            self.buckets = self._assign_graphs()
            self._try_engine_options()
        except CheckpointError:
            raise
        except (TypeError, ValueError) as error:
            raise OptionError(f"--mm-processor-kwargs: {error}") from error

    @property
    def uint8_encoders(self) -> frozenset[str]:
        """The names of the encode graphs that take uint8 pixels."""
        processors = self.processors.values()
        return frozenset(processor.graphs for processor in processors if isinstance(processor.inputs, RawPixels))

    def items(
        self,
        sources: Mapping[str, Sequence[Any]],
        mm_processor_kwargs: Any = None,
        *,
        token_ids: Sequence[int] = (),
        cache_salt: str = "",
        check_only: bool = False,
    ) -> Iterator[MultiModalItem]:
        """A prompt's items, one at a time, so that the caller can stop when there are too many.

        `sources` is by modality, and `token_ids` is the prompt's text, which the items share the context with.
        With `check_only`, an image's item may have another image's pixels.
        """
        sources = dict(sources)
        if "image" in sources:
            sources["image"] = _unpack_embeddings(sources["image"])
        for modality, modality_sources in sources.items():
            self.check_count(modality, len(modality_sources))
        if not isinstance(mm_processor_kwargs, Mapping | None):
            raise RequestError("mm_processor_kwargs must be a dict")
        try:
            request_options = self.split_by_modality(mm_processor_kwargs) if mm_processor_kwargs else {}
            mm_kwargs = {
                modality: _override(self.engine_options[modality], request_options.get(modality, {}))
                for modality in sources
            }
            processors = {modality: self.processors[modality].with_salt(cache_salt) for modality in sources}
            budget = PromptBudget(processors, sources, mm_kwargs=mm_kwargs, token_ids=token_ids)
            for modality in budget.order:
                num_items = len(sources[modality])
                kwargs_per_item = budget.bounded(modality, _per_item(mm_kwargs[modality], num_items))
                for number, (source, item_kwargs) in enumerate(zip(sources[modality], kwargs_per_item), 1):
                    item = self._make_item(
                        processors[modality],
                        source,
                        name=source.name if isinstance(source, Page) else f"{modality} {number}",
                        mm_kwargs=item_kwargs,
                        is_only_item=num_items == 1,
                        check_only=check_only,
                    )
                    budget.spend(item)
                    yield processors[modality].numbered(item, index=number - 1)
        except (RequestError, CheckpointError):
            raise
        except (TypeError, ValueError) as error:
            raise RequestError(f"mm_processor_kwargs: {error}") from error

    def check_count(self, modality: str, num_items: int) -> None:
        if modality not in self._all_processors:
            raise RequestError(f"the prompt has {describe_unsupported(modality, self._all_processors)}")
        user_limit = self._limit_mm_per_prompt.get(modality)
        if user_limit is not None and num_items > user_limit:
            raise RequestError(f"the prompt has {num_items} {modality}(s); --limit-mm-per-prompt allows {user_limit}")
        model_limit = self._all_processors[modality].layout.max_items
        if model_limit and num_items > model_limit:
            raise RequestError(f"the prompt has {num_items} {modality}s, and this model takes {model_limit}")

    def reset_cache(self) -> None:
        self.cache.clear()

    def split_by_modality(self, mm_processor_kwargs: Options) -> dict[str, dict[str, Any]]:
        """As in transformers, an option goes to each modality that knows it. One that none knows is an error here."""
        by_modality: dict[str, dict[str, Any]] = {modality: {} for modality in self._all_processors}

        def distribute(options: Options, modalities: Collection[str]) -> None:
            known_options = {modality: self._all_processors[modality].known_options for modality in modalities}
            for name, value in options.items():
                takers = [modality for modality in modalities if name in known_options[modality]]
                if not takers:
                    hint = suggest(str(name), set[str]().union(*known_options.values()))
                    raise ValueError(f"this model's processor has no option {name}{hint}")
                for modality in takers:
                    by_modality[modality][name] = value

        nested_keys = {MODALITY_KWARGS[modality]: modality for modality in by_modality}
        shared_options = {name: value for name, value in mm_processor_kwargs.items() if name not in nested_keys}
        if shared_options:
            distribute(shared_options, list(by_modality))
        for key, modality in nested_keys.items():
            if key not in mm_processor_kwargs:
                continue
            if not isinstance(mm_processor_kwargs[key], Mapping):
                raise ValueError(f"{key} must be a dict")
            distribute(mm_processor_kwargs[key], [modality])
        return by_modality

    def _make_item(
        self,
        processor: ModalityProcessor,
        source: Any,
        name: str,
        mm_kwargs: Options,
        *,
        is_only_item: bool,
        check_only: bool,
    ) -> MultiModalItem:
        if not isinstance(processor, ImageProcessor):
            return processor.make_item(source, name, mm_kwargs)
        if not isinstance(source, ImageEmbeddings):
            make = processor.make_stand_in if check_only else processor.make_item
            return make(source, name, mm_kwargs, is_only_image=is_only_item)
        if self._cross_attends:
            raise RequestError(f"{name} is embeddings, and a model that reads images by cross-attention takes none")
        if not self._precomputed:
            raise RequestError(f"{name} is embeddings, and --enable-mm-embeds is off")
        return processor.make_item_from_embeddings(
            source, name, mm_kwargs, precomputed=self._precomputed, is_only_image=is_only_item
        )

    def _assign_graphs(self) -> dict[str, tuple[int, ...]]:
        """Tells each processor which encode graphs take its units, and returns their buckets by the graphs' name.

        Modalities whose inputs have the same shapes share graphs. Those are named for the first of the modalities,
        and have the buckets of the one that needs the largest.
        """
        buckets: dict[str, tuple[int, ...]] = {}
        for modality, processor in self.processors.items():
            options = processor.options(self.engine_options[modality])
            needed = tuple(processor.layout.buckets(options, processor.budget))
            processor.inputs = processor.choose_inputs(options)
            shapes = processor.inputs.shapes(needed[0])
            name = next(name for name, other in self.processors.items() if other.inputs.shapes(needed[0]) == shapes)
            processor.graphs = name
            if name not in buckets or max(needed) >= max(buckets[name]):
                buckets[name] = needed
        for processor in self.processors.values():
            processor.largest_bucket = buckets[processor.graphs][-1]
        if self._precomputed:
            buckets[PRECOMPUTED] = (PRECOMPUTED_BUCKET,)
        return buckets

    def _try_engine_options(self) -> None:
        """So that a bad option fails at start, and not in the first request. Compiling needs no tokenizer."""
        for modality, processor in self.processors.items():
            if self.engine_options[modality] and processor.checkpoint.has_tokenizer():
                processor.make_item(processor.dummy_source(), f"a trial {modality}", self.engine_options[modality])


def describe_unsupported(modality: str, supported: Collection[str]) -> str:
    """For example, "a video, but this model takes only text and image"."""
    noun = {"image": "an image", "video": "a video"}.get(modality, modality)
    *others, last = ["text", *supported]
    listing = f"{', '.join(others)} and {last}" if others else last
    return f"{noun}, but this model takes only {listing}"


def _unpack_embeddings(images: Sequence[Any]) -> list[Any]:
    """One source for each image, where one tensor of embeddings may have stood for several."""
    unpacked: list[Any] = []
    for source in images:
        if are_embeddings(source):
            unpacked.extend(load_embeddings(source))
        else:
            unpacked.append(source)
    return unpacked


def _override(engine_options: Options, request_options: Options) -> Options:
    merged = dict(engine_options)
    for name, replaced_names in REPLACED_OPTIONS.items():
        if request_options.get(name) is not None:
            for replaced_name in replaced_names:
                merged.pop(replaced_name, None)
    return merged | dict(request_options)


def _per_item(mm_kwargs: Options, num_items: int) -> list[Options]:
    """Each item's options. They differ only where fps lists each video's rate, as Qwen's own tools do."""
    rates = mm_kwargs.get("fps")
    if not isinstance(rates, list | tuple):
        return [mm_kwargs] * num_items
    if len(rates) != num_items:
        raise ValueError(f"fps lists {len(rates)} rate(s) for {num_items} video(s)")
    return [{**mm_kwargs, "fps": rate} for rate in rates]


def check_processor_options(
    mm_processor: MultiModalProcessor, mm_processor_kwargs: Mapping[str, Any] | None, modalities: Collection[str]
) -> None:
    """Refuses the options of an untrusted request that could make a processor take unbounded time or memory."""
    if not mm_processor_kwargs:
        return
    try:
        request_options = mm_processor.split_by_modality(mm_processor_kwargs)
    except ValueError as error:
        raise RequestError(f"mm_processor_kwargs: {str(error)[:200]}") from error
    for modality in modalities:
        processor = mm_processor.processors[modality]
        for name, value in request_options[modality].items():
            _check_option(name, value, processor=processor, engine_options=mm_processor.engine_options[modality])


def _check_option(name: str, value: Any, processor: ModalityProcessor, engine_options: Options) -> None:
    if name in SWITCH_OPTIONS:
        if not isinstance(value, bool):
            raise RequestError(f"mm_processor_kwargs: {name} must be true or false")
        return
    current_value = engine_options.get(name, getattr(processor.hf_preprocessor, name, None))
    if value == current_value:
        return
    maximum: float
    if name in FRAME_OPTIONS:
        maximum = MAX_FRAME_OPTION
    elif name in SIZE_OPTIONS:
        maximum = _largest_value(processor, engine_options, SIZE_OPTIONS)
    elif name in TILE_OPTIONS:
        maximum = _largest_value(processor, engine_options, TILE_OPTIONS)
    else:
        raise RequestError(f"mm_processor_kwargs: {name} can be changed only at start, not by a request")
    if name == "size" and not isinstance(value, dict):
        raise RequestError('mm_processor_kwargs: size must be an object, such as {"longest_edge": 512}')
    if not all(0 < number <= maximum for number in _numbers_in(value)):
        remedy = "" if name in FRAME_OPTIONS else "; for more, start the engine with it in --mm-processor-kwargs"
        raise RequestError(f"mm_processor_kwargs: {name} may be at most {maximum} here, and must be above 0{remedy}")


def _largest_value(processor: ModalityProcessor, engine_options: Options, names: Collection[str]) -> float:
    """The largest number that the engine or the checkpoint has for any of these options."""
    options = processor.options(engine_options)
    values = []
    for name in names:
        values.append(options.get(name))
        values.append(getattr(processor.hf_preprocessor, name, None))
    return max(_numbers_in(values), default=0)


def _numbers_in(value: Any) -> Iterator[float]:
    """Every number in a value of any depth. Iterating over one of transformers' sizes gives (name, number) pairs."""
    if isinstance(value, int | float):
        yield value
    elif isinstance(value, str):
        if value.isdecimal():
            yield float(value)
    elif value is not None:
        entries = value.values() if isinstance(value, Mapping) else value
        for entry in entries:
            yield from _numbers_in(entry)
