"""tpu-mm warmup: starts the engine, which fills the bundle, and answers one request."""

import time
from argparse import Namespace

from tpu_mm.cli.questions import ask, can_ask, run_until_done, sample_question, transcript_question
from tpu_mm.cli.reference import Question
from tpu_mm.config.options import Config
from tpu_mm.engine.bootstrap import on_every_host
from tpu_mm.engine.config import EngineConfig, create_engine_config
from tpu_mm.engine.llm_engine import LLMEngine
from tpu_mm.sampling_params import PoolingParams, SamplingParams

NUM_TOKENS = 8


def run(arguments: Namespace, config: Config) -> int:
    start = time.perf_counter()
    with on_every_host(config):
        engine_config = create_engine_config(config)
        question = _choose_question(engine_config)
        engine = LLMEngine(engine_config)
        start_seconds = time.perf_counter() - start
        outcome = _generate(engine, question) if engine_config.model.generates else _pool(engine, question)
    print(f"{config.model} was ready on {engine_config.target.name} in {start_seconds:.0f} s")
    print(outcome)
    return 0


def _choose_question(engine_config: EngineConfig) -> Question:
    """Asks about a sample of the first modality that the model and the limits allow, if there is one."""
    for modality in engine_config.mm_processor.processors if engine_config.model.generates else ():
        question = sample_question(modality)
        if engine_config.model.is_encoder_decoder:
            return transcript_question(engine_config, question.media[0], timestamps=False)
        if can_ask(engine_config, question, SamplingParams(max_tokens=NUM_TOKENS)):
            return question
    return Question("Hello")


def _generate(engine: LLMEngine, question: Question) -> str:
    (output,) = ask(engine, [question], NUM_TOKENS)
    run_until_done(engine)
    kind = question.media[0].modality if question.media else "text"
    article = "an" if kind in ("image", "audio") else "a"
    return f"it answered {article} {kind} request: {output.outputs[0].text.strip()!r}"


def _pool(engine: LLMEngine, question: Question) -> str:
    request = engine.input_processor.process_inputs(question.text, PoolingParams())
    output = engine.add_pooling_request(request)
    run_until_done(engine)
    size = len(output.outputs.data)
    if engine.engine_config.model.pooler:
        return f"it embedded a text in {size} dimensions"
    return f"it scored a text for {size} labels"
