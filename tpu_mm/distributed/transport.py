"""Messages between hosts: their encoding, the control sockets and the broadcast.

Only the types below can be made from a message. There is no pickle.

ZeroMQ's heartbeats need no Python, so a busy host is never taken for a lost one.
"""

import errno
import numbers
import os
import queue
import threading
from collections.abc import Mapping, Sequence
from dataclasses import fields
from enum import IntEnum
from typing import Any, Protocol

import ml_dtypes
import msgpack
import numpy as np
import zmq
from zmq.utils.monitor import recv_monitor_message

from tpu_mm.distributed.cluster import Network
from tpu_mm.errors import OptionError
from tpu_mm.request import EncoderUnit
from tpu_mm.sampling_params import SamplingParams, StructuredOutputsParams
from tpu_mm.scheduling.output import EncoderInput, NewRequestData, SchedulerOutput

RECORDS: tuple[Any, ...] = (
    SchedulerOutput,
    NewRequestData,
    EncoderInput,
    EncoderUnit,
    SamplingParams,
    StructuredOutputsParams,
)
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


def encode_message(message: Any) -> list[Any]:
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


def decode_message(frames: Sequence[Any]) -> Any:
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


TICK_SECONDS = 0.5
DRIVER = b""  # a follower's only peer


class Listener(Protocol):
    def received(self, peer: bytes, message: Any) -> None: ...
    def lost(self, peer: bytes) -> None: ...
    def tick(self) -> None: ...


class Control:
    def __init__(self, network: Network, timeout: int, listener: Listener) -> None:
        membership = network.membership
        self._listener, self._leads = listener, membership.host == 0
        self._socket = socket = network.open(zmq.ROUTER if self._leads else zmq.DEALER)
        socket.heartbeat_ivl, socket.heartbeat_timeout = int(TICK_SECONDS * 1000), min(timeout * 1000, 2**31 - 1)
        self._events = socket.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        self._peers: dict[int, bytes] = {}  # by file descriptor, which is all that an event tells
        self._outbox: queue.SimpleQueue[list[Any]] = queue.SimpleQueue()
        self._wake, self._waker = os.pipe()
        try:
            if self._leads:
                network.listen(socket, membership.port)
            else:
                network.connect(socket, membership.port)
        except zmq.ZMQError as error:
            cause = os.strerror(error.errno or 0)
            if error.errno in (errno.EADDRNOTAVAIL, errno.ENODEV):
                cause = "host 0 listens there, so it must be an address of host 0's own"
            raise OptionError(f"cannot use --coordinator {membership.coordinator}: {cause}") from error

    def start(self) -> None:
        threading.Thread(target=self._serve, name="tpu-mm control", daemon=True).start()

    def send(self, peer: bytes, *message: Any) -> None:
        """From any thread, or a signal handler."""
        self._outbox.put([peer] * self._leads + encode_message(list(message)))
        os.write(self._waker, b"!")

    def _serve(self) -> None:
        poller = zmq.Poller()
        for source in (self._socket, self._events, self._wake):
            poller.register(source, zmq.POLLIN)
        while True:
            if self._wake in dict(poller.poll(int(TICK_SECONDS * 1000))):
                os.read(self._wake, 4096)
            while not self._outbox.empty():
                self._socket.send_multipart(self._outbox.get())
            closed = []
            while self._events.poll(0):
                closed.append(self._peers.pop(int(recv_monitor_message(self._events)["value"]), None))
            while self._socket.poll(0):  # a peer's last words count before its leaving
                self._receive()
            for peer in closed:
                if peer is not None:
                    self._listener.lost(peer)
            self._listener.tick()

    def _receive(self) -> None:
        frames = self._socket.recv_multipart(copy=False)
        peer = frames.pop(0).bytes if self._leads else DRIVER
        try:
            message = decode_message([frame.buffer for frame in frames])
        except Exception:  # not from one of ours
            return
        self._peers[int(frames[0].get(zmq.SRCFD))] = peer
        self._listener.received(peer, message)


class Publisher:
    def __init__(self, network: Network) -> None:
        self._socket = network.open(zmq.XPUB)
        self._socket.xpub_manual = True  # only those whom `admit` lets in get anything
        self.port = network.listen(self._socket)

    def admit(self, seconds: float) -> bool:
        """Let in one subscriber, if one asks in time."""
        if not self._socket.poll(int(seconds * 1000)) or self._socket.recv() != b"\1":
            return False
        self._socket.subscribe(b"")
        return True

    def send(self, *message: Any) -> None:
        self._socket.send_multipart(encode_message(list(message)), copy=False)


class Subscriber:
    def __init__(self, network: Network, port: int) -> None:
        self._socket = network.open(zmq.SUB)
        self._socket.subscribe(b"")
        network.connect(self._socket, port)

    def receive(self) -> Any:
        return decode_message([frame.buffer for frame in self._socket.recv_multipart(copy=False)])
