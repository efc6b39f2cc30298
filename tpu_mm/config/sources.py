"""Builds a `Config` from its three sources. An argument beats a variable, which beats the config file."""

import io
import json
import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import yaml

from precompile.storage import read_file
from tpu_mm.config.options import DEFAULT_MODEL, OPTIONS, Config, flag, variable
from tpu_mm.config.values import read_location
from tpu_mm.errors import OptionError, suggest

CONFIG_VARIABLE = variable("config")

# The variables that Kubernetes injects for a Service named tpu-mm or tpu-mm-something.
SERVICE_LINK = re.compile(r"TPU_MM_(\w+_)?(SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT_\d+_(TCP|UDP|SCTP)(_\w+)?)")
SERVICE_URL = re.compile(r"TPU_MM_(\w+_)?PORT=(tcp|udp|sctp)://.*")

# A line of a config file that sets a secret. The group is all that a message may show of it.
SECRET_LINE = re.compile(r"""((?:key|secret)["']?\s*:\s*).*""")

# Keywords that vLLM has and we lack. Each is accepted at the values that cannot change a result.
HARMLESS_KEYWORDS: dict[str, Callable[[Any], bool]] = {
    "tokenizer_mode": lambda value: value == "auto",
    "pipeline_parallel_size": lambda value: value == 1,
    "swap_space": lambda value: True,
    "disable_mm_preprocessor_cache": lambda value: True,
}


class Setting(NamedTuple):
    """An option's value as the user wrote it."""

    origin: str  # for messages: a flag, a variable, or a key and its file
    value: Any  # None if it is blank


def load_config(
    arguments: Mapping[str, Any], display_name: Callable[[str], str] = str, default_model: str = DEFAULT_MODEL
) -> Config:
    """`arguments` may hold `config`, the file's path. `display_name` gives an argument's name as the user wrote it."""
    from_arguments = _from_arguments(arguments, display_name)
    path = _config_path(arguments, display_name)
    settings = _from_file(path) if path else {}
    settings |= _from_variables()
    settings |= from_arguments
    values = {name: _read_setting(name, setting) for name, setting in settings.items()}
    values.setdefault("model", default_model)
    config = Config(**values)
    _check_combinations(config)
    return config


def _config_path(arguments: Mapping[str, Any], display_name: Callable[[str], str]) -> Any:
    """A blank path, as from an unset shell variable, is an error: the file that was meant may hold the API key."""
    if arguments.get("config") is not None:
        setting = Setting(display_name("config"), arguments["config"])
    else:
        setting = Setting(CONFIG_VARIABLE, os.environ.get(CONFIG_VARIABLE))
    if setting.value == "":
        raise OptionError(f"{setting.origin} has no value; give it one, or remove it to go without")
    return setting.value


def _read_setting(name: str, setting: Setting) -> Any:
    option = OPTIONS[name]
    if setting.value is None:
        raise OptionError(f"{setting.origin} has no value; give it one, or remove it to go without")
    try:
        return option.read(setting.value)
    except ValueError as error:
        if option.secret:
            raise OptionError(f"{setting.origin} {error}") from error
        raise _bad_value(setting, error) from error


def _bad_value(setting: Setting, error: ValueError) -> OptionError:
    return OptionError(f"{setting.origin} is {str(setting.value)[:80]!r}, which {error}")


def _check_combinations(config: Config) -> None:
    """Refuses what is impossible for any model, before one is downloaded."""
    for name in ("enable_prefix_caching", "enable_chunked_prefill"):
        if getattr(config, name) and not config.use_v1:
            raise OptionError(f"{flag(name)} needs VLLM_USE_V1=1")
    if config.block_size and config.block_size.bit_count() != 1:
        raise OptionError(f"--block-size is {config.block_size}, which must be a power of two")
    max_tokens = config.max_num_batched_tokens
    if max_tokens and config.max_num_seqs and max_tokens < config.max_num_seqs:
        raise OptionError(
            f"--max-num-batched-tokens ({max_tokens}) is less than --max-num-seqs ({config.max_num_seqs}), "
            "but each running request takes a token a step"
        )
    if config.num_hosts and (config.host_id or 0) >= config.num_hosts:
        raise OptionError(f"--host-id is {config.host_id}, which must be less than --num-hosts ({config.num_hosts})")
    if config.data_parallel_size > 1 and (config.num_hosts or 1) > 1:
        raise several_hosts_error(f"--num-hosts is {config.num_hosts}")
    if config.kernels == "interpret" and config.require_bundle:
        raise OptionError("--kernels interpret keeps no bundle, so it cannot go with --require-bundle")
    if config.kernels == "interpret" and (config.num_hosts or 1) > 1:
        raise OptionError(f"--kernels interpret runs on one host, but --num-hosts is {config.num_hosts}")
    if config.bucket_padding_gap % 16:
        raise OptionError(f"VLLM_TPU_BUCKET_PADDING_GAP is {config.bucket_padding_gap}, which must be a multiple of 16")


def several_hosts_error(cause: str) -> OptionError:
    return OptionError(
        f"--data-parallel-size runs its replicas on one host, but {cause}; "
        "give each host a server of its own with --num-hosts 1, and put a load balancer in front"
    )


def _from_arguments(arguments: Mapping[str, Any], display_name: Callable[[str], str]) -> dict[str, Setting]:
    settings = {}
    for name, value in arguments.items():
        if value is None or name == "config":
            continue
        if name in HARMLESS_KEYWORDS and HARMLESS_KEYWORDS[name](value):
            continue
        if name not in OPTIONS:
            raise OptionError(f"unknown or unsupported option {display_name(name)}{suggest(name, OPTIONS)}")
        settings[name] = Setting(display_name(name), value)
    return settings


