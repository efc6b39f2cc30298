"""The routes that give numbers and no text: OpenAI's embeddings, and vLLM's labels, scores and reranking."""

import base64
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
from pydantic import SkipValidation, model_validator

from tpu_mm.api.fetching import kind_of_text
from tpu_mm.api.fields import RequestModel, field_error
from tpu_mm.api.protocol import ChatFields, OpenAIRequest
from tpu_mm.api.responses import Json
from tpu_mm.api.route_replies import WholeResponse
from tpu_mm.api.translation import parse_at
from tpu_mm.engine.input_config import InputConfig
from tpu_mm.engine.scoring import Scoring
from tpu_mm.errors import RequestError
from tpu_mm.outputs import PoolingRequestOutput
from tpu_mm.sampling_params import PoolingParams

MAX_INPUTS = 2048  # OpenAI's limit
BYTE_ORDERS: dict[str, Literal["=", "<", ">"]] = {"native": "=", "little": "<", "big": ">"}
# vLLM has had each of these pairs of names.
SCORE_FIELDS = (("queries", "documents"), ("text_1", "text_2"), ("data_1", "data_2"), ("queries", "items"))


class PoolingWork(NamedTuple):
    """What the engine runs for a request, and how its outputs become the response's entries."""

    prompts: list[Any]
    params: PoolingParams
    entries: Callable[[Sequence[PoolingRequestOutput]], Iterator[Json]]
    paths: Sequence[str] = ()  # each prompt's place in the body, if its number would mislead

    @contextmanager
    def naming_paths(self) -> Iterator[None]:
        try:
            yield
        except RequestError as error:
            if not self.paths or error.prompt_index is None or not isinstance(error.__cause__, RequestError):
                raise
            named = error.__cause__.within(self.paths[error.prompt_index])
            named.param = named.param or self.paths[error.prompt_index]
            raise named from None


class PoolingRequest(OpenAIRequest):
    id_prefix: ClassVar[str]
    list_name: ClassVar[str] = "data"

    # `PoolingParams` checks these.
    use_activation: SkipValidation[bool | None] = None
    truncate_prompt_tokens: SkipValidation[int | None] = None
    truncation_side: SkipValidation[str | None] = None

    cache_salt: str = ""
    priority: int = 0

    def to_work(self, input_config: InputConfig) -> PoolingWork:
        """It may tokenise, so it is not for the event loop."""
        raise NotImplementedError

    def to_response(self, work: PoolingWork, outputs: Sequence[PoolingRequestOutput], header: Json) -> WholeResponse:
        num_tokens = sum(len(output.prompt_token_ids) for output in outputs)
        usage = {"prompt_tokens": num_tokens, "completion_tokens": 0, "total_tokens": num_tokens}
        envelope = header | {"object": "list", "created": int(time.time()), "usage": usage}
        num_values = sum(len(output.outputs.data) for output in outputs)
        return WholeResponse(self.list_name, work.entries(outputs), lambda: envelope, num_values)

    def _params(self, **own_options: Any) -> PoolingParams:
        return PoolingParams(
            use_activation=self.use_activation,
            truncate_prompt_tokens=self.truncate_prompt_tokens,
            truncation_side=self.truncation_side,  # type: ignore[arg-type]
            **own_options,
        )


