"""vLLM's offline interface."""

import copy
import numbers
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from typing import Any, NamedTuple, Self, TypeVar

from tqdm.auto import tqdm

from tpu_mm.config.sources import load_config
from tpu_mm.engine.bootstrap import join_hosts
from tpu_mm.engine.config import create_engine_config
from tpu_mm.engine.input_processor import (
    ProcessedPoolingRequest,
    ProcessedRequest,
    model_defaults,
    naming_prompt,
    processed_media_bytes,
)
from tpu_mm.engine.llm_engine import LLMEngine
from tpu_mm.engine.right_of_way import quick_switches
from tpu_mm.errors import RequestError
from tpu_mm.inputs.chat import Chat
from tpu_mm.outputs import AnyRequestOutput, ClassificationRequestOutput, RequestOutput
from tpu_mm.sampling_params import PoolingParams, SamplingParams

Params = SamplingParams | Sequence[SamplingParams] | None
UseTqdm = bool | Callable[..., Any]
Processed = TypeVar("Processed", ProcessedRequest, ProcessedPoolingRequest)
Output = TypeVar("Output", bound=AnyRequestOutput)

OUTPUT_INTERVAL_SECONDS = 0.02  # between two turns of the output processor. Only the bar and stop strings wait for it
HELD_MEDIA_BYTES = 2**31  # processed media that a call keeps ahead of need; the rest is processed again in its turn


