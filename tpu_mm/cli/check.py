"""tpu-mm check"""

import json
from argparse import Namespace
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from tpu_mm.cli.files import load_files, sample_of, sample_photos
from tpu_mm.cli.reference import ASKS, Question, Reference, as_prompt, reference_for, require_reference
from tpu_mm.cli.table import print_table
from tpu_mm.config.options import Config
from tpu_mm.engine.bootstrap import on_every_host
from tpu_mm.engine.config import EngineConfig, create_engine_config
from tpu_mm.engine.core import LLMEngine
from tpu_mm.engine.input_processor import process_inputs
from tpu_mm.errors import OptionError, RequestError
from tpu_mm.inputs.chat import Chat
from tpu_mm.inputs.prompt_budget import PromptBudget, largest_image
from tpu_mm.outputs import Logprob, RequestOutput
from tpu_mm.sampling_params import MAX_LOGPROBS, SamplingParams

TOP = 5  # tokens compared at each place
YARDSTICK_TOKENS = 16  # transformers' own error is measured on at least so many, since one place may be lucky
PLACEHOLDER_TOKENS = 8  # more than any template puts around an image


class Difference(NamedTuple):
    """In logprob, from transformers in float32."""

    largest: float
    mean: float

    @classmethod
    def of(cls, differences: np.ndarray) -> "Difference":
        return cls(float(np.max(differences)), float(np.mean(differences)))


FLOAT32 = Difference(largest=1e-3, mean=1e-3)
ROUNDED = Difference(largest=2.0, mean=0.25)  # what int8 weights add, and so does an fp8 cache
# Times transformers' own error in bfloat16. Two correct programs round in different places, and the largest of many
# errors varies more between them than their mean does.
BFLOAT16_FACTORS = Difference(largest=4, mean=2.5)


class Answer(NamedTuple):
    """Ours, to one case."""

    output: RequestOutput
    inputs: Any  # the same prompt, for transformers

    @property
    def token_ids(self) -> list[int]:
        return list(self.output.outputs[0].token_ids)

    @property
    def logprobs(self) -> list[dict[int, Logprob]]:
        return self.output.outputs[0].logprobs or []

    @property
    def likeliest(self) -> np.ndarray:
        """[places, TOP] token ids."""
        return np.array([sorted(top, key=lambda token: -top[token].logprob)[:TOP] for top in self.logprobs])

    def followed_by(self, reference: Reference) -> np.ndarray:
        """[places, vocab]. transformers follows our answer, so that one near tie does not spoil every later place."""
        return reference.logprobs(self.inputs, self.token_ids).numpy()


@dataclass(frozen=True)
class Comparison:
    case: str
    same_prompt: bool  # token for token
    same_top_token: float  # share of places
    largest_difference: float
    mean_difference: float
    kl: float  # the mean over the places, in nats
    bound: Difference
    transformers_bfloat16: Difference | None  # its own error, if the engine is in bfloat16

    @property
    def passed(self) -> bool:
        close = self.largest_difference <= self.bound.largest and self.mean_difference <= self.bound.mean
        return self.same_prompt and close


def compare(
    case: str, answer: Answer, exact: np.ndarray, narrow: np.ndarray | None, places: int, roundings: int
) -> Comparison:
    """Over the first `places` of the answer. `exact` and `narrow` are transformers' in float32 and in bfloat16."""
    likeliest = answer.likeliest
    ours = np.array([[top[token].logprob for token in tokens] for top, tokens in zip(answer.logprobs, likeliest)])
    expected = np.take_along_axis(exact, likeliest, axis=1)
    difference = Difference.of(abs(ours - expected)[:places])
    own_error = None
    if narrow is not None:
        errors = abs(np.take_along_axis(narrow, likeliest, axis=1) - expected)
        own_error = _highest([Difference.of(errors[:places]), Difference.of(errors)])
    return Comparison(
        case=case,
        same_prompt=answer.inputs["input_ids"][0].tolist() == answer.output.prompt_token_ids,
        same_top_token=float(np.mean((exact.argmax(-1) == answer.token_ids)[:places])),
        largest_difference=difference.largest,
        mean_difference=difference.mean,
        kl=float(np.mean([divergence(row, top) for row, top in zip(exact[:places], answer.logprobs)])),
        bound=_bound(own_error, roundings),
        transformers_bfloat16=own_error,
    )


def _bound(own_error: Difference | None, roundings: int) -> Difference:
    """The allowances of the formats in use add up."""
    bound = np.array(FLOAT32) + roundings * np.array(ROUNDED)
    if own_error:
        bound += np.multiply(BFLOAT16_FACTORS, own_error)
    return Difference(*bound.round(6).tolist())


