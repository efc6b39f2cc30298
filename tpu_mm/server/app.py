"""The routes. A request reaches them through `AdmissionMiddleware`, which has already read its body."""

from collections.abc import AsyncIterator
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from tpu_mm.api.errors import ApiError, as_api_error, is_unexpected
from tpu_mm.api.fetching import UrlReader, max_open_requests
from tpu_mm.api.fields import parse_json
from tpu_mm.api.protocol import (
    ChatCompletionRequest,
    CompletionRequest,
    DetokenizeRequest,
    GenerationRequest,
    TokenizeChatRequest,
    TokenizeCompletionRequest,
)
from tpu_mm.api.responses import Json, ResponseBuilder
from tpu_mm.api.routes import CHAT_ROUTE, COMPLETION_ROUTE, TRANSCRIPTIONS_ROUTE, TRANSLATIONS_ROUTE
from tpu_mm.api.serving import Completion, OpenAIServing, served_model_names
from tpu_mm.api.transcription import TranscriptionRequest, TranslationRequest, stream_events
from tpu_mm.engine.async_llm import AsyncLLM
from tpu_mm.engine.input_pool import Work
from tpu_mm.errors import EngineDeadError, UserError, WorkerCrashed
from tpu_mm.inputs.fetch import read_url
from tpu_mm.outputs import CompletionDelta
from tpu_mm.server.http_server import RequestContext, json_bytes, json_response, stream_event
from tpu_mm.server.metrics import Metrics, StatsLine
from tpu_mm.server.state import ServedApp, ServerState
from tpu_mm.transcripts import Transcript, WindowFailed

# Below these, the work takes less time than waking a thread for it.
SMALL_BODY_BYTES = 2**16
FEW_VALUES = 256  # tokens and logprobs in a response

MANY_VALUES = 2**15  # from here on a response takes a good part of a second, and must not hold up short prompts

STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


def open_for_requests(state: ServerState, async_llm: AsyncLLM) -> None:
    """Puts an engine behind a server that is listening."""
    input_config = async_llm.input_config
    metrics = Metrics(async_llm, served_model_names(input_config)[0])
    async_llm.stat_logger = metrics
    routes = make_routes(OpenAIServing(async_llm), metrics, partial(read_url, config=input_config.config))
    stats_lines = [StatsLine(engine, names_replica=len(metrics.engines) > 1) for engine in metrics.engines]

    def log_stats() -> None:
        for line in stats_lines:
            line.log()

    state.app = ServedApp(
        routes=routes,
        async_llm=async_llm,
        max_open_requests=max_open_requests(input_config),
        log_stats=log_stats,
    )