def _from_variables() -> dict[str, Setting]:
    # Ours come last, so they win over vLLM's.
    option_names = {option.vllm.variable: name for name, option in OPTIONS.items() if option.vllm.variable}
    option_names |= {variable(name): name for name in OPTIONS}
    environment = {key: value for key, value in os.environ.items() if not SERVICE_URL.fullmatch(f"{key}={value}")}

    known = [*option_names, CONFIG_VARIABLE]
    for key in environment:
        if key.startswith("TPU_MM_") and key not in known and not SERVICE_LINK.fullmatch(key):
            raise OptionError(f"unknown variable {key}{suggest(key, known)}")

    settings = {}
    for key, name in option_names.items():
        if key in environment:
            value = environment[key] if environment[key].strip() else None
            if _is_set(name, value):
                settings[name] = Setting(key, value)
    return settings


def _from_file(path: Any) -> dict[str, Setting]:
    try:
        location = read_location(path)
    except ValueError as error:
        raise _bad_value(Setting("the config file", path), error) from error
    settings = {}
    for key, value in _read_config_file(location).items():
        name = str(key).removeprefix("--").replace("-", "_")
        if name not in OPTIONS:
            known_keys = [known.replace("_", "-") for known in OPTIONS]
            raise OptionError(f"unknown key {key!r} in {location}{suggest(name.lower(), known_keys)}")
        if name in settings:
            raise OptionError(f"config file {location}: {key} is set twice")
        settings[name] = Setting(f"{key} in {location}", value)
    return {name: setting for name, setting in settings.items() if _is_set(name, setting.value)}


def _is_set(name: str, value: Any) -> bool:
    """A blank leaves an option unset. A guard's blank is kept, and refused unless a stronger source replaces it."""
    return value is not None or OPTIONS[name].guard


def read_text(path: str, what: str) -> str:
    """Reads a UTF-8 file that an option names, with newlines as "\\n". `what` names it in messages."""
    data = _read_bytes(path, what)
    try:
        text = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise OptionError(f"{what} {path} is not UTF-8 at byte {error.start}; save it as UTF-8") from error
    if "\0" in text:
        raise OptionError(f"{what} {path} is not UTF-8 text; save it as UTF-8")
    return text


def _read_bytes(path: str, what: str) -> bytes:
    try:
        return read_file(path)
    except OSError as error:
        raise OptionError(f"cannot read {what} {path}: {error.strerror}") from error


def _read_config_file(path: str) -> dict[str, Any]:
    data = _read_bytes(path, "config file")
    try:
        content = _parse_config(data, path)
    except OptionError:
        raise
    except UnicodeDecodeError as error:
        raise OptionError(f"config file {path} is not UTF-8 at byte {error.start}; save it as UTF-8") from error
    except (ValueError, yaml.YAMLError) as error:
        raise OptionError(f"config file {path}: {error}") from error
    if content is not None and not isinstance(content, dict):
        raise OptionError(f"config file {path} must hold options, such as 'max-model-len: 4096'")
    return content or {}


def _parse_config(data: bytes, path: str) -> Any:
    """Both parsers decode the bytes themselves. JSON goes first, because YAML refuses JSON that is indented by tabs."""
    try:
        return json.loads(data, object_pairs_hook=_dict_without_repeats)
    except json.JSONDecodeError as error:
        json_error = error
    text = json_error.doc
    if not text.strip():  # a failed download leaves such a file, and the defaults would run another model
        raise OptionError(f"config file {path} is empty")
    try:
        return yaml.load(data, _YamlLoader)
    except yaml.reader.ReaderError as error:
        raise OptionError(
            f"config file {path} is not UTF-8 text; save it as UTF-8, with no control characters"
        ) from error
    except yaml.MarkedYAMLError as error:
        if text.lstrip().startswith(("{", "//")):
            line_number = json_error.lineno
            problem = f"not valid JSON: {json_error.msg}"
        else:
            line_number = error.problem_mark.line + 1 if error.problem_mark else 1
            problem = f"not valid YAML: {error.problem}"
    # Raised out here so that the parser's error, which quotes any secret on the line, is not chained to it.
    raise OptionError(f"config file {path}: line {line_number}, {_quote_line(text, line_number)}, is {problem}")


def _quote_line(text: str, line_number: int) -> str:
    """Hides a secret. The escapes of `repr` make a tab or a no-break space visible."""
    lines = [*text.splitlines(), ""]  # an error may lie after the last newline
    return repr(SECRET_LINE.sub(r"\1...", lines[line_number - 1])[:60])


def _dict_without_repeats(pairs: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
    content: dict[str, Any] = {}
    for key, value in pairs:
        if str(key) in content:
            raise ValueError(f"{key} is set twice")
        content[str(key)] = value
    return content


class _YamlLoader(yaml.SafeLoader):
    """Refuses a repeated key, and reads 0100 as a hundred, where YAML 1.1 would read it as octal."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        _dict_without_repeats((key.value, value) for key, value in node.value)
        return super().construct_mapping(node, deep)

    def construct_integer(self, node: yaml.ScalarNode) -> int:
        return int(node.value) if node.value.isdigit() else self.construct_yaml_int(node)


_YamlLoader.add_constructor("tag:yaml.org,2002:int", _YamlLoader.construct_integer)
