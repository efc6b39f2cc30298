"""The HTTP server around the routes: its state, admission and socket. It imports no torch, so /health answers early."""

import asyncio
import json
import logging
import socket
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import uvicorn
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from precompile.errors import first_line
from tpu_mm.api.errors import ApiError, as_api_error, is_unexpected
from tpu_mm.config.options import Config
from tpu_mm.distributed.driver import Driver
from tpu_mm.distributed.group import leave
from tpu_mm.engine.bootstrap import current_hosts
from tpu_mm.errors import HostError, OptionError
from tpu_mm.server.access import Access

if TYPE_CHECKING:
    from tpu_mm.engine.async_llm import AsyncLLM

log = logging.getLogger(__name__)

POLL_SECONDS = 0.05
# How long the process stays for the open requests' errors to be sent. After a failure, a probe must see /health too.
LINGER_SECONDS = 0.2
LINGER_AFTER_FAILURE_SECONDS = 1.5

MAX_HELD_BYTES = 2**32  # of all open requests' bodies and downloads
MAX_SILENT_SECONDS = 60  # in the middle of a body
BACKLOG = 2048
KEEP_ALIVE_SECONDS = 620  # longer than Google's load balancer keeps a connection, so that the balancer closes first
HEADERS_BY_STATUS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "5"}}


class ServedApp(NamedTuple):
    """What the server has once the engine is warm."""

    routes: ASGIApp
    async_llm: "AsyncLLM"
    max_open_requests: int


class ServerState:
    """Whether the server is loading, serving, draining or failed, and what its open requests hold."""

    def __init__(self, config: Config) -> None:
        self.app: ServedApp | None = None  # None while the model loads
        self.num_stop_signals = 0
        self.num_open_requests = 0
        self.held_bytes = 0  # of the open requests' bodies and downloads
        self.ended = asyncio.Event()  # requests that are still open fail when it is set
        self._config = config
        self._engine_error: BaseException | None = None
        self._failure: str | None = None

    @property
    def unavailable_reason(self) -> str | None:
        """Why the server takes no request, if it takes none."""
        if self._failure:
            return f"the engine has failed: {self._failure}"
        if self._is_asked_to_stop():
            return "the server is shutting down"
        if self.app is None:
            return "the model is still loading"
        return None

    def fail(self, error: BaseException) -> None:
        """Any thread may call it."""
        self._engine_error = error

    async def watch(self) -> NoReturn:
        """Waits for a signal or a failure, and then ends the process, even if the stepping thread is stuck."""
        await self._wait_until(self._is_asked_to_stop)
        if not self._failure:
            await self._drain()
        self.ended.set()
        await asyncio.sleep(LINGER_AFTER_FAILURE_SECONDS if self._failure else LINGER_SECONDS)
        if driver := _driver():
            if self._failure:
                driver.fail(HostError(self._failure))
            driver.stop()
        leave(1 if self._failure else 0, self._failure or "")

    async def _drain(self) -> None:
        """Lets the open requests finish, until the timeout or a second signal."""
        seconds = self._config.shutdown_timeout
        log.info("shutting down; %d open requests have %d s to finish", self.num_open_requests, seconds)
        deadline = time.monotonic() + seconds

        def is_over() -> bool:
            return self.num_open_requests == 0 or self.num_stop_signals > 1 or time.monotonic() > deadline

        await self._wait_until(is_over)

    def _is_asked_to_stop(self) -> bool:
        driver = _driver()
        return bool(self.num_stop_signals or (driver and driver.asked_to_stop))

    async def _wait_until(self, condition: Callable[[], bool]) -> None:
        """A failure ends the wait too."""
        while not (condition() or self._failure):
            await asyncio.sleep(POLL_SECONDS)
            self._failure = self._find_failure()

    def _find_failure(self) -> str | None:
        if self.app is None:  # an error at start ends this command as it ends any other
            return None
        driver = _driver()
        if driver and driver.failure:
            return driver.failure.message
        if self._engine_error:
            return first_line(self._engine_error)
        step_start_time = self.app.async_llm.step_start_time
        timeout = self._config.step_timeout
        if step_start_time and time.monotonic() > step_start_time + timeout:
            return f"a step has taken over {timeout} s (--step-timeout)"
        return None


class RequestContext:
    """One POST, from its admission until its response is sent or its client has gone.

    The routes find it in `scope["context"]`.
    """

    def __init__(self, state: ServerState, cache_salt: str) -> None:
        self.arrival_time = time.monotonic()
        self.cache_salt = cache_salt  # its client's
        self.body = bytearray()  # the route empties it when it has parsed it
        self.body_size = 0
        self.cleanup = AsyncExitStack()  # closed when the request ends, however it does
        self._state = state
        self._held_bytes = 0

    async def __aenter__(self) -> "RequestContext":
        self._state.num_open_requests += 1
        return self

    async def __aexit__(self, *_: object) -> None:
        self._state.num_open_requests -= 1
        self._state.held_bytes -= self._held_bytes
        await self.cleanup.aclose()

    def hold(self, num_bytes: int) -> None:
        """Counts a part of its body, or a download, against the server's limit. A request that is alone may pass it."""
        self._held_bytes += num_bytes
        self._state.held_bytes += num_bytes
        is_alone = self._state.held_bytes == self._held_bytes
        if self._state.held_bytes > MAX_HELD_BYTES and not is_alone:
            raise ApiError(429, "the server holds too much media; try again")


