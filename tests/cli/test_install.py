"""The package as a user installs it: in a new environment away from the checkout, or by scripts/setup."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from precompile.extras import PACKAGES
from tests.support.asking import PHOTOS, flags
from tests.support.chips import DEVICE_IDS, NETWORK_CARD, with_pci_devices
from tests.support.processes import Host, free_port
from tests.support.servers import Server, part, says

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
UV = sys.executable, "-m", "uv"  # it installs as pip does, and shares the 9 GB between the environments
QUESTION = "What animal is this?"
# scripts/setup installs this in place of tpu-mm, with a small package in place of libtpu.
SMALL_PROJECT = """
[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"
[project]
name = "small"
version = "1"
optional-dependencies = {tpu = ["iniconfig"], gcs = [], bench = [], ray = ["absent @ file:///no/such/package"]}
[tool.hatch.build.targets.wheel]
bypass-selection = true
[tool.hatch.metadata]
allow-direct-references = true
"""


def call(*words):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.exhaustive)])
def test_generate_and_serve_describe_a_photo_with_no_extra(source, tmp_path, monkeypatch):
    """The git URL installs the last commit."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        call(*UV, "build", "--wheel", "--out-dir", tmp_path, ROOT)
        (package,) = tmp_path.glob("*.whl")
    call(*UV, "venv", "--python", sys.executable, "venv")
    call(*UV, "pip", "install", "--python", "venv", package)
    installed = {each["name"] for each in json.loads(call(*UV, "pip", "list", "--python", "venv", "--format=json"))}
    assert "tpu-mm" in installed and not installed & set(PACKAGES.values())

    # The wheel's environment compiles for itself. The other may use the bundle that the tests share.
    options = {"config": ROOT / "configs/smolvlm-fast.yaml", "max_num_batched_tokens": 4, "max_num_seqs": 1}
    options |= {"bundle_dir": "bundle"} if source == "wheel" else {}
    command = tmp_path / "venv/bin/tpu-mm"
    answer = call(command, "generate", *flags(options), "--image", PHOTOS / "cat.jpg", QUESTION)
    assert "cat" in answer.lower()

    port = free_port()
    monkeypatch.setattr(sys, "executable", str(tmp_path / "venv/bin/python"))
    host = Host([command, "serve", *flags(options), "--require-bundle", f"--port={port}"], {}, tmp_path)
    try:
        messages = says(part("image", (PHOTOS / "cat.jpg").read_bytes()), QUESTION)
        reply = Server(host, port).ready().chat(messages, max_completion_tokens=512)
    finally:
        host.process.kill()
        host.process.communicate()
    assert reply.choices[0].message.content.strip() == answer.strip()


def test_setup_adds_the_tpu_extra_where_there_are_chips_and_is_quiet_elsewhere(tmp_path):
    checkout = tmp_path / "a checkout"
    shutil.copytree(ROOT / "scripts", checkout / "scripts")
    (checkout / "pyproject.toml").write_text(SMALL_PROJECT)

    def engine_config(machine, device_ids, *extras):
        command = [*with_pci_devices(device_ids, tmp_path / machine, network=True), checkout / "scripts/setup", *extras]
        return subprocess.run(command, capture_output=True, text=True)

    plain = engine_config("no TPU", [NETWORK_CARD])
    assert (plain.returncode, plain.stdout) == (0, "")
    assert plain.stderr.startswith("tpu-mm: installing .[gcs,bench] into") and plain.stderr.count("\n") == 1
    assert not list(checkout.glob(".venv/lib/*/site-packages/iniconfig"))
    assert engine_config("no TPU, again", [NETWORK_CARD]).stderr == ""

    for generation, device_id in DEVICE_IDS.items():
        assert "installing .[gcs,bench,tpu] into" in engine_config(generation, [NETWORK_CARD, device_id]).stderr
        assert list(checkout.glob(".venv/lib/*/site-packages/iniconfig"))
        (checkout / ".venv/installed-tpu").unlink()

    failed = engine_config("a package is missing", [NETWORK_CARD], "ray")
    assert failed.returncode == 1 and "pip cannot install .[gcs,bench,ray]: ERROR" in failed.stderr
    assert not (checkout / ".venv/installed-ray").exists()