class InputsRequest(PoolingRequest):
    """It has texts, or one chat, which may hold media."""

    input: SkipValidation[str | list[str] | list[int] | list[list[int]] | None] = None
    messages: list[Any] | None = None
    add_special_tokens: bool | None = None  # by default true for a text, and false for a chat
    add_generation_prompt: bool = False
    continue_final_message: bool = False
    chat_template_kwargs: dict[Any, Any] | None = None
    mm_processor_kwargs: dict[Any, Any] | None = None

    def _prompts(self) -> list[Any]:
        chat_fields = {
            "messages": self.messages,
            "add_generation_prompt": self.add_generation_prompt,
            "continue_final_message": self.continue_final_message,
            "chat_template_kwargs": self.chat_template_kwargs,
            "mm_processor_kwargs": self.mm_processor_kwargs,
        }
        if self.input is None:
            if self.messages is None:
                raise field_error("input", "is missing")
            return [ChatFields.parse(chat_fields).to_chat()]
        for name, value in chat_fields.items():
            if value:
                raise field_error(name, "is for a chat, and cannot be set beside input")

        is_batch = isinstance(self.input, list) and not (self.input and _is_token_ids(self.input))
        inputs: Any = self.input if is_batch else [self.input]
        _check_count("input", inputs)
        if not all(isinstance(one, str) or _is_token_ids(one) for one in inputs):
            raise field_error("input", "must be a string, a list of token ids, or a list of either")
        if not all(inputs):
            raise field_error("input", "has an empty text")
        return [one if isinstance(one, str) else {"prompt_token_ids": one} for one in inputs]


class EmbeddingRequest(InputsRequest):
    id_prefix = "embd"

    dimensions: SkipValidation[int | None] = None
    normalize: SkipValidation[bool | None] = None
    encoding_format: str = "float"
    embed_dtype: str = "float32"  # this and the next are for base64
    endianness: str = "native"

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.encoding_format not in ("float", "base64"):
            raise field_error("encoding_format", "must be float or base64")
        if self.embed_dtype not in ("float32", "float16"):
            raise field_error("embed_dtype", "must be float32 or float16")
        if self.endianness not in BYTE_ORDERS:
            raise field_error("endianness", f"must be one of {', '.join(BYTE_ORDERS)}")
        return self

    def to_work(self, input_config: InputConfig) -> PoolingWork:
        params = self._params(
            task="embed",
            dimensions=self.dimensions,
            normalize=self.normalize,
            add_special_tokens=self.add_special_tokens,
        )
        return PoolingWork(self._prompts(), params, self._entries)

    def _entries(self, outputs: Sequence[PoolingRequestOutput]) -> Iterator[Json]:
        dtype = np.dtype(self.embed_dtype).newbyteorder(BYTE_ORDERS[self.endianness])
        for index, output in enumerate(outputs):
            vector = output.outputs.data
            if self.encoding_format == "base64":
                embedding = base64.b64encode(vector.astype(dtype).tobytes()).decode()
            else:
                embedding = vector.tolist()
            yield {"index": index, "object": "embedding", "embedding": embedding}


class ClassificationRequest(InputsRequest):
    id_prefix = "classify"

    def to_work(self, input_config: InputConfig) -> PoolingWork:
        labels = getattr(input_config.checkpoint.config, "id2label", None) or {}

        def entries(outputs: Sequence[PoolingRequestOutput]) -> Iterator[Json]:
            for index, output in enumerate(outputs):
                probs = output.outputs.data
                label = labels.get(int(probs.argmax()))
                yield {"index": index, "label": label, "probs": probs.tolist(), "num_classes": len(probs)}

        params = self._params(task="classify", add_special_tokens=self.add_special_tokens)
        return PoolingWork(self._prompts(), params, entries)


class ScoreRequest(PoolingRequest):
    id_prefix = "score"

    queries: Any = None
    documents: Any = None
    text_1: Any = None
    text_2: Any = None
    data_1: Any = None
    data_2: Any = None
    items: Any = None
    encoding_format: Any = None  # vLLM's examples have it, though a score is always a number

    def to_work(self, input_config: InputConfig) -> PoolingWork:
        query_name, document_name = self._field_names()
        queries = _score_inputs(query_name, getattr(self, query_name))
        documents = _score_inputs(document_name, getattr(self, document_name))
        if len(queries) not in (1, len(documents)):
            raise field_error(query_name, f"must have one entry, or as many as {document_name}")
        scoring = _scoring(input_config, queries, documents)

        def entries(outputs: Sequence[PoolingRequestOutput]) -> Iterator[Json]:
            for index, scored in enumerate(scoring.scores(outputs)):
                yield {"index": index, "object": "score", "score": scored.outputs.score}

        paths = _paths(scoring, (query_name, queries), (document_name, documents))
        return PoolingWork(scoring.prompts, scoring.params(self._params()), entries, paths)

    def _field_names(self) -> tuple[str, str]:
        given = {name for names in SCORE_FIELDS for name in names} & self.model_fields_set
        names = max(SCORE_FIELDS, key=lambda pair: len(given.intersection(pair)))
        for name in sorted(given.difference(names)):
            raise field_error(name, f"cannot be set beside {' or '.join(names)}, which go together")
        for name in names:
            if name not in given:
                raise field_error(name, "is missing")
        return names


