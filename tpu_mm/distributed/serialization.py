"""Messages between hosts as frames: msgpack first, and then the bytes of each array in a frame of its own.

Nothing is pickled. A message can hold only msgpack's own types, those in `Tag`, and the records that
`SchedulerOutput`'s type annotations lead to.
"""

import dataclasses
import numbers
from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import Any, get_args, get_type_hints

import ml_dtypes
import msgpack
import numpy as np

from tpu_mm.scheduling.output import SchedulerOutput

# NumPy's codes for bool, the integers, the floats and the complex numbers, and then the accelerators' own floats.
_SCALAR_TYPES = (*"?bhilBHILefdFD", ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2)
DTYPES = {dtype.name: dtype for dtype in map(np.dtype, _SCALAR_TYPES)}


class Tag(IntEnum):
    """The codes of our msgpack extension types."""

    ARRAY = 0
    NUMPY_SCALAR = 1
    TUPLE = 2
    SET = 3
    FROZENSET = 4
    BIG_INTEGER = 5  # msgpack's own have 64 bits, and a seed or a sampling option may have more
    FIRST_RECORD = 6  # each of RECORD_TYPES has a code from here up


def _field_names(annotation: Any) -> list[str]:
    """The constructor's arguments, if this is a dataclass or a named tuple."""
    if not isinstance(annotation, type):
        return []
    if dataclasses.is_dataclass(annotation):
        return [field.name for field in dataclasses.fields(annotation) if field.init]
    return list(getattr(annotation, "_fields", ()))


def _find_records(root: type) -> dict[type, list[str]]:
    """The root and every record type within it, with their field names, in an order that every host shares."""
    records: dict[type, list[str]] = {}
    annotations: list[Any] = [root]
    while annotations:
        annotation = annotations.pop()
        annotations += get_args(annotation)
        names = _field_names(annotation)
        if names and annotation not in records:
            records[annotation] = names
            annotations += get_type_hints(annotation).values()
    return records


FIELD_NAMES = _find_records(SchedulerOutput)
RECORD_TYPES = list(FIELD_NAMES)


def encode_message(message: Any) -> list[Any]:
    """The frames after the first are views of the message's arrays, not copies."""
    encoder = _Encoder()
    head = encoder.pack(message)
    return [head, *encoder.array_frames]


def decode_message(frames: Sequence[Any]) -> Any:
    return _Decoder(frames).unpack(frames[0])


class _Encoder:
    def __init__(self) -> None:
        self.array_frames: list[np.ndarray] = []

    def pack(self, value: Any) -> bytes:
        return msgpack.packb(value, default=self._convert, strict_types=True, unicode_errors="surrogatepass")

    def _convert(self, value: Any) -> Any:
        """msgpack calls this for any value that is not exactly of one of its own types."""
        if isinstance(value, np.ndarray | np.generic) and value.dtype.name in DTYPES:
            return self._convert_array(value)
        for index, record_type in enumerate(RECORD_TYPES):
            if isinstance(value, record_type):
                values = [getattr(value, name) for name in FIELD_NAMES[record_type]]
                return self._extension(Tag.FIRST_RECORD + index, values)
        match value:
            case tuple():
                return self._extension(Tag.TUPLE, list(value))
            case set():
                return self._extension(Tag.SET, list(value))
            case frozenset():
                return self._extension(Tag.FROZENSET, list(value))
            case numbers.Integral():
                return self._extension(Tag.BIG_INTEGER, hex(int(value)))
            # A subclass of one of msgpack's types arrives as the plain type.
            case Mapping():
                return dict(value)
            case list():
                return list(value)
            case str():
                return str.__str__(value)
            case numbers.Real():
                return float(value)
            case np.ndarray():
                raise TypeError(f"an array of {value.dtype} cannot be sent to the other hosts")
        raise TypeError(f"a {type(value).__name__} cannot be sent to the other hosts")

    def _convert_array(self, array: np.ndarray | np.generic) -> Any:
        dtype_name = array.dtype.name
        contiguous = np.ascontiguousarray(array, DTYPES[dtype_name])
        self.array_frames.append(contiguous.reshape(-1).view(np.uint8))
        frame_index = len(self.array_frames)  # frame 0 is the msgpack
        tag = Tag.ARRAY if isinstance(array, np.ndarray) else Tag.NUMPY_SCALAR
        return self._extension(tag, [frame_index, dtype_name, *array.shape])

    def _extension(self, tag: int, contents: Any) -> Any:
        return msgpack.ExtType(int(tag), self.pack(contents))


class _Decoder:
    def __init__(self, frames: Sequence[Any]) -> None:
        self._frames = frames

    def unpack(self, data: Any) -> Any:
        return msgpack.unpackb(data, ext_hook=self._restore, strict_map_key=False, unicode_errors="surrogatepass")

    def _restore(self, tag: int, data: bytes) -> Any:
        contents = self.unpack(data)
        match tag:
            case Tag.ARRAY | Tag.NUMPY_SCALAR:
                frame_index, dtype_name, *shape = contents
                array = np.frombuffer(self._frames[frame_index], DTYPES[dtype_name]).reshape(shape)
                return array if tag == Tag.ARRAY else array[()]
            case Tag.TUPLE:
                return tuple(contents)
            case Tag.SET:
                return set(contents)
            case Tag.FROZENSET:
                return frozenset(contents)
            case Tag.BIG_INTEGER:
                return int(contents, 16)
        record_type = RECORD_TYPES[tag - Tag.FIRST_RECORD]
        return record_type(**dict(zip(FIELD_NAMES[record_type], contents, strict=True)))