class AdmissionMiddleware:
    """Decides which requests reach the routes, and ends a request when its client leaves or the server ends."""

    def __init__(self, state: ServerState, config: Config, access: Access) -> None:
        self._state = state
        self._config = config
        self._access = access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Any error goes to the client in OpenAI's shape: as the response, or as the last event of a stream."""
        response_started = False
        response_ended = False

        async def tracked_send(message: Message) -> None:
            nonlocal response_started, response_ended
            response_started = True
            response_ended = message["type"] == "http.response.body" and not message.get("more_body")
            await send(message)

        try:
            await self._admit(scope, receive, tracked_send)
        except Exception as error:
            if is_unexpected(error):  # only its type and place, since its own words may quote the request
                where = "".join(traceback.format_tb(error.__traceback__))
                log.error("%s failed with %s at\n%s", scope["path"], type(error).__name__, where)
            api_error = as_api_error(error)
            if not response_started:
                await json_response(api_error.body, api_error.status)(scope, receive, send)
            elif not response_ended:
                await send({"type": "http.response.body", "body": stream_event(api_error.body)})

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        state = self._state
        is_health_check = scope["path"] == "/health"
        is_post = scope["method"] == "POST"
        cache_salt = "" if is_health_check else self._access.identify(Headers(scope=scope))

        # A server that drains or has failed still shows its metrics and models.
        reason = state.unavailable_reason
        if reason and (is_health_check or is_post or state.app is None):
            raise ApiError(503, reason)
        assert state.app
        if not is_post:
            return await state.app.routes(scope, receive, send)
        if state.num_open_requests >= state.app.max_open_requests:
            raise ApiError(429, "the server is full; try again, or raise --max-queued-requests")

        async with RequestContext(state, cache_salt) as context:
            scope["context"] = context
            work = asyncio.create_task(self._post(state.app.routes, scope=scope, receive=receive, send=send))
            await _race(work, asyncio.create_task(state.ended.wait()))
            if work.cancelled():
                raise ApiError(503, state.unavailable_reason or "the server has stopped")
            work.result()

    async def _post(self, routes: ASGIApp, *, scope: Scope, receive: Receive, send: Send) -> None:
        """Reads the body, and then runs the route for as long as the client stays."""
        client_is_there = await self._read_body(scope, receive)
        if not client_is_there:
            return
        work = asyncio.ensure_future(routes(scope, _receive_nothing, send))
        await _race(work, asyncio.create_task(_wait_for_disconnect(receive)))
        if not work.cancelled():
            work.result()

    async def _read_body(self, scope: Scope, receive: Receive) -> bool:
        """Reads it into the request's context. Returns False if the client has gone."""
        context: RequestContext = scope["context"]
        self._check_body_size(int(Headers(scope=scope).get("content-length", 0)))
        while True:
            try:
                message = await asyncio.wait_for(receive(), MAX_SILENT_SECONDS)
            except TimeoutError:
                raise ApiError(408, f"the body stopped coming for {MAX_SILENT_SECONDS} s") from None
            if message["type"] == "http.disconnect":
                return False
            context.body += message["body"]
            context.body_size = len(context.body)
            context.hold(len(message["body"]))
            self._check_body_size(context.body_size)
            if not message["more_body"]:
                return True

    def _check_body_size(self, num_bytes: int) -> None:
        max_bytes = self._config.max_body_bytes
        if num_bytes > max_bytes:
            raise ApiError(413, f"the body is over the limit of {max_bytes:,} bytes (--max-body-bytes)")


def bind(config: Config) -> socket.socket:
    try:
        candidates = socket.getaddrinfo(config.host.strip("[]"), config.port, type=socket.SOCK_STREAM)
        family, *_, address = min(candidates)  # IPv4 first
        bound = socket.create_server(address, family=family, backlog=BACKLOG, dualstack_ipv6=address[0] == "::")
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise OptionError(f"cannot listen on --host {config.host} --port {config.port}: {cause}") from error
    bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it, and send each token at once
    return bound


def listen(state: ServerState, config: Config, bound: socket.socket) -> asyncio.AbstractEventLoop:
    """Serves HTTP on a thread of its own, and returns that thread's event loop."""
    access = Access(config, address=bound.getsockname()[0])
    uvicorn_config = uvicorn.Config(
        AdmissionMiddleware(state, config, access),
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        backlog=BACKLOG,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
    )

    async def serve() -> None:
        await asyncio.gather(uvicorn.Server(uvicorn_config).serve([bound]), state.watch())

    event_loop = asyncio.new_event_loop()
    threading.Thread(target=event_loop.run_until_complete, args=[serve()], name="tpu-mm http", daemon=True).start()
    return event_loop


def json_response(value: Any, status: int = 200) -> Response:
    """A lone surrogate, which a client can send, goes back as the escape that it came as."""
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return Response(
        text.encode(errors="backslashreplace"),
        status_code=status,
        headers=HEADERS_BY_STATUS.get(status),
        media_type="application/json",
    )


def stream_event(value: Any) -> bytes:
    """A server-sent event. It is in ASCII, since some clients split lines at Unicode's separators too."""
    return f"data: {json.dumps(value, separators=(',', ':'))}\n\n".encode()


def _driver() -> Driver | None:
    """Host 0's side of a group of several hosts, if this process is one."""
    hosts = current_hosts()
    return hosts.group if hosts and isinstance(hosts.group, Driver) else None


async def _race(*tasks: "asyncio.Future[Any]") -> None:
    """Waits for the first task to end. The others are cancelled, and have ended too when this returns."""
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


async def _wait_for_disconnect(receive: Receive) -> None:
    while True:
        message = await receive()
        if message["type"] == "http.disconnect":
            return


async def _receive_nothing() -> Message:
    """The routes' `receive`. The middleware has read the body, and it alone listens for the client's leaving."""
    return await asyncio.Future()