class RerankRequest(PoolingRequest):
    """It has the form of Jina's and Cohere's APIs."""

    id_prefix = "rerank"
    list_name = "results"

    query: Any
    documents: Any
    top_n: int = 0  # all of them
    return_documents: bool = True

    def to_work(self, input_config: InputConfig) -> PoolingWork:
        if self.top_n < 0:
            raise field_error("top_n", "must be at least 0")
        query = _score_input("query", self.query)
        documents = _score_inputs("documents", self.documents)
        scoring = _scoring(input_config, [query], documents)

        def entries(outputs: Sequence[PoolingRequestOutput]) -> Iterator[Json]:
            scores = [scored.outputs.score for scored in scoring.scores(outputs)]
            best_first = sorted(range(len(scores)), key=lambda index: -scores[index])
            for index in best_first[: self.top_n or None]:
                entry: Json = {"index": index, "relevance_score": scores[index]}
                if self.return_documents:
                    entry["document"] = _describe_document(documents[index])
                yield entry

        paths = _paths(scoring, ("query", [query]), ("documents", documents))
        return PoolingWork(scoring.prompts, scoring.params(self._params()), entries, paths)


class ScoreObject(RequestModel):
    """A query or a document with media, as vLLM has it, or with a text, as Jina and Cohere have."""

    content: list[Any] | None = None
    text: str | None = None


def _score_inputs(name: str, value: Any) -> list[str | Json]:
    if not isinstance(value, list):
        return [_score_input(name, value)]
    _check_count(name, value)
    return [_score_input(f"{name}[{index}]", one) for index, one in enumerate(value)]


def _score_input(path: str, value: Any) -> str | Json:
    if isinstance(value, str):
        return value
    if isinstance(value, dict):
        fields = parse_at(path, value, ScoreObject)
        if fields.text is not None and fields.content is None:
            return fields.text
        if fields.content and fields.text is None:
            return {"content": fields.content}
    raise field_error(path, "must be a string, or an object with either text or a list of parts as its content")


def _scoring(input_config: InputConfig, queries: list[str | Json], documents: list[str | Json]) -> Scoring:
    """Too much text is refused before any is tokenised. A cross-encoder reads the query again with each document."""
    num_readings = 1 if "embed" in input_config.supported_tasks else len(documents) // len(queries)
    kind_of_text(num_readings * sum(map(_text_length, queries)) + sum(map(_text_length, documents)))
    return Scoring(input_config, queries, documents)


def _paths(scoring: Scoring, *fields: tuple[str, list[str | Json]]) -> list[str]:
    """A cross-encoder has a prompt only for each document."""
    paths = [f"{name}[{index}]" if len(inputs) > 1 else name for name, inputs in fields for index in range(len(inputs))]
    return paths[-len(scoring.prompts) :]


def _text_length(one: str | Json) -> int:
    if isinstance(one, str):
        return len(one)
    texts = (part.get("text") if isinstance(part, dict) else part for part in one["content"])
    return sum(len(text) for text in texts if isinstance(text, str))


def _describe_document(document: str | Json) -> Json:
    if isinstance(document, str):
        return {"text": document, "multi_modal": None}
    return {"text": None, "multi_modal": document["content"]}


def _check_count(name: str, inputs: Sequence[Any]) -> None:
    if not 1 <= len(inputs) <= MAX_INPUTS:
        raise field_error(name, f"must have from 1 to {MAX_INPUTS} entries")


def _is_token_ids(value: Any) -> bool:
    return isinstance(value, list) and set(map(type, value)) <= {int}  # a bool is no token id
