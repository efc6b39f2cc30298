"""A chat's answer as a response's items, whole or as events."""

import itertools
import time
import uuid
from collections.abc import AsyncIterator, Iterator

from tpu_mm.api.chat_deltas import ChatDelta, Reasoning, Text, ToolCall
from tpu_mm.api.errors import ApiError
from tpu_mm.api.protocol import GenerationRequest
from tpu_mm.api.responses import Json
from tpu_mm.api.route_replies import Block, BlockReply
from tpu_mm.api.serving import Completion

ID_PREFIXES = {Reasoning: "rs", Text: "msg", ToolCall: "fc"}


class ResponsesReply(BlockReply):
    list_name = "output"

    def __init__(self, completion: Completion, request: GenerationRequest, echoed_fields: Json) -> None:
        super().__init__(completion, request)
        self._header = {
            "id": f"resp_{self._builder.request_id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": self._builder.model,
            "temperature": self._builder.params.temperature,
            "top_p": self._builder.params.top_p,
            **echoed_fields,
        }
        self._item_stem = uuid.uuid4().hex  # a client may give many requests one id, and items must differ
        self._sequence_numbers = itertools.count()
        self._logprobs: list[Json] = []  # of every token so far, the reasoning's too
        self._num_sent_logprobs = 0

    async def _events(self) -> AsyncIterator[Json]:
        for kind in ("created", "in_progress"):
            yield self._numbered({"type": f"response.{kind}", "response": self._unfinished("in_progress")})
        async for event in super()._events():
            yield self._numbered(event)

    def _take(self, delta: ChatDelta) -> Iterator[Json]:
        if delta.logprobs:
            self._logprobs += self._builder.chat_logprobs(delta)["content"]
        yield from super()._take(delta)

    def _opening_events(self, block: Block) -> Iterator[Json]:
        item = self._entry(block) | {"status": "in_progress"}
        is_call = isinstance(block.first_part, ToolCall)
        if not is_call:
            item["content"] = []
        yield {"type": "response.output_item.added", "output_index": block.index, "item": item}
        if not is_call:
            yield self._content_event("content_part.added", block, part=self._content(block, logprobs=[]))

    def _piece_event(self, block: Block, piece: str) -> Json:
        if isinstance(block.first_part, ToolCall):
            return self._item_event("function_call_arguments.delta", block, delta=piece)
        if isinstance(block.first_part, Reasoning):
            return self._content_event("reasoning_text.delta", block, delta=piece)
        logprobs = self._text_logprobs(start=self._num_sent_logprobs)
        self._num_sent_logprobs = len(self._logprobs)
        return self._content_event("output_text.delta", block, delta=piece, logprobs=logprobs)

    def _closing_events(self, block: Block) -> Iterator[Json]:
        part = block.first_part
        item = self._entry(block)
        if isinstance(part, ToolCall):
            yield self._item_event("function_call_arguments.done", block, name=part.name, arguments=block.text)
        elif isinstance(part, Reasoning):
            yield self._content_event("reasoning_text.done", block, text=block.text)
        else:
            yield self._content_event("output_text.done", block, text=block.text, logprobs=self._text_logprobs())
        if not isinstance(part, ToolCall):
            yield self._content_event("content_part.done", block, part=item["content"][0])
        yield {"type": "response.output_item.done", "output_index": block.index, "item": item}

    def _last_events(self) -> Iterator[Json]:
        response = self._envelope() | {"output": list(map(self._entry, self._blocks))}
        yield {"type": f"response.{response['status']}", "response": response}

    def _error_events(self, error: ApiError) -> list[Json]:
        """OpenAI's Python client raises at the key `error`. Other clients wait for `response.failed`."""
        details = error.body["error"]
        failure = {"code": "server_error" if error.status >= 500 else "invalid_prompt", "message": str(error)}
        events = [
            details | {"type": "error", "error": details},
            {"type": "response.failed", "response": self._unfinished("failed") | {"error": failure}},
        ]
        return list(map(self._numbered, events))

    def _entry(self, block: Block) -> Json:
        part = block.first_part
        item: Json = {"id": self._item_id(block), "status": "incomplete" if block.is_cut else "completed"}
        if isinstance(part, ToolCall):
            return item | {"type": "function_call", "call_id": part.id, "name": part.name, "arguments": block.text}
        content = [self._content(block, self._text_logprobs())]
        if isinstance(part, Reasoning):
            return item | {"type": "reasoning", "summary": [], "content": content}
        return item | {"type": "message", "role": "assistant", "content": content}

    def _envelope(self) -> Json:
        assert self._latest
        is_cut = self._latest.finish_reason == "length"
        usage = self._builder.usage()
        return self._header | {
            "status": "incomplete" if is_cut else "completed",
            "completed_at": None if is_cut else int(time.time()),
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
        }

    def _unfinished(self, status: str) -> Json:
        return self._header | {"status": status, "error": None, "incomplete_details": None, "output": [], "usage": None}

    def _content(self, block: Block, logprobs: list[Json]) -> Json:
        if isinstance(block.first_part, Reasoning):
            return {"type": "reasoning_text", "text": block.text}
        return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": logprobs}

    def _text_logprobs(self, start: int = 0) -> list[Json]:
        """A request for logprobs has no tools, so every token after the reasoning is the text's."""
        if not self._logprobs:
            return []
        return self._logprobs[max(start, self._builder.usage().reasoning_tokens) :]

    def _item_id(self, block: Block) -> str:
        return f"{ID_PREFIXES[type(block.first_part)]}_{self._item_stem}{block.index}"

    def _item_event(self, kind: str, block: Block, **fields: object) -> Json:
        return {"type": f"response.{kind}", "item_id": self._item_id(block), "output_index": block.index, **fields}

    def _content_event(self, kind: str, block: Block, **fields: object) -> Json:
        return self._item_event(kind, block, content_index=0, **fields)

    def _numbered(self, event: Json) -> Json:
        return event | {"sequence_number": next(self._sequence_numbers)}
