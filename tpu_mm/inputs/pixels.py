"""What images and video share: whether their pixels can stay uint8, and how the device must then normalise them."""

import math
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from tpu_mm.errors import RequestError
from tpu_mm.inputs.base import ModalityProcessor
from tpu_mm.models.encoder_inputs.base import NUM_CHANNELS, EncoderBuckets, Options
from tpu_mm.models.encoder_inputs.pixels import RawPixels
from tpu_mm.models.registry import FAMILIES
from tpu_mm.request import EncoderUnit, MultiModalItem

# Given pad_size, these pad with zeros after normalising, and no uint8 stands for that.
PADDING_PROCESSORS = {"BlipImageProcessor", "CLIPImageProcessor", "ChameleonImageProcessorPil", "SiglipImageProcessor"}
# With do_pad these copy the tiles into floats. One image's tiles have the same size, so nothing is padded.
BATCHING_PROCESSORS = {"Idefics3ImageProcessorPil", "SmolVLMImageProcessorPil"}
# These give floats, or cut patches only from floats. Rescaling by 1 makes floats of the levels, and changes none.
FLOAT_PROCESSORS = {"MiniCPMV4_6ImageProcessor", "MiniCPMV4_6VideoProcessor", "MllamaImageProcessor"}
# transformers' processors that hold uint8 until they rescale and normalise, and afterwards only rearrange the values.
EXACT_PROCESSORS = {
    *PADDING_PROCESSORS,
    *BATCHING_PROCESSORS,
    *FLOAT_PROCESSORS,
    "DeepseekOcr2ImageProcessor",
    "FuyuImageProcessor",
    "Gemma3ImageProcessor",
    "Gemma4ImageProcessor",
    "Gemma4VideoProcessor",
    "Glm46VImageProcessor",
    "Glm46VVideoProcessor",
    "Glm4vImageProcessor",
    "Glm4vVideoProcessor",
    "GotOcr2ImageProcessor",
    "InternVLVideoProcessor",
    "LlavaImageProcessor",
    "LlavaNextImageProcessor",
    "LlavaNextVideoVideoProcessor",
    "LlavaOnevisionImageProcessor",
    "LlavaOnevisionVideoProcessor",
    "Molmo2ImageProcessor",
    "Molmo2VideoProcessor",
    "PaddleOCRVLImageProcessor",
    "PixtralImageProcessor",
    "Qwen2VLImageProcessor",
    "Qwen2VLVideoProcessor",
    "Qwen3VLVideoProcessor",
    "SmolVLMVideoProcessor",
}
SWITCHES = ("do_rescale", "do_normalize")
SETTINGS = (*SWITCHES, "rescale_factor", "image_mean", "image_std", "do_pad", "pad_size")
LEADING_BITS = 16  # float32 has 24, and a pixel takes 8


