"""The routes."""

from asyncio import AbstractEventLoop
from collections.abc import AsyncIterator
from functools import partial

from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from tpu_mm.api.errors import ApiError, as_api_error
from tpu_mm.api.protocol import parse_json
from tpu_mm.api.serving import Completion, OpenAIServing, RequestContext
from tpu_mm.engine.async_llm import AsyncLLM
from tpu_mm.engine.core import LLMEngine
from tpu_mm.errors import UserError
from tpu_mm.inputs.fetch import read_url
from tpu_mm.server.http_server import ServerState, Visit, event, json_response
from tpu_mm.server.metrics import Metrics

SMALL_BODY = 2**16  # bytes that parse sooner than a thread wakes


def make_routes(service: OpenAIServing, metrics: Metrics) -> FastAPI:
    app = FastAPI(openapi_url=None)

    async def call_of(request: Request) -> RequestContext:
        visit: Visit = request.scope["visit"]
        size, parse = len(visit.body), partial(parse_json, visit.body)
        body = parse() if size < SMALL_BODY else await service.intake.run(parse)
        visit.body.clear()
        return RequestContext(body, size, visit.arrived, visit.hold, visit.cleanup, request.scope["cache_salt"])

    async def complete(request: Request, chat: bool) -> Response:
        completion = await service.complete(await call_of(request), chat)
        if completion.form.stream:
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            return StreamingResponse(_events(completion), 200, headers, "text/event-stream")
        deltas = [delta async for delta in completion.deltas]
        if len(deltas) < 256:
            return json_response(completion.reply.whole(deltas))
        return await service.intake.run(lambda: json_response(completion.reply.whole(deltas)))

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await complete(request, True)

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await complete(request, False)

    @app.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        return json_response(await service.tokenize(await call_of(request)))

    @app.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        return json_response(await service.detokenize(await call_of(request)))

    @app.get("/v1/models")
    @app.get("/v1/models/")
    async def models() -> Response:
        return json_response({"object": "list", "data": service.models()})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        return json_response(service.models()[service.names.index(service.model(name))])

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        return Response()  # the gate answers when it is not well

    @app.get("/metrics")
    async def scrape() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def refuse(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            error = ApiError(error.status_code, f"there is no route {request.method} {request.url.path[:100]}")
        fault = as_api_error(error)
        return json_response(fault.body, fault.status)

    for kind in (HTTPException, ApiError, UserError):
        app.add_exception_handler(kind, refuse)
    app.add_exception_handler(Exception, refuse)  # this one goes on to the gate, which logs it
    return app


async def _events(completion: Completion) -> AsyncIterator[bytes]:
    try:
        async for delta in completion.deltas:
            for chunk in completion.reply.chunks(delta):
                yield event(chunk)
    except ApiError as error:  # the status has been sent
        yield event(error.body)
        return
    if completion.form.usage:
        yield event(completion.reply.closing_chunk())
    yield b"data: [DONE]\n\n"


def open_for_requests(life: ServerState, engine: LLMEngine, events: AbstractEventLoop) -> AsyncLLM:
    """The caller runs the loop."""
    config, loop = engine.engine_config.config, AsyncLLM(engine, events)
    metrics = Metrics(engine, (config.served_model_name or (config.model,))[0])
    service = OpenAIServing(loop, metrics.watch, partial(read_url, config=config))
    life.serving = service, make_routes(service, metrics)
    return loop
