"""Notices compiles that should not happen, from JAX's own events."""

import logging
from contextvars import ContextVar
from typing import Any

import jax.monitoring

from precompile.errors import PrecompileError

log = logging.getLogger(__name__)

COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"

_watching: ContextVar["CompileGuard | None"] = ContextVar("guard", default=None)


class CompileGuard:
    """Counts the compiles of the context that is inside it, so the caller's own use of JAX is not blamed."""

    def __init__(self, strict: bool) -> None:
        self.strict, self.count = strict, 0

    def __enter__(self) -> None:
        _watching.set(self)

    def __exit__(self, *_: object) -> None:
        _watching.set(None)

    def notice(self, function: str) -> None:
        self.count += 1
        if self.strict:
            raise PrecompileError(f"{function} was compiled after warm-up, and VLLM_XLA_CHECK_RECOMPILATION is set")
        log.warning("%s was compiled after warm-up (%d so far)", function, self.count)


def _listen(event: str, duration_secs: float, **details: Any) -> None:
    if event == COMPILE_EVENT and (guard := _watching.get()):
        guard.notice(details.get("fun_name", "a graph"))


jax.monitoring.register_event_duration_secs_listener(_listen)
