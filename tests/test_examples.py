"""The scripts in examples/, on tiny models."""

import runpy

import pytest

from tests.support.asking import EXAMPLES
from tests.support.fixtures import SMALL, buckets_of

pytestmark = pytest.mark.features


@pytest.mark.parametrize(("script", "family"), [("image", "Idefics3"), ("audio", "Qwen2Audio"), ("video", "Qwen3VL")])
def test_an_example_answers_the_same_in_both_modes(script, family, checkpoint_of, monkeypatch, capsys):
    path, answers = EXAMPLES / f"{script}.py", []
    assert [line for line in path.read_text().splitlines() if "import" in line and "tpu_mm" in line] == [
        "from tpu_mm import LLM, SamplingParams"
    ]
    monkeypatch.setattr("sys.argv", [str(path), f"--model={checkpoint_of(family)}", "--max-model-len=256"])
    monkeypatch.setenv("TPU_MM_MAX_NUM_SEQS", str(SMALL["max_num_seqs"]))
    for mode in "1", "0":
        monkeypatch.setenv("VLLM_USE_V1", mode)
        with buckets_of(family):
            llm = runpy.run_path(str(path), run_name="__main__")["llm"]
        assert llm._engine.core.scheduler.limits.chunk_prompts == (mode == "1")
        answers.append(capsys.readouterr().out)
    assert answers[0] == answers[1] and answers[0].strip()
