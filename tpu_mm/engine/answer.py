"""One answer. Tokens are taken as they come, and turned into text as many at a time as have come."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from tpu_mm.engine.detokenizer import Detokenizer
from tpu_mm.records.outputs import CompletionOutput, Logprob, RequestOutput
from tpu_mm.records.plan import Result, Sampled
from tpu_mm.records.request import Request


class Answer:
    def __init__(
        self, request: Request, parent: RequestOutput, tokenizer: Any, spell: Callable[[int], str], streamed: bool
    ) -> None:
        """`spell` gives one token's text."""
        self._spell = spell
        self.parent, self._params, self._tokenizer = parent, request.params, tokenizer
        self._eager, self._settled = streamed or bool(request.params.stop), 0
        wanted = request.params.logprobs is not None
        self.output = CompletionOutput(len(parent.outputs), "", [], 0.0 if wanted else None, [] if wanted else None)
        parent.outputs.append(self.output)

    def take(self, token: int, sampled: Result, row: int) -> None:
        self.output.token_ids.append(token)
        if self.output.logprobs is not None:
            assert isinstance(sampled, Sampled)
            self.output.logprobs.append(self._logprobs(token, sampled, row))

    def settle(self, reason: str | None) -> bool:
        """Bring the output up to the tokens taken. True if the answer is done, which a stop string may decide."""
        if not (reason or self._eager):
            return False
        output, params, start = self.output, self._params, self._settled
        tokens = output.token_ids
        stop: int | str | None = tokens[-1] if reason and tokens[-1] in (params.stop_token_ids or ()) else None
        if params.detokenize:
            hidden = reason in ("stop", "error") and not params.include_stop_str_in_output
            if string := self._write(len(tokens) - hidden):
                reason, stop = "stop", string
            if reason:
                self._detokenizer.finish()
            output.text = self._detokenizer.text
        for token, top in zip(tokens[start:], (output.logprobs or [])[start:]):
            output.cumulative_logprob = (output.cumulative_logprob or 0) + top[token].logprob
        output.finish_reason, output.stop_reason, self._settled = reason, stop, len(tokens)
        self.parent.finished = output.finished() and all(each.finished() for each in self.parent.outputs)
        return output.finished()

    @cached_property
    def _detokenizer(self) -> Detokenizer:
        return Detokenizer(self._tokenizer, self.parent.prompt_token_ids or [], self._params)

    def _write(self, end: int) -> str | None:
        """The stop string among the new tokens, if any. The tokens that were drawn after it are dropped."""
        output, new = self.output, self.output.token_ids[self._settled : end]
        if len(new) > 2 and self._detokenizer.add_at_once(new):
            return None
        for count, token in enumerate(new, self._settled + 1):
            if stop := self._detokenizer.add(token, count > self._params.min_tokens):
                del output.token_ids[count:], (output.logprobs or [])[count:]
                return stop
        return None

    def _logprobs(self, token: int, sampled: Sampled, row: int) -> dict[int, Logprob]:
        """The chosen token first, then the likeliest."""
        count = self._params.logprobs
        found = {token: (float(sampled.logprob[row]), int(sampled.rank[row]))}
        top = zip(sampled.top_tokens[row, :count].tolist(), sampled.top_logprobs[row, :count].tolist())
        found |= {each: (logprob, rank) for rank, (each, logprob) in enumerate(top, 1)}
        return {
            each: Logprob(logprob, rank, self._spell(each) if self._params.detokenize else None)
            for each, (logprob, rank) in found.items()
        }
