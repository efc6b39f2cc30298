"""What a job's answers depend on, beside its rows. Stored results hold these fingerprints, so they must not change."""

import hashlib
import os
from typing import TYPE_CHECKING, NamedTuple, Self

from precompile.storage.folder import GCS
from tpu_mm.batch.rows import fingerprint
from tpu_mm.config.options import Config, flag

if TYPE_CHECKING:
    from tpu_mm.engine.setup import Setup

DIGITS = 8
SETTINGS = ("dtype", "seed", "chat_template", "mm_processor_kwargs")
PRECISION = ("quantization", "kv_cache_dtype")  # these count only where they are set
# What transformers reads in a model's folder. Notes, logs and a trainer's state may lie there too.
MODEL_FILES = (
    "config.json",
    "generation_config.json",
    "*processor_config.json",
    "tokenizer*.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "tekken.json",
    "vocab.*",
    "merges.txt",
    "*.model",
)


class Command(NamedTuple):
    """What the command line says. It is known without the model."""

    model: str
    settings: str

    @classmethod
    def of(cls, config: Config, base: str) -> Self:
        model = _real(config.model) if os.path.exists(config.model) else config.model.rstrip("/")
        settings = [getattr(config, name) for name in SETTINGS]
        lowered = [value for name in PRECISION if (value := getattr(config, name)) != getattr(Config, name)]
        return cls(
            model=fingerprint([model, config.revision], DIGITS),
            settings=fingerprint([_real(base), *settings, *lowered], DIGITS),
        )

    def difference(self, stored: Self) -> str | None:
        if stored.model != self.model:
            return "it has another model's results"
        if stored.settings != self.settings:
            options = ", ".join(map(flag, SETTINGS + PRECISION))
            return f"it is another job's: the input's folder differs, or one of {options}"
        return None


class Contents(NamedTuple):
    """What the command's names and defaults come to, where the engine runs."""

    weights: str
    model_files: str
    template: str
    sizes: str

    @classmethod
    def of(cls, setup: "Setup") -> Self:
        from tpu_mm.models.digests import checksums, digests  # on demand: it imports torch

        files = setup.checkpoint.weight_files()
        sizes = [setup.shapes.dtype, setup.shapes.max_length, setup.config.encoder_cache_size]
        return cls(
            weights=fingerprint(checksums(files) or digests(files), DIGITS),
            model_files=fingerprint(_model_files(setup), DIGITS),
            template=fingerprint(setup.prompts.chats.template, DIGITS),
            sizes=fingerprint(sizes, DIGITS),
        )

    def limited_to(self, max_tokens: int | None) -> Self:
        return self._replace(sizes=fingerprint([self.sizes, max_tokens], DIGITS))

    def difference(self, stored: Self) -> str | None:
        if stored.weights != self.weights:
            return "the model's weights have changed"
        if stored.template != self.template:
            return "the chat template has changed"
        if stored.model_files != self.model_files:
            return "the model's config, generation config, tokenizer or processor has changed"
        if stored.sizes != self.sizes:
            return "--max-tokens, --max-model-len, --encoder-cache-size or --dtype has changed, or its default here has"
        return None


def _model_files(setup: "Setup") -> dict[str, object]:
    checkpoint = setup.checkpoint
    found: dict[str, object] = {}
    with checkpoint.reading("the files"):
        for pattern in MODEL_FILES:
            for path in checkpoint.folder.glob(pattern):
                found[path.name] = hashlib.sha256(path.read_bytes()).hexdigest()
    if checkpoint.reader.companions():  # their configs lie in other folders
        found["companions"] = checkpoint.graph_fields()
    return found


def _real(location: str) -> str:
    return location if location.startswith(GCS) else os.path.realpath(location)