class RawRequest(NamedTuple):
    """A prompt and its options, as the caller gave them."""

    prompt: Any
    params: Any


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
        self, prompts: Any, sampling_params: Params = None, *, use_tqdm: UseTqdm = True, **others: Any
    ) -> list[RequestOutput]:
        """Answer a prompt or a list of them, in order. A bad one is refused before any runs."""
        _refuse_arguments(others)
        return self._generate(_as_list(prompts), sampling_params, use_tqdm)

    def classify(
        self,
        prompts: Any,
        *,
        use_tqdm: UseTqdm = True,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        **others: Any,
    ) -> list[ClassificationRequestOutput]:
        """Each label's probability for a prompt or a list of them, from a ForSequenceClassification model."""
        _refuse_arguments(others)
        return self._run(
            _pair_up(_as_list(prompts), pooling_params or PoolingParams(), "pooling_params"),
            process=self._engine.input_processor.process_pooling_inputs,
            add_request=self._engine.add_pooling_request,
            use_tqdm=use_tqdm,
        )

    def chat(
        self,
        messages: Sequence[Any],
        sampling_params: Params = None,
        use_tqdm: UseTqdm = True,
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
        _refuse_arguments(others)
        if not isinstance(chat_template_kwargs, Mapping | None):
            raise RequestError("chat_template_kwargs must be a dict")
        is_batch = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        conversations = messages if is_batch else [messages]
        template_kwargs: dict[str, Any] = {"tools": tools} if tools else {}
        template_kwargs.update(chat_template_kwargs or {})
        chats = [
            Chat(
                conversation,
                template=chat_template,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                template_kwargs=template_kwargs,
                mm_processor_kwargs=mm_processor_kwargs,
                content_format=chat_template_content_format,
            )
            for conversation in conversations
        ]
        return self._generate(chats, sampling_params, use_tqdm)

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

    def _generate(self, prompts: Sequence[Any], params: Params, use_tqdm: UseTqdm) -> list[RequestOutput]:
        if params is None:
            params = self.get_default_sampling_params()
        return self._run(
            _pair_up(prompts, params, "sampling_params"),
            process=self._engine.input_processor.process_inputs,
            add_request=partial(self._engine.add_request, streamed=False),
            use_tqdm=use_tqdm,
        )

    def _run(
        self,
        requests: Sequence[RawRequest],
        *,
        process: Callable[[Any, Any], Processed],
        add_request: Callable[[Processed], Output],
        use_tqdm: UseTqdm,
    ) -> list[Output]:
        """Checks every request, then steps the engine on this thread until all have finished."""
        engine = self._engine
        max_waiting = engine.engine_config.limits.max_num_seqs
        outputs: list[Output] = []
        with self._lock:
            processed = _process_all(requests, process, show_progress=bool(use_tqdm))
            try:
                with quick_switches(), OutputThread(engine, len(requests), use_tqdm) as output_thread:
                    while len(outputs) < len(requests) or engine.has_unfinished_requests:
                        while len(outputs) < len(requests) and engine.num_waiting < max_waiting:
                            outputs.append(add_request(next(processed)))
                        engine.step_core()
                        output_thread.start_turn_if_due()
                    output_thread.finish()
            finally:
                for output in outputs:
                    engine.abort_request(output)
        return outputs


class OutputThread:
    """Runs the engine's output processor beside the steps of one call, and shows the call's progress."""

    def __init__(self, engine: LLMEngine, num_prompts: int, use_tqdm: UseTqdm) -> None:
        self._engine = engine
        self._bar = None
        if use_tqdm:
            make_bar = use_tqdm if callable(use_tqdm) else tqdm
            self._bar = make_bar(total=num_prompts, desc="Prompts", unit="prompt", miniters=0)
        self._start_time = time.perf_counter()
        self._num_earlier_tokens = engine.output_processor.num_generated_tokens
        self._thread = ThreadPoolExecutor(1)
        self._turn = self._thread.submit(self._process_outputs)
        self._next_turn_time = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._thread.shutdown()
        if self._bar is not None:
            self._bar.close()

    def start_turn_if_due(self) -> None:
        if time.monotonic() > self._next_turn_time and self._turn.done():
            self._turn.result()  # raises the last turn's error, if it had one
            self._turn = self._thread.submit(self._process_outputs)
            self._next_turn_time = time.monotonic() + OUTPUT_INTERVAL_SECONDS

    def finish(self) -> None:
        """Processes what the last steps have left."""
        self._turn.result()
        self._process_outputs()

    def _process_outputs(self) -> None:
        output_processor = self._engine.output_processor
        grown = output_processor.process_outputs(self._engine.right_of_way.give)
        if self._bar is not None and grown:
            num_tokens = output_processor.num_generated_tokens - self._num_earlier_tokens
            rate = num_tokens / (time.perf_counter() - self._start_time)
            self._bar.set_postfix_str(f"output: {rate:.1f} tokens/s", refresh=False)
            self._bar.update(sum(output.finished for output in grown))


def _process_all(
    requests: Sequence[RawRequest], process: Callable[[Any, Any], Processed], show_progress: bool
) -> Iterator[Processed]:
    """Checks every request now, and returns an iterator that hands them out one by one."""

    def process_one(index: int) -> Processed:
        with naming_prompt(index, len(requests)):
            return process(requests[index].prompt, requests[index].params)

    held: deque[Processed | None] = deque()  # None for a request that is processed again in its turn
    media_bytes = 0
    for index in tqdm(range(len(requests)), "Checking", unit="prompt", delay=2, leave=False, disable=not show_progress):
        processed = process_one(index)
        media_bytes += processed_media_bytes(processed.prompt)
        held.append(processed if media_bytes <= HELD_MEDIA_BYTES else None)

    def hand_out() -> Iterator[Processed]:
        for index in range(len(requests)):
            processed = held.popleft()
            yield process_one(index) if processed is None else processed

    return hand_out()


def _as_list(prompts: Any) -> list[Any]:
    """A list of integers is one prompt's token ids."""
    is_sequence = isinstance(prompts, list | tuple)
    is_token_ids = is_sequence and prompts and isinstance(prompts[0], numbers.Integral)
    if is_token_ids or not is_sequence:
        prompts = [prompts]
    return [{"prompt_token_ids": prompt} if isinstance(prompt, list) else prompt for prompt in prompts]


def _pair_up(prompts: Sequence[Any], params: Any, params_name: str) -> list[RawRequest]:
    """`params` holds for every prompt, or is a sequence with an entry for each."""
    if not isinstance(params, Sequence):
        params = [params] * len(prompts)
    if len(params) != len(prompts):
        raise RequestError(f"there are {len(prompts)} prompts and {len(params)} {params_name}")
    return [RawRequest(prompt, own_params) for prompt, own_params in zip(prompts, params)]


def _refuse_arguments(arguments: Mapping[str, Any]) -> None:
    """vLLM's other arguments, such as lora_request, may be passed as None."""
    for name, value in arguments.items():
        if value is not None:
            raise RequestError(f"the argument {name} is unknown or not supported")
