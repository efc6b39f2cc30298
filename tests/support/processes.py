"""Real processes that stand for a slice's hosts, on loopback."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

PATIENCE = 600  # seconds. Only a hang takes this long


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Host:
    def __init__(self, words, variables, folder):
        self._out, self._err = folder / "out", folder / "err"
        with self._out.open("wb") as out, self._err.open("wb") as err:
            command, environment = [sys.executable, *map(str, words)], os.environ | variables
            self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=out, stderr=err, env=environment)

    @property
    def out(self):
        return self._out.read_text()

    @property
    def err(self):
        return self._err.read_text()

    @property
    def last_words(self):
        return self.err.strip().splitlines()[-1]

    def says(self, text):
        deadline = time.monotonic() + PATIENCE
        while True:
            ended = self.process.poll() is not None
            if text in self.out + self.err:
                return
            assert not ended and time.monotonic() < deadline, f"no {text!r} in:\n{self.out}\n{self.err}"
            time.sleep(0.05)

    def tell(self, line):
        self.process.stdin.write(f"{line}\n".encode())
        self.process.stdin.flush()

    def exits(self, status, within=PATIENCE):
        assert self.process.wait(within) == status, self.err
        return self


class Hosts:
    """Starts processes that share a coordinator."""

    def __init__(self, folder):
        self.coordinator, self.started, self._folder = f"127.0.0.1:{free_port()}", [], folder

    def one(self, number, count, *words, **variables):
        place = {"TPU_MM_NUM_HOSTS": str(count), "TPU_MM_HOST_ID": str(number), "TPU_MM_COORDINATOR": self.coordinator}
        (folder := self._folder / str(len(self.started))).mkdir()
        self.started.append(Host(words, place | variables, folder))
        return self.started[-1]

    def all(self, count, *words, **variables):
        return [self.one(number, count, *words, **variables) for number in range(count)]


@contextmanager
def running_hosts():
    with tempfile.TemporaryDirectory() as folder:
        hosts = Hosts(Path(folder))
        try:
            yield hosts
        finally:
            for host in hosts.started:
                host.process.kill()
                host.process.communicate()
