"""Grammar workers that raise. It is apart from its tests, since the workers' template imports it."""

from tpu_mm.engine import grammar_worker

SECRET = "words from the request"  # an exception may quote it, and nothing may pass that on


class Panic(BaseException):
    """As a Rust library raises."""


def load_failing_grammars(error_type, spec):
    """It runs in the workers' template."""

    def fail(*_):
        raise error_type(SECRET)

    grammar_worker.next_bitmask = fail
    return grammar_worker.load(spec)
