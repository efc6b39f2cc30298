"""Messages between a process and a child of its own.

They are pickled, which is safe because only those two hold the ends of the socket pair. A large array crosses as a
frame of its own, so it is not copied and Python's lock is free meanwhile.
"""

import os
import pickle
import socket
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

MIN_FRAME_BYTES = 2**16  # a smaller array stays inside the pickle
SIZE_BYTES = 8


class Channel:
    """One thread may send while another receives. Both raise EOFError once the other end is gone."""

    def __init__(self, end: socket.socket) -> None:
        self.socket = end

    def send(self, message: Any) -> None:
        frames: list[memoryview] = []

        def stays_inside(buffer: pickle.PickleBuffer) -> bool:
            if buffer.raw().nbytes < MIN_FRAME_BYTES:
                return True
            frames.append(buffer.raw())
            return False

        head = pickle.dumps(message, protocol=5, buffer_callback=stays_inside)
        sizes = np.array([1 + len(frames), len(head), *map(len, frames)], np.int64)
        try:
            self.socket.sendall(sizes.tobytes() + head)
            for frame in frames:
                self.socket.sendall(frame)
        except ConnectionError as error:
            raise EOFError from error

    def receive(self) -> Any:
        (num_frames,) = self._read(SIZE_BYTES).view(np.int64)
        sizes = self._read(SIZE_BYTES * num_frames).view(np.int64)
        head, *frames = [self._read(size) for size in sizes]
        return pickle.loads(head.data, buffers=frames)

    def hang_up(self) -> None:
        """Any thread may call it. It ends a `send` or a `receive` that is waiting, at either end."""
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def _read(self, num_bytes: int) -> np.ndarray:
        data = np.empty(num_bytes, np.uint8)
        rest = data.data
        while rest:
            try:
                num_read = self.socket.recv_into(rest, len(rest), socket.MSG_WAITALL)
            except ConnectionError as error:
                raise EOFError from error
            if not num_read:
                raise EOFError
            rest = rest[num_read:]
        return data


def start_child(module: str, *file_descriptors: int, variables: Mapping[str, str]) -> "subprocess.Popen[bytes]":
    """Runs a module in a new Python, with the descriptors' numbers as its arguments.

    Unlike multiprocessing, this does not run the user's script again. The child has a process group of its own, so
    Ctrl-C reaches only the parent, which decides what to do.
    """
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module, *map(str, file_descriptors)],
        pass_fds=file_descriptors,
        env={**os.environ, **variables, "PYTHONPATH": os.pathsep.join(sys.path)},
        stdin=subprocess.DEVNULL,
        process_group=0,
    )


def name_this_process(name: str) -> None:
    """For ps and top. Linux keeps 15 characters."""
    with suppress(OSError):
        Path("/proc/self/comm").write_text(name)
