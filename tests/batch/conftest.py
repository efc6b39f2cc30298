import pytest

from tests.support.jobs import batch_words
from tpu_mm.cli.main import run


@pytest.fixture
def real_batch(checkpoint_of, capsys, monkeypatch, tmp_path_factory):
    """Runs the command in this process, and returns its status and all that it printed."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))

    def command(source, output, *more, model="SmolVLM2"):
        capsys.readouterr()
        return run(batch_words(checkpoint_of(model), source, output, *more)), "".join(capsys.readouterr())

    return command


@pytest.fixture
def batch(real_batch, scripted):
    return real_batch
