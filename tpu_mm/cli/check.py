"""tpu-mm check"""

import json
from argparse import Namespace
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from tpu_mm.cli.files import load_files, sample_of, sample_photos
from tpu_mm.cli.peers import ASKS, as_prompt, ask, reference_for, require_reference
from tpu_mm.cli.reference import Question, Reference
from tpu_mm.cli.table import print_table
from tpu_mm.config.options import Config
from tpu_mm.engine.admission import admit
from tpu_mm.engine.engine import Engine
from tpu_mm.engine.setup import Setup, set_up
from tpu_mm.engine.together import on_every_host
from tpu_mm.errors import OptionError, RequestError
from tpu_mm.records.outputs import Logprob, RequestOutput
from tpu_mm.records.sampling_params import MAX_LOGPROBS, SamplingParams

TOP = 5  # tokens compared at each place
# On the largest and the mean difference in logprob. Those of the formats in use add up.
BOUNDS = {"float32": (1e-3, 1e-3), "bfloat16": (1.0, 0.15), "int8": (2.0, 0.25), "fp8": (2.0, 0.25)}


@dataclass(frozen=True)
class Comparison:
    case: str
    same_prompt: bool  # token for token
    same_top_token: float  # share of places
    largest_difference: float
    mean_difference: float
    kl: float  # the mean over the places, in nats

    def within(self, largest: float, mean: float) -> bool:
        return self.same_prompt and self.largest_difference <= largest and self.mean_difference <= mean


def compare(case: str, output: RequestOutput, reference: Reference, question: Question) -> Comparison:
    """transformers is made to follow our answer, so that one near tie does not spoil every later place."""
    answer, inputs = output.outputs[0], reference.inputs([question])
    theirs = reference.logprobs(inputs, answer.token_ids).numpy()
    places = list(zip(theirs, answer.logprobs or []))
    differences = [abs(x.logprob - row[token]) for row, top in places for token, x in top.items() if x.rank <= TOP]
    kl = float(np.mean([divergence(row, top) for row, top in places]))
    same_prompt = inputs["input_ids"][0].tolist() == output.prompt_token_ids
    agreement = float(np.mean(theirs.argmax(-1) == answer.token_ids))
    return Comparison(case, same_prompt, agreement, float(np.max(differences)), float(np.mean(differences)), kl)


def divergence(theirs: np.ndarray, ours: dict[int, Logprob]) -> float:
    """KL(theirs || ours). The tokens that we do not report count as one, which can only lower it."""
    known = np.exp(np.array([theirs[list(ours)], [each.logprob for each in ours.values()]], np.float64))
    p, q = np.maximum(np.hstack([known, 1 - known.sum(1, keepdims=True)]), 1e-7)  # float32 cannot tell a smaller rest
    return float((p * np.log(p / q) - p + q).sum())


def run(arguments: Namespace, config: Config) -> int:
    with on_every_host(config):
        return _check(arguments, config)


def _check(arguments: Namespace, config: Config) -> int:
    given = load_files(arguments.media, config)
    setup = set_up(config)
    require_reference(setup.checkpoint)
    cases = _cases(setup, given)
    if not cases:
        raise OptionError("transformers runs this model only with an image, and --limit-mm-per-prompt allows none")
    for question in cases.values():  # refuse a bad one before the compile
        admit(setup, as_prompt(setup, question), SamplingParams(max_tokens=arguments.max_tokens))
    engine = Engine(setup)
    outputs = ask(engine, list(cases.values()), arguments.max_tokens, MAX_LOGPROBS)
    while engine.busy:
        engine.step()

    reference, dtype = reference_for(setup), setup.shapes.dtype
    results = [compare(case, output, reference, cases[case]) for case, output in zip(cases, outputs)]
    formats = [dtype, *["int8"] * setup.layout.int8, *["fp8"] * setup.shapes.fp8]
    largest, mean = (round(sum(column), 3) for column in zip(*map(BOUNDS.__getitem__, formats)))
    passed = all(result.within(largest, mean) for result in results)
    if arguments.json:
        bounds = {"largest_difference": largest, "mean_difference": mean}
        summary: dict[str, Any] = {"model": config.model, "target": setup.target.name, "dtype": dtype, "bounds": bounds}
        summary |= {"quantization": config.quantization, "kv_cache_dtype": config.kv_cache_dtype}
        print(json.dumps(summary | {"cases": list(map(asdict, results)), "passed": passed}, indent=2))
    else:
        print_table([_row(result) for result in results])
        verdict = "passed" if passed else "FAILED"
        used = " with ".join(filter(None, [dtype, " and ".join(formats[1:])]))
        print(f"{verdict}: in {used}, a logprob may differ from transformers' by {largest}, and by {mean} on average")
    return 0 if passed else 1


def _cases(setup: Setup, given: list[tuple[str, Any]]) -> dict[str, Question]:
    text: Question = "Explain in a few sentences why the sky is blue.", []
    cases = {"text": text} if setup.checkpoint.reader.takes_text_alone else {}
    if given:
        return cases | {f"{each[0]} {n}": (ASKS[each[0]], [each]) for n, each in enumerate(given, 1)}
    for modality in setup.media.makers:
        cases["one image" if modality == "image" else modality] = ASKS[modality], [(modality, sample_of(modality))]
        if modality == "image":
            two = "How do these pictures differ?", [(modality, photo) for photo in sample_photos()[:2]]
            with suppress(RequestError):  # the limits may not allow it
                admit(setup, as_prompt(setup, two), SamplingParams(min_tokens=16))
                cases["two images"] = two
    return cases


def _row(result: Comparison) -> dict[str, object]:
    return {
        "case": result.case,
        "same prompt": "yes" if result.same_prompt else "NO",
        "same top token": f"{result.same_top_token:.0%}",
        "largest difference": f"{result.largest_difference:.1e}",
        "mean difference": f"{result.mean_difference:.1e}",
        "KL": f"{result.kl:.1e}",
    }
