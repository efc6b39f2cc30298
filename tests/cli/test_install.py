"""The package as a user installs it: in a new environment, away from the checkout."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.asking import PHOTOS

ROOT = Path(__file__).parents[2]


def call(*words, cwd):
    done = subprocess.run(list(map(str, words)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
@pytest.mark.libtpu
def test_generate_works_from_a_wheel_and_from_a_git_url(tmp_path):
    uv = sys.executable, "-m", "uv"
    call(*uv, "build", "--wheel", "--out-dir", tmp_path, cwd=ROOT)
    options = ["--config", ROOT / "configs/smolvlm-fast.yaml", "--max-num-batched-tokens=4", "--bundle-dir=bundle"]
    for name, source in {"wheel": next(tmp_path.glob("*.whl")), "git": f"git+{ROOT.as_uri()}"}.items():
        call(*uv, "venv", "--python", sys.executable, name, cwd=tmp_path)
        call(*uv, "pip", "install", "--python", name, source, cwd=tmp_path)
        question = "--image", PHOTOS / "cat.jpg", "What animal is this?"
        assert "cat" in call(tmp_path / name / "bin/tpu-mm", "generate", *options, *question, cwd=tmp_path).lower()
