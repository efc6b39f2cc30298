"""Which of the compiler's flags are in a graph's key. Nothing compiles here."""

from types import SimpleNamespace

import pytest

from precompile.bundle import Bundle, Entry
from precompile.graph import key_of
from precompile.target import CHIPS, Target
from tests.precompile.test_build import DOUBLE

CPU = Target("cpu", (SimpleNamespace(platform="cpu", device_kind="cpu", process_index=0),), None)
TPU = Target("v5e-1", (SimpleNamespace(platform="tpu", device_kind="TPU v5 lite", process_index=0),), CHIPS["v5e"])
BARRIER = "--xla_tpu_use_enhanced_launch_barrier"
pytestmark = pytest.mark.usefixtures("libtpu_version")


@pytest.fixture
def key_with(monkeypatch):
    def key(target, **variables):
        for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS"):
            monkeypatch.setenv(name, variables.get(name, ""))
        return key_of(DOUBLE, target)

    return key


@pytest.mark.parametrize(("target", "variable"), [(CPU, "XLA_FLAGS"), (TPU, "XLA_FLAGS"), (TPU, "LIBTPU_INIT_ARGS")])
def test_a_changed_flag_misses_the_old_build_and_is_named(target, variable, key_with, tmp_path):
    bundle = Bundle(str(tmp_path))
    bundle.write("double", key_with(target, **{variable: "--xla_limit=1"}), Entry({}, b"old"))
    assert bundle.read("double", key_with(target)) is None
    changed = key_with(target, **{variable: "--xla_limit=2"})
    assert bundle.read("double", changed) is None
    assert bundle.explain_miss("double", changed) == f"{variable}.xla_limit is 2 here and 1 in the bundle"


def test_flags_that_are_added_for_us_or_change_no_graph_are_left_out(key_with):
    harmless = "--xla_force_host_platform_device_count=4 --xla_dump_to=dumps"
    assert key_with(TPU, XLA_FLAGS=harmless, LIBTPU_INIT_ARGS=f" {BARRIER}=true") == key_with(TPU)
    assert key_with(CPU, XLA_FLAGS=harmless, LIBTPU_INIT_ARGS="--xla_limit=1") == key_with(CPU)


def test_turning_the_launch_barrier_off_counts(key_with):
    assert key_with(TPU, LIBTPU_INIT_ARGS=f"{BARRIER}=false") != key_with(TPU)


def test_order_counts_only_where_a_flag_is_repeated(key_with):
    assert key_with(CPU, XLA_FLAGS="--a=1 --b") == key_with(CPU, XLA_FLAGS="--b=true  --a=1")
    assert key_with(CPU, XLA_FLAGS="--a=1 --a=2") != key_with(CPU, XLA_FLAGS="--a=2 --a=1")


def test_a_file_of_flags_counts_by_its_contents(key_with, tmp_path):
    (tmp_path / "flags").write_text("--a=1\n--b=2\n")
    assert key_with(CPU, XLA_FLAGS=str(tmp_path / "flags")) == key_with(CPU, XLA_FLAGS="--a=1 --b=2") != key_with(CPU)
