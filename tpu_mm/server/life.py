"""Whether the server takes requests, and how it ends."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn

from precompile.errors import first_line
from tpu_mm.config.options import Config
from tpu_mm.engine.together import current_slice
from tpu_mm.errors import HostError
from tpu_mm.hosts.driver import Driver
from tpu_mm.hosts.group import leave

if TYPE_CHECKING:
    from starlette.types import ASGIApp

    from tpu_mm.api.service import Service

log = logging.getLogger(__name__)

TICK_SECONDS = 0.05
LINGER_SECONDS = 1.5  # after a failure, for its errors to be sent and a probe to see /health


class Life:
    def __init__(self, config: Config) -> None:
        self._config = config
        self.serving: tuple[Service, ASGIApp] | None = None  # once warm
        self.signals = 0  # that ask it to stop
        self.open, self.held_bytes = 0, 0  # of the requests that are under way
        self.ended = asyncio.Event()  # open requests fail at this
        self._error: BaseException | None = None
        self._failure: str | None = None

    @property
    def trouble(self) -> str | None:
        """Why no request is taken."""
        if self._failure:
            return f"the engine has failed: {self._failure}"
        if self._stopping:
            return "the server is shutting down"
        return None if self.serving else "the model is still loading"

    def fail(self, error: BaseException) -> None:
        """From any thread."""
        self._error = error

    async def watch(self) -> NoReturn:
        """It ends the process, whatever the step loop's thread is stuck in."""
        await self._until(lambda: self._stopping)
        if not self._failure:
            seconds = self._config.shutdown_timeout
            log.info("shutting down; %d open requests have %d s to finish", self.open, seconds)
            deadline = time.monotonic() + seconds
            await self._until(lambda: not self.open or self.signals > 1 or time.monotonic() > deadline)
        self.ended.set()
        await asyncio.sleep(LINGER_SECONDS if self._failure else 4 * TICK_SECONDS)
        if driver := _driver():
            if self._failure:
                driver.fail(HostError(self._failure))
            driver.stop()
        leave(1 if self._failure else 0, self._failure or "")

    @property
    def _stopping(self) -> bool:
        driver = _driver()
        return bool(self.signals or (driver and driver.asked_to_stop))

    async def _until(self, done: Callable[[], bool]) -> None:
        while not (done() or self._failure):
            await asyncio.sleep(TICK_SECONDS)
            self._failure = self._find_failure()

    def _find_failure(self) -> str | None:
        if not self.serving:  # an error at start ends the command as it ends any other
            return None
        if (driver := _driver()) and driver.failure:
            return driver.failure.message
        if self._error:
            return first_line(self._error)
        since, most = self.serving[0].loop.stepping_since, self._config.step_timeout
        return f"a step has taken over {most} s (--step-timeout)" if since and time.monotonic() > since + most else None


def _driver() -> Driver | None:
    hosts = current_slice()
    return hosts.group if hosts and isinstance(hosts.group, Driver) else None
