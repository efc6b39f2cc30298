"""The two ends of the broadcast: host 0's runner, which has every host run each plan, and a follower's loop."""

import itertools
import time
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NoReturn

from precompile.guard import CompileGuard
from tpu_mm.errors import HostError
from tpu_mm.hosts.driver import Driver
from tpu_mm.hosts.group import Group
from tpu_mm.hosts.plans import Publisher, Subscriber
from tpu_mm.records.plan import Plan, Result
from tpu_mm.runner.runner import Runner, Step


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

    def open(self, changes: Mapping[str, Any], start: Callable[[], Runner]) -> "LeadRunner":
        """Start a runner on every host. `changes` are its options, where they are not those that the hosts met with."""
        number = next(self._numbers)
        self._driver.call(partial(self._publisher.send, "open", number, changes))
        runner = LeadRunner(self._driver, partial(self._send, number), start())
        weakref.finalize(runner, self._driver.soon, partial(self._send, number, "close")).atexit = False
        return runner

    def _send(self, number: int, verb: str, *arguments: Any) -> None:
        self._publisher.send(verb, number, *arguments)


class LeadRunner:
    """Stands in for host 0's `Runner`."""

    def __init__(self, driver: Driver, send: Callable[..., None], runner: Runner) -> None:
        self._driver, self._send, self._runner = driver, send, runner
        self.decoder_padding, self.encoder_padding = runner.decoder_padding, runner.encoder_padding

    def start(self, plan: Plan) -> "LeadStep":
        return LeadStep(self._driver, self._everywhere("step", self._runner.start, plan))

    def sample(self, masks: Mapping[int, Any]) -> "LeadStep":
        return LeadStep(self._driver, self._everywhere("sample", self._runner.sample, masks))

    def reset(self) -> None:
        if not self._driver.failure:
            self._everywhere("reset", self._runner.reset)

    def _everywhere(self, verb: str, own: Callable[..., Any], *arguments: Any) -> Any:
        def send_and_run() -> Any:
            self._send(verb, *arguments)
            return own(*arguments)

        return self._driver.call(send_and_run)


class LeadStep:
    def __init__(self, driver: Driver, step: Step) -> None:
        self._driver, self._step = driver, step

    def done(self) -> bool:
        return self._step.done()

    def result(self) -> Result | None:
        return self._driver.call(self._step.result)


def subscribe(group: Group) -> Subscriber:
    """A follower's side of `Broadcast`'s constructor."""
    return Subscriber(group.network, group.gather(None)[0])


def follow(group: Group, plans: Subscriber, start: Callable[[Any], Runner], guard: CompileGuard) -> NoReturn:
    """The group ends the process when host 0 stops."""
    runners: dict[int, Runner] = {}
    running: Step | None = None
    while True:
        match plans.receive():
            case ["open", number, changes]:
                runners[number] = start(changes)
            case ["step", number, plan]:
                with guard:
                    previous, running = running, group.call(partial(runners[number].start, plan))
                    if previous:
                        group.call(previous.result)  # a device's error shows only here
            case ["sample", number, masks]:
                with guard:
                    running = group.call(partial(runners[number].sample, masks))
            case ["reset", number]:
                group.call(runners[number].reset)
            case ["close", number]:
                del runners[number]
