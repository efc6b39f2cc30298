"""Hosts compare all of their weight files, and only a first start reads all of one."""

import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier
from types import SimpleNamespace

import pytest

from tpu_mm.engine.executor import agree_on_weights
from tpu_mm.errors import OptionError
from tpu_mm.loader import tensor_files
from tpu_mm.loader.checkpoint import Checkpoint
from tpu_mm.loader.tensor_files import TensorFile

HEADER_BYTES = 4096


@pytest.fixture
def model(checkpoint_of, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(tensor_files, "BLOCK_BYTES", 10**5)
    monkeypatch.setattr(tensor_files, "SETTLED_SECONDS", 0.1)
    return shutil.copytree(checkpoint_of("Llama"), tmp_path / "model")


@pytest.fixture
def reads(monkeypatch):
    """The sizes of the reads that are more than a file's header."""
    sizes, read = [], TensorFile.read

    def counted(file, start, end):
        if end - start > HEADER_BYTES:
            sizes.append(end - start)
        return read(file, start, end)

    monkeypatch.setattr(TensorFile, "read", counted)
    return sizes


def start_together(*models):
    """Each host is a thread."""
    files = [Checkpoint(str(model)).weight_files() for model in models]
    barrier, values = Barrier(len(models), timeout=60), [None] * len(models)

    def host(number):
        def gather(value):
            values[number] = value
            barrier.wait()
            gathered = list(values)
            barrier.wait()
            return gathered

        agree_on_weights(files[number], SimpleNamespace(gather=gather))

    with ThreadPoolExecutor(len(models)) as threads:
        list(threads.map(host, range(len(models))))


def flip_a_bit(folder, place):
    """In place, and with the file's size and time of modification as they were."""
    file = folder / "model.safetensors"
    before, data = file.stat(), bytearray(file.read_bytes())
    data[int(place * (len(data) - 1))] ^= 1
    file.write_bytes(data)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("place", [0.37, 1])
def test_only_a_first_start_reads_the_files_and_one_bit_is_still_noticed(place, model, reads, tmp_path):
    other = shutil.copytree(model, tmp_path / "other")
    time.sleep(tensor_files.SETTLED_SECONDS)
    start_together(model, other)
    assert sum(reads) == 2 * (model / "model.safetensors").stat().st_size
    reads.clear()
    start_together(model, other)
    assert not reads

    flip_a_bit(other, place)
    time.sleep(tensor_files.SETTLED_SECONDS)
    with pytest.raises(OptionError, match=r"weights differ: the digest of model\.safetensors is \w+ on host 1"):
        start_together(model, other)


def test_a_cache_that_is_damaged_or_cannot_be_written_stops_no_start(model, tmp_path, monkeypatch):
    other = shutil.copytree(model, tmp_path / "other")
    time.sleep(tensor_files.SETTLED_SECONDS)
    start_together(model, other)
    first, second = (tmp_path / "cache/tpu-mm/digests").iterdir()
    first.write_bytes(b"\xff")
    second.write_bytes(second.read_bytes()[:70])
    start_together(model, other)
    monkeypatch.setenv("XDG_CACHE_HOME", str(model / "config.json"))
    start_together(model, other)


def test_a_bucket_is_compared_with_a_bucket_unread_and_with_a_folder_in_full(model, gcs, reads):
    remote = gcs.put_folder("model", model)
    start_together(remote, model)
    reads.clear()
    start_together(remote, remote)
    assert not reads

    flip_a_bit(model, 0.6)
    for other in (model, gcs.put_folder("tuned", model)):
        with pytest.raises(OptionError, match="the hosts' weights differ"):
            start_together(remote, other)
    start_together(gcs.put_folder("model", model), model)
