"""Keeps the tests' compiles by the program that the compiler is given, not by our source as a bundle does.

So an edit compiles only the graphs that it changes, and models whose shapes agree share their small graphs.
"""

from contextlib import suppress

import jax
import pytest

from precompile import compile as build
from precompile.bundle import Bundle
from precompile.compile import compile_graph, load_executable
from precompile.graph import digest, key_of

OF_THE_COMPILER = (
    "target",
    "device.",
    "version.",
    "compiler_options.",
    "cpu_features",
    "XLA_FLAGS.",
    "LIBTPU_INIT_ARGS.",
)


@pytest.fixture(scope="session", autouse=True)
def compiles_kept_by_program(pytestconfig):
    programs = Bundle(str(pytestconfig.cache.mkdir("programs")))

    def compile_once(graph, target, lowered):
        key = {name: value for name, value in key_of(graph, target).items() if name.startswith(OF_THE_COMPILER)}
        names = jax.tree.structure(lowered.args_info), lowered.out_tree  # which the module does not have
        key["program"] = digest(f"{lowered.as_text()}{names}")
        if entry := programs.read("graphs", key):
            with suppress(ImportError, AttributeError):  # it names a record that has moved since
                return load_executable(entry, target), entry
        executable, entry = compile_graph(graph, target, lowered)
        programs.write("graphs", key, entry)
        return executable, entry

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(build, "compile_graph", compile_once)
        yield


@pytest.fixture
def real_compiles(monkeypatch):
    """For a test that counts them, or reads the compiler's own account."""
    monkeypatch.setattr(build, "compile_graph", compile_graph)
