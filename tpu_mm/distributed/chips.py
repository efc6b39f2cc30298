"""Gives a process some of this host's TPU chips, as a slice of their own.

libtpu reads these variables once, as JAX starts its backend. Without them it takes every chip of the host, and waits
for the slice's other hosts.
"""

import logging
import math
import os
import re
from typing import NamedTuple

from jax._src import hardware_utils

from precompile.target import CHIPS, PROCESS_GRIDS, Chip, accelerator, tpu_chips
from tpu_mm.config.options import Config
from tpu_mm.config.sources import several_hosts_error
from tpu_mm.distributed.cluster import find_membership
from tpu_mm.errors import OptionError

log = logging.getLogger(__name__)

VISIBLE_CHIPS = "TPU_VISIBLE_CHIPS"
OLD_VISIBLE_CHIPS = "TPU_VISIBLE_DEVICES"
BASE_PORT = 8476  # a process adds the number of its first chip, which no other process has


class HostChips(NamedTuple):
    """The chips that this process may take."""

    chip: Chip
    numbers: list[int]


def stand_alone(config: Config) -> None:
    """Cuts this process off from its slice. With --data-parallel-size, it takes the first replica's chips."""
    host = find_host_chips()
    numbers = host.numbers if host else []
    if config.data_parallel_size > 1:
        numbers = assign_chips(config)[0]
        log.info("this command runs one replica of the %d in --data-parallel-size", config.data_parallel_size)
    if numbers:
        os.environ.update(_variables_for(numbers))


def assign_chips(config: Config) -> list[list[int]]:
    """The numbers of each replica's chips. On a CPU, each list is empty."""
    if membership := find_membership(config):
        raise several_hosts_error(f"this slice has {membership.num_hosts}")
    ranks = range(config.data_parallel_size)
    host = find_host_chips()
    if host is None:
        return [[] for _ in ranks]
    size = _replica_size(config, host.chip, len(host.numbers), where="this host")
    return [host.numbers[rank * size : (rank + 1) * size] for rank in ranks]


def replica_chips_on(target_name: str, config: Config) -> int | None:
    """How many chips a replica would get on a target that need not be attached. None if there are none to share."""
    if target_name == "cpu" or config.data_parallel_size == 1:
        return None
    whole = accelerator(target_name)
    if whole.hosts > 1 and config.num_hosts != 1:
        raise several_hosts_error(f"{whole.name} has {whole.hosts}")
    return _replica_size(config, whole.chip, whole.num_chips // whole.hosts, where=f"a host of {whole.name}")


def visible_chips_variable(numbers: list[int]) -> dict[str, str]:
    return {VISIBLE_CHIPS: ",".join(map(str, numbers))} if numbers else {}


def find_host_chips() -> HostChips | None:
    """Those that the user or Ray has made visible, or else all. None if the engine would not run on a TPU."""
    num_chips, version = hardware_utils.num_available_tpu_chips_and_device_id()
    platforms = os.environ.get("JAX_PLATFORMS") or "tpu"
    if not num_chips or "tpu" not in platforms:
        return None
    if version.name not in CHIPS:
        raise OptionError(f"TPU {version.name} is not supported; {', '.join(CHIPS)} are")
    return HostChips(CHIPS[version.name], _visible_numbers(num_chips))


def _visible_numbers(num_chips: int) -> list[int]:
    on_host = list(range(num_chips))
    for name in (VISIBLE_CHIPS, OLD_VISIBLE_CHIPS):
        if text := os.environ.get(name):
            numbers = [int(word) if word.strip().isdecimal() else -1 for word in text.split(",")]
            if len(set(numbers).intersection(on_host)) < len(numbers):
                raise OptionError(f"{name} is {text!r}, which must list different chips, from 0 to {num_chips - 1}")
            return numbers
    return on_host


def _replica_size(config: Config, chip: Chip, num_chips: int, where: str) -> int:
    """The fewest chips that hold --tensor-parallel-size devices. Without that, the most that each replica can have."""
    num_replicas = config.data_parallel_size
    tp_size = config.tensor_parallel_size
    sizes = [size for size in PROCESS_GRIDS if size * num_replicas <= num_chips]
    large_enough = [size for size in sizes if size * chip.num_devices >= (tp_size or 1)]
    if large_enough:
        return min(large_enough) if tp_size else max(large_enough)
    chips_in_words = "1 TPU chip" if num_chips == 1 else f"{num_chips} TPU chips"
    if not sizes:
        raise OptionError(f"--data-parallel-size is {num_replicas}, but {where} has {chips_in_words}")
    raise OptionError(
        f"--data-parallel-size {num_replicas} with --tensor-parallel-size {tp_size} does not fit: {where} has "
        f"{chips_in_words}, which gives each replica {max(sizes) * chip.num_devices} device(s) at most; lower either"
    )


def _variables_for(numbers: list[int]) -> dict[str, str]:
    """A setting with two names gets both, since Kubernetes and Ray may have set either for the whole slice."""
    bounds = _chip_bounds(len(numbers))
    port = BASE_PORT + numbers[0]
    variables = {
        "TPU_PROCESS_BOUNDS": "1,1,1",
        "TPU_HOST_BOUNDS": "1,1,1",
        "TPU_CHIPS_PER_PROCESS_BOUNDS": bounds,
        "TPU_CHIPS_PER_HOST_BOUNDS": bounds,
        "TPU_PROCESS_ADDRESSES": f"localhost:{port}",
        "TPU_WORKER_HOSTNAMES": "localhost",
        "TPU_PROCESS_PORT": str(port),
        "CLOUD_TPU_TASK_ID": "0",
        "TPU_WORKER_ID": "0",
    }
    if len(numbers) < tpu_chips():
        variables |= visible_chips_variable(numbers)
        variables["ALLOW_MULTIPLE_LIBTPU_LOAD"] = "1"  # libtpu takes bounds of 2,2,1 for a whole host, and locks it
    return variables


def _chip_bounds(num_chips: int) -> str:
    """The user's own bounds stay if they are for this many chips."""
    bounds = os.environ.get("TPU_CHIPS_PER_PROCESS_BOUNDS", "")
    if re.fullmatch(r"\d+(,\d+)+", bounds) and math.prod(map(int, bounds.split(","))) == num_chips:
        return bounds
    if num_chips not in PROCESS_GRIDS:
        raise OptionError(f"a process takes 1, 2, 4 or 8 TPU chips, but {num_chips} are visible; set {VISIBLE_CHIPS}")
    return ",".join(map(str, PROCESS_GRIDS[num_chips]))
