"""Each family against transformers, split over devices and padded as for a TPU."""

import math
from dataclasses import replace

import numpy as np
import pytest

from tests.support.asking import greedy
from tests.support.checkpoints import BIDIRECTIONAL, BUILDERS, ENGINE_OPTIONS, SIBLINGS
from tests.support.conversations import conversations
from tests.support.fixtures import SMALL, few_quick_graphs
from tests.support.tiers import exhaustive_unless
from tpu_mm import LLM
from tpu_mm.engine.kernel_check import kernel_cases
from tpu_mm.kernels.backend import TPU, XLA_KERNELS
from tpu_mm.kernels.twins import PagedCase

pytestmark = pytest.mark.families
FEW_GRAPHS = SMALL | {"max_num_batched_tokens": 16, "max_num_seqs": 4}
CASES = [(family, "float32", 4) for family in BUILDERS | SIBLINGS]
CASES += [(family, "bfloat16", 1) for family in ("Llava", "Qwen3VL", "Ultravox", "Gemma3", "Qwen35", "Qwen3Asr")]
QUICK = [("Qwen25VL", "float32", 4), ("Qwen2Audio", "float32", 4), ("Llava", "bfloat16", 1)]
# No other suite runs the siblings. The rest add each further kind of layer, tower and page, and ungrouped heads.
SLOW = [(family, "float32", 4) for family in (*SIBLINGS, "GPT2", "Qwen35Moe", "Gemma4E", "Mllama", "DeepseekOcr2")]
SLOW += [(family, "float32", 4) for family in ("Idefics3", "Pixtral", "Gemma3", "Blip2", "Chameleon")]
SLOW += [(family, "bfloat16", 1) for family in ("Gemma3", "Qwen35")]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["Idefics3", "Glm4v", "Qwen2Audio"])
def test_matches_transformers_over_three_devices(family, checkpoint_of, transformers_of):
    """Three divides neither the towers' heads, nor an MLP's width, nor the vocabulary. The next test has four."""
    with few_quick_graphs():
        llm = LLM(checkpoint_of(family), **FEW_GRAPHS, tensor_parallel_size=3)
    reference, chats = transformers_of(family), conversations(family)
    for output, messages in zip(llm.chat(chats, greedy(12)), chats, strict=True):
        reference.assert_matches(output, reference.inputs(messages))


@pytest.mark.parametrize(("family", "dtype", "tp_size"), exhaustive_unless(QUICK, SLOW, CASES))
def test_matches_transformers_in_the_tpu_layout(family, dtype, tp_size, checkpoint_of, transformers_of, monkeypatch):
    """As a TPU runs it with --kernels xla, warm-up too."""
    two_tile_buckets = replace(TPU.defaults, max_encoder_batch_embeds=8)
    monkeypatch.setattr("tpu_mm.kernels.backend.CPU", replace(TPU, defaults=two_tile_buckets, kernel_set=XLA_KERNELS))
    step = {"max_num_batched_tokens": 128} if family.startswith(BIDIRECTIONAL) else {}
    with few_quick_graphs(), monkeypatch.context() as patch:
        patch.setattr("tpu_mm.runner.shape_planner.bucket_sizes", lambda _, largest, gap=0: (largest,))
        llm = LLM(
            checkpoint_of(family),
            **FEW_GRAPHS | step | ENGINE_OPTIONS.get(family, {}),
            dtype=dtype,
            enable_mm_embeds=False,
            tensor_parallel_size=tp_size,
        )
    # 3 KV heads, each with 2 queries, become 4. Without groups, 6 become 8.
    grouped = llm._engine.engine_config.model.decoder.heads.kv == 3
    cases = [case for case in kernel_cases(llm._engine.engine_config) if isinstance(case, PagedCase)]
    layouts = {(case.q.dims[1], math.prod(case.page.dims[1:])) for case in cases}
    assert layouts == {(8 // tp_size, (8 if grouped else 16) // tp_size * 128)}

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
