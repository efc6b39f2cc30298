"""The lowering process gives the same module whatever chips the machine has, and whatever its variables say."""

import shlex
import sys
from contextlib import closing

import pytest

from precompile.target import CHIPS
from precompile.tracing import LoweringJob, LoweringProcess, Shape
from tests.precompile import functions
from tests.support.chips import DEVICE_IDS, on_tpu_vm
from tests.support.tiers import exhaustive_unless

pytestmark = pytest.mark.features

JOB = LoweringJob(functions.affine, (0, {"w": 1}), [Shape((2, 4), "float32"), Shape((4, 3), "float32")])
FOUR_CHIPS = {"v4": "v4-8", "v5e": "v5litepod-4", "v5p": "v5p-8", "v6e": "v6e-4", "tpu7x": "tpu7x-8"}


def variables_of(launcher, generation):
    return {
        "a plain VM": {},
        "GKE": {
            "TPU_ACCELERATOR_TYPE": FOUR_CHIPS[generation],
            "TPU_SKIP_MDS_QUERY": "true",
            "TPU_TOPOLOGY": "2x2x1",
            "TPU_WORKER_ID": "0",
            "TPU_WORKER_HOSTNAMES": "localhost",
            "TPU_CHIPS_PER_HOST_BOUNDS": "2,2,1",
            "TPU_HOST_BOUNDS": "1,1,1",
            "PJRT_DEVICE": "TPU",
        },
        # For a task that has one of the host's chips.
        "Ray": {
            "TPU_VISIBLE_CHIPS": "2",
            "TPU_VISIBLE_DEVICES": "2",
            "TPU_CHIPS_PER_HOST_BOUNDS": "1,1,1",
            "TPU_HOST_BOUNDS": "1,1,1",
        },
    }[launcher]


def lowered():
    with closing(LoweringProcess()) as lowering:
        return lowering.lower("affine", JOB)


@pytest.fixture(scope="module")
def expected(lowering_process):
    return lowering_process.lower("affine", JOB)


def test_every_supported_generation_is_simulated():
    assert DEVICE_IDS.keys() == FOUR_CHIPS.keys() == CHIPS.keys()


@pytest.mark.parametrize(
    ("generation", "launcher"),
    exhaustive_unless(
        quick=[("v6e", "a plain VM")],
        slow=[("v4", "a plain VM"), ("v5p", "GKE"), ("v5e", "Ray"), ("tpu7x", "GKE")],
        cases=[(chip, launcher) for chip in DEVICE_IDS for launcher in ("a plain VM", "GKE", "Ray")],
    ),
)
def test_attached_chips_change_nothing(generation, launcher, expected, tmp_path, monkeypatch):
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nexec {shlex.join([*on_tpu_vm(generation, tmp_path), sys.executable])} "$@"\n')
    python.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(python))
    monkeypatch.delenv("TPU_SKIP_MDS_QUERY")
    for name, value in variables_of(launcher, generation).items():
        monkeypatch.setenv(name, value)
    assert lowered() == expected


def test_settings_for_jax_or_for_another_torch_xla_program_change_nothing(expected, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_experimental_ynn_fusion_type=dot")  # newer than torch_xla's XLA
    for name in ("XLA_USE_BF16", "XLA_USE_SPMD", "XLA_AUTO_SPMD", "XLA_USE_EAGER_DEBUG_MODE", "XLA_NO_SPECIAL_SCALARS"):
        monkeypatch.setenv(name, "1")
    assert lowered() == expected
