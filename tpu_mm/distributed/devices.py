"""Joins the hosts' devices into one mesh, through jax.distributed."""

import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import jax
from jax._src import distributed, xla_bridge
from jax._src.lib import _jax

from tpu_mm.distributed.cluster import Network, endpoint
from tpu_mm.distributed.group import Group


@contextmanager
def jax_distributed(group: Group) -> Iterator[None]:
    """The body starts the backend and runs one collective. After that, the devices need JAX's service no more.

    The service is then shut down, even if the program started it: its clients abort their process when the one that
    runs it exits, and name no host.
    """
    membership, network = group.membership, group.network
    port = group.gather(None if membership.host else _free_port(network))[0]
    if not jax.distributed.is_initialized():
        jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
        jax.distributed.initialize(
            endpoint(network.coordinator, port),
            membership.hosts,
            membership.host,
            cluster_detection_method="deactivate",
            coordinator_bind_address=endpoint(network.coordinator, port),
            heartbeat_timeout_seconds=10**6,  # the group's own watch comes first
        )
    if not xla_bridge.backends_are_initialized() and jax.config.jax_cpu_collectives_implementation == "gloo":  # type: ignore[attr-defined]
        xla_bridge.register_backend_factory("cpu", partial(_cpu_client, network), priority=0, fail_quietly=False)
    with _output_to_standard_error():
        yield
    group.call(jax.distributed.shutdown)


def _cpu_client(network: Network) -> Any:
    """JAX's own would listen on whatever the machine's name resolves to, even for hosts that meet on loopback."""
    client: Any = distributed.global_state.client
    return xla_bridge.make_cpu_client(_jax.make_gloo_tcp_collectives(client, hostname=str(network.own_address())))


@contextmanager
def _output_to_standard_error() -> Iterator[None]:
    """gloo announces each link on standard output, which is for results."""
    sys.stdout.flush()
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)


def _free_port(network: Network) -> int:
    with socket.socket(network.family) as probe:
        probe.bind((str(network.coordinator), 0))
        return probe.getsockname()[1]
