"""Without the tpu extra, the tests that need libtpu are skipped, and the run says so."""

from importlib.util import find_spec

import pytest

from precompile import graph

MISSING = find_spec("libtpu") is None


def pytest_runtest_setup(item):
    if MISSING and item.get_closest_marker("libtpu"):
        pytest.skip("libtpu is not installed")


def pytest_terminal_summary(terminalreporter):
    if skipped := [each.nodeid for each in terminalreporter.stats.get("skipped", []) if "libtpu" in each.keywords]:
        terminalreporter.section("libtpu is not installed: NOTHING WAS COMPILED FOR A TPU. Not run", red=True)
        terminalreporter.line("\n".join(skipped))


@pytest.fixture
def libtpu_version(monkeypatch):
    """For a test of a TPU's keys, which hold the compiler's version."""
    real = graph.version
    monkeypatch.setattr(graph, "version", lambda library: "0.0.1" if library == "libtpu" else real(library))
