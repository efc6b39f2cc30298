"""The HTTP server around the routes: its state, admission and socket. It imports no torch, so /health answers early."""

import asyncio
import json
import logging
import socket
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import uvicorn
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from precompile.errors import first_line
from tpu_mm.api.errors import ApiError, as_api_error
from tpu_mm.config.options import Config
from tpu_mm.distributed.driver import Driver
from tpu_mm.distributed.group import leave
from tpu_mm.engine.bootstrap import current_hosts
from tpu_mm.errors import HostError, OptionError
from tpu_mm.server.access import Access

if TYPE_CHECKING:
    from starlette.types import ASGIApp

    from tpu_mm.api.serving import OpenAIServing

log = logging.getLogger(__name__)

TICK_SECONDS = 0.05
LINGER_SECONDS = 1.5  # after a failure, for its errors to be sent and a probe to see /health


class ServerState:
    def __init__(self, config: Config) -> None:
        self._config = config
        self.serving: tuple[OpenAIServing, ASGIApp] | None = None  # once warm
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
    hosts = current_hosts()
    return hosts.group if hosts and isinstance(hosts.group, Driver) else None


MOST_HELD_BYTES = 2**32  # of all open requests' bodies and downloads
SILENT_SECONDS = 60  # in the middle of a body
HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "5"}}
BUSY = "the server is full; try again, or raise --max-queued-requests"


class Visit(NamedTuple):
    """What the routes find in a POST's scope."""

    body: bytearray
    arrived: float
    hold: Callable[[int], None]
    cleanup: ExitStack


def encode(value: Any) -> bytes:
    """A lone surrogate, which a client can send, goes back as the escape that it came as."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(errors="backslashreplace")


def event(value: Any) -> bytes:
    """In ASCII, since some clients split lines at Unicode's separators too."""
    return f"data: {json.dumps(value, separators=(',', ':'))}\n\n".encode()


def json_response(value: Any, status: int = 200) -> Response:
    return Response(encode(value), status, HEADERS.get(status), "application/json")


class AdmissionMiddleware:
    def __init__(self, life: ServerState, config: Config, access: Access) -> None:
        self._life = life
        self._config = config
        self._access = access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        begun = ended = False

        async def sending(message: Message) -> None:
            nonlocal begun, ended
            begun, ended = True, message["type"] == "http.response.body" and not message.get("more_body")
            await send(message)

        try:
            await self._serve(scope, receive, sending)
        except Exception as error:
            if (fault := as_api_error(error)).status == 500:  # the error's own words may quote the request
                where = "".join(traceback.format_tb(error.__traceback__))
                log.error("%s failed with %s at\n%s", scope["path"], type(error).__name__, where)
            if not begun:
                await json_response(fault.body, fault.status)(scope, receive, send)
            elif not ended:
                await send({"type": "http.response.body", "body": event(fault.body)})

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        life, health = self._life, scope["path"] == "/health"
        if not health:
            scope["cache_salt"] = self._access.identify(Headers(scope=scope))
        if (trouble := life.trouble) and (health or scope["method"] == "POST" or not life.serving):
            raise ApiError(503, trouble)
        assert life.serving
        service, routes = life.serving
        if scope["method"] != "POST":
            return await routes(scope, receive, send)
        if life.open >= service.capacity:
            raise ApiError(429, BUSY)
        with ExitStack() as cleanup:
            life.open += 1
            cleanup.callback(lambda: setattr(life, "open", life.open - 1))
            work = asyncio.create_task(self._post(routes, scope, receive, send, cleanup))
            end = asyncio.create_task(life.ended.wait())
            await _first_of(work, end)
            if work.cancelled():
                raise ApiError(503, life.trouble or "the server has stopped")
            work.result()

    async def _post(self, routes: ASGIApp, scope: Scope, receive: Receive, send: Send, cleanup: ExitStack) -> None:
        life, held, arrived = self._life, 0, time.monotonic()

        def hold(count: int) -> None:
            nonlocal held
            held, life.held_bytes = held + count, life.held_bytes + count
            if life.held_bytes > MOST_HELD_BYTES and life.held_bytes > held:
                raise ApiError(429, "the server holds too much media; try again")

        async def gone() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        cleanup.callback(lambda: setattr(life, "held_bytes", life.held_bytes - held))
        if (body := await self._read(scope, receive, hold)) is not None:
            scope["visit"] = Visit(body, arrived, hold, cleanup)
            work = asyncio.ensure_future(routes(scope, _never, send))
            await _first_of(work, asyncio.create_task(gone()))
            if not work.cancelled():
                work.result()

    async def _read(self, scope: Scope, receive: Receive, hold: Callable[[int], None]) -> bytearray | None:
        """None if the client has gone."""
        body, stated, more = bytearray(), int(Headers(scope=scope).get("content-length", 0)), True
        while max(stated, len(body)) <= (most := self._config.max_body_bytes):
            if not more:
                return body
            try:
                message = await asyncio.wait_for(receive(), SILENT_SECONDS)
            except TimeoutError:
                raise ApiError(408, f"the body stopped coming for {SILENT_SECONDS} s") from None
            if message["type"] == "http.disconnect":
                return None
            body += message["body"]
            hold(len(message["body"]))
            more = message["more_body"]
        raise ApiError(413, f"the body is over the limit of {most:,} bytes (--max-body-bytes)")


async def _first_of(*tasks: "asyncio.Future[Any]") -> None:
    """The others are cancelled, and have ended when this returns."""
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


async def _never() -> Message:
    """The gate has read the body, and listens for the client's leaving."""
    return await asyncio.Future()


BACKLOG = 2048
KEEP_ALIVE_SECONDS = 620  # longer than Google's load balancer keeps a connection, so that it closes first


def listen(life: ServerState, config: Config, bound: socket.socket) -> asyncio.AbstractEventLoop:
    settings = uvicorn.Config(
        AdmissionMiddleware(life, config, Access(config, bound.getsockname()[0])),
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        backlog=BACKLOG,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
    )

    async def serve() -> None:
        await asyncio.gather(uvicorn.Server(settings).serve([bound]), life.watch())

    events = asyncio.new_event_loop()
    threading.Thread(target=events.run_until_complete, args=[serve()], name="tpu-mm http", daemon=True).start()
    return events


def bind(config: Config) -> socket.socket:
    try:
        family, *_, address = min(socket.getaddrinfo(config.host.strip("[]"), config.port, type=socket.SOCK_STREAM))
        bound = socket.create_server(address, family=family, backlog=BACKLOG, dualstack_ipv6=address[0] == "::")
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise OptionError(f"cannot listen on --host {config.host} --port {config.port}: {cause}") from error
    bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it, and send each token at once
    return bound
