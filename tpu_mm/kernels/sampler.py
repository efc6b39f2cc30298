"""The sampler. Every option is data, so one graph serves any mix; work that no row asks for is branched over."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from tpu_mm.sampling_params import MAX_LOGPROBS
from tpu_mm.scheduling.output import SamplerOutput

GREEDY_BELOW = 1e-5  # a temperature
LARGEST = 1e30


class SlotState(NamedTuple):
    """What the device keeps for each running request."""

    last_token: Any  # [slots] int32
    seen: Any  # [slots, vocab] int32: twice the count in the answer, plus one if in the prompt
    bias: Any  # [slots, vocab] float32


class SamplingMetadata(NamedTuple):
    """A row for each request to sample."""

    slot: Any  # past the end for padding
    seed: Any  # [rows, 2] uint32
    drawn: Any  # tokens in the answer so far
    temperature: Any
    top_k: Any  # 0 for no limit
    top_p: Any
    min_p: Any
    adjusted: Any  # whether the slot's `seen` and `bias` are this request's; if not, they are never read
    repetition_penalty: Any
    presence_penalty: Any
    frequency_penalty: Any
    logprobs: Any  # how many of the likeliest tokens to report; -1 for no logprobs at all


def init_penalties(state: SlotState, slot: jax.Array, seen: jax.Array, bias: jax.Array) -> SlotState:
    return state._replace(seen=state.seen.at[slot].set(seen), bias=state.bias.at[slot].set(bias))


def sample(
    logits: jax.Array, state: SlotState, settings: SamplingMetadata, allowed: jax.Array
) -> tuple[SamplerOutput, SlotState]:
    """`logits` is [rows, vocab] float32, and `allowed` has a bit for each of them in little-endian uint32 words."""
    adjusted, random = settings.adjusted.any(), settings.temperature >= GREEDY_BELOW

    def masked(scores: jax.Array) -> jax.Array:
        bits = (allowed[:, :, None] >> jnp.arange(32, dtype=jnp.uint32)) & 1
        return jnp.where(bits.reshape(len(logits), -1)[:, : logits.shape[1]] == 1, scores, -jnp.inf)

    def with_options() -> jax.Array:
        scores = jax.lax.cond(adjusted, lambda: masked(_adjust(logits, state, settings)), lambda: masked(logits))
        return jax.lax.cond(random.any(), lambda: _draw(scores, settings, random), lambda: scores.argmax(-1))

    # Whatever passes between branches is written to memory, so the plain case has a branch of its own.
    token = jax.lax.cond(adjusted | random.any(), with_options, lambda: masked(logits).argmax(-1))
    sampled = jax.lax.cond(
        settings.logprobs.max() >= 0, lambda: _report(logits, token, settings.logprobs.max()), lambda: _bare(token)
    )
    return sampled, state._replace(
        last_token=state.last_token.at[settings.slot].set(token, mode="drop"),
        seen=state.seen.at[settings.slot, token].add(2, mode="drop"),
    )


def _adjust(logits: jax.Array, state: SlotState, settings: SamplingMetadata) -> jax.Array:
    seen, bias = (table.at[settings.slot].get(mode="clip") for table in (state.seen, state.bias))
    scores, count, repetition = logits + bias, seen >> 1, settings.repetition_penalty[:, None]
    scores = jnp.where(seen > 0, jnp.where(scores > 0, scores / repetition, scores * repetition), scores)
    scores -= count * settings.frequency_penalty[:, None] + (count > 0) * settings.presence_penalty[:, None]
    return jnp.where(settings.adjusted[:, None] != 0, jnp.clip(scores, -LARGEST, LARGEST), logits)


def _draw(scores: jax.Array, settings: SamplingMetadata, random: jax.Array) -> jax.Array:
    """Gumbel-max. The noise depends on the request's seed and its place in the answer, and on nothing else."""
    scaled = (scores - scores.max(-1, keepdims=True)) / jnp.where(random, settings.temperature, 1)[:, None]
    weights = jnp.exp(scaled)  # the likeliest token weighs 1

    def top_k(floor: jax.Array) -> jax.Array:
        found = _threshold(weights, jnp.ones_like(weights), settings.top_k)
        return jnp.where(settings.top_k > 0, jnp.maximum(found, floor), floor)

    def top_p(floor: jax.Array) -> jax.Array:
        kept = jnp.where(weights >= floor[:, None], weights, 0)
        found = _threshold(weights, kept, settings.top_p * kept.sum(-1))
        return jnp.where(settings.top_p < 1, jnp.maximum(found, floor), floor)

    def noise(seed: jax.Array, drawn: jax.Array) -> jax.Array:
        key = jax.random.fold_in(jax.random.wrap_key_data(seed, impl="threefry2x32"), drawn)
        return jax.random.gumbel(key, scores.shape[1:], jnp.float32)

    floor = jax.lax.cond((random & (settings.top_k > 0)).any(), top_k, lambda same: same, settings.min_p)
    floor = jax.lax.cond((random & (settings.top_p < 1)).any(), top_p, lambda same: same, floor)
    noisy = scaled + jnp.where(random[:, None], jax.vmap(noise)(settings.seed, settings.drawn), 0)
    return jnp.where(weights >= floor[:, None], noisy, -jnp.inf).argmax(-1)


def _threshold(weights: jax.Array, mass: jax.Array, wanted: jax.Array) -> jax.Array:
    """The largest floor, up to 1, at or above which `wanted` of the mass lies.

    Sorting the vocabulary is slow on a TPU. Floats from 0 to 1 order as their 30 low bits do, so search those.
    """

    def try_bit(step: jax.Array, found: jax.Array) -> jax.Array:
        trial = found | (1 << (29 - step))
        floor = jax.lax.bitcast_convert_type(trial, jnp.float32)
        enough = jnp.where(weights >= floor[:, None], mass, 0).sum(-1) >= wanted
        return jnp.where(enough & (floor <= 1), trial, found)

    found = jax.lax.fori_loop(0, 30, try_bit, jnp.zeros(len(weights), jnp.int32))
    return jax.lax.bitcast_convert_type(found, jnp.float32)


def _bare(token: jax.Array) -> SamplerOutput:
    top = jnp.zeros((len(token), MAX_LOGPROBS), jnp.int32)
    parts: Any = token, jnp.zeros(token.shape, jnp.float32), jnp.zeros_like(token), top, top.astype(jnp.float32)
    return SamplerOutput(*parts)


def _report(logits: jax.Array, token: jax.Array, count: jax.Array) -> SamplerOutput:
    """The model's own logprobs, before penalties and temperature, as in vLLM."""
    logprobs = jax.nn.log_softmax(logits)
    chosen = jnp.take_along_axis(logprobs, token[:, None], axis=1)

    def next_best(place: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        rest, tokens, values = carry
        best = rest.argmax(-1)
        without = jnp.where(jnp.arange(rest.shape[1]) == best[:, None], -jnp.inf, rest)
        return without, tokens.at[:, place].set(best), values.at[:, place].set(rest.max(-1))

    _, tokens, values = jax.lax.fori_loop(0, count, next_best, (logprobs, *_bare(token)[3:]))
    parts: Any = token, chosen[:, 0], (logprobs > chosen).sum(-1) + 1, tokens, values
    return SamplerOutput(*parts)
