"""The channel on which host 0 broadcasts. A message is serialised once, however many hosts there are."""

from typing import Any

import zmq

from tpu_mm.hosts import wire
from tpu_mm.hosts.control import open_socket
from tpu_mm.hosts.membership import Membership


class Publisher:
    def __init__(self, membership: Membership) -> None:
        self._socket = open_socket(zmq.XPUB, membership)
        self._socket.xpub_manual = True  # only those whom `admit` lets in get anything
        self._socket.bind(f"tcp://{membership.interface}:*")
        self.port = int(self._socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])

    def admit(self, seconds: float) -> bool:
        """Let in one subscriber, if one asks in time."""
        if not self._socket.poll(int(seconds * 1000)) or self._socket.recv() != b"\1":
            return False
        self._socket.subscribe(b"")
        return True

    def send(self, *message: Any) -> None:
        self._socket.send_multipart(wire.encode(list(message)), copy=False)


class Subscriber:
    def __init__(self, membership: Membership, port: int) -> None:
        self._socket = open_socket(zmq.SUB, membership)
        self._socket.subscribe(b"")
        self._socket.connect(f"tcp://{membership.driver}:{port}")

    def receive(self) -> Any:
        return wire.decode([frame.buffer for frame in self._socket.recv_multipart(copy=False)])
