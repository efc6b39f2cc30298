"""A model's config, processor and weight files."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import transformers

from precompile.key import digest
from tpu_mm.errors import CheckpointError, UserError
from tpu_mm.models.contract import MultiModalModel
from tpu_mm.models.origins import Origin, origin_of
from tpu_mm.models.pickled_files import PickledFile
from tpu_mm.models.refusals import refuse_format, refuse_quantised
from tpu_mm.models.registry import family_of
from tpu_mm.models.tensor_files import TensorFile

FORMATS = {"model.safetensors": TensorFile, "pytorch_model.bin": PickledFile}  # the first that is there counts
LONGEST_KEPT = 256  # fields of a dict in the config; a longer one, such as a vocabulary, is digested

# Fields that say where a config came from, or how it was stored.
INCIDENTAL = {"_name_or_path", "_commit_hash", "transformers_version", "dtype", "torch_dtype"}


class Checkpoint:
    def __init__(self, name: str, revision: str | None = None, download_dir: str | None = None) -> None:
        self.name, self._origin = name, origin_of(name, revision, download_dir)
        self.folder = self._origin.folder
        refuse_format(name, self.folder)
        fields = self._json("config.json")
        self.family = family_of(name, fields)
        self.reader = self.family.reader(self.folder, fields)
        self._companions = {
            prefix: self._companion(other, download_dir) for prefix, other in self.reader.companions().items()
        }
        with self.reading("config.json"):
            self.config = self.reader.config({prefix: each.folder for prefix, each in self._companions.items()})

    @cached_property
    def processor(self) -> Any:
        """The processor of a multimodal model, and the tokenizer of any other."""
        if not issubclass(self.family, MultiModalModel):
            with self.reading("the tokenizer"):
                return transformers.AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False)
        with self.reading("the processor"):
            processor = self.reader.processor(self.config)
        if not hasattr(processor, "tokenizer"):
            raise CheckpointError(f"{self.name} has no processor for media: preprocessor_config.json is missing")
        return processor

    def preprocessor(self, modality: str) -> Any:
        """By itself, since compiling needs no tokenizer."""
        with self.reading(f"the {modality} processor"):
            return self.reader.preprocessor(self.config, modality)

    @cached_property
    def tokenizer(self) -> Any:
        tokenizer = getattr(self.processor, "tokenizer", self.processor)
        if len(tokenizer) <= len(tokenizer.added_tokens_decoder):  # transformers makes an empty one from no files
            raise CheckpointError(f"{self.name} has no tokenizer: tokenizer.json is missing")
        return tokenizer

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        return self._json("generation_config.json") if (self.folder / "generation_config.json").exists() else {}

    @cached_property
    def eos_token_ids(self) -> frozenset[int]:
        usual = getattr(self.config.get_text_config(), "eos_token_id", None)
        listed = self.generation_config.get("eos_token_id", usual)
        ids = [*(listed if isinstance(listed, list) else [listed]), self.tokenizer.eos_token_id]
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
        origins = {"": self._origin, **self._companions}
        return [replace(file, prefix=prefix) for prefix, each in origins.items() for file in self._files_of(each)]

    def fetch_weights(self) -> None:
        """Into `folder`, for transformers."""
        self._origin.fetch(self._files_of(self._origin))

    @contextmanager
    def reading(self, what: str) -> Iterator[None]:
        """Libraries raise errors of every type for a bad file."""
        try:
            yield
        except UserError:
            raise
        except Exception as error:
            raise CheckpointError(f"cannot read {what} of {self.name}: {str(error)[:300] or repr(error)}") from error

    def _json(self, name: str) -> dict[str, Any]:
        with self.reading(name):
            return dict(json.loads((self.folder / name).read_bytes()))

    def _companion(self, name: Any, download_dir: str | None) -> Origin:
        try:
            origin = origin_of(self._origin.beside(str(name)), None, download_dir)
            with self.reading(f"{origin.name}/config.json, a part"):
                refuse_quantised(origin.name, json.loads((origin.folder / "config.json").read_bytes()))
            return origin
        except CheckpointError as error:
            raise CheckpointError(f"config.json of {self.name} names another checkpoint, but {error}") from error

    def _files_of(self, origin: Origin) -> list[TensorFile]:
        """By transformers' rule: in each format, a whole file comes before shards."""
        for whole, kind in FORMATS.items():
            names = [whole] if origin.has(whole) else self._shards(origin.folder / f"{whole}.index.json")
            for name in names:
                if not origin.has(name):
                    raise origin.lacking(name)
            if names:
                return [kind(**vars(file)) for file in origin.weight_files(names)]
        raise origin.lacking(" or ".join(FORMATS))

    def _shards(self, index: Path) -> list[str]:
        if not index.exists():
            return []
        with self.reading(index.name):
            return sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
