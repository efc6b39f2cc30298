"""The errors of the compile path."""


class PrecompileError(RuntimeError):
    """A graph cannot be built, stored or loaded, or there is no device to run it."""


class BadTarget(PrecompileError, ValueError):
    """The caller asked for a target, or a share of one, that does not exist."""


def first_line(error: BaseException) -> str:
    """The gist of a library's error, which may run to pages."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__


def is_out_of_memory(error: BaseException) -> bool:
    """For one of JAX's runtime errors, which have XLA's status code only in their text."""
    return "RESOURCE_EXHAUSTED" in str(error)
