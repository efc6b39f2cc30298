"""Audio -> an item. A clip that is longer than the model's window becomes several windows, one after another."""

import hashlib
from collections.abc import Set
from typing import Any

import numpy as np

from tpu_mm.inputs.audio import Audio, load_audio
from tpu_mm.inputs.items.maker import Maker
from tpu_mm.models.encoders.encoder import Options
from tpu_mm.models.encoders.mel import STRIDE
from tpu_mm.records.request import Item


class AudioMaker(Maker):
    modality = "audio"

    @property
    def known_options(self) -> Set[str]:
        return {"sampling_rate"}

    def options(self, given: Options, frames: int = 1) -> dict[str, Any]:
        if given.get("sampling_rate") not in (None, rate := self.preprocessor.sampling_rate):
            raise ValueError(f"sampling_rate is the model's, {rate}; give a clip's own as (array, rate)")
        return {"sampling_rate": rate}

    def make(self, source: Any, name: str, given: Options) -> Item:
        audio, options, extractor = load_audio(source, name, self.limits), self.options(given), self.preprocessor
        seconds = len(audio.samples) / (audio.rate or extractor.sampling_rate)
        row_samples = self.encoder.patches(1) * STRIDE * extractor.hop_length
        self._check_length(
            f"{name} lasts {seconds:.0f} s", seconds * extractor.sampling_rate / row_samples, "shorten it"
        )

        def process(key: bytes) -> Item:
            clips = self.clips(audio)
            return self._checked(self._process(name, key, len(clips), audio=clips, audio_kwargs=options), name)

        return self._cached(hashlib.sha256(audio.samples.data).digest(), audio.rate, process)

    def sample(self) -> Any:
        return np.zeros(1600, np.float32)

    def clips(self, audio: Audio) -> list[np.ndarray]:
        """transformers' processors drop what is past the window. Silence makes the last clip long enough for a row."""
        samples = audio.at(self.preprocessor.sampling_rate)
        window = self.preprocessor.n_samples if self.checkpoint.reader.cuts_audio else max(len(samples), 1)
        *whole, last = np.split(samples, range(window, len(samples), window))
        least = (STRIDE + 1) * self.preprocessor.hop_length
        return [*whole, np.pad(last, (0, max(least - len(last), 0)))]
