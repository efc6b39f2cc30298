"""Opens a file of audio or video with PyAV."""

import hashlib
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from tpu_mm.errors import RequestError
from tpu_mm.inputs.truncation import is_cut_short, outruns_its_length

File = bytes | os.PathLike[str]


def binary(file: File) -> BinaryIO:
    return io.BytesIO(file) if isinstance(file, bytes) else Path(file).open("rb")


def file_digest(file: File) -> bytes:
    if isinstance(file, bytes):
        return hashlib.sha256(file).digest()
    with Path(file).open("rb") as data:
        return hashlib.file_digest(data, "sha256").digest()


@contextmanager
def reading(name: str) -> Iterator[None]:
    """`name` is for errors."""
    try:
        yield
    except RequestError:
        raise
    except Exception as error:  # decoders raise errors of every type for a bad file
        raise RequestError(f"cannot read {name}: {getattr(error, 'strerror', None) or error}") from error


@contextmanager
def opened(file: File, kind: str) -> Iterator[Any]:
    """It has a stream of this kind. With no protocol allowed, a playlist cannot make FFmpeg open anything else."""
    import av  # on demand, since it takes a while

    with binary(file) as data:
        if is_cut_short(data):
            raise ValueError("it is damaged or cut short")
        options = {"protocol_whitelist": "none"}
        if outruns_its_length(data):
            options["ignore_length"] = "1"
        data.seek(0)
        try:
            container = av.open(data, "r", options=options, metadata_errors="ignore")
        except (av.FFmpegError, OSError) as error:
            raise ValueError(f"it is empty, cut short, or not in a known {kind} format") from error
        with container:
            if not any(stream.codec_context for stream in getattr(container.streams, kind)):
                raise ValueError(f"it has no {kind}")
            try:
                yield container
            except av.FFmpegError as error:
                raise ValueError(f"it is damaged or cut short ({error.strerror})") from error
