"""Which processor options a client may set. A processor scales and pads before its result can be checked."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from tpu_mm.errors import RequestError
from tpu_mm.inputs.items.maker import Maker
from tpu_mm.inputs.media import Media

SIZES = ("size", "min_pixels", "max_pixels")  # up to the engine's, or the published
COUNTS = ("min_patches", "max_patches", "max_crops", "pan_and_scan_max_num_crops")  # the same
# These only choose among what the file holds, and the limits on frames apply after them.
FREE = ("fps", "num_frames", "min_frames", "max_frames")
SWITCHES = ("do_sample_frames", "do_image_splitting", "crop_to_patches", "do_pan_and_scan")
MOST_FRAMES = 10_000  # for any of FREE: a processor lists its frames before we can count them


def check_processor_options(media: Media, given: Mapping[str, Any] | None, modalities: Collection[str]) -> None:
    if not given:
        return
    try:
        shares = media.shares(given)
    except ValueError as error:
        raise RequestError(f"mm_processor_kwargs: {str(error)[:200]}") from error
    for modality in modalities:
        maker, engines = media.makers[modality], media.given[modality]
        for name, value in shares[modality].items():
            if name in SWITCHES and not isinstance(value, bool):
                raise RequestError(f"mm_processor_kwargs: {name} must be true or false")
            if name in SWITCHES or value == engines.get(name, getattr(maker.preprocessor, name, None)):
                continue
            if name not in (*SIZES, *COUNTS, *FREE):
                raise RequestError(f"mm_processor_kwargs: {name} can be changed only at start, not by a request")
            most = MOST_FRAMES if name in FREE else _ceiling(maker, engines, SIZES if name in SIZES else COUNTS)
            if name == "size" and not isinstance(value, dict):
                raise RequestError('mm_processor_kwargs: size must be an object, such as {"longest_edge": 512}')
            if not all(0 < each <= most for each in _numbers(value)):
                raise RequestError(f"mm_processor_kwargs: {name} may be at most {most} here, and must be above 0")


def _ceiling(maker: Maker, engines: Mapping[str, Any], names: Collection[str]) -> float:
    known = [(maker.options(engines).get(name), getattr(maker.preprocessor, name, None)) for name in names]
    return max(_numbers(known), default=0)


def _numbers(value: Any) -> Iterator[float]:
    if isinstance(value, int | float):
        yield value
    elif isinstance(value, str):
        yield from [float(value)] if value.isdecimal() else []
    elif value is not None:
        for each in value.values() if isinstance(value, Mapping) else value:  # transformers' sizes give pairs
            yield from _numbers(each)
