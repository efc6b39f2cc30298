"""The command line."""

import argparse
import importlib
import json
import os
import signal
import sys
from collections.abc import Callable
from importlib import metadata
from typing import Any, NoReturn

from precompile.errors import PrecompileError
from tpu_mm.config import values
from tpu_mm.config.options import OPTIONS, Config, flag
from tpu_mm.config.sources import load_config
from tpu_mm.errors import HostError, OptionError, UserError, suggest
from tpu_mm.process import collector_paused

WORKLOADS = ("caption", "latency", "revisit", "text", "start", "step-cost")

SAMPLING: dict[str, dict[str, Any]] = {
    "max_tokens": {"type": int, "help": "the longest answer (default: the model's limit)"},
    "min_tokens": {"type": int, "help": "do not stop before this many tokens"},
    "temperature": {"type": float, "default": 0.0, "help": "0, the default, takes the likeliest token"},
    "top_k": {"type": int, "help": "draw among this many of the likeliest tokens"},
    "top_p": {"type": float, "help": "draw among the likeliest tokens that have this much probability"},
    "min_p": {"type": float, "help": "drop tokens with less than this share of the likeliest's probability"},
    "presence_penalty": {"type": float, "help": "taken off the logit of a token that the answer has"},
    "frequency_penalty": {"type": float, "help": "the same, for each time that the answer has it"},
    "repetition_penalty": {"type": float, "help": "scales down the logit of a token in the prompt or the answer"},
    "logit_bias": {"type": json.loads, "metavar": "JSON", "help": 'added to logits, such as {"198": -100}'},
    "stop": {"action": "append", "metavar": "TEXT", "help": "stop before this text; may be repeated"},
    "stop_token_ids": {"type": int, "action": "append", "metavar": "ID", "help": "stop at this token; may be repeated"},
    "ignore_eos": {"action": "store_true", "help": "go on past the end-of-sequence token"},
}


class Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, **settings)  # an abbreviation would break when a flag is added

    def error(self, message: str) -> NoReturn:
        raise OptionError(f"{message}; see {self.prog} --help")


def parse(argv: list[str]) -> argparse.Namespace:
    parser = Parser(prog="tpu-mm", description="Runs multimodal models on TPUs, with every graph compiled ahead.")
    parser.add_argument("--version", action="version", version=f"tpu-mm {metadata.version('tpu-mm')}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (purpose, add_flags) in COMMANDS.items():
        command = commands.add_parser(
            name, help=purpose, description=purpose, usage=USAGE.get(name, "%(prog)s [options]")
        )
        add_flags(command)
        _engine_flags(command)
    arguments, unknown = parser.parse_known_args([_with_dashes(word) for word in argv])
    for word in unknown:
        if word.startswith("-"):
            name, known = word.partition("=")[0], commands.choices[arguments.command]._option_string_actions
            raise OptionError(f"unknown or unsupported option {name}{suggest(name, known)}")
    if unknown:
        raise OptionError(f"unexpected argument {unknown[0]!r}; put text that has spaces in quotes")
    return arguments


def engine_options(arguments: argparse.Namespace) -> dict[str, Any]:
    given = {name: getattr(arguments, name) for name in ("config", *OPTIONS)}
    if (served := getattr(arguments, "served", None)) and given["model"] not in (None, served):
        raise OptionError(f"the model is named twice: {served}, and --model {given['model']}")
    # The model's name would become a key, and one that anybody can guess.
    unnamed = arguments.command == "serve" and not (served or given["model"])
    if unnamed and any("/" in word or os.path.isdir(word) for word in (given["api_key"] or ())[1:]):
        raise OptionError("--api-key takes all the words after it; name the model before it, or with --model")
    return given | {"model": served or given["model"]}


def _with_dashes(word: str) -> str:
    """vLLM also takes --max_model_len."""
    name, equals, value = word.partition("=")
    return name.replace("_", "-") + equals + value if name.startswith("--") and " " not in name else word


def _engine_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "engine options", "Each is also a variable: --max-model-len is TPU_MM_MAX_MODEL_LEN."
    )
    group.add_argument("--config", metavar="FILE", help="a YAML or JSON file of these options, local or gs://")
    for name, option in OPTIONS.items():
        default = getattr(Config, name)
        if option.read is values.boolean:
            group.add_argument(flag(name), action=argparse.BooleanOptionalAction, help=option.help)
        else:
            shown = "" if default in (None, ()) else f" (default: {default})"
            listed: Any = {}
            # vLLM's server takes several words, which would swallow generate's prompt.
            if option.read in (values.names, values.keys):
                listed = {"action": "extend", "nargs": "+"} if parser.prog.endswith("serve") else {"action": "append"}
            short = ["-q"] if name == "quantization" else []  # as in vLLM
            group.add_argument(flag(name), *short, metavar="VALUE", help=option.help + shown, **listed)


