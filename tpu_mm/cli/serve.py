"""tpu-mm serve"""

import gc
import logging
import signal
import threading
from argparse import Namespace
from asyncio import AbstractEventLoop
from dataclasses import replace
from typing import TYPE_CHECKING

from tpu_mm.config.options import Config
from tpu_mm.engine.bootstrap import current_hosts, on_every_host
from tpu_mm.errors import HostError
from tpu_mm.process import collector_paused
from tpu_mm.server.http_server import ServerState, bind, listen

if TYPE_CHECKING:
    from tpu_mm.engine.async_llm import AsyncLLM

log = logging.getLogger(__name__)

MEDIA_SECONDS, VIDEO_PIXELS = 4 * 3600, 2**31  # the limits that only a server has


def run(arguments: Namespace, config: Config) -> int:
    config = replace(
        config,
        max_media_seconds=config.max_media_seconds or MEDIA_SECONDS,
        max_video_pixels=config.max_video_pixels or VIDEO_PIXELS,
    )
    life, listening = ServerState(config), False

    def on_signal(number: int, _: object) -> None:
        hosts = current_hosts()
        if hosts and hosts.group.membership.host and not hosts.group.asked_to_stop:
            hosts.group.asked_to_stop = True  # host 0 hears of it, and needs this host until it has drained
        elif listening:
            life.signals += 1
        else:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, on_signal)
    with on_every_host(config):
        events, listening = listen(life, config, bind(config)), True
        loop = _warm_up(life, config, events)
    log.info("serving on http://%s:%d", f"[{config.host}]" if ":" in config.host else config.host, config.port)
    try:
        loop.run()
    except Exception as error:
        if not isinstance(error, HostError):
            log.exception("the step loop has failed")
        life.fail(error)
    threading.Event().wait()  # `ServerState.watch` ends the process
    return 1


def _warm_up(life: ServerState, config: Config, events: AbstractEventLoop) -> "AsyncLLM":
    # Only now, so that /health answers while torch is imported.
    with collector_paused():
        from tpu_mm.api.serving import OpenAIServing
        from tpu_mm.engine.config import create_engine_config
        from tpu_mm.engine.core import LLMEngine
        from tpu_mm.server.app import open_for_requests

    engine = LLMEngine(OpenAIServing.checked(create_engine_config(config)))
    gc.collect()
    gc.freeze()  # or each full collection would stop the step loop while it walks the libraries' objects
    return open_for_requests(life, engine, events)
