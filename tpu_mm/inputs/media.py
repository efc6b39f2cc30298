"""All the media that an engine takes: each modality's options and buckets, and a prompt's items."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from precompile.accelerators import GIB
from tpu_mm.config.options import Config
from tpu_mm.errors import CheckpointError, OptionError, RequestError, suggest
from tpu_mm.inputs.embeddings import Embeddings, are_embeddings, load_embeddings
from tpu_mm.inputs.fitting import Budget
from tpu_mm.inputs.items.audio import AudioMaker
from tpu_mm.inputs.items.cache import ItemCache
from tpu_mm.inputs.items.image import ImageMaker
from tpu_mm.inputs.items.maker import Maker
from tpu_mm.inputs.items.video import VideoMaker
from tpu_mm.inputs.limits import MediaLimits
from tpu_mm.models.checkpoint import Checkpoint
from tpu_mm.models.contract import Model
from tpu_mm.models.encoders.encoder import Options, Room
from tpu_mm.models.encoders.ready import READY, READY_ROWS, Ready
from tpu_mm.records.request import Item

MAKERS: tuple[type[Maker], ...] = (ImageMaker, VideoMaker, AudioMaker)
GROUPS = {"image": "images_kwargs", "video": "videos_kwargs", "audio": "audio_kwargs"}  # options for one modality
RIVALS = {"fps": ("num_frames",), "num_frames": ("fps",), "size": ("min_pixels", "max_pixels")}  # set the same thing


class Media:
    def __init__(self, checkpoint: Checkpoint, model: Model, config: Config, room: Room) -> None:
        self._limits, self._given = config.limit_mm_per_prompt or {}, config.mm_processor_kwargs or {}
        self.cache, limits = ItemCache(int(config.mm_processor_cache_gb * GIB)), MediaLimits.of(config)
        self._all = {
            maker.modality: maker(checkpoint, model.encoders[maker.modality], room, self.cache, limits)
            for maker in MAKERS
            if maker.modality in model.encoders
        }
        self.makers = {modality: each for modality, each in self._all.items() if self._limits.get(modality) != 0}
        self._ready = Ready(model.row_width) if config.enable_mm_embeds and "image" in self.makers else None
        try:
            self.given = self.shares(self._given) if self.makers else {}
            self.buckets = self._share_graphs() | ({READY: (READY_ROWS,)} if self._ready else {})
            for modality, maker in self.makers.items():
                if self.given[modality]:
                    maker.make(maker.sample(), f"a trial {modality}", self.given[modality])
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
    ) -> Iterator[Item]:
        """One at a time, so that the caller can stop when there are too many. `token_ids` are their prompt's."""
        sources = {modality: _each(modality, given) for modality, given in sources.items()}
        for modality, each in sources.items():
            self.check_count(modality, len(each))
        if not isinstance(overrides, Mapping | None):
            raise RequestError("mm_processor_kwargs must be a dict")
        try:
            shares = self.shares(overrides) if overrides else {}
            options = {modality: _over(self.given[modality], shares.get(modality, {})) for modality in sources}
            makers = {modality: self.makers[modality].salted(cache_salt) for modality in sources}
            budget = Budget(makers, sources, options, token_ids)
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

    def forget(self) -> None:
        self.cache.clear()

    def _make(self, maker: Maker, source: Any, name: str, given: Options, alone: bool) -> Item:
        if not isinstance(maker, ImageMaker):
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
        if count > (most := self._all[modality].encoder.most_items or count):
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
        for modality, maker in self.makers.items():
            own = tuple(maker.encoder.buckets(maker.options(self.given[modality]), maker.room))
            inputs = maker.encoder.shapes(own[0])
            maker.graphs = next(name for name, each in self.makers.items() if each.encoder.shapes(own[0]) == inputs)
            buckets[maker.graphs] = max(own, buckets.get(maker.graphs, own), key=max)
        for maker in self.makers.values():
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
