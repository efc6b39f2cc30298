"""A job's answers as OpenAI's objects: a chunk for each delta, or the same deltas joined."""

import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from tpu_mm.api.jobs import Form
from tpu_mm.config.values import MODALITIES
from tpu_mm.engine.admission import Admitted
from tpu_mm.engine.loop import Delta
from tpu_mm.records.outputs import Logprob

Json = dict[str, Any]

LEAST_LOGPROB = -9999.0  # JSON has no infinity


class Reply:
    def __init__(
        self, form: Form, model: str, prompts: Sequence[Admitted], echoes: Sequence[str], spell: Callable[[int], bytes]
    ) -> None:
        """`echoes` is the text that each prompt's answers start with. `spell` gives a token's bytes."""
        self._form, self._echoes, self._spell, self._params = form, echoes, spell, prompts[0].params
        self._token_ids = [each.prompt.token_ids for each in prompts]
        self._head = {
            "id": f"{'chatcmpl' if form.chat else 'cmpl'}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }
        self._media: Counter[str] = Counter()
        for placeholder in (placeholder for each in prompts for placeholder in each.prompt.placeholders):
            self._media[placeholder.item.modality] += len(placeholder.item.token_ids)
        self._cached, self._generated = [0] * len(prompts), 0
        self._offsets: dict[int, int] = {}  # of each answer that has begun: where its next token starts
        self.unfinished = len(prompts) * self._params.n

    def count(self, delta: Delta) -> Delta:
        self._cached[delta.answer // self._params.n] = delta.cached
        self._generated += len(delta.token_ids)
        self.unfinished -= delta.finish_reason is not None
        return delta

    def chunks(self, delta: Delta) -> Iterator[Json]:
        first, form = delta.answer not in self._offsets, self._form
        usage = {"usage": self._usage() if form.usage_always else None} if form.usage else {}
        if first and form.chat:  # by itself, or OpenAI's client counts the first logprobs of a later answer twice
            opening = {"index": delta.answer, "delta": {"role": "assistant", "content": ""}}
            yield self._wrap([opening | {"logprobs": None, "finish_reason": None}], True) | usage
        choice = self._choice(delta)
        if choice["text"] or delta.finish_reason or delta.logprobs or form.token_ids:
            if form.chat:
                choice["delta"] = {"content": choice.pop("text")}
            yield self._wrap([choice], False) | usage

    def closing_chunk(self) -> Json:
        return self._wrap([], False) | {"usage": self._usage()}

    def whole(self, deltas: Iterable[Delta]) -> Json:
        answers: dict[int, list[Delta]] = {}
        for delta in deltas:
            answers.setdefault(delta.answer, []).append(delta)
        choices = [self._choice(_joined(answers[number])) for number in sorted(answers)]
        for choice in choices if self._form.chat else ():
            choice["message"] = {"role": "assistant", "content": choice.pop("text"), "refusal": None}
        return self._wrap(choices, True) | {"usage": self._usage()}

    def _wrap(self, choices: list[Json], first: bool) -> Json:
        form = self._form
        kind = "text_completion" if not form.chat else "chat.completion.chunk" if form.stream else "chat.completion"
        prompt = {"prompt_token_ids": self._token_ids[0]} if form.token_ids and form.chat and first else {}
        return self._head | {"object": kind, "choices": choices} | prompt

    def _choice(self, delta: Delta) -> Json:
        prompt, first = delta.answer // self._params.n, delta.answer not in self._offsets
        self._offsets.setdefault(delta.answer, 0)
        logprobs = self._chat_logprobs if self._form.chat else self._text_logprobs
        choice = {
            "index": delta.answer,
            "text": self._echoes[prompt] * first + delta.text,
            "logprobs": logprobs(delta) if delta.logprobs else None,
            "finish_reason": delta.finish_reason,
            "stop_reason": delta.stop_reason,
        }
        if self._form.token_ids:
            choice["token_ids"] = delta.token_ids
            choice |= {"prompt_token_ids": self._token_ids[prompt]} if first and not self._form.chat else {}
        return choice

    def _chat_logprobs(self, delta: Delta) -> Json:
        def entry(token: int, found: Logprob) -> Json:
            text = found.decoded_token or ""
            spelled = self._spell(token) if "\ufffd" in text else text.encode()
            return {"token": text, "logprob": _finite(found), "bytes": list(spelled)}

        content = []
        for token, top in zip(delta.token_ids, delta.logprobs or ()):
            likeliest = sorted(top.items(), key=lambda each: each[1].rank)[: self._params.logprobs]
            content.append(entry(token, top[token]) | {"top_logprobs": [entry(*each) for each in likeliest]})
        return {"content": content, "refusal": None}

    def _text_logprobs(self, delta: Delta) -> Json:
        tops = delta.logprobs or []
        chosen, offsets = [top[token] for token, top in zip(delta.token_ids, tops)], []
        for each in chosen:
            offsets.append(self._offsets[delta.answer])
            self._offsets[delta.answer] += len(each.decoded_token or "")
        return {
            "tokens": [each.decoded_token for each in chosen],
            "token_logprobs": list(map(_finite, chosen)),
            # Several tokens may read alike, and the first of them stands.
            "top_logprobs": [{each.decoded_token: _finite(each) for each in reversed(top.values())} for top in tops],
            "text_offset": offsets,
        }

    def _usage(self) -> Json:
        prompt = sum(map(len, self._token_ids))
        details = {f"{modality}_tokens": self._media[modality] for modality in MODALITIES}
        details |= {"text_tokens": prompt - self._media.total(), "cached_tokens": sum(self._cached)}
        return {
            "prompt_tokens": prompt,
            "completion_tokens": self._generated,
            "total_tokens": prompt + self._generated,
            "prompt_tokens_details": details,
        }


def _joined(deltas: list[Delta]) -> Delta:
    return deltas[-1]._replace(
        text="".join(each.text for each in deltas),
        token_ids=[token for each in deltas for token in each.token_ids],
        logprobs=[top for each in deltas for top in each.logprobs or ()],
    )


def _finite(found: Logprob) -> float:
    return max(LEAST_LOGPROB, found.logprob)