def _highest(differences: Sequence[Difference]) -> Difference:
    return Difference(*np.max(differences, axis=0).tolist())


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
    engine_config = create_engine_config(config)
    require_reference(engine_config.checkpoint)
    cases = _cases(engine_config, given)
    if not cases:
        raise OptionError("transformers runs this model only with an image, and --limit-mm-per-prompt allows none")
    bfloat16 = engine_config.shapes.dtype == "bfloat16"
    asked = SamplingParams(temperature=0, max_tokens=arguments.max_tokens, ignore_eos=True, logprobs=MAX_LOGPROBS)
    params = replace(asked, max_tokens=max(arguments.max_tokens, YARDSTICK_TOKENS)) if bfloat16 else asked
    sizes = [_sizes(engine_config, question) for question in cases.values()]
    # A bad case is refused before the compile.
    admitted = [
        process_inputs(engine_config, _prompt(engine_config, question, size), params)
        for question, size in zip(cases.values(), sizes)
    ]
    engine = LLMEngine(engine_config)
    outputs = [engine.add_request(each, streamed=False) for each in admitted]
    while engine.has_unfinished_requests:
        engine.step()

    reference = reference_for(engine_config)
    inputs = [reference.inputs([question], size) for question, size in zip(cases.values(), sizes)]
    answers = list(map(Answer, outputs, inputs))
    exact = [answer.followed_by(reference) for answer in answers]
    if bfloat16:
        reference.load(torch.bfloat16)
    roundings = ["int8"] * engine_config.layout.int8 + ["fp8"] * engine_config.shapes.fp8
    results = []
    for case, answer, expected in zip(cases, answers, exact):
        narrow = answer.followed_by(reference) if bfloat16 else None
        results.append(compare(case, answer, expected, narrow, arguments.max_tokens, len(roundings)))

    if arguments.json:
        print(json.dumps(_report(engine_config, results), indent=2))
    else:
        print_table([_row(result) for result in results])
        print(_verdict(engine_config.shapes.dtype, roundings, results))
    return 0 if all(result.passed for result in results) else 1


def _sizes(engine_config: EngineConfig, asked: Question) -> dict[str, Any] | None:
    """Processor options for images that the context cannot hold, so that transformers scales them as we do."""
    text, media = asked
    images = [source for modality, source in media if modality == "image"]
    makers, given = engine_config.mm_processor.processors, engine_config.mm_processor.engine_options
    if not images or "image" not in makers or not largest_image(makers["image"], given["image"]):
        return None
    token_ids = engine_config.preprocessor.tokenize(as_prompt(engine_config, (text, []))) + [
        -1
    ] * PLACEHOLDER_TOKENS * len(images)
    bounded = PromptBudget(makers, {"image": images}, given, token_ids).bounded("image", [given["image"]] * len(images))
    scaled = next((each for each in bounded if each != given["image"]), None)
    return {"images_kwargs": {"size": makers["image"].options(scaled)["size"]}} if scaled else None


def _prompt(engine_config: EngineConfig, asked: Question, sizes: dict[str, Any] | None) -> Chat | str:
    prompt = as_prompt(engine_config, asked)
    return replace(prompt, mm_processor_kwargs=sizes) if isinstance(prompt, Chat) else prompt


def _cases(engine_config: EngineConfig, given: list[tuple[str, Any]]) -> dict[str, Question]:
    text: Question = "Explain in a few sentences why the sky is blue.", []
    cases = {"text": text} if engine_config.checkpoint.hf_adapter.takes_text_alone else {}
    if given:
        return cases | {f"{each[0]} {n}": (ASKS[each[0]], [each]) for n, each in enumerate(given, 1)}
    for modality in engine_config.mm_processor.processors:
        cases["one image" if modality == "image" else modality] = ASKS[modality], [(modality, sample_of(modality))]
        if modality == "image":
            two = "How do these pictures differ?", [(modality, photo) for photo in sample_photos()[:2]]
            with suppress(RequestError):  # the limits may not allow it
                process_inputs(engine_config, as_prompt(engine_config, two), SamplingParams(min_tokens=16))
                cases["two images"] = two
    return cases


def _report(engine_config: EngineConfig, results: Sequence[Comparison]) -> dict[str, Any]:
    def named(difference: Difference | None) -> dict[str, float] | None:
        return {"largest_difference": difference.largest, "mean_difference": difference.mean} if difference else None

    return {
        "model": engine_config.config.model,
        "target": engine_config.target.name,
        "dtype": engine_config.shapes.dtype,
        "bounds": named(_highest([result.bound for result in results])),
        "quantization": engine_config.config.quantization,
        "kv_cache_dtype": engine_config.config.kv_cache_dtype,
        "cases": [
            asdict(each) | {"bound": named(each.bound), "transformers_bfloat16": named(each.transformers_bfloat16)}
            for each in results
        ],
        "passed": all(result.passed for result in results),
    }


def _verdict(dtype: str, roundings: Sequence[str], results: Sequence[Comparison]) -> str:
    verdict = "passed" if all(result.passed for result in results) else "FAILED"
    used = f"{dtype} with {' and '.join(roundings)}" if roundings else dtype
    fixed = _bound(None, len(roundings))
    if dtype == "float32":
        allowed = f"{fixed.largest}, and by {fixed.mean} on average"
    else:
        allowed = (
            f"{BFLOAT16_FACTORS.largest} times its own largest error in bfloat16 plus {fixed.largest}, "
            f"and on average by {BFLOAT16_FACTORS.mean} times its mean error plus {fixed.mean}"
        )
    return f"{verdict}: in {used}, a logprob may differ from transformers' by {allowed}"


def _row(result: Comparison) -> dict[str, object]:
    row: dict[str, object] = {
        "case": result.case,
        "same prompt": "yes" if result.same_prompt else "NO",
        "same top token": f"{result.same_top_token:.0%}",
        "largest difference": f"{result.largest_difference:.1e}",
        "mean difference": f"{result.mean_difference:.1e}",
        "KL": f"{result.kl:.1e}",
    }
    if own := result.transformers_bfloat16:
        row |= {"transformers' largest": f"{own.largest:.1e}", "transformers' mean": f"{own.mean:.1e}"}
    return row
