"""tpu-mm warmup"""

import time
from argparse import Namespace
from contextlib import suppress

from tpu_mm.cli.files import sample_of
from tpu_mm.cli.reference import ASKS, Question, as_prompt, ask
from tpu_mm.config.options import Config
from tpu_mm.engine.bootstrap import on_every_host
from tpu_mm.engine.config import EngineConfig, create_engine_config
from tpu_mm.engine.core import LLMEngine
from tpu_mm.engine.input_processor import process_inputs, process_pooling_inputs
from tpu_mm.errors import RequestError
from tpu_mm.outputs import AnyRequestOutput, RequestOutput
from tpu_mm.sampling_params import PoolingParams, SamplingParams

TOKENS = 8


def run(arguments: Namespace, config: Config) -> int:
    start = time.perf_counter()
    with on_every_host(config):
        engine_config = create_engine_config(config)
        question = _question(engine_config)
        engine = LLMEngine(engine_config)
        ready = time.perf_counter()
        output: AnyRequestOutput
        if engine_config.model.num_labels:
            output = engine.add_pooling_request(process_pooling_inputs(engine_config, question[0], PoolingParams()))
        else:
            (output,) = ask(engine, [question], TOKENS)
        while engine.has_unfinished_requests:
            engine.step()
    print(f"{config.model} was ready on {engine_config.target.name} in {ready - start:.0f} s")
    if isinstance(output, RequestOutput):
        kind, text = question[1][0][0] if question[1] else "text", output.outputs[0].text.strip()
        print(f"it answered {'an' if kind[0] in 'ai' else 'a'} {kind} request: {text!r}")
    else:
        print(f"it scored a text for {output.outputs.num_classes} labels")
    return 0


def _question(engine_config: EngineConfig) -> Question:
    """With a sample of the first modality that the model and the limits allow."""
    for modality in engine_config.mm_processor.processors:
        question = ASKS[modality], [(modality, sample_of(modality))]
        with suppress(RequestError):
            process_inputs(engine_config, as_prompt(engine_config, question), SamplingParams(max_tokens=TOKENS))
            return question
    return "Hello", []
