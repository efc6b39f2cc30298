"""Each family against transformers, split over devices and padded as for a TPU."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from jax.experimental.pallas.ops.tpu.flash_attention import mha_reference_no_custom_vjp
from jax.experimental.pallas.ops.tpu.ragged_paged_attention.kernel import get_min_heads_per_blk, static_validate_inputs

from precompile.target import CHIPS, Target
from tests.support.asking import greedy
from tests.support.checkpoints import BIDIRECTIONAL, BUILDERS, SIBLINGS
from tests.support.conversations import conversations
from tests.support.fixtures import SMALL, few_quick_graphs
from tests.support.tiers import slow_unless
from tpu_mm import LLM
from tpu_mm.kernels import attention_pallas, paged_attention
from tpu_mm.kernels.attention_xla import ragged_paged_attention
from tpu_mm.kernels.backend import TPU

pytestmark = pytest.mark.families
FEW_GRAPHS = SMALL | {"max_num_batched_tokens": 16, "max_num_seqs": 4}
CASES = [(family, "float32", 4) for family in BUILDERS | SIBLINGS]
CASES += [(family, "bfloat16", 1) for family in ("Llava", "Qwen3VL", "Ultravox", "Gemma3")]
# Between them they have each kind of tower, both paged kernels, and grouped and ungrouped heads.
QUICK = [
    (family, "float32", 4)
    for family in ("Idefics3", "Qwen25VL", "Pixtral", "Qwen2Audio", "Gemma3", "Blip2", "Chameleon")
]
QUICK += [("Llava", "bfloat16", 1)]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["Idefics3", "Glm4v", "Qwen2Audio"])
def test_matches_transformers_over_three_devices(family, checkpoint_of, transformers_of):
    """Three divides neither the towers' heads, nor an MLP's width, nor the vocabulary. The next test has four."""
    with few_quick_graphs():
        llm = LLM(checkpoint_of(family), **FEW_GRAPHS, tensor_parallel_size=3)
    reference, chats = transformers_of(family), conversations(family)
    for output, messages in zip(llm.chat(chats, greedy(12)), chats, strict=True):
        reference.assert_matches(output, reference.inputs(messages))


@pytest.mark.parametrize(("family", "dtype", "tp_size"), slow_unless(QUICK, CASES))
def test_matches_transformers_in_the_tpu_layout(family, dtype, tp_size, checkpoint_of, transformers_of, monkeypatch):
    layouts = set()

    def kernel(q, pages, *, num_kv_pages_per_block, num_queries_per_block, **options):
        static_validate_inputs(q, pages, num_kv_pages_per_block=num_kv_pages_per_block, **options)
        get_min_heads_per_blk(q.shape[1], pages.shape[2], q.dtype, pages.dtype)  # raises for heads it cannot tile
        layouts.add((q.shape[1:], pages.shape[2:]))
        return ragged_paged_attention(q, pages, **options)

    def our_kernel(q, pages, *, num_kv_pages_per_block, lookahead, **options):
        """It has tests of its own, in Pallas's interpreter."""
        pages = pages.reshape(*pages.shape[:2], -1, q.shape[-1])
        layouts.add((q.shape[1:], pages.shape[2:]))
        return ragged_paged_attention(q, pages, bidirectional_ends=lookahead.bidirectional_ends, **options)

    def tower_kernel(*operands, block_sizes, **options):
        assert operands[0].shape[2] % block_sizes.block_q == 0
        return mha_reference_no_custom_vjp(*(x.astype("float32") for x in operands), **options).astype(dtype)

    monkeypatch.setattr(paged_attention, "pallas_attention", kernel)
    monkeypatch.setattr(paged_attention, "row_attention", our_kernel)
    monkeypatch.setattr(attention_pallas, "pallas_attention", tower_kernel)
    monkeypatch.setattr(
        "tpu_mm.engine.config.attached", lambda _: Target("v5e", tuple(jax.devices()[:tp_size]), CHIPS["v5e"])
    )
    monkeypatch.setattr("precompile.bundle.Bundle.read", lambda *_: None)  # so that the kernel above is traced
    two_tile_buckets = replace(TPU.defaults, max_encoder_batch_embeds=8)
    monkeypatch.setattr("tpu_mm.kernels.backend.TPU", replace(TPU, defaults=two_tile_buckets))
    step = {"max_num_batched_tokens": 128} if family.startswith(BIDIRECTIONAL) else {}
    with few_quick_graphs(), monkeypatch.context() as patch:
        patch.setattr("tpu_mm.runner.memory_plan.bucket_sizes", lambda _, largest, gap=0: (largest,))
        llm = LLM(checkpoint_of(family), **FEW_GRAPHS | step, dtype=dtype, enable_mm_embeds=False)
    # 3 KV heads, each with 2 queries, become 4. Without groups, 6 become 8.
    grouped = llm._engine.engine_config.model.decoder.heads.kv == 3
    assert layouts == {((8 // tp_size, 128), ((8 if grouped else 16) // tp_size, 128))}

    reference, chats = transformers_of(family), conversations(family)
    for output, messages in zip(
        llm.chat(chats, greedy(12 if dtype == "float32" else 1, logprobs=5)), chats, strict=True
    ):
        if dtype == "float32":
            reference.assert_matches(output, reference.inputs(messages))
        else:  # a near tie may go either way, so only the first token's logprobs compare
            (ours,), (theirs,) = output.outputs[0].logprobs, reference.greedy(reference.inputs(messages), 1)[1]
            differences = np.abs([each.logprob - theirs[token] for token, each in ours.items()])
            assert differences.max() <= 1.0 and differences.mean() <= 0.15
