"""The user's changes to a checkpoint's config.json, from --hf-overrides."""

import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tpu_mm.errors import OptionError

log = logging.getLogger(__name__)

ROPE_FIELDS = ("rope_scaling", "rope_parameters")  # transformers' old and new names; it reads the first that is set
# Fields of vLLM's, which transformers does not know.
VLLM_FIELDS = (
    "classifier_from_token",
    "is_original_qwen3_reranker",
    "method",
    "is_matryoshka",
    "matryoshka_dimensions",
)


def overridden(fields: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The contents of config.json with the changes. An object is merged into the one that the file has."""
    changes = _in_the_files_terms(fields, _at_the_files_depth(fields, overrides))
    if _names_the_decoder(fields, changes):
        del changes["architectures"]
    merged = dict(fields)
    for name, value in changes.items():
        both_are_objects = isinstance(value, Mapping) and isinstance(fields.get(name), Mapping)
        merged[name] = overridden(fields[name], value) if both_are_objects else value
    return merged


def _at_the_files_depth(fields: Mapping[str, Any], overrides: Mapping[str, Any]) -> Mapping[str, Any]:
    """Qwen2-VL's file has the decoder's fields at its top. With a new text_config, transformers would drop them all."""
    is_flat = "num_attention_heads" in fields and not fields.get("text_config")
    if not (is_flat and isinstance(overrides.get("text_config"), Mapping)):
        return overrides
    others = {name: value for name, value in overrides.items() if name != "text_config"}
    return others | overrides["text_config"]


def _in_the_files_terms(fields: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """RoPE's settings have two spellings. Where both are present, transformers drops one without a word."""
    changes = dict(overrides)
    if "type" in changes and "rope_type" in fields:
        changes.setdefault("rope_type", changes["type"])
    rope_field = next((name for name in ROPE_FIELDS if isinstance(fields.get(name), Mapping)), None)
    if rope_field is None:
        return changes
    for name in ROPE_FIELDS:
        if name in changes:
            changes[rope_field] = changes.pop(name)
    if "rope_theta" not in fields[rope_field]:
        return changes
    if changes.get(rope_field, {}) is None:  # null ends the scaling, and must keep the base
        changes[rope_field] = {"rope_type": "default"}
    if "rope_theta" in changes:
        changes[rope_field] = {"rope_theta": changes["rope_theta"], **changes.get(rope_field, {})}
    return changes


def _names_the_decoder(fields: Mapping[str, Any], overrides: Mapping[str, Any]) -> bool:
    """vLLM runs a multimodal model on text under its decoder's name. The whole model gives the same answers to text."""
    architectures = fields.get("architectures")
    if not (isinstance(architectures, list) and architectures and "text_config" in fields):
        return False
    decoder = str(architectures[0]).replace("ForConditionalGeneration", "ForCausalLM")
    return overrides.get("architectures") == [decoder]


@contextmanager
def folder_with_config(fields: Mapping[str, Any]) -> Iterator[Path]:
    """transformers converts a file's old fields as it reads them, but sets a keyword afterwards and as it is."""
    with TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(fields))
        yield Path(folder)


def check_overrides(overrides: Mapping[str, Any], published: Mapping[str, Any], config: Any) -> None:
    """Finds changes that would do nothing. `config` is transformers', and `published` the contents of the file."""
    text_config = config.get_text_config()
    for name in overrides:
        field = "rope_parameters" if name in (*ROPE_FIELDS, "rope_theta") else name
        if hasattr(type(config), field) or name in VLLM_FIELDS:
            continue
        is_the_decoders = hasattr(type(text_config), field)
        if is_the_decoders and published.get("text_config"):
            raise OptionError(f'--hf-overrides sets {name}, which this model has under "text_config"; put it there')
        if not is_the_decoders and name not in published and not name.endswith("_config"):
            log.warning("--hf-overrides sets %s, which is not a field of this model's config", name)
