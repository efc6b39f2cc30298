"""uvicorn, on a thread of its own."""

import asyncio
import socket
import threading

import uvicorn

from tpu_mm.config.options import Config
from tpu_mm.errors import OptionError
from tpu_mm.server.access import Access
from tpu_mm.server.gate import Gate
from tpu_mm.server.life import Life

BACKLOG = 2048
KEEP_ALIVE_SECONDS = 620  # longer than Google's load balancer keeps a connection, so that it closes first


def listen(life: Life, config: Config, bound: socket.socket) -> asyncio.AbstractEventLoop:
    settings = uvicorn.Config(
        Gate(life, config, Access(config, bound.getsockname()[0])),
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
