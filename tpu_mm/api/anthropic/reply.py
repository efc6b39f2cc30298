"""A chat's answer as a message's blocks, whole or as events."""

import json
from collections.abc import Iterator

from tpu_mm.api.anthropic.errors import anthropic_error
from tpu_mm.api.chat_deltas import ChatDelta, Reasoning, ToolCall
from tpu_mm.api.errors import ApiError
from tpu_mm.api.protocol import GenerationRequest
from tpu_mm.api.responses import Json
from tpu_mm.api.route_replies import Block, BlockReply
from tpu_mm.api.serving import Completion

STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
SIGNATURE = "unsigned"  # clients drop a thinking block that has none, and we never check it


class MessagesReply(BlockReply):
    list_name = "content"

    def __init__(self, completion: Completion, request: GenerationRequest) -> None:
        super().__init__(completion, request)
        self._stop_sequences = request.stop or ()  # the checkpoint's own stop strings just end a turn
        self._header = {
            "id": f"msg_{self._builder.request_id}",
            "type": "message",
            "role": "assistant",
            "model": self._builder.model,
        }

    def _take(self, delta: ChatDelta) -> Iterator[Json]:
        if self._latest is None:  # not before the first token, since only then is the number of cached tokens known
            usage = self._usage() | {"output_tokens": 0}
            message: Json = self._header | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
            yield {"type": "message_start", "message": message}
        yield from super()._take(delta)

    def _opening_events(self, block: Block) -> Iterator[Json]:
        empty = self._entry(block)
        if isinstance(block.first_part, Reasoning):
            empty["signature"] = ""
        yield {"type": "content_block_start", "index": block.index, "content_block": empty}

    def _piece_event(self, block: Block, piece: str) -> Json:
        if isinstance(block.first_part, ToolCall):
            return _delta_event(block, {"type": "input_json_delta", "partial_json": piece})
        if isinstance(block.first_part, Reasoning):
            return _delta_event(block, {"type": "thinking_delta", "thinking": piece})
        return _delta_event(block, {"type": "text_delta", "text": piece})

    def _closing_events(self, block: Block) -> Iterator[Json]:
        if isinstance(block.first_part, Reasoning):
            yield _delta_event(block, {"type": "signature_delta", "signature": SIGNATURE})
        yield {"type": "content_block_stop", "index": block.index}

    def _last_events(self) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def _error_events(self, error: ApiError) -> list[Json]:
        return [anthropic_error(error)]

    def _entry(self, block: Block) -> Json:
        part = block.first_part
        if isinstance(part, ToolCall):
            return {"type": "tool_use", "id": part.id, "name": part.name, "input": json.loads(block.text or "{}")}
        if isinstance(part, Reasoning):
            return {"type": "thinking", "thinking": block.text, "signature": SIGNATURE}
        return {"type": "text", "text": block.text}

    def _envelope(self) -> Json:
        return self._header | self._ending() | {"usage": self._usage()}

    def _ending(self) -> Json:
        assert self._latest and self._latest.finish_reason
        if self._latest.finish_reason == "stop" and self._latest.stop_reason in self._stop_sequences:
            return {"stop_reason": "stop_sequence", "stop_sequence": self._latest.stop_reason}
        return {"stop_reason": STOP_REASONS[self._latest.finish_reason], "stop_sequence": None}

    def _usage(self) -> Json:
        """Anthropic's three counts of the input do not overlap, and clients add them up."""
        usage = self._builder.usage()
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
        }


def _delta_event(block: Block, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}
