"""What users wrote for the first release, and what it stored, still works.

That release itself wrote program.txt, every-option.json and results.jsonl. Never edit a file in its folder.
"""

import json
import shutil
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import pytest

from tests.support.asking import PHOTOS
from tests.support.jobs import outcomes
from tpu_mm.cli.main import run
from tpu_mm.config.sources import load_config

RELEASE = Path(__file__).with_name("589ba07")
RESULTS = (RELEASE / "results.jsonl").read_bytes()


@pytest.fixture
def resume(gcs, capsys):
    """Runs the job again. Its input is in a bucket, since a result's id depends on where that lies."""
    gcs.put("job/cat.jpg", (PHOTOS / "cat.jpg").read_bytes())
    requests = gcs.put("job/requests.jsonl", (RELEASE / "requests.jsonl").read_bytes())

    def command(output):
        assert run(["batch", f"--config={RELEASE / 'config.yaml'}", "-i", requests, "-o", str(output)]) == 0
        return capsys.readouterr().out

    return command


def test_each_key_of_a_config_file_means_what_it_did(monkeypatch):
    monkeypatch.delenv("VLLM_XLA_CACHE_PATH")
    monkeypatch.delenv("VLLM_XLA_CHECK_RECOMPILATION")
    expected = json.loads((RELEASE / "every-option.json").read_text())
    expected["api_key"] = [expected["api_key"]]  # the option holds a list of keys
    config = json.loads(json.dumps(asdict(load_config({"config": RELEASE / "every-option.yaml"}))))
    assert {name: config[name] for name in expected} == expected


def test_a_finished_job_opens_whole_and_is_left_as_it_is(resume, tmp_path):
    output = Path(shutil.copy(RELEASE / "results.jsonl", tmp_path))
    assert "has 5 results: 3 answered, 2 failed\nthis run added 0" in resume(output)
    assert output.read_bytes() == RESULTS


@pytest.mark.slow
def test_an_interrupted_job_ends_with_the_same_answers(resume, tmp_path):
    kept = b"".join(RESULTS.splitlines(keepends=True)[:3])
    output = tmp_path / "results.jsonl"
    output.write_bytes(RESULTS[: len(kept) + 99])
    assert "this run added 2" in resume(output)
    assert output.read_bytes().startswith(kept)
    assert outcomes(output.read_bytes()) == outcomes(RESULTS)


@pytest.mark.slow
def test_a_program_prints_what_it_did():
    done = subprocess.run([sys.executable, RELEASE / "program.py", PHOTOS / "cat.jpg"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout == (RELEASE / "program.txt").read_text()
