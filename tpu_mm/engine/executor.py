"""Runs each step on this host's devices, or on every host's."""

import itertools
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any, NoReturn

import numpy as np

from precompile.bundle import Bundle
from precompile.compile import Builder, CompileGuard, weights_of
from precompile.graph import key_of, version
from precompile.target import attached
from tpu_mm.config.options import Config, flag
from tpu_mm.distributed.devices import jax_distributed
from tpu_mm.distributed.driver import Driver
from tpu_mm.distributed.group import Group, agree
from tpu_mm.distributed.transport import Publisher, Subscriber
from tpu_mm.engine.config import EngineConfig
from tpu_mm.errors import HostError, OptionError
from tpu_mm.loader.tensor_files import TensorFile, checksums, digests
from tpu_mm.loader.weights import Weights
from tpu_mm.runner.graphs import CONNECT, connect_graph
from tpu_mm.runner.memory_plan import out_of_memory_explained
from tpu_mm.runner.model_runner import ModelRunner, PendingStep
from tpu_mm.runner.weight_layout import place_weights, regroup
from tpu_mm.scheduling.output import ModelRunnerOutput, SchedulerOutput


def start_runner(engine_config: EngineConfig, group: Group | None = None) -> ModelRunner:
    engine_config.announce()
    layout, shapes, target = engine_config.layout, engine_config.shapes, engine_config.target
    if group:
        agree_on_graphs(engine_config, group)
    # Weights first: a bad checkpoint is reported in seconds, and a compile can take minutes.
    files = engine_config.checkpoint.weight_files()
    if group:
        agree_on_weights(files, group)
    weights = Weights(engine_config.model, files)
    with out_of_memory_explained():
        placed = place_weights(weights, layout, shapes.dtype, target)
    graphs = engine_config.graphs()
    executables: Mapping[str, Any] = engine_config.builder(group).load(graphs)
    taken = {graph.name: weights_of(executables[graph.name]) for graph in graphs if graph.weighted}
    if group:
        executables = {name: group.progress.counted(each) for name, each in executables.items()}

    def on_devices() -> ModelRunner:
        with out_of_memory_explained():
            regroup(placed, layout, target, executables)
            bound = {name: partial(executables[name], {x: placed[x] for x in names}) for name, names in taken.items()}
            runner = ModelRunner(engine_config.model, shapes, target, {**executables, **bound})
            if target.chip:
                runner.warm_up()
        return runner

    return group.call(on_devices) if group else on_devices()


def agree_on_graphs(engine_config: EngineConfig, group: Group) -> None:
    graphs = engine_config.graphs()
    key = {name: value for name, value in key_of(graphs[0], engine_config.target).items() if name != "cpu_features"}
    agree(group, "models", key | {"the list of graphs": [graph.name for graph in graphs]})


def agree_on_weights(files: Sequence[TensorFile], group: Group) -> None:
    """By the store's own checksums where every host has them, since those cost nothing."""
    stored = checksums(files)
    everyone_has_them = all(group.gather(stored is not None))
    found = stored if stored and everyone_has_them else digests(files)
    agree(group, "weights", {f"the digest of {name}": digest for name, digest in found.items()})


class Broadcast:
    """Host 0's end. A process may have several engines, so each has a number."""

    def __init__(self, driver: Driver) -> None:
        self._driver, self._publisher = driver, Publisher(driver.network)
        self._numbers = itertools.count()
        driver.gather(self._publisher.port)
        waiting, deadline = driver.membership.hosts - 1, time.monotonic() + driver.join_timeout
        while waiting:
            driver.check()
            if time.monotonic() > deadline:
                raise HostError(f"{waiting} of the hosts cannot reach port {self._publisher.port} of host 0")
            waiting -= self._publisher.admit(0.1)

    def open(self, changes: Mapping[str, Any], start: Callable[[], ModelRunner]) -> "MultiHostExecutor":
        """Start a runner on every host. `changes` are its options, where they are not those that the hosts met with."""
        number = next(self._numbers)
        self._driver.call(partial(self._publisher.send, "open", number, changes))
        runner = MultiHostExecutor(self._driver, partial(self._send, number), start())
        weakref.finalize(runner, self._driver.soon, partial(self._send, number, "close")).atexit = False
        return runner

    def _send(self, number: int, verb: str, *arguments: Any) -> None:
        self._publisher.send(verb, number, *arguments)


