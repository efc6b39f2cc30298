"""Everything that can be wrong with a request is found here, before it reaches the step loop."""

from typing import Any, NamedTuple

from tpu_mm.engine.grammars import Grammar
from tpu_mm.engine.setup import Setup
from tpu_mm.errors import RequestError
from tpu_mm.records.pooling_params import PoolingParams
from tpu_mm.records.request import Prompt
from tpu_mm.records.sampling_params import SamplingParams

MODEL_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


class Admitted(NamedTuple):
    prompt: Prompt
    params: SamplingParams
    max_tokens: int
    grammar: Grammar | None = None


class ToClassify(NamedTuple):
    prompt: Prompt  # up to the token that is scored
    params: PoolingParams
    token_ids: list[int]  # all of them


def model_defaults(setup: Setup) -> dict[str, Any]:
    """The sampling options in the model's generation_config.json."""
    published = setup.checkpoint.generation_config
    names = {name: name for name in MODEL_DEFAULTS} | {"max_new_tokens": "max_tokens"}
    return {ours: published[name] for name, ours in names.items() if published.get(name) is not None}


def admit_to_classify(setup: Setup, given: Any, params: PoolingParams) -> ToClassify:
    if not setup.model.labels:
        raise RequestError(
            f"{setup.config.model} is not a classifier: its architecture is no ForSequenceClassification"
        )
    if not isinstance(params, PoolingParams):
        raise RequestError(f"pooling_params must be a PoolingParams, not {type(params).__name__}")
    whole, pad = setup.prompts.prepare(given), getattr(setup.checkpoint.config, "pad_token_id", None)
    # As in training, the last token that is not padding is scored.
    end = max((place for place, token in enumerate(whole.token_ids) if token != pad), default=0) + 1
    prompt = Prompt(whole.token_ids[:end], whole.positions[:, :end])
    setup.limits.check(prompt, 1)
    return ToClassify(prompt, params, whole.token_ids)


def admit(setup: Setup, given: Any, params: SamplingParams, cache_salt: str = "") -> Admitted:
    if setup.model.labels:
        raise RequestError(f"{setup.config.model} is a classifier, and writes no text; use LLM.classify")
    if not isinstance(params, SamplingParams):
        raise RequestError(f"sampling_params must be a SamplingParams, not {type(params).__name__}")
    params, vocab = params.clone(), setup.model.decoder.vocab
    for field in ("logit_bias", "allowed_token_ids", "stop_token_ids"):
        if (token := max(getattr(params, field) or [0])) >= vocab:
            raise RequestError(f"{field} has the token id {token}, outside the vocabulary of {vocab}")
    stops = setup.checkpoint.eos_token_ids.union(params.stop_token_ids or ())
    if params.min_tokens and params.allowed_token_ids and stops.issuperset(params.allowed_token_ids):
        raise RequestError("min_tokens cannot be met: every one of allowed_token_ids stops the answer")
    grammar = setup.grammars.start(params.structured_outputs) if params.structured_outputs else None

    prompt = setup.prompts.prepare(given, cache_salt)
    room = setup.shapes.max_length - len(prompt.token_ids)
    if params.min_tokens > room:
        raise RequestError(f"min_tokens is {params.min_tokens}, but --max-model-len leaves room for {room} tokens")
    max_tokens = min(params.max_tokens or room, room)
    setup.limits.check(prompt, max_tokens)
    return Admitted(prompt, params, max_tokens, grammar)
