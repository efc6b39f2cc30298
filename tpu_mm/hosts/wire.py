"""Messages as bytes: MessagePack, with each array's data in a frame of its own so that it is never copied.

Only the types below can be made from a message. There is no pickle.
"""

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import fields
from enum import IntEnum
from typing import Any

import ml_dtypes
import msgpack
import numpy as np

from tpu_mm.records.plan import Encode, Join, Plan
from tpu_mm.records.request import Piece
from tpu_mm.records.sampling_params import SamplingParams
from tpu_mm.records.structured_outputs import StructuredOutputsParams

RECORDS: tuple[Any, ...] = (Plan, Join, Encode, Piece, SamplingParams, StructuredOutputsParams)
DTYPES = {
    np.dtype(each).name: np.dtype(each)
    for each in (*"?bhilBHILefdFD", ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2)
}
SIMPLER: dict[Any, Any] = {Mapping: dict, list: list, str: str.__str__, numbers.Real: float}  # for their subclasses


class Tag(IntEnum):
    ARRAY = 0
    SCALAR = 1  # NumPy's
    TUPLE = 2
    SET = 3
    BIG_INTEGER = 4
    RECORD = 5  # and up, one for each


def encode(message: Any) -> list[Any]:
    """The frames are views of the message's arrays."""
    frames: list[Any] = []

    def pack(value: Any) -> bytes:
        return msgpack.packb(value, default=plain, strict_types=True, unicode_errors="surrogatepass")

    def tagged(tag: int, parts: Any) -> Any:
        return msgpack.ExtType(int(tag), pack(parts))

    def plain(value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic) and value.dtype.name in DTYPES:
            frames.append(np.ascontiguousarray(value, DTYPES[value.dtype.name]).reshape(-1).view(np.uint8))
            tag = Tag.ARRAY if isinstance(value, np.ndarray) else Tag.SCALAR
            return tagged(tag, [len(frames), value.dtype.name, *value.shape])
        for number, record in enumerate(RECORDS):
            if isinstance(value, record):
                return tagged(Tag.RECORD + number, [getattr(value, field.name) for field in fields(record)])
        if isinstance(value, tuple | set | frozenset):
            return tagged(Tag.TUPLE if isinstance(value, tuple) else Tag.SET, list(value))
        if isinstance(value, numbers.Integral):
            return tagged(Tag.BIG_INTEGER, hex(int(value)))
        for kind, simple in SIMPLER.items():
            if isinstance(value, kind):
                return simple(value)
        what = f"an array of {value.dtype}" if isinstance(value, np.ndarray) else f"a {type(value).__name__}"
        raise TypeError(f"{what} cannot be sent to the other hosts")

    return [pack(message), *frames]


def decode(frames: Sequence[Any]) -> Any:
    def unpack(data: Any) -> Any:
        return msgpack.unpackb(data, ext_hook=restore, strict_map_key=False, unicode_errors="surrogatepass")

    def restore(tag: int, data: bytes) -> Any:
        parts = unpack(data)
        match tag:
            case Tag.ARRAY | Tag.SCALAR:
                frame, dtype, *shape = parts
                array = np.frombuffer(frames[frame], DTYPES[dtype]).reshape(shape)
                return array if tag == Tag.ARRAY else array[()]
            case Tag.TUPLE:
                return tuple(parts)
            case Tag.SET:
                return frozenset(parts)
            case Tag.BIG_INTEGER:
                return int(parts, 16)
        record = RECORDS[tag - Tag.RECORD]
        return record(**{field.name: value for field, value in zip(fields(record), parts, strict=True)})

    return unpack(frames[0])
