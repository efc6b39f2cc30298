"""A model's config, processor and weight files."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import transformers

from tpu_mm.errors import CheckpointError, UserError
from tpu_mm.models.contract import MultiModalModel
from tpu_mm.models.origins import origin_of
from tpu_mm.models.registry import family_of
from tpu_mm.models.tensor_files import TensorFile

WEIGHTS, WEIGHTS_INDEX = "model.safetensors", "model.safetensors.index.json"

# Fields that say where a config came from, or how it was stored.
INCIDENTAL = {"_name_or_path", "_commit_hash", "transformers_version", "dtype", "torch_dtype"}


class Checkpoint:
    def __init__(self, name: str, revision: str | None = None, download_dir: str | None = None) -> None:
        self.name, self._origin = name, origin_of(name, revision, download_dir)
        self.folder = self._origin.folder
        self.family = family_of(name, self._json("config.json"))
        with self.reading("config.json"):
            self.config = transformers.AutoConfig.from_pretrained(self.folder, trust_remote_code=False)

    @cached_property
    def processor(self) -> Any:
        """The processor of a multimodal model, and the tokenizer of any other."""
        multimodal = issubclass(self.family, MultiModalModel)
        with self.reading("the processor" if multimodal else "the tokenizer"):
            loader = transformers.AutoProcessor if multimodal else transformers.AutoTokenizer
            processor = loader.from_pretrained(self.folder, trust_remote_code=False)
        if multimodal and not hasattr(processor, "image_processor"):
            raise CheckpointError(f"{self.name} has no image processor: preprocessor_config.json is missing")
        return processor

    @cached_property
    def image_processor(self) -> Any:
        """By itself, since compiling needs no tokenizer."""
        with self.reading("the image processor"):
            return transformers.AutoImageProcessor.from_pretrained(self.folder, trust_remote_code=False)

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
        listed = self.generation_config.get("eos_token_id", self.config.get_text_config().eos_token_id)
        ids = [*(listed if isinstance(listed, list) else [listed]), self.tokenizer.eos_token_id]
        return frozenset(token for token in ids if token is not None)

    def graph_fields(self) -> dict[str, Any]:
        """The config with its defaults filled in, and without what cannot change a graph."""

        def essential(fields: dict[str, Any]) -> dict[str, Any]:
            kept = {name: value for name, value in fields.items() if name not in INCIDENTAL}
            return {name: essential(value) if isinstance(value, dict) else value for name, value in kept.items()}

        return essential(json.loads(self.config.to_json_string(use_diff=False)))

    def weight_files(self) -> list[TensorFile]:
        names = [WEIGHTS]
        if not (self.folder / WEIGHTS).exists() and (self.folder / WEIGHTS_INDEX).exists():
            with self.reading(WEIGHTS_INDEX):
                names = sorted(set(self._json(WEIGHTS_INDEX)["weight_map"].values()))
        return [self._weight_file(name) for name in names]

    def fetch_weights(self) -> None:
        """Into `folder`, for transformers."""
        for file in self.weight_files():
            self._origin.fetch(file)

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

    def _weight_file(self, name: str) -> TensorFile:
        if not (file := self._origin.weight_file(name)):
            raise CheckpointError(f"{self.name} has no {name}; weights are read from safetensors files only")
        return file
