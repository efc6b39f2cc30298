"""What one device holds, and the shapes that fit it. Free memory plays no part, so a bundle fits another machine.

Chooses the shapes from the options and the target's table, never from free memory. So a bundle that was built on
one machine fits another.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, astuple, dataclass, replace
from functools import cached_property
from typing import Any

import jax

from precompile.compile import Report
from precompile.errors import first_line
from precompile.target import GIB, Chip, Target, slices_of
from tpu_mm.config.options import Config, flag
from tpu_mm.errors import OptionError
from tpu_mm.kernels.page_types import page_dtype
from tpu_mm.kernels.paged_attention import packs_fp8, page_shape
from tpu_mm.models.encoder_inputs.base import packs
from tpu_mm.models.encoder_inputs.patches import Patches
from tpu_mm.models.interfaces import Model
from tpu_mm.runner.shapes import Defaults, Shapes, defaults, state_shapes
from tpu_mm.runner.weight_layout import WeightLayout
from tpu_mm.scheduling.limits import ENCODER_PAGE_SIZE, bucket_sizes, pages_for

REMEDY = "lower --num-gpu-blocks-override, --gpu-memory-utilization, --encoder-cache-size or --max-num-seqs"


@dataclass(frozen=True)
class MemoryPlan:
    """In bytes."""

    weights: int
    kv_pages: int
    embedding_pool: int
    sampler: int
    temporaries: int  # of the graph that needs most

    @property
    def total(self) -> int:
        return sum(astuple(self))


def plan_memory(model: Model, layout: WeightLayout, shapes: Shapes) -> MemoryPlan:
    state = state_shapes(model, shapes)
    return MemoryPlan(
        weights=layout.bytes_per_device(shapes.dtype),
        kv_pages=_bytes(state.pages) // layout.tp_size,
        embedding_pool=_bytes(state.pool),
        sampler=_bytes(state.slots),
        temporaries=_temporaries(model, layout, shapes),
    )


def account(
    model: Model, layout: WeightLayout, shapes: Shapes, target: Target, reports: Sequence[Report]
) -> dict[str, int]:
    """The plan with the compiler's figures, its total, and what a device has."""
    plan = replace(plan_memory(model, layout, shapes), temporaries=max(each.temporary_bytes for each in reports))
    code = sum(each.code_bytes for each in reports)
    return asdict(plan) | {"code": code, "total": plan.total + code, "capacity": capacity(target)}


def capacity(target: Target) -> int:
    """Of one device. Off a TPU, the host's devices share its memory."""
    if target.chip:
        return target.chip.memory
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") * target.hosts // len(target.devices)


@contextmanager
def out_of_memory_explained() -> Iterator[None]:
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise OptionError(f"the device is out of memory ({first_line(error)}); {REMEDY}") from error


def _temporaries(model: Model, layout: WeightLayout, shapes: Shapes) -> int:
    """An allowance above the compiler's figure, which is known only after the shapes are fixed.

    A layer holds a few copies of its input and of its widest product, and the sampler a few of the logits.
    """

    def row(of_decoder: bool) -> int:
        layers = [
            (name, recipe) for name, recipe in layout.param_sources.items() if ".layers." in name and recipe.matrix
        ]
        sides = [layout.share(recipe) for name, recipe in layers if name.startswith("decoder.") == of_decoder]
        return max((3 * outputs + 4 * inputs for outputs, inputs in sides), default=0)

    patches = [model.graph_inputs(name).patches(buckets[-1]) for name, buckets in shapes.encoder_buckets.items()]
    values = shapes.token_buckets[-1] * row(True), max(patches, default=0) * row(False)
    return 4 * max(*values, 8 * shapes.max_num_seqs * model.decoder.vocab_size)


def _bytes(arrays: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(arrays))


def gib(count: float) -> str:
    return f"{count / GIB:.2f}"


