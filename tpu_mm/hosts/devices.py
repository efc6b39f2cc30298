"""Joins the hosts' devices into one mesh, through jax.distributed."""

import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import jax

from tpu_mm.hosts.group import Group


@contextmanager
def jax_distributed(group: Group) -> Iterator[None]:
    """The body starts the backend and runs one collective. After that, the devices need JAX's service no more.

    The service is then shut down, even if the program started it: its clients abort their process when the one that
    runs it exits, and name no host.
    """
    membership, port = group.membership, group.gather(_free_port())[0]
    if not jax.distributed.is_initialized():
        jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
        jax.distributed.initialize(
            f"{membership.driver}:{port}",
            membership.hosts,
            membership.host,
            cluster_detection_method="deactivate",
            coordinator_bind_address=f"{membership.interface}:{port}",
            heartbeat_timeout_seconds=10**6,  # the group's own watch comes first
        )
    with _output_to_standard_error():
        yield
    group.call(jax.distributed.shutdown)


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


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