class PixelProcessor(ModalityProcessor):
    """Leaves rescaling and normalising to the encode graph, where that gives the same values."""

    options_keyword: ClassVar[str]  # under which transformers' processor takes this modality's options

    def choose_inputs(self, options: Options) -> EncoderBuckets:
        """A family from another package may treat its pixels in any way, so it keeps float32."""
        is_known = self.checkpoint.family in FAMILIES and self._class_name in EXACT_PROCESSORS
        if is_known and not self._pads({**self._published_settings, **options}):
            return RawPixels(self.layout)
        return self.layout

    def _process(self, name: str, key: bytes, num_placeholders: int = 1, **hf_kwargs: Any) -> MultiModalItem:
        inputs = self.inputs
        if not isinstance(inputs, RawPixels):
            return super()._process(name, key, num_placeholders, **hf_kwargs)
        options = hf_kwargs[self.options_keyword]
        settings = {**self._default_settings, **options}
        if self._pads(settings):
            raise RequestError(
                f"the processor options pad {name} to pad_size, which needs an encoder that is compiled for it; "
                "set do_pad and pad_size in --mm-processor-kwargs"
            )
        hf_kwargs[self.options_keyword] = {**options, **self._raw_options}
        item = super()._process(name, key, num_placeholders, **hf_kwargs)
        with self._refusing(name), np.errstate(all="ignore"):
            normalisation = _normalisation(settings, uses_pillow=self.hf_preprocessor.backend == "pil")
            is_finite = _is_finite(normalisation)
            units = tuple(inputs.with_normalisation(self._as_uint8(unit), normalisation) for unit in item.units)
        if not is_finite:  # NaN in the KV cache would reach the next request to use those pages
            raise RequestError(f"the processor gives {name} {self.layout.pixels_kwarg} that are not finite")
        return replace(item, units=units)

    def _as_uint8(self, unit: EncoderUnit) -> EncoderUnit:
        if self._class_name not in FLOAT_PROCESSORS:
            return unit
        name = self.layout.pixels_kwarg
        return replace(unit, kwargs={**unit.kwargs, name: unit.kwargs[name].astype(np.uint8)})

    @property
    def _class_name(self) -> str:
        return type(self.hf_preprocessor).__name__

    @property
    def _raw_options(self) -> Options:
        options: dict[str, Any] = dict.fromkeys(SWITCHES, False)
        if self._class_name in FLOAT_PROCESSORS:
            options |= {"do_rescale": True, "rescale_factor": 1.0}
        if self._class_name in BATCHING_PROCESSORS:
            options["do_pad"] = False
        return options

    @property
    def _published_settings(self) -> Options:
        return {setting: getattr(self.hf_preprocessor, setting, None) for setting in SETTINGS}

    @cached_property
    def _default_settings(self) -> Options:
        """As in transformers, the whole processor's settings override its part's, and the tokenizer's override both."""
        processor = self.checkpoint.processor
        of_processor = getattr(processor, self.options_keyword, {})
        merged = {**self._published_settings, **of_processor, **processor.tokenizer.init_kwargs}
        return {setting: merged[setting] for setting in SETTINGS}

    def _pads(self, settings: Options) -> bool:
        return self._class_name in PADDING_PROCESSORS and bool(settings["do_pad"] and settings["pad_size"])


def _normalisation(settings: Options, uses_pillow: bool) -> np.ndarray:
    """[terms, channels], with which `normalise` rounds as the processor does. Each backend has its own arithmetic."""
    for switch in SWITCHES:
        if not isinstance(settings[switch], bool | None):
            raise ValueError(f"{switch} must be true or false")
    scale = settings["rescale_factor"] if settings["do_rescale"] else 1.0
    remainder = 0.0
    mean = np.zeros(NUM_CHANNELS, np.float32)
    divisor = np.ones(NUM_CHANNELS, np.float32)
    if settings["do_normalize"]:
        mean = _by_channel(settings, "image_mean")
        divisor = _by_channel(settings, "image_std")
    if uses_pillow:  # it rescales in float64, which a TPU lacks
        scale, remainder = _split_scale(scale)
    elif settings["do_normalize"]:  # torchvision's folds the rescaling into the mean and the divisor
        mean = mean * np.float32(1 / scale)
        divisor = divisor * np.float32(1 / scale)
        scale = 1.0
    return np.array(np.broadcast_arrays(scale, remainder, mean, divisor), np.float32)


def _by_channel(settings: Options, name: str) -> np.ndarray:
    value = settings[name]
    if value is None or np.size(value) not in (1, NUM_CHANNELS):
        raise ValueError(f"{name} must be a number, or one for each of {NUM_CHANNELS} channels")
    return np.full(NUM_CHANNELS, value, np.float32)


def _split_scale(scale: float) -> tuple[float, float]:
    """Its leading bits, whose product with a uint8 is exact in float32, and the rest."""
    fraction, exponent = math.frexp(scale)
    leading = math.ldexp(round(fraction * 2**LEADING_BITS), exponent - LEADING_BITS)
    return leading, scale - leading


def _is_finite(normalisation: np.ndarray) -> bool:
    """Whether black and white come out finite. Every other level lies between them."""
    scale, remainder, mean, divisor = normalisation
    extremes = np.array([[0], [255]], np.float32)
    centred = extremes * scale + extremes * remainder - mean
    return bool(np.isfinite(centred / divisor).all())
