"""Errors that the caller or another host caused. Each message is one line: what, where, and what to do."""

import difflib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Self


class UserError(ValueError):
    """A fault that the user can mend. The commands print it as one line, with no traceback."""

    def __init__(self, message: str) -> None:
        super().__init__(" ".join(message.split()))  # a quoted library's message may have line breaks


class OptionError(UserError):
    """An engine option is unknown, malformed or impossible."""


class CheckpointError(UserError):
    """A model's files are missing, damaged or of a kind that we do not run."""


class RequestError(UserError):
    """A prompt, its media or its sampling options cannot be served."""

    code: str | None = None  # OpenAI's error code, for the kinds of error that have one
    summary: str | None = None  # for a log, which may not have the message, since that can quote the request
    prompt_index: int | None = None  # among several. The error's cause is then the same error, without the number

    def __init__(self, message: str, param: str | None = None) -> None:
        """`param` is the request's field that is at fault."""
        super().__init__(message)
        self.param = param

    def within(self, place: str) -> Self:
        """Returns the same error, with a prefix that says which input it is about, such as "prompt 2 of 3"."""
        return type(self)(f"{place}: {self}", self.param)


class ContextLengthError(RequestError):
    """A prompt is too long for --max-model-len."""

    code = "context_length_exceeded"
    summary = "the prompt is too long for --max-model-len"


class MediaError(RequestError):
    summary = "a file cannot be fetched or read"


class GrammarError(RequestError):
    summary = "the schema, regex or choice cannot be used"


class WorkerCrashed(RuntimeError):
    """A worker process has failed on one request, which ends only that request."""


class HostError(RuntimeError):
    """One of several hosts has failed, so none can go on."""


class EngineDeadError(RuntimeError):
    """The engine has failed or was shut down, so it answers no more requests."""


@contextmanager
def readable_errors() -> Iterator[None]:
    """Where a library refuses a value of the caller's, the error becomes a RequestError."""
    try:
        yield
    except UserError:
        raise
    except (ValueError, OverflowError, RecursionError) as error:
        raise RequestError(f"the request cannot be read: {str(error)[:200]}") from error


def suggest(name: str, known: Iterable[str], likeness: float = 0.6, display_name: Callable[[str], str] = str) -> str:
    """Returns "; did you mean ...?" to end a message about an unknown name, or "" if no known name is close."""
    nearest = difflib.get_close_matches(name, list(known), n=1, cutoff=likeness)
    return f"; did you mean {display_name(nearest[0])}?" if nearest else ""
