"""Checkpoints that have only PyTorch's own weight files."""

import json
import os
import shutil

import numpy as np
import pytest
import torch

from tests.support.checkpoints.parts import weights_of


@pytest.fixture
def path(checkpoint_of, tmp_path):
    return shutil.copytree(checkpoint_of("OPT"), tmp_path / "copy") / "pytorch_model.bin"


def test_shards_of_half_precision_views_of_one_buffer_load(path):
    expected = weights_of(path.parent)
    tensors = torch.load(path)
    flat = torch.cat([each.flatten() for each in tensors.values()]).half().split([x.numel() for x in tensors.values()])
    views = {name: each.view(tensors[name].shape) for name, each in zip(tensors, flat)}
    shards = {name: f"pytorch_model-0000{1 + n % 2}-of-00002.bin" for n, name in enumerate(views)}
    for shard in set(shards.values()):
        torch.save({name: views[name] for name in views if shards[name] == shard}, path.with_name(shard))
    path.with_suffix(".bin.index.json").write_text(json.dumps({"weight_map": shards}))
    path.unlink()
    np.testing.assert_equal(weights_of(path.parent), {name: each.astype(np.float16) for name, each in expected.items()})


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-999]), "damaged"),
        (lambda path: path.write_bytes(b""), "damaged|cut short"),
        (lambda path: torch.save(torch.load(path), path, _use_new_zipfile_serialization=False), "older than PyTorch"),
        (lambda path: torch.save({"model": torch.load(path), "epoch": 3}, path), "more than tensors"),
    ],
)
def test_a_bad_file_is_named(spoil, message, path):
    spoil(path)
    with pytest.raises(ValueError, match=f"pytorch_model.bin.*({message})"):
        weights_of(path.parent)


def test_code_in_the_file_is_not_run(path):
    class Code:
        def __reduce__(self):
            return os.mkdir, (str(path.with_name("ran")),)

    torch.save({"weight": Code()}, path)
    with pytest.raises(ValueError, match="more than tensors"):
        weights_of(path.parent)
    assert not path.with_name("ran").exists()
