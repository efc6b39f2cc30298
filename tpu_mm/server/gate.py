"""What every request passes: access, the limits on load, and a watch for its client or the engine going away."""

import asyncio
import json
import logging
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tpu_mm.api.errors import ApiError, as_api_error
from tpu_mm.config.options import Config
from tpu_mm.server.access import Access
from tpu_mm.server.life import Life

log = logging.getLogger(__name__)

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


class Gate:
    def __init__(self, life: Life, config: Config, access: Access) -> None:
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
