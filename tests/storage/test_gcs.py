"""gs:// configs, models and bundles, through Google's client."""

import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import urllib3

from precompile import gcs as gcs_module
from precompile.bundle import Bundle, Entry
from precompile.errors import PrecompileError
from precompile.storage import open_folder, pin_folder
from tests.models.test_checkpoints import doubled
from tests.precompile.test_build import DOUBLE, X, load
from tests.support.asking import flags, imported, run_command
from tests.support.checkpoints.parts import weights_in
from tests.support.processes import free_port
from tpu_mm.cli.main import run
from tpu_mm.config.sources import load_config
from tpu_mm.engine.config import EngineConfig
from tpu_mm.errors import CheckpointError
from tpu_mm.loader.checkpoint import Checkpoint
from tpu_mm.loader.weights import Weights

WARMUP = Path(__file__).parents[2] / "scripts/warmup"
BUNDLE = "gs://bucket/bundle"
TINY = {"max_model_len": 256, "max_num_batched_tokens": 4, "max_num_seqs": 1}


@pytest.fixture
def error_of(checkpoint_of, capsys, monkeypatch):
    """The one line of a precompile with this option."""
    monkeypatch.setattr(gcs_module, "RETRY_SECONDS", 1)

    def call(option, location):
        status = run(["precompile", *flags(TINY | {"model": checkpoint_of("Llama"), option: location})])
        line = capsys.readouterr().err.splitlines()[-1]
        assert status and line.startswith("tpu-mm: error: ") and location in line and len(line) < 200
        assert status == 1 or "unreachable" not in line, "an outage is not the caller's fault"
        return line

    return call


@pytest.mark.slow
def test_a_second_machine_starts_from_the_bucket_and_compiles_nothing(gcs, checkpoint_of, tmp_path):
    options = TINY | {"model": gcs.put_folder("models/llava", checkpoint_of("Llava")), "bundle_dir": BUNDLE}
    config = gcs.put("serve.yaml", "".join(f"{name}: {value}\n" for name, value in options.items()))
    machine = {"TPU_MM_CONFIG": config, "VLLM_XLA_CACHE_PATH": ""}
    built = run_command("precompile", "--target=cpu", **machine, XDG_CACHE_HOME=str(tmp_path / "first"))
    assert built.returncode == 0, built.stderr
    assert not [path for _, path, _ in gcs.requests if path.partition("?")[0].endswith(".safetensors")]

    gcs.refuse = lambda method, path: method != "GET" and 403
    machine |= {"XDG_CACHE_HOME": str(tmp_path / "second"), "JAX_LOG_COMPILES": "1"}
    environment = {name: value for name, value in os.environ.items() if name != "HOME"} | machine
    started = subprocess.run(WARMUP, env=environment | {"PYTHONPROFILEIMPORTTIME": "1"}, capture_output=True, text=True)
    assert started.returncode == 0 and "it answered an image request" in started.stdout, started.stderr
    assert "compil" not in re.sub(r"import time.*", "", started.stderr).lower()
    assert "torch" in imported(started) and "torch_xla" not in imported(started)
    assert not list((tmp_path / "second").rglob("*.safetensors")), "weights go straight to the device"


def test_the_start_up_script_asks_for_its_config():
    done = subprocess.run(WARMUP, capture_output=True, text=True)
    assert done.returncode == 2 and "set TPU_MM_CONFIG" in done.stderr


def test_weights_in_a_bucket_are_those_of_the_folder(gcs, checkpoint_of):
    remote = gcs.put_folder("my models/llava+1", checkpoint_of("Llava")) + "/"
    read = []
    for model in (remote, checkpoint_of("Llava")):
        engine_config = EngineConfig(load_config({"model": model, **TINY}))
        weights = Weights(engine_config.model, engine_config.checkpoint.weight_files())
        read.append(
            {name: weights.read(name, each, "float32") for name, each in engine_config.layout.param_sources.items()}
        )
    np.testing.assert_equal(*read)