PAGE_TABLE_ENTRIES = 2**17  # the Pallas kernel keeps the table in 512 KiB of scalar memory
CPU_CACHE_BYTES = GIB  # what stands for free memory on a target with no table
USEFUL_LENGTH = 2048  # a remedy must leave room for this, or for the length that was asked for
TEXT_LENGTH = 2048  # what the default length leaves beside the largest image, for a question and its answer
LENGTH_STEP = 1024  # between the lengths that are tried when memory does not hold the default

BucketsByEncoder = dict[str, tuple[int, ...]]


class DoesNotFit(OptionError):
    pass


def wanted_length(config: Config, model: Model, chip: Chip | None, image_rows: int = 0) -> int:
    """Before memory has its say. `image_rows` is the largest image's, where its size is free."""
    if (config.max_model_len or 0) > model.decoder.max_length:
        raise OptionError(
            f"--max-model-len is {config.max_model_len}, more than the model's {model.decoder.max_length} positions"
        )
    usual = max(defaults(chip).max_model_len, image_rows + TEXT_LENGTH)
    return config.max_model_len or min(model.decoder.max_length, usual)


def choose_shapes(
    config: Config, model: Model, target: Target, encoder_buckets: BucketsByEncoder, image_rows: int = 0
) -> Shapes:
    sizing = Sizing(config, model, target.chip, len(target.devices), encoder_buckets, image_rows)
    try:
        shapes = sizing.shapes()
    except DoesNotFit as error:
        remedies = "; or ".join(sizing.remedies())
        advice = f"It would fit with {remedies}" if remedies else "No single option makes it fit"
        raise OptionError(f"the model does not fit {target.name}: {error}. {advice}") from error
    # Nothing would refuse it later: the system may kill the process without a word.
    plan = plan_memory(model, sizing.layout, shapes)
    if target.platform == "cpu" and (held := plan.total - plan.temporaries) > capacity(target):
        raise OptionError(
            f"the model does not fit the CPU: the weights take {gib(plan.weights)} GiB of a device and the KV cache, "
            f"embedding pool and sampler {gib(held - plan.weights)} GiB, and this machine has {gib(capacity(target))} "
            f"GiB for each; use more hosts, --dtype bfloat16 or a shorter --max-model-len, or {REMEDY}"
        )
    return shapes


