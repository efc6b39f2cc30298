"""Gathers the options. An argument beats a variable, which beats the config file."""

import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from tpu_mm.config import values
from tpu_mm.config.file import read_config_file
from tpu_mm.config.options import OPTIONS, Config, Option, flag, variable
from tpu_mm.errors import OptionError, suggest

CONFIG_VARIABLE = variable("config")

# What Kubernetes injects for a Service named tpu-mm or tpu-mm-something.
SERVICE_LINK = re.compile(r"TPU_MM_(\w+_)?(SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT_\d+_(TCP|UDP|SCTP)(_\w+)?)")
SERVICE_URL = re.compile(r"TPU_MM_(\w+_)?PORT=(tcp|udp|sctp)://.*")

# vLLM's keywords that we lack, and the values at which they cannot change a result.
HARMLESS: dict[str, Callable[[Any], bool]] = {
    "tokenizer_mode": lambda value: value == "auto",
    "pipeline_parallel_size": lambda value: value == 1,
    "swap_space": lambda value: True,
    "disable_mm_preprocessor_cache": lambda value: True,
}


def load_config(arguments: Mapping[str, Any], spell: Callable[[str], str] = str) -> Config:
    """`arguments` may hold `config`, the file's path. `spell` gives an argument's name as the user wrote it."""
    given = {name: value for name, value in arguments.items() if value is not None}
    given = {name: value for name, value in given.items() if not (name in HARMLESS and HARMLESS[name](value))}
    path = given.pop("config", None) or os.environ.get(CONFIG_VARIABLE)
    for name in given.keys() - OPTIONS.keys():
        raise OptionError(f"unknown or unsupported option {spell(name)}{suggest(name, OPTIONS)}")
    chosen = _from_file(_read(values.location, "the config file", path)) if path else {}
    chosen |= _from_variables()
    chosen |= {name: (spell(name), value) for name, value in given.items()}
    config = Config(**{name: _read_option(OPTIONS[name], where, value) for name, (where, value) in chosen.items()})
    _check_together(config)
    return config


def _read_option(option: Option, where: str, value: Any) -> Any:
    if value is None:
        raise OptionError(f"{where} has no value; give it one, or remove it to go without")
    return _read(option.read, where, value, option.secret)


def _read(read: values.Reader, where: str, value: Any, secret: bool = False) -> Any:
    try:
        return read(value)
    except ValueError as error:
        if secret:
            raise OptionError(f"{where} {error}") from error
        raise OptionError(f"{where} is {str(value)[:80]!r}, which {error}") from error


def _from_file(path: str) -> dict[str, tuple[str, Any]]:
    found = {}
    for key, value in read_config_file(path).items():
        name = str(key).removeprefix("--").replace("-", "_")
        if name not in OPTIONS:
            known = (each.replace("_", "-") for each in OPTIONS)
            raise OptionError(f"unknown key {key!r} in {path}{suggest(name.lower(), known)}")
        if name in found:
            raise OptionError(f"config file {path}: {key} is set twice")
        found[name] = (f"{key} in {path}", value)
    return _without_blanks(found)


def _from_variables() -> dict[str, tuple[str, Any]]:
    # Ours come last, so they win over vLLM's.
    known = {option.vllm_variable: name for name, option in OPTIONS.items() if option.vllm_variable}
    known |= {variable(name): name for name in OPTIONS}
    given = {key: value for key, value in os.environ.items() if not SERVICE_URL.fullmatch(f"{key}={value}")}
    for key in given:
        if key.startswith("TPU_MM_") and key not in (*known, CONFIG_VARIABLE) and not SERVICE_LINK.fullmatch(key):
            raise OptionError(f"unknown variable {key}{suggest(key, [*known, CONFIG_VARIABLE])}")
    found: dict[str, tuple[str, Any]] = {}
    for key, name in known.items():
        if key in given:
            found |= _without_blanks({name: (key, given[key] if given[key].strip() else None)})
    return found


def _without_blanks(found: dict[str, tuple[str, Any]]) -> dict[str, tuple[str, Any]]:
    """A guard's blank stays, to be refused unless a source with more say sets it."""
    return {name: (where, value) for name, (where, value) in found.items() if value is not None or OPTIONS[name].guard}


def _check_together(config: Config) -> None:
    """What is impossible for any model, so that it is refused before one is fetched."""
    for name in ("enable_prefix_caching", "enable_chunked_prefill"):
        if getattr(config, name) and not config.use_v1:
            raise OptionError(f"{flag(name)} needs VLLM_USE_V1=1")
    if config.block_size and config.block_size.bit_count() != 1:
        raise OptionError(f"--block-size is {config.block_size}, which must be a power of two")
    tokens, requests = config.max_num_batched_tokens, config.max_num_seqs
    if tokens and requests and tokens < requests:
        raise OptionError(
            f"--max-num-batched-tokens ({tokens}) is less than --max-num-seqs ({requests}), "
            "but each running request takes a token a step"
        )
    if config.num_hosts and (config.host_id or 0) >= config.num_hosts:
        raise OptionError(f"--host-id is {config.host_id}, which must be less than --num-hosts ({config.num_hosts})")
    if config.bucket_padding_gap % 16:
        raise OptionError(f"VLLM_TPU_BUCKET_PADDING_GAP is {config.bucket_padding_gap}, which must be a multiple of 16")
