"""This process as one host of several: it checks that they are alike, joins their devices, and leads or follows."""

import threading
from dataclasses import asdict, replace
from functools import partial
from typing import Any, NoReturn

import numpy as np

from precompile.build import Builder
from precompile.bundle import Bundle
from precompile.guard import CompileGuard
from precompile.key import version
from precompile.target import attached
from tpu_mm.config.options import Config, flag
from tpu_mm.engine.setup import Setup
from tpu_mm.engine.start import start_runner
from tpu_mm.errors import OptionError
from tpu_mm.hosts.agreement import agree
from tpu_mm.hosts.devices import jax_distributed
from tpu_mm.hosts.driver import Driver
from tpu_mm.hosts.group import Group
from tpu_mm.hosts.relay import Broadcast, LeadRunner, follow, subscribe
from tpu_mm.runner.graphs import CONNECT, connect_graph
from tpu_mm.runner.runner import Runner

PLACE = ("num_hosts", "host_id", "coordinator")
SECRET = "host_secret"  # it never travels
# Each host has its own. The model may lie at different paths too: its contents are compared.
OF_A_HOST = {*PLACE, "bundle_dir", "download_dir", "allowed_local_media_path", "host", "port", "api_key", SECRET}


class Slice:
    def __init__(self, group: Group, config: Config, serving: bool) -> None:
        self.group, self._config = group, config
        options = {flag(name): value for name, value in _shared(config).items() if name not in ("model", "revision")}
        versions = {f"{name}'s version": version(name) for name in ("tpu-mm", "jax", "jaxlib")}
        agree(group, "configs", {"the job": "serving" if serving else "precompile"} | options | versions)
        if isinstance(group, Driver):
            self._broadcast = Broadcast(group)
        else:
            self._plans = subscribe(group)
        with jax_distributed(group):
            self._connect()

    def lead(self, setup: Setup) -> LeadRunner:
        """An option that is not as it was when the hosts met goes to the followers as it is, even a path."""
        usual = asdict(self._config) | dict(zip(PLACE, self.group.membership))
        changes = {name: value for name, value in asdict(setup.config).items() if value != usual[name]}
        changes = {name: value for name, value in changes.items() if value is not None or name not in PLACE}
        changes.pop(SECRET, None)
        for name in changes.keys() & {"tensor_parallel_size", *PLACE}:
            raise OptionError(f"on several hosts, every engine of a process must have the same {flag(name)}")
        with self.group.all_or_none():
            return self._broadcast.open(changes, partial(start_runner, setup, self.group))

    def follow(self) -> NoReturn:
        def start(changes: dict[str, Any]) -> Runner:
            return start_runner(Setup(replace(self._config, **changes)), self.group)

        follow(self.group, self._plans, start, CompileGuard(self._config.check_recompilation))

    def finish_together(self) -> None:
        """For a job that every host did by itself. Only host 0 returns, to report."""
        self.group.gather(None)
        if self.group.membership.host:
            threading.Event().wait()  # the group ends the process when host 0 stops

    def _connect(self) -> None:
        config, group = self._config, self.group
        target = attached(config.tensor_parallel_size)
        if target.hosts != group.membership.hosts:
            raise OptionError(f"--num-hosts is {group.membership.hosts}, but {target.name} here has {target.hosts}")
        builder = Builder(target, Bundle(config.bundle_location), config.require_bundle, group.gather)
        count = group.progress.counted(builder.load([connect_graph(target)])[CONNECT])
        group.call(lambda: count(np.ones(len(target.devices), np.int32)).block_until_ready())


def _shared(config: Config) -> dict[str, Any]:
    return {name: value for name, value in asdict(config).items() if name not in OF_A_HOST}
