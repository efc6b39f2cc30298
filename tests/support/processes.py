"""Real processes that stand for a slice's hosts, on loopback."""

import os
import random
import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from ipaddress import ip_address
from pathlib import Path

from tests.support.chips import unshare

PATIENCE = 600  # seconds. Only a hang takes this long


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def free_coordinator():
    """An address with three free ports in a row. They lie below those that the system hands out to connections."""
    while True:
        first = random.SystemRandom().randrange(20_000, 30_000)
        with suppress(OSError), ExitStack() as probes:
            for port in range(first, first + 3):
                probes.enter_context(socket.create_server(("127.0.0.1", port)))
            return f"127.0.0.1:{first}"


class Host:
    def __init__(self, words, variables, folder, prefix=()):
        self._out, self._err = folder / "out", folder / "err"
        with self._out.open("wb") as out, self._err.open("wb") as err:
            command, environment = [*prefix, sys.executable, *map(str, words)], os.environ | variables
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
        self.coordinator, self.started, self._folder = free_coordinator(), [], folder
        self.prefix = []  # of each one's command

    def one(self, number, count, *words, **variables):
        place = {"TPU_MM_NUM_HOSTS": str(count), "TPU_MM_HOST_ID": str(number), "TPU_MM_COORDINATOR": self.coordinator}
        (folder := self._folder / str(len(self.started))).mkdir()
        self.started.append(Host(words, place | variables, folder, self.prefix))
        return self.started[-1]

    def all(self, count, *words, **variables):
        return [self.one(number, count, *words, **variables) for number in range(count)]


@contextmanager
def private_network(*addresses):
    """A network namespace with only loopback, which also has these. Yields the start of a command that runs there."""
    steps = ["ip link set lo up", *(f"ip address add {each}/32 dev lo" for each in addresses), "echo ready", "exec cat"]
    command = [*unshare("--net"), "sh", "-c", " && ".join(steps)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"ready\n"
        as_user = ["--user", "--preserve-credentials"] if os.geteuid() else []
        yield ["nsenter", f"--target={holder.pid}", "--net", *as_user]


def descendants(pid):
    """The name of each living process below this one, by its id."""
    children = {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            name, state, parent = re.search(r"\((.*)\) (\w) (\d+)", path.read_text(), re.DOTALL).groups()
            if state != "Z":
                children.setdefault(int(parent), {})[int(path.parent.name)] = name
    found, parents = {}, [pid]
    while parents:
        below = children.get(parents.pop(), {})
        found |= below
        parents += below
    return found


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def memory_mib(pid):
    """Of a process and all below it. A page that several share counts once."""
    kib = 0
    for one in (pid, *descendants(pid)):
        with suppress(OSError, TypeError):
            kib += int(re.search(r"Pss:\s+(\d+)", Path(f"/proc/{one}/smaps_rollup").read_text())[1])
    return kib / 1024


def listening(process):
    """Each address and port on which it takes TCP connections."""
    own = {os.readlink(path) for path in Path(f"/proc/{process.pid}/fd").iterdir()}
    found = []
    for table in ("tcp", "tcp6"):
        for line in Path(f"/proc/{process.pid}/net/{table}").read_text().splitlines()[1:]:
            _, local, _, state, *_, inode = line.split()[:10]
            if state == "0A" and f"socket:[{inode}]" in own:
                words, port = local.split(":")
                address = ip_address(b"".join(bytes.fromhex(word)[::-1] for word in re.findall(".{8}", words)))
                found.append((str(getattr(address, "ipv4_mapped", None) or address), int(port, 16)))
    return found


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
