"""The digest by which hosts compare their builds, on graphs whose Pallas kernels are lowered for a TPU."""

import runpy
from types import SimpleNamespace

import jax
import pytest
from jax.sharding import AbstractDevice, AbstractMesh

from precompile.compile import compile_graph
from precompile.graph import Graph
from precompile.target import attached

SOURCE = """
from jax.experimental import pallas
from jax.experimental.pallas.ops.tpu.flash_attention import flash_attention

def scale(x, result):
    result[...] = x[...] * {factor}

def function(x):
    scaled = pallas.pallas_call(scale, x)(x)
    return flash_attention(scaled, scaled, scaled)
"""
SPEC = jax.ShapeDtypeStruct((1, 1, 128, 128), "float32")
V5E = AbstractMesh((1,), ("model",), abstract_device=AbstractDevice("TPU v5 lite", 1, "tpu"))


def lowered_in(folder, factor=2):
    folder.mkdir()
    (folder / "kernels.py").write_text(SOURCE.format(factor=factor))
    function = runpy.run_path(str(folder / "kernels.py"))["function"]
    with jax.sharding.use_abstract_mesh(V5E):
        return jax.jit(function).trace(SPEC).lower(lowering_platforms=("tpu",))


@pytest.fixture
def stored_digest():
    """What a bundle would keep. There may be no TPU compiler, so the executable beside it is another graph's."""
    compile_another = jax.jit(lambda x: x).lower(SPEC).compile

    def digest(lowered):
        module = SimpleNamespace(as_text=lowered.as_text, compile=compile_another)
        _, entry = compile_graph(Graph("graph", print, (), {}), attached(), module)
        return entry.facts["program"]

    return digest


def test_the_install_folder_is_not_in_it(stored_digest, tmp_path):
    here, there = lowered_in(tmp_path / "here"), lowered_in(tmp_path / "somewhere else")
    assert here.as_text() != there.as_text(), "the kernels must hold their paths, or this shows nothing"
    assert stored_digest(here) == stored_digest(there)


def test_a_kernels_body_is_in_it(stored_digest, tmp_path):
    assert stored_digest(lowered_in(tmp_path / "2", factor=2)) != stored_digest(lowered_in(tmp_path / "3", factor=3))


def test_the_compilers_flags_are_in_it(stored_digest, tmp_path, monkeypatch):
    lowered = lowered_in(tmp_path / "here")
    without_flags = stored_digest(lowered)
    monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_math=true")
    assert stored_digest(lowered) != without_flags
