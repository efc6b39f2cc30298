import re

import pytest
import transformers as hf

from precompile.described import described
from precompile.target import attached
from tpu_mm.config.sources import load_config
from tpu_mm.kernels.backend import backend_for
from tpu_mm.models.families.text import LanguageModel
from tpu_mm.runner.memory_plan import plan_memory
from tpu_mm.runner.shape_planner import choose_shapes
from tpu_mm.runner.weight_layout import WeightLayout
from tpu_mm.scheduling.limits import bucket_sizes


def llama(layers):
    """With Llama-7B's width."""
    return LanguageModel(hf.LlamaConfig(num_hidden_layers=layers, max_position_embeddings=32768))


CPU, V5E = attached(), described("v5e-1")


def shapes(target, layers=4, **options):
    return choose_shapes(load_config(options), llama(layers), target, encoder_buckets={})


@pytest.mark.parametrize(
    ("gap", "expected"),
    [("0", (16, 32, 64, 128, 256, 300)), ("64", (16, 32, 64, 128, 192, 256, 300))],
)
def test_token_buckets_double_and_then_step_by_the_gap(gap, expected, monkeypatch):
    monkeypatch.setenv("VLLM_TPU_BUCKET_PADDING_GAP", gap)
    assert shapes(V5E, max_num_batched_tokens=300).token_buckets == expected


def test_the_largest_bucket_is_the_limit_however_small():
    assert [bucket_sizes((1, 4, 16), largest) for largest in (1, 3, 16, 17)] == [
        (1,),
        (1, 3),
        (1, 4, 16),
        (1, 4, 16, 17),
    ]


def test_defaults_follow_the_target():
    assert [(each.dtype, each.page_size) for each in (shapes(CPU), shapes(V5E))] == [("float32", 16), ("bfloat16", 32)]


def test_the_backend_follows_the_target():
    cpu, tpu = backend_for(CPU), backend_for(V5E)
    assert (cpu.needs_warm_up, cpu.uses_host_memory, cpu.device_memory) == (False, True, None)
    assert (tpu.needs_warm_up, tpu.uses_host_memory, tpu.device_memory) == (True, False, V5E.chip.memory)
    assert cpu.compiler_options.decoder and tpu.compiler_options.encoder and not tpu.compiler_options.decoder


def test_pages_grow_until_the_tpu_kernels_table_fits():
    assert shapes(V5E, max_num_seqs=256, max_model_len=32768).page_size == 64


def test_the_default_length_shrinks_to_what_the_chip_holds():
    chosen = shapes(V5E, layers=32)
    assert 2048 < chosen.max_model_len == chosen.num_kv_pages * chosen.page_size < 8192


def test_without_chunked_prefill_a_step_holds_any_prompt():
    assert shapes(CPU, use_v1=False, max_model_len=1000).token_buckets[-1] == 1000


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_model_len": 40000}, "more than the model's 32768 positions"),
        ({"max_model_len": 100, "num_gpu_blocks_override": 3}, "holds 96 tokens, fewer than --max-model-len"),
        ({"max_model_len": 8192, "layers": 32}, r"KV pages for 8192 tokens 4\.00, .* or --max-model-len 2048"),
        (
            {"layers": 40},
            r"does not fit v5e-1: in bfloat16, a device needs 17\.\d\d GiB and has 15\.75 \(weights 15\.57,",
        ),
        ({"layers": 40, "num_gpu_blocks_override": 9}, "does not fit v5e-1"),
        ({"num_gpu_blocks_override": 10**6}, "does not fit v5e-1"),
        ({"use_v1": False, "max_num_batched_tokens": 128}, "a step must hold any prompt"),
        ({"max_num_seqs": 256, "max_model_len": 32768, "block_size": 16}, "overflow the TPU kernel's page table"),
    ],
)
def test_impossible_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        shapes(V5E, **options)


@pytest.mark.parametrize(
    ("options", "offered"),
    [
        ({"layers": 40}, ["target", "quantization"]),
        (
            {"layers": 32, "max_model_len": 4096},
            ["target", "quantization", "kv-cache-dtype", "max-model-len", "gpu-memory-utilization"],
        ),
        ({"layers": 24, "dtype": "float32"}, ["target", "dtype", "quantization"]),
        ({"num_gpu_blocks_override": 10**4}, ["target", "kv-cache-dtype", "num-gpu-blocks-override"]),
    ],
)
def test_each_option_that_a_refusal_offers_makes_the_model_fit(options, offered):
    with pytest.raises(ValueError, match="It would fit with") as refusal:
        shapes(V5E, **options)
    remedies = dict(re.findall(r"--([\w-]+) ([\w.-]+)", str(refusal.value).partition("It would fit with")[2]))
    assert list(remedies) == offered
    assert shapes(described(remedies.pop("target")), **options).max_model_len >= 2048
    for name, value in remedies.items():
        assert shapes(V5E, **options | {name.replace("-", "_"): value}).max_model_len >= 2048


@pytest.mark.parametrize(("name", "share"), [("v5e-4", 0.9), ("v5e-4", 0.5), ("v6e-1", 0.9), ("v4-8", 0.9)])
def test_the_kv_cache_takes_what_the_plan_leaves(name, share):
    target = described(name)
    chosen = shapes(target, 32, gpu_memory_utilization=share)
    layout = WeightLayout(llama(32), len(target.devices), backend_for(target))
    plan = plan_memory(llama(32), layout, chosen)
    assert plan.weights == pytest.approx(2 * 6_738_415_616 / layout.tp_size, rel=1e-3)
    assert plan.kv_pages == chosen.num_kv_pages * 32 * 2**19 // layout.tp_size  # a token has 512 KiB
    assert 0 <= share * target.chip.memory - plan.resident < plan.kv_pages / chosen.num_kv_pages


@pytest.mark.parametrize("share", [0.98, 1.0])
def test_a_high_utilization_still_leaves_room_for_the_temporaries_and_the_code(share):
    target = described("v5e-4")
    chosen = shapes(target, 32, gpu_memory_utilization=share)
    plan = plan_memory(llama(32), WeightLayout(llama(32), 4, backend_for(target)), chosen)
    assert plan.code == (8 * 32 + 5 * 8) * 2**20  # decode-16 to decode-2048, and sample-8 to sample-128
    assert 0 <= target.chip.memory - plan.total < plan.kv_pages / chosen.num_kv_pages
