"""Joins the hosts' devices into one mesh, through jax.distributed."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import jax
from jax._src import distributed, xla_bridge
from jax._src.lib import _jax

from tpu_mm.distributed.cluster import Network, endpoint
from tpu_mm.distributed.coordination import leave_coordination_service
from tpu_mm.distributed.group import Group

STDOUT = 1
STDERR = 2


@contextmanager
def jax_distributed(group: Group) -> Iterator[None]:
    """Run JAX's coordination service around a body that starts the backend and runs one collective.

    After that the devices no longer need the service. The hosts leave it even if the program started it, because its
    clients abort their process, and name no host, when the process that runs it exits.
    """
    membership = group.membership
    network = group.network
    port = group.broadcast(network.free_service_port() if membership.is_driver else None)
    if not jax.distributed.is_initialized():
        address = endpoint(network.coordinator, port)
        jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
        jax.distributed.initialize(
            coordinator_address=address,
            coordinator_bind_address=address,
            num_processes=membership.num_hosts,
            process_id=membership.host_id,
            cluster_detection_method="deactivate",
            heartbeat_timeout_seconds=10**6,  # the group's own heartbeats must notice a lost host first
        )
    uses_gloo = jax.config.jax_cpu_collectives_implementation == "gloo"  # type: ignore[attr-defined]
    if uses_gloo and not xla_bridge.backends_are_initialized():
        xla_bridge.register_backend_factory("cpu", partial(_cpu_client, network), priority=0, fail_quietly=False)
    with _stdout_to_stderr():
        yield
    group.call(leave_coordination_service)


def _cpu_client(network: Network) -> Any:
    """JAX's own client would listen on whatever the machine's name resolves to, even if the hosts meet on loopback."""
    service_client: Any = distributed.global_state.client
    collectives = _jax.make_gloo_tcp_collectives(service_client, hostname=str(network.own_address()))
    return xla_bridge.make_cpu_client(collectives)


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """gloo announces each link on standard output, which we keep for results."""
    sys.stdout.flush()
    saved_stdout = os.dup(STDOUT)
    os.dup2(STDERR, STDOUT)
    try:
        yield
    finally:
        os.dup2(saved_stdout, STDOUT)
        os.close(saved_stdout)
