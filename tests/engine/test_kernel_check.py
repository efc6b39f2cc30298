"""An engine compares its kernels with their XLA twins before it uses them."""

import jax.numpy as jnp
import pytest

from precompile.errors import PrecompileError
from tests.support.asking import greedy
from tests.support.conversations import conversations
from tests.support.fixtures import SMALL, few_quick_graphs
from tests.support.pallas_on_cpu import KERNELS, backend_with
from tpu_mm import LLM
from tpu_mm.config.sources import load_config
from tpu_mm.engine.config import EngineConfig
from tpu_mm.engine.kernel_check import check_kernels, kernel_cases
from tpu_mm.kernels.backend import INTERPRETER, XLA_KERNELS
from tpu_mm.kernels.twins import Twins

pytestmark = pytest.mark.features
OPTIONS = SMALL | {"max_num_batched_tokens": 16, "max_num_seqs": 4, "enable_mm_embeds": False}


@pytest.fixture
def checked(checkpoint_of, monkeypatch, tmp_path):
    """The config of an engine that has checked these kernels, on a machine with an empty cache folder."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def check(kernels, family="Llama", **options):
        monkeypatch.setattr("tpu_mm.kernels.backend.CPU", backend_with(kernels))
        defaults = {"model": checkpoint_of(family), "bundle_dir": str(tmp_path / "bundle"), **OPTIONS}
        engine_config = EngineConfig(load_config(defaults | options))
        check_kernels(engine_config, group=None)
        return engine_config

    return check


def warnings(log):
    return [record.getMessage() for record in log.records if record.levelname == "WARNING"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernels", "cause"), [("wrong decoder", "differs from its XLA twin by"), ("uncompilable", "does not compile")]
)
def test_a_bad_kernel_is_named_in_one_line_and_the_answers_are_right(
    kernels, cause, checkpoint_of, transformers_of, monkeypatch, log, tmp_path
):
    monkeypatch.setattr("tpu_mm.kernels.backend.CPU", backend_with(kernels))
    with few_quick_graphs():
        llm = LLM(checkpoint_of("Llama"), **OPTIONS, bundle_dir=str(tmp_path))
    (line,) = warnings(log)
    assert "paged attention" in line and cause in line and "--kernels xla" in line and "\n" not in line
    reference, chats = transformers_of("Llama"), conversations("Llama")
    for output, messages in zip(llm.chat(chats, greedy(4)), chats, strict=True):
        reference.assert_matches(output, reference.inputs(messages))


@pytest.mark.slow
def test_a_towers_kernels_are_checked_too(checked, log):
    assert checked("wrong tower", "Qwen25VL").backend.kernel_set is XLA_KERNELS
    assert "window attention" in warnings(log)[0]


def test_the_experts_kernel_is_checked_too(checked, log, monkeypatch):
    def gives_each_expert_the_next_ones_rows(rows, group_sizes, weights, **options):
        return XLA_KERNELS.experts(rows, jnp.roll(group_sizes, -1), weights, **options)

    monkeypatch.setitem(KERNELS, "wrong experts", {"experts": gives_each_expert_the_next_ones_rows})
    assert checked("wrong experts", "Qwen3Moe").backend.kernel_set is XLA_KERNELS
    assert "experts at 16x96 in float32 differs from its XLA twin" in warnings(log)[0]


@pytest.mark.parametrize(("kernels", "in_use"), [("sound", "sound"), ("wrong decoder", "xla")])
def test_the_next_start_repeats_nothing(kernels, in_use, checked, compiles):
    assert checked(kernels).backend.kernel_set.name == in_use
    assert compiles
    compiles.clear()
    assert checked(kernels).graphs()[0].key["kernels"] == in_use
    assert not compiles


def test_beside_a_read_only_bundle_the_verdict_is_kept_on_this_machine_and_only_for_its_shapes(
    checked, compiles, tmp_path
):
    (tmp_path / "bundle").write_text("a file, so no folder can be made here")
    checked("sound")
    compiles.clear()
    checked("sound")
    assert not compiles
    checked("sound", dtype="bfloat16")
    assert compiles


def test_with_require_bundle_it_stops_and_names_the_flag(checked):
    with pytest.raises(PrecompileError, match=r"does not compile.*--require-bundle.*--kernels xla"):
        checked("uncompilable", require_bundle=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "options"), [("Mistral", {"kv_cache_dtype": "fp8", "dtype": "bfloat16"}), ("Gemma3", {})]
)
def test_the_real_kernels_pass_at_a_models_shapes(family, options, checkpoint_of):
    options = OPTIONS | {"max_num_batched_tokens": 32, "tensor_parallel_size": 2} | options
    engine_config = EngineConfig(load_config({"model": checkpoint_of(family), "kernels": "interpret", **options}))
    cases = kernel_cases(engine_config)[:2]
    device = engine_config.target.devices[0]
    assert [Twins(case, INTERPRETER.kernel_set, device).compare().problem for case in cases] == [None, None]
