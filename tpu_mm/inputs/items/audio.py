"""Audio -> an item. A clip that is longer than the model's window becomes several windows, one after another."""

import hashlib
import os
from collections.abc import Set
from typing import Any

import numpy as np

from tpu_mm.inputs.audio import Audio, load_audio
from tpu_mm.inputs.items.files import keyed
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
        options = self.options(given)
        if isinstance(source, bytes | os.PathLike):
            digest, process = keyed(
                source, name, lambda key: self._item(load_audio(source, name, self.limits), name, options, key)
            )
            return self._cached(digest, "file", process)
        audio = load_audio(source, name, self.limits)
        digest = hashlib.sha256(audio.samples.data).digest()
        return self._cached(digest, audio.rate, lambda key: self._item(audio, name, options, key))

    def _item(self, audio: Audio, name: str, options: Options, key: bytes) -> Item:
        extractor = self.preprocessor
        seconds = len(audio.samples) / (audio.rate or extractor.sampling_rate)
        row_samples = self.encoder.patches(1) * STRIDE * extractor.hop_length
        self._check_length(
            f"{name} lasts {seconds:.0f} s", seconds * extractor.sampling_rate / row_samples, "shorten it"
        )
        clips = self.clips(audio)
        return self._checked(self._process(name, key, len(clips), audio=clips, audio_kwargs=options), name)

    def sample(self) -> Any:
        return np.zeros(1600, np.float32)

    def clips(self, audio: Audio) -> list[np.ndarray]:
        """transformers' processors drop what is past the window. Silence makes the last clip long enough for a row."""
        samples = audio.at(self.preprocessor.sampling_rate)
        window = self.preprocessor.n_samples if self.checkpoint.reader.cuts_audio else max(len(samples), 1)
        *whole, last = np.split(samples, range(window, len(samples), window))
        least = (STRIDE + 1) * self.preprocessor.hop_length
        return [*whole, np.pad(last, (0, max(least - len(last), 0)))]
