"""The memory that bodies hold, on the middleware alone."""

import asyncio
from types import SimpleNamespace

from starlette.responses import Response

from tpu_mm.config.sources import load_config
from tpu_mm.server import http_server
from tpu_mm.server.access import Access
from tpu_mm.server.state import ServerState

MIB = 2**20


def test_a_slow_body_gives_way_and_a_small_request_always_passes(monkeypatch):
    monkeypatch.setattr(http_server, "MAX_HELD_BYTES", 2 * MIB)
    config = load_config({})
    state = ServerState(config)
    state.app = SimpleNamespace(routes=Response(), max_open_requests=9)
    monkeypatch.setattr(state, "_find_failure", lambda: None)
    middleware = http_server.AdmissionMiddleware(state, config, Access(config, "127.0.0.1"))

    async def post(num_bytes, is_whole=True):
        parts, sent = asyncio.Queue(), asyncio.Queue()
        parts.put_nowait({"type": "http.request", "body": bytes(num_bytes), "more_body": not is_whole})
        scope = {"type": "http", "method": "POST", "path": "/", "headers": [(b"host", b"localhost")]}
        await middleware(scope, parts.get, sent.put)
        return sent.get_nowait()["status"]

    async def run():
        older, newer = (asyncio.create_task(post(MIB, is_whole=False)) for _ in range(2))
        while state.held_bytes < 2 * MIB:
            await asyncio.sleep(0)
        assert [await post(99), await post(MIB)] == [200, 429]
        monkeypatch.setattr(http_server, "SLOW_BODY_SECONDS", 0)
        assert [await post(MIB), await older, newer.done(), state.held_bytes] == [200, 408, False, MIB]

    asyncio.run(asyncio.wait_for(run(), 30))
