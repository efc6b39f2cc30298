"""The link between host 0 and each follower, for all but plans. A thread of its own serves it.

ZeroMQ's heartbeats need no Python, so a busy host is never taken for a lost one.
"""

import errno
import os
import queue
import threading
from typing import Any, Protocol

import zmq
from zmq.utils.monitor import recv_monitor_message

from tpu_mm.errors import OptionError
from tpu_mm.hosts import wire
from tpu_mm.hosts.network import Network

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
        self._outbox.put([peer] * self._leads + wire.encode(list(message)))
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
            message = wire.decode([frame.buffer for frame in frames])
        except Exception:  # not from one of ours
            return
        self._peers[int(frames[0].get(zmq.SRCFD))] = peer
        self._listener.received(peer, message)