class MultiHostExecutor:
    """Stands in for host 0's `ModelRunner`."""

    def __init__(self, driver: Driver, send: Callable[..., None], runner: ModelRunner) -> None:
        self._driver, self._send, self._runner = driver, send, runner
        self.decoder_padding, self.encoder_padding = runner.decoder_padding, runner.encoder_padding

    def execute_model(self, plan: SchedulerOutput) -> "LeadStep":
        return LeadStep(self._driver, self._everywhere("step", self._runner.execute_model, plan))

    def sample_tokens(self, masks: Mapping[int, Any]) -> "LeadStep":
        return LeadStep(self._driver, self._everywhere("sample", self._runner.sample_tokens, masks))

    def reset(self) -> None:
        if not self._driver.failure:
            self._everywhere("reset", self._runner.reset)

    def _everywhere(self, verb: str, own: Callable[..., Any], *arguments: Any) -> Any:
        def send_and_run() -> Any:
            self._send(verb, *arguments)
            return own(*arguments)

        return self._driver.call(send_and_run)


class LeadStep:
    def __init__(self, driver: Driver, step: PendingStep) -> None:
        self._driver, self._step = driver, step

    def done(self) -> bool:
        return self._step.done()

    def result(self) -> ModelRunnerOutput | None:
        return self._driver.call(self._step.result)


def subscribe(group: Group) -> Subscriber:
    """A follower's side of `Broadcast`'s constructor."""
    return Subscriber(group.network, group.gather(None)[0])


def follow(group: Group, plans: Subscriber, start: Callable[[Any], ModelRunner], guard: CompileGuard) -> NoReturn:
    """The group ends the process when host 0 stops."""
    runners: dict[int, ModelRunner] = {}
    running: PendingStep | None = None
    while True:
        match plans.receive():
            case ["open", number, changes]:
                runners[number] = start(changes)
            case ["step", number, plan]:
                with guard:
                    previous, running = running, group.call(partial(runners[number].execute_model, plan))
                    if previous:
                        group.call(previous.result)  # a device's error shows only here
            case ["sample", number, masks]:
                with guard:
                    running = group.call(partial(runners[number].sample_tokens, masks))
            case ["reset", number]:
                group.call(runners[number].reset)
            case ["close", number]:
                del runners[number]


PLACE = ("num_hosts", "host_id", "coordinator")
SECRET = "host_secret"  # it never travels
# Each host has its own. The model may lie at different paths too: its contents are compared.
OF_A_HOST = {*PLACE, "bundle_dir", "download_dir", "allowed_local_media_path", "host", "port", "api_key", SECRET}


class HostSession:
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

    def lead(self, engine_config: EngineConfig) -> MultiHostExecutor:
        """An option that is not as it was when the hosts met goes to the followers as it is, even a path."""
        usual = asdict(self._config) | dict(zip(PLACE, self.group.membership))
        changes = {name: value for name, value in asdict(engine_config.config).items() if value != usual[name]}
        changes = {name: value for name, value in changes.items() if value is not None or name not in PLACE}
        changes.pop(SECRET, None)
        for name in changes.keys() & {"tensor_parallel_size", *PLACE}:
            raise OptionError(f"on several hosts, every engine of a process must have the same {flag(name)}")
        with self.group.all_or_none():
            return self._broadcast.open(changes, partial(start_runner, engine_config, self.group))

    def follow(self) -> NoReturn:
        def start(changes: dict[str, Any]) -> ModelRunner:
            return start_runner(EngineConfig(replace(self._config, **changes)), self.group)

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
