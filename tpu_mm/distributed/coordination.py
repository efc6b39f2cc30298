"""How the hosts leave JAX's coordination service."""

import jax
from jax._src import distributed


def leave_coordination_service() -> None:
    """Every host calls this. It disconnects the host, and the service stays up until its process exits.

    JAX's TPU client has a thread that always keeps a request open there, and that cannot be stopped. If the service
    were gone, that thread would try again every second, with a warning each time.
    """
    state = distributed.global_state
    service = state.service
    state.service = None  # hidden from `shutdown`
    try:
        jax.distributed.shutdown()
    finally:
        state.service = service
