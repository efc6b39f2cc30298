"""vLLM's offline interface."""

import copy
import numbers
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from typing import Any, Self, TypeVar

from tqdm.auto import tqdm

from tpu_mm.config.sources import load_config
from tpu_mm.engine.bootstrap import join_hosts
from tpu_mm.engine.config import create_engine_config
from tpu_mm.engine.core import LLMEngine
from tpu_mm.engine.input_processor import (
    ProcessedPoolingRequest,
    ProcessedRequest,
    model_defaults,
    process_inputs,
    process_pooling_inputs,
)
from tpu_mm.engine.right_of_way import quick_switches
from tpu_mm.errors import RequestError
from tpu_mm.inputs.chat import Chat
from tpu_mm.outputs import AnyRequestOutput, ClassificationRequestOutput, RequestOutput
from tpu_mm.sampling_params import PoolingParams, SamplingParams


class ProgressBar:
    def __init__(self, prompts: int, use_tqdm: Any) -> None:
        make = use_tqdm if callable(use_tqdm) else tqdm
        self._bar = make(total=prompts, desc="Prompts", unit="prompt", miniters=0) if use_tqdm else None
        self._start = time.perf_counter()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def update(self, grown: list[AnyRequestOutput], tokens: int) -> None:
        """`tokens` counts from the call's start."""
        if self._bar is not None and grown:
            rate = tokens / (time.perf_counter() - self._start)
            self._bar.set_postfix_str(f"output: {rate:.1f} tokens/s", refresh=False)
            self._bar.update(sum(output.finished for output in grown))


Params = SamplingParams | Sequence[SamplingParams] | None
Pairs = Sequence[tuple[Any, Any]]  # each prompt, with its params
A = TypeVar("A", ProcessedRequest, ProcessedPoolingRequest)
T = TypeVar("T", bound=AnyRequestOutput)

WRITE_SECONDS = 0.02  # between two turns of the writer, which only the bar and stop strings wait for
HELD_MEDIA_BYTES = 2**31  # processed media that a call keeps ahead of need; the rest is processed again in its turn


