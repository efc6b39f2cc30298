"""One answer, growing a token at a time."""

from typing import Any

from tpu_mm.engine.detokenizer import Detokenizer
from tpu_mm.engine.grammars import Grammar
from tpu_mm.records.outputs import CompletionOutput, Logprob, RequestOutput
from tpu_mm.records.plan import Result, Sampled, Token
from tpu_mm.records.request import Request


class Answer:
    def __init__(self, request: Request, parent: RequestOutput, tokenizer: Any, grammar: Grammar | None) -> None:
        self.grammar = grammar
        self.parent, self._params, self._tokenizer = parent, request.params, tokenizer
        self._detokenizer = Detokenizer(tokenizer, request.prompt.token_ids, request.params)
        wanted = request.params.logprobs is not None
        self.output = CompletionOutput(len(parent.outputs), "", [], 0.0 if wanted else None, [] if wanted else None)
        parent.outputs.append(self.output)

    @property
    def done(self) -> bool:
        return self.output.finished()

    def add(self, token: Token, sampled: Result) -> None:
        assert isinstance(sampled, Sampled)
        output, params = self.output, self._params
        output.token_ids.append(token.id)
        output.finish_reason, output.stop_reason = token.finish_reason, token.stop_token
        if self.grammar:
            if self.grammar.broken:
                output.finish_reason = "error"
            elif not output.finished():
                self.grammar.accept(token.id)
        if output.logprobs is not None:
            output.logprobs.append(self._logprobs(token, sampled))
            output.cumulative_logprob = (output.cumulative_logprob or 0) + output.logprobs[-1][token.id].logprob
        if params.detokenize:
            shown = output.finish_reason not in ("stop", "error") or params.include_stop_str_in_output
            if shown and (stop := self._detokenizer.add(token.id, len(output.token_ids) > params.min_tokens)):
                output.finish_reason, output.stop_reason = "stop", stop
            if output.finished():
                self._detokenizer.finish()
            output.text = self._detokenizer.text
        if output.index == 0:
            self.parent.num_cached_tokens = token.cached
        self.parent.finished = output.finished() and all(each.finished() for each in self.parent.outputs)

    def _logprobs(self, token: Token, sampled: Sampled) -> dict[int, Logprob]:
        """The chosen token first, then the likeliest."""
        row, count = token.row, self._params.logprobs
        found = {token.id: (float(sampled.logprob[row]), int(sampled.rank[row]))}
        top = zip(sampled.top_tokens[row, :count].tolist(), sampled.top_logprobs[row, :count].tolist())
        found |= {each: (logprob, rank) for rank, (each, logprob) in enumerate(top, 1)}
        return {
            each: Logprob(logprob, rank, self._tokenizer.decode([each]) if self._params.detokenize else None)
            for each, (logprob, rank) in found.items()
        }
