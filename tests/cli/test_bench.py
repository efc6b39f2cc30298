"""The bench's parts. test_commands.py runs the whole."""

import subprocess
import sys
import weakref

import torch

from tests.support.fixtures import SMALL
from tpu_mm.cli.bench.limits import encoder_flops
from tpu_mm.cli.bench.served import Server
from tpu_mm.cli.bench.workloads import START_PEER, Bench
from tpu_mm.cli.reference import Question, QuickBfloat16
from tpu_mm.config.sources import load_config


def test_an_engine_that_has_served_gives_its_memory_back(checkpoint_of, engines):
    engines("Llama")  # fills the bundle
    bench = Bench(load_config({"model": checkpoint_of("Llama"), **SMALL}), 1)
    Server(bench.engine_config.config).seconds(bench.engine, [Question("Hi")], 2)
    runner = weakref.ref(bench.engine.core.executor)
    bench._release_models()
    assert runner() is None


def test_the_encoders_flops_are_those_of_its_products_and_attention(checkpoint_of):
    bench = Bench(load_config({"model": checkpoint_of("Llava"), **SMALL}), 1)
    config = bench.engine_config.checkpoint.config
    tower, text = config.vision_config, config.text_config.hidden_size
    width, patches = tower.hidden_size, (tower.image_size // tower.patch_size) ** 2
    layer = (patches + 1) * (4 * width**2 + 2 * width * tower.intermediate_size + 2 * (patches + 1) * width)
    outside = patches * (3 * tower.patch_size**2 * width + width * text + text**2)
    assert encoder_flops(bench.reference, bench._questions(1)[0]) == 2 * (tower.num_hidden_layers * layer + outside)


def test_the_peers_timed_start_imports_nothing_of_the_engine():
    imports = START_PEER.partition(";")[0]
    code = f"{imports}; import sys; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"jax", "tpu_mm.engine", "tpu_mm.inputs"} & set(modules)


def test_the_references_quick_bfloat16_rounds_as_pytorchs_own_does():
    torch.manual_seed(0)
    layers = torch.nn.Conv2d(3, 8, 4), torch.nn.Linear(16, 64)
    pixels = torch.randn(2, 3, 16, 16).bfloat16()
    for layer in layers:
        expected = layer.bfloat16()(pixels)
        with QuickBfloat16():
            quick = layer(pixels)
        assert quick.dtype == torch.bfloat16 and (quick == expected).float().mean() > 0.99
