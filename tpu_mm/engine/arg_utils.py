"""The engine's options as an object, for programs that were written for vLLM's `EngineArgs`."""

import argparse
from dataclasses import make_dataclass
from typing import Any, Self

from tpu_mm.config.flags import add_engine_flags, engine_arguments
from tpu_mm.config.options import OPTIONS, Config
from tpu_mm.config.sources import load_config
from tpu_mm.config.vllm_arguments import VLLM_ARGUMENTS

# vLLM's EngineArgs has no flags for these, so a program that is a server itself may have its own of the same names.
PROGRAMS_OWN_FLAGS = (
    *("config", "host", "port", "uds", "api_key", "root_path", "log_level", "uvicorn_log_level"),
    *("allowed_origins", "allowed_methods", "allowed_headers", "allow_credentials", "middleware"),
    *("ssl_certfile", "ssl_keyfile", "ssl_ca_certs", "ssl_cert_reqs", "ssl_ciphers", "enable_ssl_refresh"),
    *("chat_template", "response_role", "lora_modules", "max_log_len"),
)

# vLLM's examples end in LLM(**asdict(engine_args)), which needs a dataclass.
_OptionFields: Any = make_dataclass("_OptionFields", list(OPTIONS), init=False, repr=False)


class EngineArgs(_OptionFields):
    """Every engine option by keyword, and `config`, a file of them. They are checked at once, and again at start.

    An option that was not given reads as the value that it would have from a variable, the file or its default.
    """

    def __init__(self, model: str | None = None, **options: Any) -> None:
        if model is not None:
            self.model = model
        self.__dict__.update(options)
        self.to_config()

    def __getattr__(self, name: str) -> Any:
        if name in OPTIONS:
            return getattr(self.to_config(), name)
        if name in VLLM_ARGUMENTS:
            return None
        raise AttributeError(
            f"{type(self).__name__} has no option or method {name}; docs/from-vllm.md lists what is missing"
        )

    def __repr__(self) -> str:
        """It shows the names alone, since a value may be a secret."""
        return f"<{type(self).__name__} with {', '.join(vars(self)) or 'no options'}>"

    def to_config(self) -> Config:
        return load_config(vars(self))

    @staticmethod
    def add_cli_args(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        """Adds the engine's flags to a program's own parser."""
        add_engine_flags(parser, left_out=PROGRAMS_OWN_FLAGS, reads_numbers=True)
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> Self:
        """Takes the engine's options from `args`, and leaves the program's own."""
        return cls(**engine_arguments(args, left_out=PROGRAMS_OWN_FLAGS))


class AsyncEngineArgs(EngineArgs):
    """vLLM's name for the options of an `AsyncLLM`."""
