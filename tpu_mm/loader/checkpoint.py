"""A model's config, processor and weight files."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any

import transformers

from precompile.graph import digest
from tpu_mm.errors import CheckpointError, UserError
from tpu_mm.loader.generation_config import GenerationConfig, read_generation_config, settings_in_config
from tpu_mm.loader.origins import Origin, origin_of
from tpu_mm.loader.tensor_files import SAFETENSORS, PickledFile, TensorFile
from tpu_mm.loader.weights import has_own_head
from tpu_mm.models.interfaces import MultiModalModel
from tpu_mm.models.registry import family_of, refuse_format, refuse_quantised

LONGEST_KEPT = 256  # fields of a dict in the config; a longer one, such as a vocabulary, is digested

# Fields that say where a config came from, or how it was stored.
INCIDENTAL = {"_name_or_path", "_commit_hash", "transformers_version", "dtype", "torch_dtype"}


INDEX = ".index.json"
WHOLE = ("model.safetensors", "pytorch_model.bin")
USUAL = [name + ending for name in WHOLE for ending in ("", INDEX)]  # the first that is there counts


class WeightFiles:
    """Chosen and held at once, so that they go with the config. A fault waits, since compiling needs no weights."""

    def __init__(self, origin: Origin, config: Mapping[str, Any]) -> None:
        self._origin = origin
        self._names: list[str] = []
        self._fault: CheckpointError | None = None
        try:
            self._names = self._choose(config.get("transformers_weights"))
            origin.hold(self._names)
        except CheckpointError as fault:
            self._fault = fault

    def to_load(self) -> list[TensorFile]:
        if self._fault:
            raise self._fault
        return list(map(_in_its_format, self._origin.weight_files(self._names)))

    def to_inspect(self) -> list[TensorFile]:
        """For a look at a few tensors: nothing is downloaded."""
        if self._fault:
            raise self._fault
        return list(map(_in_its_format, self._origin.files_in_place(self._names)))

    def _choose(self, named: Any) -> list[str]:
        origin = self._origin
        if named is None:
            first = next(filter(origin.has, USUAL), None)
            if first is None:
                raise origin.lacking(" or ".join(WHOLE))
        elif str(named).endswith((SAFETENSORS, SAFETENSORS + INDEX)):
            first = self._found(named)
        else:
            raise CheckpointError(f"transformers_weights in config.json of {origin.name} names no safetensors file")
        return list(map(self._found, self._shards(first))) if first.endswith(INDEX) else [first]

    def _shards(self, index: str) -> list[str]:
        try:
            listed = json.loads((self._origin.folder / index).read_bytes())["weight_map"]
            return sorted(set(map(str, listed.values())))
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise CheckpointError(f"cannot read {index} of {self._origin.name}: {error}") from error

    def _found(self, name: str) -> str:
        path = PurePosixPath(name)
        if path.is_absolute() or ".." in path.parts:
            raise CheckpointError(f"{self._origin.name} names weights outside its folder: {name}")
        if not self._origin.has(str(path)):
            raise self._origin.lacking(name)
        return str(path)


def _in_its_format(file: TensorFile) -> TensorFile:
    return file if file.name.endswith(SAFETENSORS) else PickledFile(**vars(file))


class Checkpoint:
    def __init__(self, name: str, revision: str | None = None, download_dir: str | None = None) -> None:
        self.name, self._origin = name, origin_of(name, revision, download_dir)
        self.folder = self._origin.folder
        refuse_format(name, self.folder)
        fields = self._json("config.json")
        self.family = family_of(name, fields)
        self.hf_adapter = self.family.hf_adapter(self.folder, fields)
        self._weights = {"": WeightFiles(self._origin, fields)}  # by the prefix of their tensors
        folders = {}
        for prefix, other in self.hf_adapter.companions().items():
            companion, its_fields = self._companion(other, download_dir)
            folders[prefix] = companion.folder
            self._weights[prefix] = WeightFiles(companion, its_fields)
        with self.reading("config.json"):
            self.config = self.hf_adapter.config(folders)
        self.generation_config = self._generation_config(fields)
        self._origin.check_unchanged()
        self._untie_own_head()

    @cached_property
    def processor(self) -> Any:
        """The processor of a multimodal model, and the tokenizer of any other."""
        if not issubclass(self.family, MultiModalModel):
            with self._reading_later("the tokenizer"):
                return transformers.AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False)
        with self._reading_later("the processor"):
            processor = self.hf_adapter.processor(self.config)
        if not hasattr(processor, "tokenizer"):
            raise CheckpointError(f"{self.name} has no processor for media: preprocessor_config.json is missing")
        return processor

    def preprocessor(self, modality: str) -> Any:
        """By itself, since compiling needs no tokenizer."""
        with self._reading_later(f"the {modality} processor"):
            return self.hf_adapter.preprocessor(self.config, modality)

    @cached_property
    def tokenizer(self) -> Any:
        tokenizer = getattr(self.processor, "tokenizer", self.processor)
        if len(tokenizer) <= len(tokenizer.added_tokens_decoder):  # transformers makes an empty one from no files
            raise CheckpointError(f"{self.name} has no tokenizer: tokenizer.json is missing")
        return tokenizer

    @cached_property
    def eos_token_ids(self) -> frozenset[int]:
        """A stop string that is a special token is one too, since an answer's text leaves those out."""
        settings, added = self.generation_config, self.tokenizer.added_tokens_decoder
        stops = [token for token, each in added.items() if each.special and each.content in settings.stop_strings]
        ids = [*settings.eos_token_ids, *stops, self.tokenizer.eos_token_id]
        return frozenset(token for token in ids if token is not None)

    def graph_fields(self) -> dict[str, Any]:
        """The config with its defaults filled in, and without what cannot change a graph."""

        def essential(fields: dict[str, Any]) -> dict[str, Any]:
            if len(fields) > LONGEST_KEPT:
                return {"digest": digest(json.dumps(fields, sort_keys=True))}
            kept = {name: value for name, value in fields.items() if name not in INCIDENTAL}
            return {name: essential(value) if isinstance(value, dict) else value for name, value in kept.items()}

        return essential(json.loads(self.config.to_json_string(use_diff=False)))

    def weight_files(self) -> list[TensorFile]:
        """Its own, then its companions'."""
        return [replace(file, prefix=prefix) for prefix, files in self._weights.items() for file in files.to_load()]

    def fetch_weights(self) -> None:
        """Into `folder`, for transformers."""
        self._origin.fetch(self._weights[""].to_load())

    @contextmanager
    def reading(self, what: str) -> Iterator[None]:
        """Libraries raise errors of every type for a bad file."""
        try:
            yield
        except UserError:
            raise
        except Exception as error:
            raise CheckpointError(f"cannot read {what} of {self.name}: {str(error)[:300] or repr(error)}") from error

    @contextmanager
    def _reading_later(self, what: str) -> Iterator[None]:
        """transformers opens the small files by name, so they cannot be held as the weights are."""
        try:
            with self.reading(what):
                yield
        finally:
            self._origin.check_unchanged()

    def _json(self, name: str) -> dict[str, Any]:
        with self.reading(name):
            return dict(json.loads((self.folder / name).read_bytes()))

    def _companion(self, name: Any, download_dir: str | None) -> tuple[Origin, dict[str, Any]]:
        """With the fields of its config.json."""
        try:
            origin = origin_of(self._origin.beside(str(name)), None, download_dir)
            refuse_format(origin.name, origin.folder)
            with self.reading(f"{origin.name}/config.json, a part"):
                fields = dict(json.loads((origin.folder / "config.json").read_bytes()))
                refuse_quantised(origin.name, fields)
            return origin, fields
        except CheckpointError as error:
            raise CheckpointError(f"config.json of {self.name} names another checkpoint, but {error}") from error

    def _generation_config(self, fields: dict[str, Any]) -> GenerationConfig:
        with self.reading("config.json"):
            name, published = "config.json", settings_in_config(fields)
            ends = published.get("eos_token_id", getattr(self.config.get_text_config(), "eos_token_id", None))
        if str(fields["architectures"][0]).endswith("ForSequenceClassification"):  # it draws no token
            published = {}
        elif (self.folder / "generation_config.json").exists():
            name, published = "generation_config.json", self._json("generation_config.json")
        return read_generation_config(f"{name} of {self.name}", published, ends)

    def _untie_own_head(self) -> None:
        """As in transformers, a stored head that differs from the embedding table is used, whatever the config says."""
        parts = self.config, self.config.get_text_config()
        if not any(getattr(part, "tie_word_embeddings", False) for part in parts):
            return
        with self.reading("config.json"):
            model = self.family(self.config)
        if model.decoder.lm_head:
            return
        with suppress(CheckpointError):  # compiling needs no weights, and loading them reports any fault
            files = [replace(x, prefix=prefix) for prefix, each in self._weights.items() for x in each.to_inspect()]
            if has_own_head(model, files):
                for part in parts:
                    part.tie_word_embeddings = False
