"""Structured output: which tokens may come next, by llguidance."""

import json
import threading
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer, grammar_from

from tpu_mm.engine.schemas import for_llguidance
from tpu_mm.errors import RequestError
from tpu_mm.models.checkpoint import Checkpoint
from tpu_mm.records.structured_outputs import StructuredOutputsParams

# Where white space is free, a model can write it until max_tokens.
ONE_LINE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Grammar:
    """How far one answer has come in its form."""

    def __init__(self, matcher: LLMatcher, allowed: np.ndarray) -> None:
        self._matcher = matcher
        self.allowed: np.ndarray | None = allowed  # a bit for each token, as the sampler takes them; None until known
        self.broken = False  # the parser has passed its limits on work, so no token is known to be right

    def copy(self) -> "Grammar":
        assert self.allowed is not None
        return Grammar(self._matcher.deep_copy(), self.allowed)

    def accept(self, token: int) -> None:
        """Find what may follow it. llguidance lets other threads run meanwhile."""
        self._matcher.consume_token(token)
        allowed = np.frombuffer(self._matcher.compute_bitmask(), "<u4")
        self.broken, self.allowed = self._matcher.is_error(), allowed


class Grammars:
    def __init__(self, checkpoint: Checkpoint, vocab: int) -> None:
        self._checkpoint, self._vocab = checkpoint, vocab
        self._lock, self._tokens = threading.Lock(), list[LLTokenizer]()

    def tokens(self) -> LLTokenizer:
        """Each token's bytes. On demand, since it takes a second or two for a large vocabulary."""
        with self._lock:
            if not self._tokens:
                self._tokens.append(self._read_tokens())
            return self._tokens[0]

    def start(self, form: StructuredOutputsParams) -> Grammar:
        tokens = self.tokens()
        try:
            matcher = LLMatcher(tokens, _source(form), log_level=0)
            allowed = np.frombuffer(matcher.compute_bitmask(), "<u4")  # some faults show only now
            fault = matcher.get_error().partition("<state>")[0]  # the rest is a dump of the parser
        except (TypeError, ValueError, RecursionError) as error:
            fault = str(error)
        if fault:
            raise RequestError(f"the schema, regex or choice for structured output cannot be used: {fault[:300]}")
        return Grammar(matcher, allowed)

    def _read_tokens(self) -> LLTokenizer:
        from llguidance.hf import from_tokenizer

        tokenizer, ends = self._checkpoint.tokenizer, sorted(self._checkpoint.eos_token_ids)
        try:
            return from_tokenizer(tokenizer, max(self._vocab, len(tokenizer)), ends)
        except (TypeError, ValueError) as error:
            raise RequestError(f"structured output cannot read this model's tokenizer: {error}") from error


def _source(form: StructuredOutputsParams) -> str:
    if form.regex is not None:
        return grammar_from("regex", form.regex)
    if form.choice is not None:
        # As one terminal. As a rule's alternatives, a few thousand would pass the parser's limits.
        return grammar_from(
            "lark", "start: CHOICE\nCHOICE: " + " | ".join(json.dumps(x, ensure_ascii=False) for x in form.choice)
        )
    schema = {"type": "object"} if form.json is None else form.json
    text = schema if isinstance(schema, str) else json.dumps(dict(schema))
    return LLMatcher.grammar_from_json_schema(json.dumps(for_llguidance(json.loads(text))), defaults=ONE_LINE)
