"""Everything that can be wrong with a request is found here, before it reaches the step loop."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

from tpu_mm.engine.bans import Bans
from tpu_mm.engine.grammars import Grammar
from tpu_mm.engine.setup import Setup
from tpu_mm.errors import RequestError
from tpu_mm.models.generation import GenerationConfig
from tpu_mm.records.pooling_params import PoolingParams
from tpu_mm.records.request import Prompt
from tpu_mm.records.sampling_params import SamplingParams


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
    """The checkpoint's values for the options that a request leaves out. `admit` applies its other settings."""
    return dict(setup.checkpoint.generation_config.defaults)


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
    whole = setup.model.decoder.with_rope_length(whole)
    prompt = Prompt(whole.token_ids[:end], whole.positions[:, :end], rope_length=whole.rope_length)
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
    settings = setup.checkpoint.generation_config
    _add_settings(params, settings, vocab)
    grammar = setup.grammars.start(params.structured_outputs) if params.structured_outputs else None

    prompt = setup.model.decoder.with_rope_length(setup.prompts.prepare(given, cache_salt))
    room = setup.shapes.max_length - len(prompt.token_ids)
    if params.min_tokens > room:
        raise RequestError(f"min_tokens is {params.min_tokens}, but --max-model-len leaves room for {room} tokens")
    published_room = max(settings.max_length - len(prompt.token_ids), 0)
    usual = max(published_room, params.min_tokens) if published_room else room
    max_tokens = min(params.max_tokens or usual, room)
    setup.limits.check(prompt, max_tokens)
    if Bans.are_in(settings, len(prompt.token_ids)):
        grammar = Bans(settings, params, prompt.token_ids, max_tokens, setup.checkpoint.eos_token_ids, vocab, grammar)
        prompt = replace(prompt, has_bans=True)
    return Admitted(prompt, params, max_tokens, grammar)


def _add_settings(params: SamplingParams, settings: GenerationConfig, vocab: int) -> None:
    """Those of the checkpoint that hold beside whatever the request sets."""
    if settings.lacking_filters and params.temperature:
        raise RequestError(
            f"{settings.source} sets {settings.lacking_filters[0]}, which is not supported; set temperature to 0"
        )
    if params.allowed_token_ids and all(settings.biases.get(token) == -math.inf for token in params.allowed_token_ids):
        raise RequestError(f"{settings.source} suppresses every one of allowed_token_ids")
    if settings.biases:
        biases = dict(params.logit_bias or {})
        for token, bias in settings.biases.items():
            if token < vocab:
                biases[token] = bias if math.isinf(bias) else bias + biases.get(token, 0.0)
        params.logit_bias = biases
    if settings.stop_strings and not (params.ignore_eos or params.structured_outputs):
        if not params.detokenize:
            raise RequestError(f"{settings.source} sets stop_strings, which need detokenize=True")
        params.stop = [*(params.stop or ()), *settings.stop_strings]
