"""Choosing the device. The chips and JAX's answer are stand-ins: no backend starts here."""

import os
from types import SimpleNamespace

import jax
import pytest

from precompile import extras, target
from precompile.errors import PrecompileError


@pytest.fixture
def machine(monkeypatch):
    def set_up(chips, devices):
        settings = {}
        monkeypatch.delenv("JAX_PLATFORMS")
        monkeypatch.setattr(target.hardware_utils, "num_available_tpu_chips_and_device_id", lambda: (chips, None))
        monkeypatch.setattr(jax.config, "update", settings.__setitem__)
        monkeypatch.setattr(jax, "devices", devices)
        monkeypatch.setitem(extras.PACKAGES, "tpu", "jax")  # as if libtpu were installed
        return settings

    return set_up


def test_a_tpu_vm_gets_its_tpu_and_none_of_the_settings_for_compiling_without_one(machine):
    settings = machine(4, lambda: [SimpleNamespace(platform="tpu", device_kind="TPU v5 lite", process_index=0)])
    before = dict(os.environ)
    assert target.attached().name == "v5e-1"
    assert (settings, dict(os.environ)) == ({"jax_platforms": "tpu,cpu"}, before)


def test_without_chips_only_the_cpu_platform_starts(machine):
    settings = machine(0, lambda: [SimpleNamespace(platform="cpu", device_kind="cpu", process_index=0)])
    assert (target.attached().name, settings) == ("cpu", {"jax_platforms": "cpu"})


def test_unusable_chips_are_an_error(machine):
    def busy():
        raise RuntimeError("Unable to initialize backend 'tpu': in use by process 7")

    machine(4, busy)
    with pytest.raises(PrecompileError, match=r"4 TPU chips, but they cannot be used: .*in use by process 7"):
        target.attached()


@pytest.mark.parametrize(
    ("chips", "backend", "name", "expected"),
    [
        (0, "cpu", "cpu", "no TPU was found, so the CPU is used"),
        (4, "cpu", "cpu", "a TPU was found, but the CPU is used, as JAX_PLATFORMS or --target asks"),
        (4, "tpu", "v5e-4", "a TPU was found, and the model runs on v5e-4"),
        (0, "cpu", "v5e-4", None),
    ],
)
def test_the_start_says_whether_a_tpu_was_found(chips, backend, name, expected, machine, monkeypatch):
    machine(chips, list)
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    chip = None if name == "cpu" else target.CHIPS["v5e"]
    device = SimpleNamespace(platform="tpu" if chip else "cpu")
    assert target.tpu_status(target.Target(name, (device,), chip)) == expected
