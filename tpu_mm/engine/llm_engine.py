"""The engine that callers hold: an `EngineCore`, with an `InputProcessor` before it and an `OutputProcessor` behind it.

`LLM` and `AsyncLLM` each drive one.
"""

import itertools
import random

from tpu_mm.engine.config import EngineConfig
from tpu_mm.engine.core import EngineCore
from tpu_mm.engine.input_processor import InputProcessor, ProcessedPoolingRequest, ProcessedRequest
from tpu_mm.engine.output_processor import OutputProcessor
from tpu_mm.engine.right_of_way import RightOfWay
from tpu_mm.outputs import (
    AnyRequestOutput,
    ClassificationOutput,
    ClassificationRequestOutput,
    RequestOutput,
)
from tpu_mm.request import EngineCoreRequest
from tpu_mm.sampling_params import SamplingParams


class LLMEngine:
    """Takes processed requests, and fills in their outputs as it steps."""

    def __init__(self, engine_config: EngineConfig) -> None:
        self.engine_config = engine_config
        self.preprocessor = engine_config.preprocessor  # a bad tokenizer or template is reported before the compile
        self.right_of_way = RightOfWay()
        self.input_processor = InputProcessor(engine_config)
        self.core = EngineCore(engine_config, self.right_of_way)
        self.output_processor = OutputProcessor(engine_config.checkpoint)
        self._request_counter = itertools.count()
        self._seeds = random.Random(engine_config.config.seed)

    @property
    def has_unfinished_requests(self) -> bool:
        return self.core.has_unfinished_requests

    @property
    def num_waiting(self) -> int:
        return len(self.core.scheduler.waiting)

    def add_request(self, processed: ProcessedRequest, streamed: bool = True) -> RequestOutput:
        """Returns the request's output, which grows in place. Unless it is streamed, its text may wait for its end.

        Each of the request's n answers is a request of its own in the core.
        """
        prompt = processed.prompt
        params = processed.params
        output = RequestOutput(
            request_id=str(next(self._request_counter)),
            prompt=prompt.text,
            prompt_token_ids=list(prompt.token_ids),
            outputs=[],
        )
        seed = self._seeds.getrandbits(63) if params.seed is None else params.seed
        for index in range(params.n):
            request = EngineCoreRequest(
                request_id=_child_id(output.request_id, index),
                prompt=prompt,
                params=params,
                seed=seed + index,
                max_tokens=processed.max_tokens,
                eos_token_ids=self.engine_config.checkpoint.eos_token_ids,
            )
            self.core.add_request(request, processed.grammar)
            self.output_processor.add_request(request, parent=output, index=index, streamed=streamed)
        return output

    def add_pooling_request(self, processed: ProcessedPoolingRequest) -> ClassificationRequestOutput:
        """The core runs it as a request for one token."""
        output = ClassificationRequestOutput(
            request_id=str(next(self._request_counter)),
            outputs=ClassificationOutput([]),
            prompt_token_ids=processed.token_ids,
        )
        request = EngineCoreRequest(
            request_id=_child_id(output.request_id, 0),
            prompt=processed.prompt,
            params=SamplingParams(),
            seed=0,
            max_tokens=1,
        )
        self.core.add_request(request)
        self.output_processor.add_pooling_request(request, output, processed.params)
        return output

    def abort_request(self, output: AnyRequestOutput) -> None:
        num_answers = len(output.outputs) if isinstance(output, RequestOutput) else 1
        for index in range(num_answers):
            request_id = _child_id(output.request_id, index)
            self.core.finish_request(request_id)
            self.output_processor.abort_request(request_id)

    def step(self) -> list[AnyRequestOutput]:
        """Runs a step and processes its tokens, for a caller with few requests. Returns the outputs that have grown."""
        self.step_core()
        return self.output_processor.process_outputs()

    def step_core(self) -> None:
        """Runs a step, and leaves its tokens in the output processor's backlog, for another thread to process."""
        stopped = self.output_processor.stopped
        try:
            self.right_of_way.take()
            while stopped:
                self.core.finish_request(stopped.popleft())
            self.output_processor.backlog.append(self.core.step())
        except BaseException:  # Ctrl-C too
            self.output_processor.request_states.clear()
            self.core.reset()
            raise
        finally:
            if not self.has_unfinished_requests:
                self.right_of_way.release()

    def reset_prefix_cache(self) -> None:
        self.core.scheduler.kv_cache_manager.reset_prefix_cache()

    def reset_mm_cache(self) -> None:
        """Drops processed media and their embeddings."""
        self.core.scheduler.encoder_cache_manager.reset()
        self.engine_config.mm_processor.reset_cache()


def _child_id(parent_id: str, index: int) -> str:
    """The id in the core of one of a request's answers."""
    return f"{parent_id}.{index}"