def test_a_changed_model_is_not_taken_from_the_cache(gcs, checkpoint_of):
    options = {"model": gcs.put_folder("llama", checkpoint_of("Llama")), **TINY}
    assert EngineConfig(load_config(options)).model.decoder.max_length == 2048
    gcs.put("llama/config.json", (checkpoint_of("Llama") / "config.json").read_text().replace("2048", "1024"))
    assert EngineConfig(load_config(options)).model.decoder.max_length == 1024


def test_a_shard_that_is_uploaded_during_a_start_is_not_mixed_in(gcs, checkpoint_of):
    folder, shard = checkpoint_of("Llava"), "model-00002-of-00003.safetensors"
    checkpoint = Checkpoint(gcs.put_folder("llava", folder))
    gcs.put(f"llava/{shard}", doubled(folder / shard))
    with pytest.raises(CheckpointError, match=f"{shard}: it has been replaced or deleted since it was listed"):
        weights_in(checkpoint)


def test_a_config_that_is_uploaded_after_the_listing_is_not_cached_as_the_listed_one(gcs, checkpoint_of):
    model = gcs.put_folder("llama", checkpoint_of("Llama"))

    def upload_first(method, path):
        if "%2Fconfig.json" in path:
            with gcs.one_at_a_time:
                gcs.put("llama/config.json", (checkpoint_of("Llama") / "config.json").read_text().replace("48", "24"))

    gcs.refuse = upload_first
    with pytest.raises(CheckpointError, match=r"config\.json: it has been replaced"):
        Checkpoint(model)


def test_a_missing_shard_is_named(gcs, checkpoint_of, tmp_path):
    part = shutil.copytree(checkpoint_of("Llava"), tmp_path / "part", ignore=shutil.ignore_patterns("model-00002*"))
    with pytest.raises(CheckpointError, match=r"gs://bucket/part has no model-00002-of-00003\.safetensors"):
        EngineConfig(load_config({"model": gcs.put_folder("part", part), **TINY})).checkpoint.weight_files()


@pytest.mark.parametrize(
    ("option", "location", "cause"),
    [
        ("config", "gs://bucket/none.yaml", "no such object"),
        ("config", "gs://bucket/", "it names a folder"),
        ("model", "gs://bucket/none", "config.json: no such object"),
        ("model", "gs://other/model", "there is no bucket other"),
        ("bundle_dir", "gs://other/bundle", "there is no bucket other"),
    ],
)
def test_what_is_missing_is_named(option, location, cause, gcs, error_of):
    assert cause in error_of(option, location)


@pytest.mark.parametrize("option", ["config", "model", "bundle_dir"])
def test_a_denial_an_outage_and_a_closed_port_each_have_their_error(option, gcs, error_of, monkeypatch):
    gcs.refuse = lambda *_: 403
    assert "access is denied; no Google credentials were found" in error_of(option, "gs://bucket/x")
    gcs.refuse = lambda *_: 503
    assert "Cloud Storage is unreachable (HTTP 503)" in error_of(option, "gs://bucket/x")
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{free_port()}")
    assert "Cloud Storage is unreachable (ConnectionError)" in error_of(option, "gs://bucket/x")


def test_a_key_file_that_is_missing_is_named(error_of, monkeypatch):
    monkeypatch.delenv("STORAGE_EMULATOR_HOST", raising=False)
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", "/no/key.json")
    assert "credentials are unusable: File /no/key.json was not found" in error_of("config", "gs://bucket/x")


def test_a_passing_fault_is_retried(gcs):
    config, faults = gcs.put("serve.yaml", "seed: 7"), [503, 429]
    gcs.refuse = lambda *_: faults and faults.pop()
    assert (load_config({"config": config}).seed, faults) == (7, [])


DATA = np.random.default_rng(0).bytes(2**20)
READS = {
    "whole": lambda folder: folder.read("data"),
    "range": lambda folder: DATA[:5] + folder.read("data", 5, len(DATA)),
    "file": lambda folder: folder.open("data", len(DATA)).read(len(DATA)),
}


@pytest.fixture
def impatient(monkeypatch):
    """As with the real figures, one silence outlasts the time for retries."""
    monkeypatch.setattr(gcs_module, "SILENCE_SECONDS", 1)
    monkeypatch.setattr(gcs_module, "RETRY_SECONDS", 0.1)


