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


@pytest.fixture(scope="session", autouse=True)
def a_version_for_stand_ins():
    """Some tests run the TPU's layouts on CPU devices. Their graphs' keys ask for a compiler that they never use."""
    with pytest.MonkeyPatch.context() as patch:
        if MISSING:
            real = graph.version
            patch.setattr(graph, "version", lambda library: "none" if library == "libtpu" else real(library))
        yield
