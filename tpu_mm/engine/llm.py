"""vLLM's offline interface."""

import copy
import numbers
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any

from tpu_mm.config.sources import load_config
from tpu_mm.engine.bootstrap import join_hosts
from tpu_mm.engine.config import create_engine_config
from tpu_mm.engine.engine_thread import EngineThread, refuse_forked_child
from tpu_mm.engine.input_processor import model_defaults, refuse_arguments
from tpu_mm.engine.llm_engine import LLMEngine
from tpu_mm.engine.offline_run import RawRequest, UseTqdm, run_classification, run_generation
from tpu_mm.errors import OptionError, RequestError
from tpu_mm.inputs.chat import Chat
from tpu_mm.outputs import ClassificationRequestOutput, RequestOutput
from tpu_mm.sampling_params import PoolingParams, SamplingParams

Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """A model that is ready to answer. It takes every engine option by keyword, and `config`, a file of them.

    On any host but host 0 the constructor never returns: it serves host 0, and then exits the process.
    """

    def __init__(self, model: str | None = None, **options: Any) -> None:
        refuse_forked_child()
        config = load_config({"model": model, **options})
        if config.data_parallel_size > 1:
            raise OptionError("LLM runs one engine, and takes no data_parallel_size; use AsyncLLM or tpu-mm serve")
        join_hosts(config)
        self._engine = LLMEngine(create_engine_config(config))
        self._thread = EngineThread()

    def generate(
        self, prompts: Any, sampling_params: Params = None, *, use_tqdm: UseTqdm = True, **others: Any
    ) -> list[RequestOutput]:
        """Answer a prompt or a list of them, in order. A bad one is refused before any runs."""
        refuse_arguments(others)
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
        refuse_arguments(others)
        requests = _pair_up(_as_list(prompts), pooling_params or PoolingParams(), "pooling_params")
        return self._thread.run(partial(run_classification, self._engine, requests, use_tqdm))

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
        refuse_arguments(others)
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
        self._thread.run(lambda call: self._engine.reset_prefix_cache())
        return True

    def reset_mm_cache(self) -> None:
        self._thread.run(lambda call: self._engine.reset_mm_cache())

    @cached_property
    def _callers_tokenizer(self) -> Any:
        return copy.deepcopy(self._engine.engine_config.checkpoint.tokenizer)

    def _generate(self, prompts: Sequence[Any], params: Params, use_tqdm: UseTqdm) -> list[RequestOutput]:
        if params is None:
            params = self.get_default_sampling_params()
        requests = _pair_up(prompts, params, "sampling_params")
        return self._thread.run(partial(run_generation, self._engine, requests, use_tqdm))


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