@pytest.mark.parametrize(
    ("how", "faults"),
    [("range", ["silent", "stalled"]), ("range", ["cut"]), ("whole", ["stalled"]), ("file", ["stalled"])],
)
def test_a_read_that_stalls_or_breaks_is_retried(how, faults, gcs, impatient):
    gcs.put("model/data", DATA)
    folder, left = pin_folder("gs://bucket/model"), list(faults)
    gcs.spoil = lambda method, path: "alt=media" in path and left and left.pop()
    assert READS[how](folder) == DATA and not left


def test_a_listing_and_a_write_that_stall_are_retried(gcs, impatient):
    folder, faults = open_folder("gs://bucket/model"), {"POST": "silent", "GET": "stalled"}
    gcs.spoil = lambda method, path: "/o?" in path and faults.pop(method, None)
    folder.write("data", b"four")
    assert (folder.list()["data"].size, faults) == (4, {})


def test_each_of_a_files_requests_has_its_own_tries(gcs, impatient):
    gcs.put("model/data", DATA)
    file, faults = open_folder("gs://bucket/model").open("data", len(DATA) // 4), [None, "stalled"] * 3
    gcs.spoil = lambda method, path: "alt=media" in path and faults and faults.pop()
    assert b"".join(iter(lambda: file.read(2**16), b"")) == DATA and not faults


def test_a_read_that_always_stalls_is_given_up(gcs, impatient):
    gcs.put("model/data", DATA)
    gcs.spoil = lambda *_: "stalled"
    with pytest.raises(
        PrecompileError, match=r"unreachable \(ReadTimeoutError\): tried gs://bucket/model/data 3 times"
    ):
        open_folder("gs://bucket/model").read("data")


@pytest.mark.parametrize("how", READS)
def test_a_body_is_taken_in_one_piece(how, gcs, monkeypatch):
    gcs.put("model/data", DATA)
    sizes, read = [], urllib3.HTTPResponse.read

    def measured_read(*args, **options):
        piece = read(*args, **options)
        sizes.append(len(piece))
        return piece

    monkeypatch.setattr(urllib3.HTTPResponse, "read", measured_read)
    assert READS[how](open_folder("gs://bucket/model")) == DATA
    assert max(sizes) >= len(DATA) - 5


@pytest.mark.features
def test_a_read_only_bucket_serves_what_it_has_and_the_rest_compiles(gcs, log):
    gcs.refuse = lambda method, path: method != "GET" and 403
    np.testing.assert_array_equal(load(BUNDLE)(X), 2 * X)
    assert "cannot write the bundle in gs://bucket/bundle: access is denied" in log.text
    with pytest.raises(PrecompileError, match="has no build of it"):
        load(BUNDLE, require_bundle=True)


@pytest.mark.features
def test_a_damaged_object_is_replaced(gcs, log):
    load(BUNDLE)
    (blob,) = gcs.bucket.list_blobs()
    gcs.put(blob.name, b"cut")
    load(BUNDLE)
    assert "is damaged" in log.text
    np.testing.assert_array_equal(load(BUNDLE, DOUBLE, require_bundle=True)(X), 2 * X)


def test_two_writers_do_no_harm(gcs):
    payloads = [bytes([value]) * size for value, size in enumerate([100, 2**20, 9 * 2**20])]  # the last is resumable

    def write_and_read(payload):
        bundle = Bundle(BUNDLE)
        bundle.write("graph", {}, Entry({}, payload))
        return bundle.read("graph", {}).payload in payloads

    with ThreadPoolExecutor(3) as threads:
        assert all(threads.map(write_and_read, payloads * 2))

    # The emulator lets the second writer win. The service holds it to its precondition.
    standing = Bundle(BUNDLE).read("graph", {})
    gcs.refuse = lambda method, path: "ifGenerationMatch=0" in path and 412
    Bundle(BUNDLE).write("graph", {}, Entry({}, b"late"))
    assert Bundle(BUNDLE).read("graph", {}) == standing
