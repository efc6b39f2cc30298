"""Puts a warm engine behind the routes."""

from asyncio import AbstractEventLoop
from functools import partial

from tpu_mm.api.service import Service
from tpu_mm.engine.engine import Engine
from tpu_mm.engine.loop import StepLoop
from tpu_mm.inputs.urls import read_url
from tpu_mm.server.life import Life
from tpu_mm.server.metrics import Metrics
from tpu_mm.server.routes import make_routes


def open_for_requests(life: Life, engine: Engine, events: AbstractEventLoop) -> StepLoop:
    """The caller runs the loop."""
    config, loop = engine.setup.config, StepLoop(engine, events)
    metrics = Metrics(engine, (config.served_model_name or (config.model,))[0])
    service = Service(loop, metrics.watch, partial(read_url, config=config))
    life.serving = service, make_routes(service, metrics)
    return loop