class LLM:
    """A model that is ready to answer. It takes every engine option by keyword, and `config`, a file of them.

    On any host but host 0 the constructor never returns: it serves host 0, and then exits the process.
    """

    def __init__(self, model: str | None = None, **options: Any) -> None:
        config = load_config({"model": model, **options})
        join_hosts(config)
        self._engine = LLMEngine(create_engine_config(config))
        self._lock = threading.Lock()

    def generate(
        self, prompts: Any, sampling_params: Params = None, *, use_tqdm: bool | Callable[..., Any] = True, **others: Any
    ) -> list[RequestOutput]:
        """Answer a prompt or a list of them, in order. A bad one is refused before any runs."""
        _refuse(others)
        return self._answer(_listed(prompts), sampling_params, use_tqdm)

    def classify(
        self,
        prompts: Any,
        *,
        use_tqdm: bool | Callable[..., Any] = True,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        **others: Any,
    ) -> list[ClassificationRequestOutput]:
        """Each label's probability for a prompt or a list of them, from a ForSequenceClassification model."""
        _refuse(others)
        given = _paired(_listed(prompts), pooling_params or PoolingParams(), "pooling_params")
        return self._run(given, process_pooling_inputs, self._engine.add_pooling_request, use_tqdm)

    def chat(
        self,
        messages: Sequence[Any],
        sampling_params: Params = None,
        use_tqdm: bool | Callable[..., Any] = True,
        *,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        **others: Any,
    ) -> list[RequestOutput]:
        """Answer a conversation of OpenAI-style messages, or a list of conversations."""
        _refuse(others)
        if not isinstance(chat_template_kwargs, Mapping | None):
            raise RequestError("chat_template_kwargs must be a dict")
        several = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        variables = {**({"tools": tools} if tools else {}), **(chat_template_kwargs or {})}
        chats = [
            Chat(
                each,
                chat_template,
                add_generation_prompt,
                continue_final_message,
                variables,
                mm_processor_kwargs,
                chat_template_content_format,
            )
            for each in (messages if several else [messages])
        ]
        return self._answer(chats, sampling_params, use_tqdm)

    def get_tokenizer(self) -> Any:
        """The caller's own copy. A tokenizer keeps settings such as truncation between calls."""
        return self._callers_tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """What a call without sampling_params uses: our defaults, under the model's generation_config.json."""
        try:
            return SamplingParams(**model_defaults(self._engine.engine_config))
        except RequestError as error:
            raise RequestError(f"in the model's generation_config.json, {error}; pass sampling_params") from error

    def reset_prefix_cache(self) -> bool:
        with self._lock:
            self._engine.reset_prefix_cache()
        return True

    def reset_mm_cache(self) -> None:
        with self._lock:
            self._engine.reset_mm_cache()

    @cached_property
    def _callers_tokenizer(self) -> Any:
        return copy.deepcopy(self._engine.engine_config.checkpoint.tokenizer)

    def _answer(self, prompts: Sequence[Any], params: Params, use_tqdm: Any) -> list[RequestOutput]:
        params = self.get_default_sampling_params() if params is None else params
        add = partial(self._engine.add_request, streamed=False)
        return self._run(_paired(prompts, params, "sampling_params"), process_inputs, add, use_tqdm)

    def _run(self, prompts: Pairs, check: Callable[..., A], add: Callable[[A], T], use_tqdm: Any) -> list[T]:
        engine = self._engine
        outputs: list[T] = []
        with self._lock:
            queue = self._admit_all(prompts, check, bool(use_tqdm))
            before, progress = engine.output_processor.tokens, ProgressBar(len(prompts), use_tqdm)

            def write() -> None:
                progress.update(
                    engine.output_processor.write(engine.right_of_way.give), engine.output_processor.tokens - before
                )

            try:
                with progress, quick_switches(), ThreadPoolExecutor(1) as thread:
                    writing, due = thread.submit(write), 0.0
                    while len(outputs) < len(prompts) or engine.has_unfinished_requests:
                        while (
                            len(outputs) < len(prompts)
                            and engine.num_waiting < engine.engine_config.limits.max_num_seqs
                        ):
                            outputs.append(add(next(queue)))
                        engine.advance()
                        if time.monotonic() > due and writing.done():
                            writing.result()
                            writing, due = thread.submit(write), time.monotonic() + WRITE_SECONDS
                    writing.result()
                    write()
            finally:
                for output in outputs:
                    engine.abort_request(output)
        return outputs

    def _admit_all(self, prompts: Pairs, check: Callable[..., A], show: bool) -> Iterator[A]:
        """Check every request now, and hand them out one by one."""

        def admit_one(index: int) -> A:
            try:
                return check(self._engine.engine_config, *prompts[index])
            except RequestError as error:
                if len(prompts) == 1:
                    raise
                raise RequestError(f"prompt {index + 1} of {len(prompts)}: {error}") from error

        held: deque[A | None] = deque()
        held_bytes = 0
        for index in tqdm(range(len(prompts)), "Checking", unit="prompt", delay=2, leave=False, disable=not show):
            admitted = admit_one(index)
            held_bytes += sum(placeholder.item.nbytes for placeholder in admitted.prompt.placeholders)
            held.append(admitted if held_bytes <= HELD_MEDIA_BYTES else None)
        return (held.popleft() or admit_one(index) for index in range(len(prompts)))


def _listed(prompts: Any) -> list[Any]:
    several = isinstance(prompts, list | tuple) and not (prompts and isinstance(prompts[0], numbers.Integral))
    return [{"prompt_token_ids": p} if isinstance(p, list) else p for p in (prompts if several else [prompts])]


def _paired(prompts: Sequence[Any], params: Any, name: str) -> Pairs:
    each = params if isinstance(params, Sequence) else [params] * len(prompts)
    if len(each) != len(prompts):
        raise RequestError(f"there are {len(prompts)} prompts and {len(each)} {name}")
    return list(zip(prompts, each))


def _refuse(arguments: Mapping[str, Any]) -> None:
    """vLLM's other arguments, such as lora_request, may be passed as None."""
    for name in [name for name, value in arguments.items() if value is not None]:
        raise RequestError(f"the argument {name} is unknown or not supported")