@dataclass(frozen=True)
class Sizing:
    config: Config
    model: Model
    chip: Chip | None
    tp_size: int
    encoder_buckets: BucketsByEncoder
    image_rows: int = 0

    @cached_property
    def layout(self) -> WeightLayout:
        return WeightLayout(self.model, self.tp_size, self.chip is not None, self.config.quantization == "int8")

    @property
    def wanted(self) -> int:
        return wanted_length(self.config, self.model, self.chip, self.image_rows)

    def shapes(self) -> Shapes:
        """A shorter context has smaller images, whose temporaries leave more for the KV cache. So where memory does not
        hold the default length, aiming lower may end higher."""
        *longer, shortest = self._lengths()
        fitting = []
        for length in longer:
            with suppress(DoesNotFit):
                fitting.append(self._shapes(length))
                if fitting[-1].max_model_len == length:
                    break
        else:
            fitting.append(self._shapes(shortest))
        return max(reversed(fitting), key=lambda shapes: shapes.max_model_len)

    def _lengths(self) -> list[int]:
        """To aim for, the longest first."""
        if self.config.max_model_len or not any(map(self._follows_length, self.encoder_buckets)):
            return [self.wanted]
        return [self.wanted, *reversed(range(LENGTH_STEP, self.wanted, LENGTH_STEP))]

    def _follows_length(self, encoder: str) -> bool:
        return isinstance(self.model.graph_inputs(encoder), Patches)

    def _encoder_buckets(self, length: int) -> BucketsByEncoder:
        return {
            name: tuple(packs(min(buckets[-1], length))) if self._follows_length(name) else buckets
            for name, buckets in self.encoder_buckets.items()
        }

    def _shapes(self, wanted: int) -> Shapes:
        config, draft = self.config, self._draft(wanted)
        self._check_fp8(draft)
        kv_pages = self._kv_pages(draft)
        if kv_pages * draft.page_size >= 2**31:
            raise OptionError(
                f"{kv_pages} KV pages hold more tokens than an index can count; lower --num-gpu-blocks-override"
            )
        if (config.max_model_len or 0) > kv_pages * draft.page_size:
            raise OptionError(
                f"the KV cache holds {kv_pages * draft.page_size} tokens, fewer than --max-model-len "
                f"({draft.max_model_len}); lower that, or raise --num-gpu-blocks-override"
            )
        length = min(draft.max_model_len, kv_pages * draft.page_size)
        buckets = self._token_buckets(draft.max_num_seqs, length)
        if not config.chunked_prefill and buckets[-1] < length:
            raise OptionError(
                f"without chunked prefill (VLLM_USE_V1=0) a step must hold any prompt, but --max-num-batched-tokens "
                f"({buckets[-1]}) is less than --max-model-len ({length})"
            )
        return replace(draft, num_kv_pages=kv_pages, max_model_len=length, token_buckets=buckets)

    def remedies(self) -> Iterator[str]:
        """Single changes, each tried."""
        config, draft = self.config, self._draft(self.wanted)
        assert self.chip
        for larger in [each for each in slices_of(self.chip)[:9] if each.devices > self.tp_size]:
            if replace(self, tp_size=larger.devices)._fits():
                both = f" --tensor-parallel-size {larger.devices}" if config.tensor_parallel_size else ""
                yield f"--target {larger.name}{both}"
                break
        trials: dict[str, Iterable[Any]] = {
            "dtype": ["bfloat16"],
            "quantization": ["int8"],
            "kv_cache_dtype": ["fp8"],
            "num_gpu_blocks_override": _halves(config.num_gpu_blocks_override or 0, 1),
            "max_model_len": _halves(draft.max_model_len, 256),
            "gpu_memory_utilization": [each / 100 for each in range(int(config.gpu_memory_utilization * 100) + 1, 99)],
            "max_num_seqs": _halves(draft.max_num_seqs, 1),
            "max_num_batched_tokens": _halves(draft.token_buckets[-1], draft.max_num_seqs),
            "encoder_cache_size": _halves(draft.encoder_cache_size, draft.max_model_len),
        }
        for name, values in trials.items():
            fitting = (value for value in values if replace(self, config=replace(config, **{name: value}))._fits())
            if value := next(fitting, None):
                yield f"{flag(name)} {value}"
        for rows in _halves(min(self.image_rows, draft.max_model_len), 256):
            if replace(self, encoder_buckets=self._encoder_buckets(rows), image_rows=rows)._fits():
                yield f"a size in --mm-processor-kwargs that gives an image or a frame at most {rows} tokens"
                break

    def _check_fp8(self, draft: Shapes) -> None:
        heads = self.layout.kv_heads // self.tp_size
        if draft.fp8 and self.chip and len(draft.page) == 3 and not packs_fp8(heads):
            padded = next(count for count in range(heads, heads + 16) if packs_fp8(count))
            saving = "nothing" if padded >= 2 * heads else "little"
            raise OptionError(
                f"--kv-cache-dtype fp8 would save {saving} here: each device holds {heads} of the KV heads, and the "
                f"TPU's attention kernel needs that padded to {padded} in fp8; leave it out, or change "
                "--tensor-parallel-size"
            )

    def _fits(self) -> bool:
        try:
            return self.shapes().max_model_len >= min(self.wanted, USEFUL_LENGTH)
        except OptionError:
            return False

    def _draft(self, length: int) -> Shapes:
        """With one KV page."""
        config, usual, tpu = self.config, defaults(self.chip), self.chip is not None
        encoder_buckets = self._encoder_buckets(length)
        slots = config.max_num_seqs or min(usual.max_num_seqs, config.max_num_batched_tokens or usual.max_num_seqs)
        page_size = _page_size(config, usual, slots, length, tpu)
        # By default the pool holds the media of any prompt, each rounded up to whole pages, or the largest piece.
        pool_rows = max([2 * length, *(buckets[-1] + length for buckets in encoder_buckets.values())])
        pool_pages = pages_for(config.encoder_cache_size or pool_rows, ENCODER_PAGE_SIZE) if self.encoder_buckets else 0
        bidirectional = self.model.longest_span > 0
        dtype, fp8 = usual.dtype if config.dtype == "auto" else config.dtype, config.kv_cache_dtype == "fp8"
        return Shapes(
            dtype=dtype,
            max_model_len=length,
            max_num_seqs=slots,
            page=page_shape(page_size, self.layout.kv_heads, self.model.decoder.heads.dim, tpu, bidirectional),
            num_kv_pages=1,
            encoder_cache_size=pool_pages * ENCODER_PAGE_SIZE,
            token_buckets=self._token_buckets(slots, length),
            request_buckets=() if self.model.num_labels else bucket_sizes(usual.small_request_buckets, slots),
            encoder_buckets=encoder_buckets,
            bidirectional=bidirectional,
            fp8=fp8,
            page_dtype=page_dtype(dtype, fp8, tpu),
            step_cost=usual.step_cost,
            max_num_encoder_embeds=usual.max_num_encoder_embeds,
        )

    def _token_buckets(self, slots: int, length: int) -> tuple[int, ...]:
        config, usual = self.config, defaults(self.chip)
        whole = not config.chunked_prefill or (config.disable_chunked_mm_input and self.encoder_buckets)
        span = self.model.longest_span and min(self.model.longest_span + slots, length)  # beside others' tokens
        tokens = config.max_num_batched_tokens or max(usual.max_num_batched_tokens, slots, length if whole else span)
        return bucket_sizes(usual.small_token_buckets, tokens, config.bucket_padding_gap)

    def _kv_pages(self, draft: Shapes) -> int:
        config, plan = self.config, plan_memory(self.model, self.layout, draft)
        enough, override = draft.max_num_seqs * draft.max_pages_per_request, config.num_gpu_blocks_override
        if not self.chip:
            room = int(CPU_CACHE_BYTES * config.gpu_memory_utilization) // (plan.kv_pages * self.tp_size)
            return override or min(enough, max(room, draft.max_pages_per_request))
        # The temporaries live in the share that the utilisation leaves out, unless they need more.
        budget = min(int(self.chip.memory * config.gpu_memory_utilization), self.chip.memory - plan.temporaries)
        room = (budget - plan.weights - plan.embedding_pool - plan.sampler) // plan.kv_pages
        if room < (least := override or (draft.max_pages_per_request if config.max_model_len else 1)):
            raise DoesNotFit(self._account(replace(plan, kv_pages=least * plan.kv_pages), least, draft))
        return override or min(enough, room)

    def _account(self, plan: MemoryPlan, pages: int, draft: Shapes) -> str:
        assert self.chip
        share, memory = self.config.gpu_memory_utilization, self.chip.memory
        spare = max(plan.temporaries, int(memory * (1 - share)))
        why = "temporaries" if spare == plan.temporaries else f"--gpu-memory-utilization {share} leaves out"
        return (
            f"in {draft.dtype}, a device needs {gib(plan.total - plan.temporaries + spare)} GiB and has {gib(memory)} "
            f"(weights {gib(plan.weights)}, KV pages for {pages * draft.page_size} tokens {gib(plan.kv_pages)}, "
            f"embedding pool {gib(plan.embedding_pool)}, sampler {gib(plan.sampler)}, {why} {gib(spare)})"
        )


def _halves(value: int, least: int) -> list[int]:
    return [value >> shift for shift in range(1, value.bit_length()) if value >> shift >= least]


def _page_size(config: Config, usual: Defaults, slots: int, length: int, tpu: bool) -> int:
    size = config.block_size or usual.page_size
    while tpu and slots * pages_for(length, size) > PAGE_TABLE_ENTRIES:
        if config.block_size or size >= length:
            raise OptionError(
                f"{slots} requests of {length} tokens in pages of {size} overflow the TPU kernel's page table of "
                f"{PAGE_TABLE_ENTRIES} entries; raise --block-size, or lower --max-num-seqs or --max-model-len"
            )
        size *= 2
    return size
