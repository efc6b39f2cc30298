from types import SimpleNamespace

import pytest
import transformers as hf

from precompile.target import CHIPS, Target
from tpu_mm.config.sources import load_config
from tpu_mm.models.families.llama import Llama
from tpu_mm.runner.buckets import batches, ladder
from tpu_mm.runner.shapes import choose_shapes

CPU, V5E = Target(SimpleNamespace(platform="cpu"), None), Target(SimpleNamespace(platform="tpu"), CHIPS[1])


def shapes(target, layers=4, **options):
    """Of a model with Llama-7B's width."""
    model = Llama(hf.LlamaConfig(num_hidden_layers=layers, max_position_embeddings=32768), target is V5E)
    return choose_shapes(load_config(options), model, target, {})


@pytest.mark.parametrize(
    ("gap", "expected"),
    [("0", (16, 32, 64, 128, 256, 300)), ("64", (16, 32, 64, 128, 192, 256, 300))],
)
def test_token_buckets_double_and_then_step_by_the_gap(gap, expected, monkeypatch):
    monkeypatch.setenv("VLLM_TPU_BUCKET_PADDING_GAP", gap)
    assert shapes(V5E, max_num_batched_tokens=300).token_buckets == expected


def test_the_largest_bucket_is_the_limit_however_small():
    assert [ladder((1, 4, 16), largest) for largest in (1, 3, 16, 17)] == [(1,), (1, 3), (1, 4, 16), (1, 4, 16, 17)]


def test_pieces_are_batched_to_fill_buckets():
    assert [part.stop for part in batches((1, 2, 4, 8), [1] * 13)] == [8, 12, 13]
    assert [part.stop for part in batches((64, 128), [30, 30, 100, 20, 70])] == [2, 4, 5]


def test_defaults_follow_the_target():
    assert [(each.dtype, each.page_size) for each in (shapes(CPU), shapes(V5E))] == [("float32", 16), ("bfloat16", 32)]


def test_pages_grow_until_the_tpu_kernels_table_fits():
    assert shapes(V5E, max_num_seqs=256, max_model_len=32768).page_size == 64


def test_the_default_length_shrinks_to_what_the_chip_holds():
    chosen = shapes(V5E, layers=32)
    assert 2048 < chosen.max_length == chosen.kv_pages * chosen.page_size < 8192


def test_without_chunked_prefill_a_step_holds_any_prompt():
    assert shapes(CPU, use_v1=False, max_model_len=1000).token_buckets[-1] == 1000


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_model_len": 40000}, "more than the model's 32768 positions"),
        ({"max_model_len": 100, "num_gpu_blocks_override": 3}, "holds 96 tokens, fewer than --max-model-len"),
        ({"max_model_len": 8192, "layers": 32}, "fewer than --max-model-len .* raise --gpu-memory-utilization"),
        ({"layers": 40}, r"does not fit v5e-1: .* take 15\.6 GiB"),
        ({"layers": 40, "num_gpu_blocks_override": 9}, "does not fit v5e-1"),
        ({"num_gpu_blocks_override": 10**6}, "does not fit v5e-1"),
        ({"use_v1": False, "max_num_batched_tokens": 128}, "a step must hold any prompt"),
        ({"max_num_seqs": 256, "max_model_len": 32768, "block_size": 16}, "overflow the TPU kernel's page table"),
    ],
)
def test_impossible_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        shapes(V5E, **options)
