"""A request that has passed every check, as the server and a batch job see it, whichever route it came by."""

from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from tpu_mm.api.chat_deltas import ChatDelta, ReplyPart, Text, ToolCall, join_chat_deltas
from tpu_mm.api.errors import ApiError, failed_answer
from tpu_mm.api.protocol import GenerationRequest
from tpu_mm.api.responses import Json
from tpu_mm.api.serving import Completion
from tpu_mm.engine.output_collector import RequestOutputCollector, RequestStats
from tpu_mm.outputs import CompletionDelta, PoolingRequestOutput


class WholeResponse(NamedTuple):
    """A response whose one long list is made an entry at a time, since it may hold a million numbers."""

    list_name: str  # such as "choices"
    entries: Iterable[Json]
    envelope: Callable[[], Json]  # gives the other fields. The entries must be made first, since they count its tokens
    num_values: int  # tokens, logprobs or numbers: a measure of the work

    def to_json(self) -> Json:
        entries = list(self.entries)
        return self.envelope() | {self.list_name: entries}


class EventStream(NamedTuple):
    events: AsyncIterator[Json]
    error_events: Callable[[ApiError], list[Json]] = lambda error: [error.body]  # they end a stream that fails
    is_named: bool = False  # whether each event is sent under its type's name. If not, [DONE] follows the last


class Reply(Protocol):
    """It is read once, whole or as a stream, and must be closed."""

    stats: Sequence[RequestStats]

    async def whole(self) -> WholeResponse: ...

    def stream(self) -> EventStream | None:
        """None unless the request asks for a stream."""

    def close(self) -> None:
        """Aborts whatever still runs."""


class PoolingReply:
    """Embeddings, labels or scores. It has no stream."""

    def __init__(
        self,
        collectors: Sequence[RequestOutputCollector],
        respond: Callable[[Sequence[PoolingRequestOutput]], WholeResponse],
    ) -> None:
        self.stats: Sequence[RequestStats] = [stats for collector in collectors for stats in collector.stats]
        self._collectors = collectors
        self._respond = respond

    async def whole(self) -> WholeResponse:
        outputs = [output for collector in self._collectors for output in await collector.all_pooled()]
        for output in outputs:
            if output.error:
                raise failed_answer(output.error)
        return self._respond(outputs)

    def stream(self) -> None:
        return None

    def close(self) -> None:
        for collector in self._collectors:
            collector.close()


class GenerationReply:
    """What the replies to all the routes that write text share."""

    def __init__(self, completion: Completion, request: GenerationRequest) -> None:
        self.stats: Sequence[RequestStats] = completion.collector.stats
        self._completion = completion
        self._builder = completion.builder
        self._streams = request.stream
        self._stream_options = request.stream_options

    def close(self) -> None:
        self._completion.collector.close()

    async def _all_deltas(self) -> list[CompletionDelta]:
        return [delta async for delta in self._completion.deltas()]

    def _count_values(self, deltas: Sequence[CompletionDelta]) -> int:
        num_values = sum(len(delta.token_ids) + sum(map(len, delta.logprobs or ())) for delta in deltas)
        return num_values + self._builder.num_prompt_values


class CompletionReply(GenerationReply):
    """OpenAI's chat completion or text completion."""

    async def whole(self) -> WholeResponse:
        deltas = await self._all_deltas()
        choices = self._builder.whole_choices(deltas)
        return WholeResponse("choices", choices, self._builder.envelope, self._count_values(deltas))

    def stream(self) -> EventStream | None:
        return EventStream(self._chunks()) if self._streams else None

    async def _chunks(self) -> AsyncIterator[Json]:
        async for delta in self._completion.deltas():
            for chunk in self._builder.stream_chunks(delta):
                yield chunk
        if self._stream_options.include_usage:
            yield self._builder.usage_chunk()


@dataclass
class Block:
    """A run of reasoning, a run of text, or one tool call."""

    index: int
    first_part: ReplyPart
    pieces: list[str] = field(default_factory=list)  # of its text, or of a call's arguments
    is_cut: bool = False  # whether the answer reached its limit within it

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockReply(GenerationReply):
    """One answer, in an API whose stream opens, fills and closes one block after another.

    A subclass gives the events. The whole response is what those events leave behind, so the two cannot differ.
    """

    list_name: str

    def __init__(self, completion: Completion, request: GenerationRequest) -> None:
        super().__init__(completion, request)
        self._blocks: list[Block] = []
        self._open_block: Block | None = None
        self._latest: ChatDelta | None = None

    async def whole(self) -> WholeResponse:
        deltas = await self._all_deltas()

        def entries() -> Iterator[Json]:
            answer = join_chat_deltas([self._builder.parse(delta) for delta in deltas])
            for _ in self._take(answer):
                pass
            yield from map(self._entry, self._blocks)

        return WholeResponse(self.list_name, entries(), self._envelope, self._count_values(deltas))

    def stream(self) -> EventStream | None:
        return EventStream(self._events(), self._error_events, is_named=True) if self._streams else None

    async def _events(self) -> AsyncIterator[Json]:
        async for delta in self._completion.deltas():
            for event in self._take(self._builder.parse(delta)):
                yield event
        for event in self._last_events():
            yield event

    def _take(self, delta: ChatDelta) -> Iterator[Json]:
        self._latest = delta
        for part in delta.parts:
            if self._open_block is None or type(self._open_block.first_part) is not type(part):
                yield from self._close_block()
                yield from self._start_block(part)
            assert self._open_block
            piece = part.arguments if isinstance(part, ToolCall) else part.text
            self._open_block.pieces.append(piece)
            yield self._piece_event(self._open_block, piece)
            if isinstance(part, ToolCall):
                yield from self._close_block()
        if delta.finish_reason:
            if not self._blocks:  # clients read the first block without looking whether there is one
                yield from self._start_block(Text(""))
            if self._open_block:
                self._open_block.is_cut = delta.finish_reason == "length"
            yield from self._close_block()

    def _start_block(self, part: ReplyPart) -> Iterator[Json]:
        self._open_block = Block(len(self._blocks), part)
        self._blocks.append(self._open_block)
        yield from self._opening_events(self._open_block)

    def _close_block(self) -> Iterator[Json]:
        if self._open_block:
            yield from self._closing_events(self._open_block)
        self._open_block = None

    def _opening_events(self, block: Block) -> Iterator[Json]:
        raise NotImplementedError

    def _piece_event(self, block: Block, piece: str) -> Json:
        raise NotImplementedError

    def _closing_events(self, block: Block) -> Iterator[Json]:
        raise NotImplementedError

    def _last_events(self) -> Iterator[Json]:
        raise NotImplementedError

    def _error_events(self, error: ApiError) -> list[Json]:
        raise NotImplementedError

    def _entry(self, block: Block) -> Json:
        """A closed block, as the whole response has it."""
        raise NotImplementedError

    def _envelope(self) -> Json:
        """The finished response, less its blocks."""
        raise NotImplementedError
