"""tpu-mm warmup"""

import time
from argparse import Namespace
from contextlib import suppress

from tpu_mm.cli.files import sample_of
from tpu_mm.cli.peers import ASKS, as_prompt, ask
from tpu_mm.cli.reference import Question
from tpu_mm.config.options import Config
from tpu_mm.engine.admission import admit, admit_to_classify
from tpu_mm.engine.engine import Engine
from tpu_mm.engine.setup import Setup, set_up
from tpu_mm.engine.together import on_every_host
from tpu_mm.errors import RequestError
from tpu_mm.records.outputs import Output, RequestOutput
from tpu_mm.records.pooling_params import PoolingParams
from tpu_mm.records.sampling_params import SamplingParams

TOKENS = 8


def run(arguments: Namespace, config: Config) -> int:
    start = time.perf_counter()
    with on_every_host(config):
        setup = set_up(config)
        question = _question(setup)
        engine = Engine(setup)
        ready = time.perf_counter()
        output: Output
        if setup.model.labels:
            output = engine.add_to_classify(admit_to_classify(setup, question[0], PoolingParams()))
        else:
            (output,) = ask(engine, [question], TOKENS)
        while engine.busy:
            engine.step()
    print(f"{config.model} was ready on {setup.target.name} in {ready - start:.0f} s")
    if isinstance(output, RequestOutput):
        kind, text = question[1][0][0] if question[1] else "text", output.outputs[0].text.strip()
        print(f"it answered {'an' if kind[0] in 'ai' else 'a'} {kind} request: {text!r}")
    else:
        print(f"it scored a text for {output.outputs.num_classes} labels")
    return 0


def _question(setup: Setup) -> Question:
    """With a sample of the first modality that the model and the limits allow."""
    for modality in setup.media.makers:
        question = ASKS[modality], [(modality, sample_of(modality))]
        with suppress(RequestError):
            admit(setup, as_prompt(setup, question), SamplingParams(max_tokens=TOKENS))
            return question
    return "Hello", []
