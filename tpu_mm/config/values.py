"""Readers of one option's value, given as text or as a Python value. A ValueError says what was wanted."""

import datetime
import json
import numbers
import os
import re
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any

Reader = Callable[[Any], Any]

SUFFIXES = {"": 1, "k": 1000, "K": 1024, "m": 1000**2, "M": 1024**2}  # as in vLLM
BOOLEANS = dict.fromkeys(["1", "true", "yes", "on"], True) | dict.fromkeys(["0", "false", "no", "off"], False)
DTYPES = {"auto": "auto", "float32": "float32", "float": "float32", "bfloat16": "bfloat16"}
QUANTIZATIONS = {"none": None, "int8": "int8", "tpu_int8": "int8"}  # the last is vLLM's name on a TPU
UNQUOTED = (numbers.Number, datetime.date)  # what YAML makes of 1234, 1.5, yes and 2026-01-31
MODALITIES = ("image", "video", "audio")


def integer(least: int) -> Reader:
    def read(value: Any) -> int:
        if isinstance(value, str) and (match := re.fullmatch(r"([-+]?\d+(?:\.\d+)?)([kKmM]?)", value.strip())):
            value = Decimal(match[1]) * SUFFIXES[match[2]]
        if isinstance(value, bool) or not isinstance(value, numbers.Real | Decimal) or value % 1 or value < least:
            raise ValueError(f"must be a whole number of at least {least}")
        return int(value)  # type: ignore[arg-type]

    return read


def number(wanted: str, accept: Callable[[float], bool]) -> Reader:
    def read(value: Any) -> float:
        try:
            if not isinstance(value, bool) and accept(float(value)):
                return float(value)
        except (TypeError, ValueError):
            pass
        raise ValueError(f"must be a number {wanted}")

    return read


def boolean(value: Any) -> bool:
    if (answer := BOOLEANS.get(str(value).strip().lower())) is None:
        raise ValueError("must be true or false")
    return answer


def text(value: Any) -> str:
    if isinstance(value, UNQUOTED):
        raise ValueError("must be text; put it in quotes")
    if not isinstance(value, str | os.PathLike) or not str(value).strip():
        raise ValueError("must be text, and not empty")
    return str(value)


def local_path(value: Any) -> str:
    value = text(value).strip()
    if scheme := re.match(r"\w+://", value):
        raise ValueError(f"must be local: {scheme[0]} is not supported")
    return os.path.expanduser(value)


def location(value: Any) -> str:
    value = text(value).strip()
    if re.fullmatch(r"gs://[a-z0-9][a-z0-9._-]*(/.*)?", value):
        return value
    # pathlib turns gs:// into gs:/, which would pass for a local folder.
    if re.match(r"(?i:gs):/|\w+://", value):
        raise ValueError("must be a local path, or gs://BUCKET/PATH with the bucket in lower case")
    return local_path(value)


def address(value: Any) -> str:
    match = re.fullmatch(r"([A-Za-z0-9._-]+|\[[0-9A-Fa-f:.]+\]):([0-9]+)", text(value).strip())
    if not match or not 0 < int(match[2]) < 2**16:
        raise ValueError("must be HOST:PORT, such as 10.0.0.2:8476")
    return match[0]


def port(value: Any) -> int:
    if not re.fullmatch(r"[0-9]{1,5}", str(value).strip()) or not 0 < int(value) < 2**16:
        raise ValueError("must be a port, from 1 to 65535")
    return int(value)


def names(value: Any) -> tuple[str, ...]:
    if isinstance(value, str):
        return tuple(value.replace(",", " ").split())
    listed = value if isinstance(value, list | tuple) else [value]
    if any(isinstance(name, UNQUOTED) for name in listed):
        raise ValueError("must be names; put each in quotes")
    if not all(isinstance(name, str) for name in listed):
        raise ValueError("must be a list of names")
    return names(",".join(listed))


def keys(value: Any) -> tuple[str, ...]:
    """One, or a list. A key may have a comma or a space in it."""
    listed = value if isinstance(value, list | tuple) else [value]
    if not listed:
        raise ValueError("must have at least one key")
    return tuple(text(key).strip() for key in listed)


def dtype(value: Any) -> str:
    if (name := DTYPES.get(str(value).strip().lower().removeprefix("torch."))) is None:
        raise ValueError("must be auto, float32 or bfloat16; for 8 bits, see --quantization and --kv-cache-dtype")
    return name


def mapping(value: Any) -> dict[str, Any]:
    try:
        value = json.loads(value if isinstance(value, str) else json.dumps(dict(value)))
    except (TypeError, ValueError):
        value = None
    if not isinstance(value, dict):
        raise ValueError("must be a JSON object")
    return value


def processor_options(value: Any) -> dict[str, Any]:
    """A quoted number is a number here too."""

    def unquoted(each: Any) -> Any:
        if isinstance(each, dict):
            return {name: unquoted(inner) for name, inner in each.items()}
        if isinstance(each, list):
            return list(map(unquoted, each))
        return json.loads(each) if isinstance(each, str) and re.fullmatch(r"(0|[1-9]\d*)(\.\d+)?", each) else each

    return unquoted(mapping(value))


def modality_counts(value: Any) -> Mapping[str, int]:
    if isinstance(value, str) and re.fullmatch(r"\s*\w+=\w+(,\s*\w+=\w+)*\s*", value):  # vLLM's older spelling
        value = dict(re.findall(r"(\w+)=(\w+)", value))
    counts = mapping(value)
    if not counts.keys() <= set(MODALITIES):
        raise ValueError(f"must have keys among {', '.join(MODALITIES)}")
    return {modality: integer(0)(count) for modality, count in counts.items()}


def one_of(*choices: str) -> Reader:
    def read(value: Any) -> str:
        if (choice := str(value).strip().lower()) not in choices:
            raise ValueError(f"is not supported; {', '.join(choices)} are")
        return choice

    return read


def quantization(value: Any) -> str | None:
    if (name := str(value).strip().lower()) not in QUANTIZATIONS:
        raise ValueError("is not supported: int8 is")
    return QUANTIZATIONS[name]


def cache_dtype(value: Any) -> str:
    if (name := str(value).strip().lower()) not in ("auto", "fp8", "fp8_e4m3"):
        raise ValueError("is not supported: fp8 is, and auto, which follows the dtype")
    return name.removesuffix("_e4m3")
