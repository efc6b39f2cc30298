"""Which hosts belong to the group, and who may connect to host 0."""

import hashlib
import os
import socket
import time
from collections.abc import Sequence
from functools import cached_property
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import NamedTuple, Self

import zmq
from jax._src.clusters.cloud_tpu_cluster import GceTpuCluster, GkeTpuCluster
from zmq.auth.thread import ThreadAuthenticator
from zmq.utils import z85

from precompile.errors import first_line
from precompile.target import tpu_chips
from tpu_mm.config.options import Config, flag
from tpu_mm.errors import HostError, OptionError

PORT = 8476  # on a slice's worker 0


class Membership(NamedTuple):
    hosts: int
    host: int
    coordinator: str  # HOST:PORT

    @property
    def driver(self) -> str:
        """Host 0's name or address."""
        return self.coordinator.rpartition(":")[0]

    @property
    def port(self) -> int:
        return int(self.coordinator.rpartition(":")[2])


class SliceHosts(NamedTuple):
    workers: list[str]  # each one's name or address
    own: int  # this worker's number, which on a TPU is not jax.process_index()


def find_membership(config: Config) -> Membership | None:
    """None if this host runs alone."""
    given = {"num_hosts": config.num_hosts, "host_id": config.host_id, "coordinator": config.coordinator}
    if config.num_hosts == 1:
        return None
    hosts = slice_hosts() if None in given.values() else None
    found = hosts and Membership(len(hosts.workers), hosts.own, f"{hosts.workers[0]}:{PORT}")
    if not found and not any(given.values()):
        return None
    values = {
        name: own if own is not None else theirs for (name, own), theirs in zip(given.items(), found or [None] * 3)
    }
    if missing := [flag(name) for name, value in values.items() if value is None]:
        raise OptionError(
            f"several hosts need --num-hosts, --host-id and --coordinator, and {' and '.join(missing)} "
            f"{'is' if len(missing) == 1 else 'are'} not set; only a TPU slice finds them by itself"
        )
    return Membership(*values.values())  # type: ignore[arg-type]


def slice_hosts() -> SliceHosts | None:
    """By JAX's own detection, which asks the metadata server. That happens only where there are TPU chips."""
    on_tpu = tpu_chips() and "tpu" in (os.environ.get("JAX_PLATFORMS") or "tpu")
    kept_apart = "1,1,1" in (os.environ.get("TPU_PROCESS_BOUNDS"), os.environ.get("TPU_HOST_BOUNDS"))
    if not on_tpu or kept_apart:
        return None
    try:
        cluster = next((each for each in (GkeTpuCluster, GceTpuCluster) if each.is_env_present()), None)
        if not cluster or len(workers := cluster._get_worker_list_in_slice()) < 2:
            return None
        return SliceHosts([worker.split(":")[0].strip() for worker in workers], cluster._get_process_id_in_slice())
    except (OSError, ValueError) as error:
        raise HostError(
            f"cannot find the hosts of this TPU slice ({first_line(error)[:200]}); "
            "set --num-hosts, and --host-id, --coordinator and --host-secret if it has several"
        ) from error


SHORTEST_SECRET = 16  # whoever records a handshake can try guesses against it
LOOKUP_SECONDS = 0.5  # between tries of a name

Address = IPv4Address | IPv6Address


class Keys(NamedTuple):
    """For ZeroMQ's CURVE, in its Z85 text. Every host derives the same from the secret."""

    driver: bytes
    follower: bytes

    @classmethod
    def of(cls, secret: str) -> Self:
        stretched = hashlib.scrypt(secret.encode(errors="surrogateescape"), salt=b"tpu-mm hosts", n=2**14, r=8, p=1)
        return cls(z85.encode(stretched[:32]), z85.encode(stretched[32:]))

    def callback(self, domain: str, public_key: bytes) -> bool:
        """The authenticator's question: may this client in?"""
        return public_key == zmq.curve_public(self.follower)


