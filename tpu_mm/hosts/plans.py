"""The channel on which host 0 broadcasts. A message is serialised once, however many hosts there are."""

from typing import Any

import zmq

from tpu_mm.hosts import wire
from tpu_mm.hosts.network import Network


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
        self._socket.send_multipart(wire.encode(list(message)), copy=False)


class Subscriber:
    def __init__(self, network: Network, port: int) -> None:
        self._socket = network.open(zmq.SUB)
        self._socket.subscribe(b"")
        network.connect(self._socket, port)

    def receive(self) -> Any:
        return wire.decode([frame.buffer for frame in self._socket.recv_multipart(copy=False)])