def make_routes(serving: OpenAIServing, metrics: Metrics, read: UrlReader) -> FastAPI:
    app = FastAPI(openapi_url=None)

    async def take_json(context: RequestContext) -> Any:
        parse = partial(parse_json, context.body)
        body = parse() if context.body_size < SMALL_BODY_BYTES else await serving.input_processor.run(parse)
        context.body.clear()  # to free its memory
        return body

    async def complete(context: RequestContext, request_type: type[GenerationRequest]) -> Response:
        request = await serving.parse_request(request_type, await take_json(context))
        context.count_answers(request.num_answers)
        completion = await serving.create_completion(
            request,
            body_size=context.body_size,
            read=read,
            on_download=context.hold,
            cache_salt=context.cache_salt,
            arrival_time=context.arrival_time,
            request_id=context.request_id,
        )
        context.prompt_stats = completion.collector.stats
        context.cleanup.callback(completion.collector.close)  # a client that leaves aborts its request
        if request.stream:
            events = _stream_events(context, completion, request.stream_options.include_usage)
            return StreamingResponse(events, headers=STREAM_HEADERS, media_type="text/event-stream")

        deltas = [delta async for delta in completion.deltas()]
        respond = partial(_whole_response, completion.builder, deltas)
        num_values = sum(len(delta.token_ids) + sum(map(len, delta.logprobs or ())) for delta in deltas)
        if num_values < FEW_VALUES:
            return respond()
        return await serving.input_processor.run(respond, Work.TEXT if num_values < MANY_VALUES else Work.LONG_TEXT)

    async def transcribe(context: RequestContext, request_type: type[TranscriptionRequest]) -> Response:
        assert context.form
        fields, file = context.form.finish()
        request = await serving.parse_request(request_type, fields)
        transcription = await serving.create_transcription(request, file, "the file", context.cache_salt)
        context.prompt_stats = transcription.stats
        context.cleanup.callback(transcription.close)
        if not request.stream:
            respond = partial(_transcript_response, request, await transcription.whole())
            return await serving.input_processor.run(respond)
        later_events = stream_events(transcription)
        first_event = await anext(later_events)  # so that a file which cannot be opened gets an error's status
        events = _stream_transcript(context, first_event, later_events)
        return StreamingResponse(events, headers=STREAM_HEADERS, media_type="text/event-stream")

    @app.post(TRANSCRIPTIONS_ROUTE)
    async def transcriptions(http_request: Request) -> Response:
        return await transcribe(http_request.scope["context"], TranscriptionRequest)

    @app.post(TRANSLATIONS_ROUTE)
    async def translations(http_request: Request) -> Response:
        return await transcribe(http_request.scope["context"], TranslationRequest)

    @app.post(CHAT_ROUTE)
    async def chat_completions(http_request: Request) -> Response:
        return await complete(http_request.scope["context"], ChatCompletionRequest)

    @app.post(COMPLETION_ROUTE)
    async def completions(http_request: Request) -> Response:
        return await complete(http_request.scope["context"], CompletionRequest)

    @app.post("/tokenize")
    async def tokenize(http_request: Request) -> Response:
        context: RequestContext = http_request.scope["context"]
        body = await take_json(context)
        request: TokenizeChatRequest | TokenizeCompletionRequest
        if isinstance(body, dict) and body.get("messages") is not None:
            request = await serving.parse_request(TokenizeChatRequest, body)
        else:
            request = await serving.parse_request(TokenizeCompletionRequest, body)
        response = await serving.tokenize(
            request, body_size=context.body_size, read=read, on_download=context.hold, cache_salt=context.cache_salt
        )
        return json_response(response)

    @app.post("/detokenize")
    async def detokenize(http_request: Request) -> Response:
        context: RequestContext = http_request.scope["context"]
        request = await serving.parse_request(DetokenizeRequest, await take_json(context))
        return json_response(await serving.detokenize(request, context.body_size))

    @app.get("/v1/models")
    @app.get("/v1/models/")
    async def models() -> Response:
        return json_response({"object": "list", "data": serving.list_models()})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        return json_response(serving.describe_model(name))

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        return Response()  # when the server is not healthy, the middleware answers instead

    @app.get("/metrics")
    async def scrape() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    for error_type in (HTTPException, ApiError, UserError, WorkerCrashed, WindowFailed, EngineDeadError):
        app.add_exception_handler(error_type, _error_response)
    app.add_exception_handler(Exception, _error_response)  # this one is raised again, and the middleware logs it
    return app


def _whole_response(builder: ResponseBuilder, deltas: list[CompletionDelta]) -> Response:
    """A choice at a time: JSON's encoder holds Python's lock throughout, and a response may have a million logprobs."""
    choices = b",".join(map(json_bytes, builder.whole_choices(deltas)))
    envelope = json_bytes(builder.envelope()).removesuffix(b"}")
    return Response(b'%s,"choices":[%s]}' % (envelope, choices), media_type="application/json")


def _transcript_response(request: TranscriptionRequest, transcript: Transcript) -> Response:
    response = request.to_response(transcript)
    if isinstance(response, str):
        return Response(response, media_type="text/vtt" if request.response_format == "vtt" else "text/plain")
    return json_response(response)


async def _error_response(http_request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(
            error.status_code,
            f"there is no route {http_request.method} {http_request.url.path[:100]}",
            summary="there is no such route",
        )
    context: RequestContext = http_request.scope["context"]
    return context.error_response(as_api_error(error))


async def _stream_events(context: RequestContext, completion: Completion, include_usage: bool) -> AsyncIterator[bytes]:
    try:
        async for delta in completion.deltas():
            for chunk in completion.builder.stream_chunks(delta):
                yield stream_event(chunk)
    except (ApiError, EngineDeadError) as error:  # the status has been sent, so the error is the stream's last event
        context.error = as_api_error(error)
        yield stream_event(context.error.body)
        return
    if include_usage:
        yield stream_event(completion.builder.usage_chunk())
    yield b"data: [DONE]\n\n"


async def _stream_transcript(
    context: RequestContext, first_event: Json, later_events: AsyncIterator[Json]
) -> AsyncIterator[bytes]:
    yield stream_event(first_event)
    try:
        async for event in later_events:
            yield stream_event(event)
    except Exception as error:
        if is_unexpected(error):
            raise
        context.error = as_api_error(error)
        yield stream_event(context.error.body)
        return
    yield b"data: [DONE]\n\n"
