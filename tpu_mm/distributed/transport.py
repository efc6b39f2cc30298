"""The sockets between hosts: the control link, and the broadcast of each step from host 0.

A message is a list of a verb and its arguments.
"""

import errno
import os
import queue
import threading
from typing import Any, Protocol

import zmq
from zmq.utils.monitor import recv_monitor_message

from tpu_mm.distributed.cluster import Network
from tpu_mm.distributed.serialization import decode_message, encode_message
from tpu_mm.errors import OptionError

TICK_SECONDS = 0.5
TICK_MS = int(TICK_SECONDS * 1000)
MAX_TIMEOUT_MS = 2**31 - 1  # ZeroMQ's options are C ints
NEVER = -1  # as an interval
DRIVER = b""  # a follower's only peer
SUBSCRIBE_TO_ALL = b"\1"  # what an XPUB socket receives from a subscriber that names no topic


class ControlListener(Protocol):
    """Its methods run on the control link's thread."""

    def on_message(self, peer: bytes, message: Any) -> None: ...

    def on_disconnect(self, peer: bytes) -> None: ...

    def on_tick(self) -> None:
        """Called at least every TICK_SECONDS."""


class ControlLink:
    """Carries small messages both ways between host 0 and each follower, and notices when a peer is lost.

    ZeroMQ's heartbeats need no Python, so a busy host is never taken for a lost one.
    """

    def __init__(self, network: Network, timeout: int, listener: ControlListener) -> None:
        membership = network.membership
        self._listener = listener
        self._is_driver = membership.is_driver
        self._socket = network.open(zmq.ROUTER if self._is_driver else zmq.DEALER)
        self._socket.heartbeat_ivl = TICK_MS
        self._socket.heartbeat_timeout = min(timeout * 1000, MAX_TIMEOUT_MS)
        self._disconnects = self._socket.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        self._peers: dict[int, bytes] = {}  # by file descriptor, which is all that a disconnect event tells
        self._outbox: queue.SimpleQueue[list[Any]] = queue.SimpleQueue()
        self._wake_reader, self._wake_writer = os.pipe()
        try:
            if self._is_driver:
                network.listen(self._socket, membership.port)
            else:
                network.connect(self._socket, membership.port)
        except zmq.ZMQError as error:
            cause = os.strerror(error.errno or 0)
            if error.errno in (errno.EADDRNOTAVAIL, errno.ENODEV):
                cause = "host 0 listens there, so it must be an address of host 0's own"
            raise OptionError(f"cannot use --coordinator {membership.coordinator}: {cause}") from error

    def start(self) -> None:
        threading.Thread(target=self._serve, name="tpu-mm control", daemon=True).start()

    def send(self, peer: bytes, *message: Any) -> None:
        """Queue a message. This is safe in any thread, and in a signal handler."""
        frames = encode_message(list(message))
        if self._is_driver:
            frames.insert(0, peer)  # a ROUTER socket takes the recipient as the first frame
        self._outbox.put(frames)
        os.write(self._wake_writer, b"!")

    def _serve(self) -> None:
        poller = zmq.Poller()
        for source in (self._socket, self._disconnects, self._wake_reader):
            poller.register(source, zmq.POLLIN)
        while True:
            ready = dict(poller.poll(TICK_MS))
            if self._wake_reader in ready:
                os.read(self._wake_reader, 4096)
            while not self._outbox.empty():
                self._socket.send_multipart(self._outbox.get())
            lost_peers = self._take_lost_peers()
            while self._socket.poll(0):  # a peer's last messages are handled before its disconnect
                self._receive()
            for peer in lost_peers:
                self._listener.on_disconnect(peer)
            self._listener.on_tick()

    def _take_lost_peers(self) -> list[bytes]:
        peers = []
        while self._disconnects.poll(0):
            descriptor = int(recv_monitor_message(self._disconnects)["value"])
            if descriptor in self._peers:
                peers.append(self._peers.pop(descriptor))
        return peers

    def _receive(self) -> None:
        frames = self._socket.recv_multipart(copy=False)
        peer = frames.pop(0).bytes if self._is_driver else DRIVER
        try:
            message = decode_message([frame.buffer for frame in frames])
        except Exception:  # the sender is not one of our hosts
            return
        descriptor = int(frames[0].get(zmq.SRCFD))
        self._peers[descriptor] = peer
        self._listener.on_message(peer, message)


class Publisher:
    """Host 0's end of the broadcast."""

    def __init__(self, network: Network) -> None:
        self._socket = network.open(zmq.XPUB)
        self._socket.xpub_manual = True  # a subscriber gets nothing until it has been accepted
        self.port = network.membership.broadcast_port
        try:
            network.listen(self._socket, self.port)
        except zmq.ZMQError as error:
            raise network.port_error(self.port, error.errno) from error

    def accept(self, seconds: float) -> bool:
        """Let in one subscriber. Returns whether one asked in time."""
        if not self._socket.poll(int(seconds * 1000)):
            return False
        if self._socket.recv() != SUBSCRIBE_TO_ALL:
            return False
        self._socket.subscribe(b"")
        return True

    def send(self, *message: Any) -> None:
        self._socket.send_multipart(encode_message(list(message)), copy=False)


class Subscriber:
    """A follower's end of the broadcast."""

    def __init__(self, network: Network, port: int) -> None:
        self._socket = network.open(zmq.SUB)
        self._socket.reconnect_ivl = NEVER  # or it would take a follower's place in the next run on this port
        self._socket.subscribe(b"")
        network.connect(self._socket, port)

    def receive(self) -> Any:
        frames = self._socket.recv_multipart(copy=False)
        return decode_message([frame.buffer for frame in frames])
