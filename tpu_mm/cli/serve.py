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

# The defaults of the limits that only a server has.
MAX_MEDIA_SECONDS = 4 * 3600
MAX_VIDEO_PIXELS = 2**31


def run(arguments: Namespace, config: Config) -> int:
    """HTTP is served on another thread, from before the model loads. This thread then steps the engine."""
    config = replace(
        config,
        max_media_seconds=config.max_media_seconds or MAX_MEDIA_SECONDS,
        max_video_pixels=config.max_video_pixels or MAX_VIDEO_PIXELS,
    )
    state = ServerState(config)
    listening = False

    def on_signal(number: int, _: object) -> None:
        hosts = current_hosts()
        if hosts and hosts.group.membership.host_id and not hosts.group.asked_to_stop:
            hosts.group.asked_to_stop = True  # host 0 hears of it, and needs this host until it has drained
        elif listening:
            state.num_stop_signals += 1
        else:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, on_signal)
    with on_every_host(config):
        event_loop = listen(state, config, bind(config))
        listening = True
        async_llm = _start_engine(state, config, event_loop)
    url_host = f"[{config.host}]" if ":" in config.host else config.host
    log.info("serving on http://%s:%d", url_host, config.port)
    try:
        async_llm.run()
    except Exception as error:
        if not isinstance(error, HostError):
            log.exception("the step loop has failed")
        state.fail(error)
    threading.Event().wait()  # `ServerState.watch` ends the process
    return 1


def _start_engine(state: ServerState, config: Config, event_loop: AbstractEventLoop) -> "AsyncLLM":
    # These are imported only now, so that /health answers while torch loads.
    with collector_paused():
        from tpu_mm.api.serving import OpenAIServing
        from tpu_mm.engine.config import create_engine_config
        from tpu_mm.engine.llm_engine import LLMEngine
        from tpu_mm.server.app import open_for_requests

    engine_config = OpenAIServing.checked(create_engine_config(config))
    engine = LLMEngine(engine_config)
    gc.collect()
    gc.freeze()  # or each full collection would stop the steps while it walks the libraries' objects
    return open_for_requests(state, engine, event_loop)
