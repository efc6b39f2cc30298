"""A file is keyed by its bytes. They hold all that it says about itself, and a hit need not decode them."""

from collections.abc import Callable

from tpu_mm.errors import RequestError
from tpu_mm.inputs.containers import File, file_digest, reading
from tpu_mm.records.request import Item

Process = Callable[[bytes], Item]  # from the item's key


def keyed(file: File, name: str, process: Process) -> tuple[bytes, Process]:
    """The file's digest, and a `process` that never stores another content's item under it. `name` is for errors."""
    with reading(name):
        digest = file_digest(file)

    def process_unchanged(key: bytes) -> Item:
        item = process(key)
        with reading(name):
            if not isinstance(file, bytes) and file_digest(file) != digest:
                raise RequestError(f"cannot read {name}: it changed while it was being read")
        return item

    return digest, process_unchanged
