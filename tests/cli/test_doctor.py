import json
import os
import subprocess
import sys

import pytest

from tests.support.chips import on_tpu_vm
from tests.support.pallas_on_cpu import backend_with
from tests.support.without_libtpu import MISSING
from tpu_mm.cli.doctor import device
from tpu_mm.cli.main import run

DOCTOR = [sys.executable, "-m", "tpu_mm", "doctor", "--json"]


@pytest.mark.slow
def test_on_the_cpu_every_kernel_agrees_and_no_secret_is_shown():
    done = subprocess.run([*DOCTOR, "--api-key", "sesame", "--max-model-len", "99"], capture_output=True, text=True)
    report = json.loads(done.stdout)
    assert (done.returncode, report["problems"], report["executable_reloads"]) == (0, [], True)
    assert [kernel["name"].split()[0] for kernel in report["kernels"]] == ["paged", "row", "tile", "packed", "window"]
    assert all(kernel["agrees"] and kernel["seconds"] and kernel["twin_seconds"] for kernel in report["kernels"])
    assert report["versions"]["jax"] and report["machine"]["hosts"] == 1
    assert report["settings"]["--max-model-len"] == 99 and "sesame" not in done.stdout + done.stderr


@pytest.mark.features
@pytest.mark.usefixtures("real_compiles")
def test_each_problem_comes_with_its_remedy(monkeypatch, capsys, tmp_path):
    def refuse(entry, target):
        raise RuntimeError("not for this device")

    monkeypatch.setattr("tpu_mm.kernels.backend.INTERPRETER", backend_with("wrong decoder"))
    monkeypatch.setattr(device, "INTERPRETER_CASES", device.INTERPRETER_CASES[:1])
    monkeypatch.setattr("precompile.compile.load_executable", refuse)
    (tmp_path / "transformers-4.1.dist-info").mkdir()
    (tmp_path / "transformers-4.1.dist-info/METADATA").write_text("Name: transformers\nVersion: 4.1\n")
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "file").touch()
    assert run(["doctor", "--bundle-dir", str(tmp_path / "file/bundle")]) == 1
    _, version, bundle, kernel, reload = capsys.readouterr().out.split("Problem: ")
    assert "4.1 is installed\n Remedy: pip install 'transformers~=" in version
    assert "cannot be written" in bundle and "--bundle-dir" in bundle
    assert "differs from its XLA twin" in kernel and "Remedy: use --kernels xla" in kernel
    assert "not for this device" in reload and "Remedy: " in reload


@pytest.mark.skipif(not MISSING, reason="libtpu would look for the simulated chips")
def test_on_a_tpu_vm_without_libtpu_it_says_what_to_install(tmp_path):
    variables = {name: value for name, value in os.environ.items() if name != "JAX_PLATFORMS"}
    command = [*on_tpu_vm("v6e", tmp_path), *DOCTOR, "--num-hosts", "1"]
    done = subprocess.run(command, capture_output=True, text=True, env=variables)
    report = json.loads(done.stdout)
    assert (done.returncode, report["machine"]["tpu_chips"], report["kernels"]) == (1, 4, [])
    assert report["problems"][-1]["remedy"] == "pip install 'tpu-mm[tpu]'"