def _media(parser: argparse.ArgumentParser) -> None:
    """One list, so that the files keep their order."""
    for modality, what in {"image": "a picture", "video": "a video", "audio": "a sound"}.items():
        parser.add_argument(
            flag(modality),
            dest="media",
            action="append",
            default=[],
            type=lambda path, modality=modality: (modality, path),  # type: ignore[misc]
            metavar="FILE",
            help=f"{what}; may be repeated",
        )


def _generate(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", metavar="PROMPT", help="the user's message")
    _media(parser)
    group = parser.add_argument_group("sampling options", "--seed, below, seeds the draw.")
    for name, settings in SAMPLING.items():
        group.add_argument(flag(name), **settings)


def _serve(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("served", nargs="?", metavar="MODEL", help="the same as --model")


def _batch(parser: argparse.ArgumentParser) -> None:
    place: Any = {"required": True, "type": _location}
    parser.add_argument("-i", "--input-file", dest="input", help="JSON Lines, or a folder or pattern of media", **place)
    parser.add_argument("-o", "--output-file", dest="output", help="the results; a job that is there resumes", **place)
    parser.add_argument("--prompt", metavar="TEXT", help="what to ask about each file of media")
    parser.add_argument("--retry-errors", action="store_true", help="run the rows that failed again")
    parser.add_argument(
        "--ray-address", metavar="ADDRESS", help="a Ray cluster's HOST:PORT, auto, or local to start one"
    )
    parser.add_argument("--replicas", type=int, metavar="N", help="the engines to run on Ray (default: 1)")
    group = parser.add_argument_group("sampling options", "They go with --prompt.")
    for name, settings in SAMPLING.items():
        group.add_argument(flag(name), **settings).default = None  # to tell what was given


def _location(given: str) -> str:
    try:
        return values.location(given)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{given!r} {error}") from error


def _precompile(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--target", help="cpu, or a Cloud TPU accelerator such as v5e-16 (default: this machine's)")
    parser.add_argument("--json", action="store_true", help="report as JSON")


def _check(parser: argparse.ArgumentParser) -> None:
    _media(parser)
    parser.add_argument("--max-tokens", type=int, default=16, help="tokens to compare for each prompt (default: 16)")
    parser.add_argument("--json", action="store_true", help="report as JSON")


def _bench(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workload", action="append", choices=WORKLOADS, help="run only this; may be repeated")
    parser.add_argument("--repeats", type=int, default=3, help="runs to take the median of (default: 3)")
    parser.add_argument("--output", metavar="DIR", help="write the report there as bench.json, with a chart, bench.svg")
    parser.add_argument("--profile", metavar="DIR", help="write a trace of a short caption run there, for XProf")
    parser.add_argument("--json", action="store_true", help="report as JSON")


USAGE = {
    "generate": "%(prog)s [--image FILE]... [--video FILE]... [--audio FILE]... [options] PROMPT",
    "serve": "%(prog)s [MODEL] [options]",
    "batch": "%(prog)s -i IN -o OUT [--prompt TEXT] [options]",
}
COMMANDS: dict[str, tuple[str, Callable[[argparse.ArgumentParser], None]]] = {
    "generate": ("stream one answer to standard output", _generate),
    "serve": ("answer OpenAI's API over HTTP", _serve),
    "batch": ("answer a file of requests or a folder of media, and resume when run again", _batch),
    "precompile": ("build the bundle of compiled graphs, without the model's weights", _precompile),
    "warmup": ("fetch or build the bundle, and answer one request", lambda parser: None),
    "check": ("compare this device's logprobs with transformers' on the CPU", _check),
    "bench": ("measure speed beside transformers", _bench),
}


def run(argv: list[str]) -> int:
    try:
        arguments = parse(argv)
        config = load_config(engine_options(arguments), flag)
        # Only now, since a command's imports take seconds.
        with collector_paused():
            command = importlib.import_module(f"tpu_mm.cli.{arguments.command}")
        return command.run(arguments, config)
    except (UserError, PrecompileError, HostError) as error:
        print(f"tpu-mm: error: {error}", file=sys.stderr)
        return 2 if isinstance(error, ValueError) else 1


def main() -> NoReturn:
    # Python's own handler would wait for a compile in progress. Bundle writes are atomic, so dying at once is safe.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        sys.exit(run(sys.argv[1:]))
    except BrokenPipeError:  # the reader, such as head, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)
