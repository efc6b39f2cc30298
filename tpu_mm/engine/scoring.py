"""Scores of pairs: the cosine of two embeddings, or the one label of a classifier that reads both texts."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tpu_mm.engine.input_config import InputConfig
from tpu_mm.engine.pooling import check_task
from tpu_mm.errors import RequestError
from tpu_mm.inputs.chat import Chat
from tpu_mm.outputs import PoolingOutput, PoolingRequestOutput, ScoringOutput, ScoringRequestOutput
from tpu_mm.sampling_params import PoolingParams

Pooled = PoolingRequestOutput[PoolingOutput]


class Scoring:
    """One call's pairs. Pool `prompts` with `params`, and pass the outputs to `scores`."""

    def __init__(self, input_config: InputConfig, queries: Any, documents: Any) -> None:
        """Each side is one input or a list. A lone query is paired with every document."""
        check_task(input_config, "score")
        queries = list(queries) if isinstance(queries, list | tuple) else [queries]
        documents = list(documents) if isinstance(documents, list | tuple) else [documents]
        if not documents or len(queries) not in (1, len(documents)):
            raise RequestError(
                f"there are {len(queries)} queries and {len(documents)} documents to score; "
                "give at least one document, and one query or one for each"
            )
        self._num_queries = len(queries)
        self._reads_pairs = "classify" in input_config.supported_tasks
        self.prompts: list[Any]
        if self._reads_pairs:
            tokenizer = input_config.checkpoint.tokenizer
            self.prompts = [_pair(tokenizer, *pair) for pair in zip(self._for_each(queries, documents), documents)]
        else:
            self.prompts = [_as_prompt(each) for each in queries + documents]

    def params(self, params: PoolingParams) -> PoolingParams:
        """Content parts get the tokenizer's special tokens as a text does, so that the two can be compared."""
        if self._reads_pairs:
            return replace(params, task="classify")
        add_special_tokens = params.add_special_tokens is not False
        return replace(params, task="embed", normalize=True, use_activation=None, add_special_tokens=add_special_tokens)

    def scores(self, outputs: Sequence[Pooled]) -> list[ScoringRequestOutput]:
        if self._reads_pairs:
            return [_scored([output], np.nan if output.error else output.outputs.data[0]) for output in outputs]
        documents = list(outputs[self._num_queries :])
        queries = self._for_each(list(outputs[: self._num_queries]), documents)
        return [_scored(pair, _cosine(*pair)) for pair in zip(queries, documents)]

    @staticmethod
    def _for_each(queries: list[Any], documents: list[Any]) -> list[Any]:
        return queries * len(documents) if len(queries) == 1 else queries


def _as_prompt(data: Any) -> Any:
    """vLLM's {"content": parts} is a user's message."""
    if isinstance(data, Mapping) and data.keys() == {"content"}:
        return Chat([{"role": "user", "content": data["content"]}])
    return data


def _pair(tokenizer: Any, query: Any, document: Any) -> dict[str, list[int]]:
    if not (isinstance(query, str) and isinstance(document, str)):
        raise RequestError("a classifier scores only pairs of strings")
    try:
        (query + document).encode()  # the tokenizer's own error for a lone surrogate names no cause
    except UnicodeError as error:
        raise RequestError(f"a text to score is not valid Unicode: {error.args[-1]}") from error
    return {"prompt_token_ids": tokenizer.encode(query, document, verbose=False)}


def _cosine(query: Pooled, document: Pooled) -> float:
    if query.error or document.error:
        return np.nan
    return float(np.dot(query.outputs.data.astype(np.float64), document.outputs.data))


def _scored(parts: Sequence[Pooled], score: float) -> ScoringRequestOutput:
    return ScoringRequestOutput(
        request_id="_".join(part.request_id for part in parts),
        outputs=ScoringOutput(float(score)),
        prompt_token_ids=[token_id for part in parts for token_id in part.prompt_token_ids],
        num_cached_tokens=sum(part.num_cached_tokens for part in parts),
        finished=True,
        error=next((part.error for part in parts if part.error), None),
    )
