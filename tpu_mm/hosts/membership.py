"""Which host this is, of how many: from the options, or else from the TPU slice itself."""

import os
from typing import NamedTuple

from jax._src.clusters.cloud_tpu_cluster import GceTpuCluster, GkeTpuCluster

from precompile import target
from precompile.errors import first_line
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
    on_tpu = target.tpu_chips() and "tpu" in (os.environ.get("JAX_PLATFORMS") or "tpu")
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
