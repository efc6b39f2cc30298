"""A model's files, in a folder or on the Hugging Face hub. Weights are fetched only when they are asked for."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import huggingface_hub
import transformers
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import disable_progress_bars

from precompile.errors import first_line
from tpu_mm.errors import CheckpointError, OptionError, UserError
from tpu_mm.models.contract import MultiModalModel
from tpu_mm.models.registry import family_of

SMALL_FILES = ["*.json", "*.jinja", "*.model", "*.txt"]
WEIGHTS, WEIGHTS_INDEX = "model.safetensors", "model.safetensors.index.json"

# Fields that say where a config came from, or how it was stored.
INCIDENTAL = {"_name_or_path", "_commit_hash", "transformers_version", "dtype", "torch_dtype"}


class Checkpoint:
    def __init__(self, name: str, revision: str | None = None, download_dir: str | None = None) -> None:
        self.name, self._revision, self._download_dir = name, revision, download_dir
        self._local = Path(name).is_dir()
        if self._local and revision:
            raise OptionError(f"--revision is for a Hugging Face model, and {name} is a folder")
        self.folder = Path(name) if self._local else self._small_files()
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
        tokenizer = getattr(processor, "tokenizer", processor)
        if len(tokenizer) <= len(tokenizer.added_tokens_decoder):  # transformers makes an empty one from no files
            raise CheckpointError(f"{self.name} has no tokenizer: tokenizer.json is missing")
        return processor

    @property
    def tokenizer(self) -> Any:
        return getattr(self.processor, "tokenizer", self.processor)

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

    def weight_files(self) -> list[Path]:
        names = [WEIGHTS]
        if not (self.folder / WEIGHTS).exists() and (self.folder / WEIGHTS_INDEX).exists():
            with self.reading(WEIGHTS_INDEX):
                names = sorted(set(self._json(WEIGHTS_INDEX)["weight_map"].values()))
        return [self._weight_file(name) for name in names]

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

    def _small_files(self) -> Path:
        if self.name.startswith(("/", ".")) or self.name.count("/") > 1 or Path(self.name).exists():
            raise CheckpointError(f"the model {self.name} is not a folder")
        with self._downloading("the model"), disable_progress_bars():
            folder = huggingface_hub.snapshot_download(
                self.name,
                revision=self._revision,
                cache_dir=self._download_dir,
                allow_patterns=SMALL_FILES,
                ignore_patterns="*/*",
            )
        return Path(folder)

    def _weight_file(self, name: str) -> Path:
        if not self._local:
            with self._downloading(f"{name} of"), suppress(hub_errors.RemoteEntryNotFoundError):
                commit = self.folder.name  # the weights must be this config's
                huggingface_hub.hf_hub_download(self.name, name, revision=commit, cache_dir=self._download_dir)
        if not (self.folder / name).is_file():
            raise CheckpointError(f"{self.name} has no {name}; weights are read from safetensors files only")
        return self.folder / name

    @contextmanager
    def _downloading(self, what: str) -> Iterator[None]:
        try:
            yield
        except hub_errors.GatedRepoError as error:
            raise CheckpointError(
                f"{self.name} is gated: accept its terms on Hugging Face, and set HF_TOKEN"
            ) from error
        except Exception as error:
            cause = first_line(error)
            raise CheckpointError(
                f"{what} {self.name} is not on this machine, and cannot be downloaded: {cause}"
            ) from error