class Network:
    def __init__(
        self,
        membership: Membership,
        coordinator: Address,
        keys: Keys | None = None,
        workers: Sequence[Address] = (),
        source: Address | None = None,
    ) -> None:
        """Host 0 takes connections only from `workers`, if there are any. A follower's come from `source`."""
        self.membership = membership
        self.coordinator = coordinator
        self.family = _family(coordinator)
        self._keys = keys
        self._workers = workers
        self._source = source

    @property
    def rule(self) -> str:
        """The end of a message about hosts that did not meet. A host that is turned away is not told why."""
        name = self.membership.driver
        here = f"; {name} is {self.coordinator} here" if name.strip("[]") != str(self.coordinator) else ""
        if self._keys:
            return f"{here}; every host needs the same --host-secret"
        if self._workers or self._source:
            return f"{here}; host 0 takes only the slice's workers, unless every host has a --host-secret"
        return here

    def open(self, kind: int) -> zmq.Socket:
        link: zmq.Socket = self._context.socket(kind)
        link.ipv6 = self.family == socket.AF_INET6
        link.linger = 0
        link.hwm = 0  # never drop a message. Each side waits for the other long before memory matters
        return link

    def listen(self, link: zmq.Socket, port: int = 0) -> int:
        """Returns the port, which the system picks if it is 0."""
        for worker in self._workers:
            link.setsockopt_string(zmq.TCP_ACCEPT_FILTER, str(worker))
        if self._keys:
            link.curve_server = True
            link.curve_secretkey = self._keys.driver
        link.bind(f"tcp://{endpoint(self.coordinator, port)}")
        return int(link.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])

    def connect(self, link: zmq.Socket, port: int) -> None:
        if self._keys:
            link.curve_serverkey = zmq.curve_public(self._keys.driver)
            link.curve_publickey = zmq.curve_public(self._keys.follower)
            link.curve_secretkey = self._keys.follower
        source = f"{endpoint(self._source, 0)};" if self._source else ""
        link.connect(f"tcp://{source}{endpoint(self.coordinator, port)}")

    def own_address(self) -> Address:
        """The one by which the other hosts reach this one."""
        if self.membership.host == 0:
            return self.coordinator
        with socket.socket(self.family, socket.SOCK_DGRAM) as probe:
            probe.connect((str(self.coordinator), self.membership.port))  # picks a route, and sends nothing
            return self._source or ip_address(probe.getsockname()[0])

    @cached_property
    def _context(self) -> zmq.Context:
        """Our own, since an authenticator rules all the sockets of one."""
        context = zmq.Context()
        if self._keys and self.membership.host == 0:
            authenticator = ThreadAuthenticator(context)  # without one, CURVE takes any client's key
            authenticator.configure_curve_callback(credentials_provider=self._keys)
            authenticator.start()
        return context


def find_network(membership: Membership, config: Config) -> Network:
    secret = config.host_secret
    if secret is not None and len(secret.strip()) < SHORTEST_SECRET:
        raise OptionError(f"--host-secret needs {SHORTEST_SECRET} characters or more; `openssl rand -hex 16` makes one")
    deadline = time.monotonic() + config.join_timeout
    coordinator = _resolve(membership.driver, deadline)[0]
    if coordinator.is_unspecified:
        raise OptionError(f"--coordinator is {membership.coordinator}, which is every address; name one of host 0's")
    if secret:
        return Network(membership, coordinator, keys=Keys.of(secret.strip()))

    by_hand = None not in (config.num_hosts, config.host_id, config.coordinator)
    if coordinator.is_loopback and by_hand:
        return Network(membership, coordinator)
    hosts = slice_hosts()
    if not hosts:
        raise OptionError(
            f"--coordinator is {membership.coordinator}, which other machines may reach, so every host needs the same "
            "--host-secret or TPU_MM_HOST_SECRET; `openssl rand -hex 16` makes one"
        )
    family = _family(coordinator)
    if membership.host:
        return Network(membership, coordinator, source=_resolve(hosts.workers[hosts.own], deadline, family)[0])
    workers = [address for name in hosts.workers for address in _resolve(name, deadline, family)]
    return Network(membership, coordinator, workers=workers)


def endpoint(address: Address, port: int) -> str:
    return f"[{address}]:{port}" if address.version == 6 else f"{address}:{port}"


def _family(address: Address) -> socket.AddressFamily:
    return socket.AF_INET6 if address.version == 6 else socket.AF_INET


def _resolve(name: str, deadline: float, family: socket.AddressFamily = socket.AF_UNSPEC) -> list[Address]:
    """In the same order on every host, IPv4 first. It waits, since a pod's name resolves only once the pod runs."""
    while True:
        try:
            found = socket.getaddrinfo(name.strip("[]"), None, family, socket.SOCK_STREAM)
        except UnicodeError as error:
            raise OptionError(f"{name} is not a host's name") from error
        except socket.gaierror as error:
            if time.monotonic() > deadline:
                raise HostError(f"cannot find the address of {name} within --join-timeout: {error.strerror}") from error
            time.sleep(LOOKUP_SECONDS)
        else:
            addresses = {_unmapped(ip_address(place[0])) for *_, place in found}
            return sorted(addresses, key=lambda address: (address.version, address.is_loopback, address.packed))


def _unmapped(address: Address) -> Address:
    return getattr(address, "ipv4_mapped", None) or address
