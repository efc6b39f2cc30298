"""Whole models on the TPU's layouts and Pallas kernels, against transformers."""

import os
import subprocess
import sys

import pytest

from tests.support.asking import greedy
from tests.support.checkpoints import BIDIRECTIONAL
from tests.support.conversations import conversations
from tests.support.fixtures import SMALL
from tpu_mm import LLM
from tpu_mm.engine.kernel_check import kernel_cases
from tpu_mm.errors import OptionError

FEW_GRAPHS = SMALL | {"max_num_batched_tokens": 32, "max_num_seqs": 4, "enable_mm_embeds": False}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "tp_size", "kernels"),
    [
        ("Llava", 1, {"paged", "tile"}),
        ("Qwen25VL", 2, {"paged", "packed", "window"}),
        ("Gemma3", 2, {"row", "tile"}),
        ("Qwen35", 1, {"paged", "packed"}),
    ],
)
def test_matches_transformers_and_keeps_no_bundle(family, tp_size, kernels, checkpoint_of, transformers_of, tmp_path):
    options = FEW_GRAPHS | {"tensor_parallel_size": tp_size, "bundle_dir": str(tmp_path)}
    if family.startswith(BIDIRECTIONAL):
        options["max_num_batched_tokens"] = 64
    llm = LLM(checkpoint_of(family), kernels="interpret", **options)
    assert {case.name.split()[0] for case in kernel_cases(llm._engine.engine_config)} == kernels
    reference, chats = transformers_of(family), conversations(family)[:3]
    assert any("image" in str(messages) for messages in chats)
    for output, messages in zip(llm.chat(chats, greedy(3)), chats, strict=True):
        reference.assert_matches(output, reference.inputs(messages))
    assert not any(tmp_path.iterdir())


@pytest.mark.slow
def test_a_fresh_process_with_no_more_cores_than_devices_does_not_deadlock(checkpoint_of):
    words = "--max-model-len=64", "--max-num-seqs=1", "--max-num-batched-tokens=16", "--max-tokens=2", "-tp=2"
    command = [sys.executable, "-m", "tpu_mm", "check", "--model", checkpoint_of("Llama"), "--kernels=interpret"]
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:2]))
    done = subprocess.run(["taskset", "-c", cores, *command, *words], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"kernels": "pallas"}, "auto, xla or interpret"),
        ({"kernels": "interpret", "require_bundle": True}, "keeps no bundle"),
        ({"kernels": "interpret", "num_hosts": 2}, "one host"),
    ],
)
def test_what_the_interpreter_cannot_do_is_refused(options, cause):
    with pytest.raises(OptionError, match=cause):
        LLM("no/model", **options)
