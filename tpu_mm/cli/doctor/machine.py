"""The doctor's checks that need no device: the libraries, the hardware, the settings and the bundle's folder."""

import os
import platform
from dataclasses import asdict, replace
from importlib import metadata
from pathlib import Path
from typing import Any

from jax._src import hardware_utils
from packaging.requirements import Requirement

from precompile.errors import PrecompileError
from precompile.storage import GCS, open_folder
from precompile.target import GIB, tpu_chips
from tpu_mm.cli.doctor.report import Report
from tpu_mm.config.options import OPTIONS, Config, flag
from tpu_mm.distributed.cluster import find_membership, find_network
from tpu_mm.errors import HostError, OptionError

LIBRARIES = ("tpu-mm", "jax", "jaxlib", "libtpu", "torch", "torch_xla", "transformers", "google-cloud-storage", "ray")
# Those that choose the devices or change what is compiled. Others may hold secrets.
VARIABLES = (
    "JAX_PLATFORMS",
    "JAX_NUM_CPU_DEVICES",
    "XLA_FLAGS",
    "LIBTPU_INIT_ARGS",
    "TPU_LIBRARY_PATH",
    "TPU_ACCELERATOR_TYPE",
    "TPU_WORKER_ID",
    "TPU_WORKER_HOSTNAMES",
    "CLOUD_TPU_TASK_ID",
    "TPU_PROCESS_ADDRESSES",
    "TPU_PROCESS_PORT",
    "TPU_VISIBLE_CHIPS",
    "TPU_VISIBLE_DEVICES",
    "TPU_HOST_BOUNDS",
    "TPU_CHIPS_PER_HOST_BOUNDS",
    "TPU_PROCESS_BOUNDS",
    "TPU_CHIPS_PER_PROCESS_BOUNDS",
    "TPU_SKIP_MDS_QUERY",
    "HF_HUB_OFFLINE",
)
LOOKUP_SECONDS = 3  # for the hosts' names
HUGE_PAGES = "/sys/kernel/mm/transparent_hugepage/enabled"


def settings(config: Config) -> dict[str, Any]:
    """The options that are not at their defaults, and the variables that are set."""
    values: dict[str, Any] = {flag("bundle_dir"): config.bundle_location}
    for name, value in asdict(config).items():
        if value != OPTIONS[name].default:
            values[flag(name)] = "(set)" if OPTIONS[name].secret else value
    return values | {name: os.environ[name] for name in VARIABLES if name in os.environ}


def check_versions(report: Report) -> None:
    report.versions["python"] = platform.python_version()
    for library in LIBRARIES:
        report.versions[library] = _installed_version(library)

    requirements = [Requirement(text) for text in metadata.requires("tpu-mm") or []]
    needed = [requirement for requirement in requirements if not requirement.marker]
    if report.versions["libtpu"]:  # JAX names the one that fits it
        for requirement in map(Requirement, metadata.requires("jax") or []):
            if requirement.name == "libtpu" and requirement.marker and requirement.marker.evaluate({"extra": "tpu"}):
                needed.append(requirement)
    for requirement in needed:
        installed = _installed_version(requirement.name)
        if installed is None or not requirement.specifier.contains(installed, prereleases=True):
            wanted = f"{requirement.name}{requirement.specifier}"
            report.add_problem(
                f"tpu-mm needs {wanted}, and {installed or 'none'} is installed", remedy=f"pip install '{wanted}'"
            )


def check_hardware(report: Report, config: Config) -> None:
    num_chips = tpu_chips()
    report.machine |= {
        "system": platform.platform(),
        "cores": len(os.sched_getaffinity(0)),
        "memory_gib": round(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / GIB, 1),
        "tpu_chips": num_chips,
        "hosts": None,
        "host_id": None,
        "device_kind": None,
        "devices": None,
    }
    try:
        membership = find_membership(config)
        if membership:
            find_network(membership, replace(config, join_timeout=LOOKUP_SECONDS))
    except (HostError, OptionError) as error:
        report.add_problem(str(error), remedy="mend those options, or give --num-hosts 1 to run on this host alone")
    else:
        report.machine["hosts"] = membership.num_hosts if membership else 1
        report.machine["host_id"] = membership.host_id if membership else 0

    platforms = os.environ.get("JAX_PLATFORMS")
    if num_chips and platforms and "tpu" not in platforms:
        report.add_problem(
            f"this machine has {num_chips} TPU chips, but JAX_PLATFORMS={platforms} hides them",
            remedy="unset JAX_PLATFORMS",
        )
    if num_chips and not hardware_utils.transparent_hugepages_enabled():
        report.add_problem(
            "transparent huge pages are off, which slows the TPU runtime's start and stop",
            remedy=f"echo always | sudo tee {HUGE_PAGES}",
        )


def check_bundle(report: Report, config: Config) -> None:
    """This writes nothing there. A bucket that may only be read is usual for a slice, so that is no problem."""
    location = config.bundle_location
    try:
        open_folder(location).list()
    except (OSError, PrecompileError) as error:
        report.add_problem(
            f"the bundle in {location} cannot be read: {getattr(error, 'strerror', None) or error}",
            remedy="give this account access to it, or choose another --bundle-dir",
        )
        return
    if location.startswith(GCS) or config.require_bundle:
        return
    path = Path(location).absolute()
    nearest = next(folder for folder in (path, *path.parents) if folder.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        report.add_problem(
            f"the bundle in {location} cannot be written, so every start would compile",
            remedy=f"make {nearest} a writable folder, or choose another --bundle-dir",
        )


def _installed_version(library: str) -> str | None:
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:
        return None
