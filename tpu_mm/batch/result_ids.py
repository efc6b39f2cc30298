"""A result's id, which says what its answer depends on. Stored results hold these, so they must not change."""

import hashlib
import os
import re
from typing import TYPE_CHECKING, NamedTuple, Self

from precompile.storage import GCS
from tpu_mm.batch.requests import fingerprint
from tpu_mm.config.options import Config, flag

if TYPE_CHECKING:
    from tpu_mm.engine.config import EngineConfig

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
    def of(cls, engine_config: "EngineConfig") -> Self:
        from tpu_mm.loader.tensor_files import checksums, digests  # on demand: it imports torch

        files = engine_config.checkpoint.weight_files()
        sizes = [
            engine_config.shapes.dtype,
            engine_config.shapes.max_model_len,
            engine_config.config.encoder_cache_size,
        ]
        return cls(
            weights=fingerprint(checksums(files) or digests(files), DIGITS),
            model_files=fingerprint(_model_files(engine_config), DIGITS),
            template=fingerprint(engine_config.preprocessor.chats.template, DIGITS),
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


def _model_files(engine_config: "EngineConfig") -> dict[str, object]:
    checkpoint = engine_config.checkpoint
    found: dict[str, object] = {}
    with checkpoint.reading("the files"):
        for pattern in MODEL_FILES:
            for path in checkpoint.folder.glob(pattern):
                found[path.name] = hashlib.sha256(path.read_bytes()).hexdigest()
    if checkpoint.hf_adapter.companions():  # their configs lie in other folders
        found["companions"] = checkpoint.graph_fields()
    return found


def _real(location: str) -> str:
    return location if location.startswith(GCS) else os.path.realpath(location)


FORMAT_1 = re.compile(r"batch_req_1_(?P<model>[0-9a-f]{8})_(?P<settings>[0-9a-f]{8})_(?P<key>[0-9a-f]{24})")
FORMAT_2 = re.compile(
    r"batch_req_2_(?P<model>[0-9a-f]{8})_(?P<settings>[0-9a-f]{8})_(?P<contents>[0-9a-f]{32})_(?P<key>[0-9a-f]{24})"
    r"(?P<files>(?:_[0-9a-f]{16})*)"
)
FINGERPRINT = re.compile("[0-9a-f]{8}")


class ResultId(NamedTuple):
    command: Command
    contents: Contents | None  # format 1 has none
    key: str  # the row's
    files: str  # what the row read, as `join_marks` writes it

    def __str__(self) -> str:
        assert self.contents, "format 1 is only read"
        return f"{prefix(2, self.command)}{''.join(self.contents)}_{self.key}{self.files}"


def parse_id(text: str) -> ResultId | None:
    if found := FORMAT_1.fullmatch(text):
        return ResultId(Command(found["model"], found["settings"]), None, found["key"], "")
    if found := FORMAT_2.fullmatch(text):
        contents = Contents(*FINGERPRINT.findall(found["contents"]))
        return ResultId(Command(found["model"], found["settings"]), contents, found["key"], found["files"])
    return None


def prefix(version: int, command: Command) -> str:
    return f"batch_req_{version}_{command.model}_{command.settings}_"


def join_marks(marks: dict[str, str]) -> str:
    return "".join(f"_{name}{contents}" for name, contents in sorted(marks.items()))


def split_marks(files: str) -> dict[str, str]:
    fingerprints = FINGERPRINT.findall(files)
    return dict(zip(fingerprints[::2], fingerprints[1::2]))
