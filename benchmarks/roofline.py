"""The work in three 7B models' TPU graphs as they go into the compiler, and the roofline that follows from it.

It only lowers them, so it needs no libtpu. `tpu-mm precompile` adds the compiler's figures.
"""

import math
import sys
from collections import Counter
from contextlib import closing
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
from jax.sharding import AbstractDevice, Mesh

from precompile.compile import lower_graph
from precompile.cost import operations, work_of
from precompile.graph import Graph
from precompile.target import GIB, Target, accelerator, attached
from precompile.tracing import LoweringProcess
from tpu_mm.cli.table import print_table
from tpu_mm.config.sources import load_config
from tpu_mm.engine.config import EngineConfig
from tpu_mm.layers.linear import Linear
from tpu_mm.runner.memory_plan import plan_memory

MODELS = Path(__file__).parents[1] / "configs" / "models"
OPTIONS_BY_TARGET = {"v5e-4": {}, "v6e-1": {}, "v5e-1": {"quantization": "int8", "kv_cache_dtype": "fp8"}}
COLLECTIVES = ("all_reduce", "all_gather", "all_to_all", "collective_permute")


class Described(Target):
    """CPU devices in the chips' places. JAX keeps one mesh for them, so they can then serve for nothing else."""

    @property
    def platform(self) -> str:
        return "tpu"

    @cached_property
    def mesh(self) -> Mesh:
        assert self.chip
        mesh = super().mesh
        device = AbstractDevice(self.chip.kind, 1, "tpu")
        vars(mesh)["abstract_mesh"] = mesh.abstract_mesh.update(abstract_device=device)
        return mesh


def described(name: str) -> Target:
    wanted = accelerator(name)
    return Described(name, attached(wanted.devices).devices, wanted.chip)


def inspect(graph: Graph, engine_config: EngineConfig, lowering: LoweringProcess) -> dict[str, Any]:
    lowered = lower_graph(graph, engine_config.target, lowering)
    ops = list(operations(lowered))
    names = Counter(op.name.rpartition(".")[2] for op in ops)
    widened = [
        op.result.type for op in ops if op.name == "stablehlo.convert" and str(op.result.type.element_type) == "f32"
    ]
    return {
        "work": work_of(lowered),
        "collectives": sum(names[name] for name in COLLECTIVES),
        "sorts": names["sort"],
        "scatters": names["scatter"],
        "largest_upcast": max((math.prod(result.shape) for result in widened), default=0),
    }


def graph_kind(module_name: str) -> str:
    """The kind of graph that runs a module."""
    if "lm_head" in module_name:
        return "sample"
    return "decode" if module_name.startswith("decoder.") else "encode"


def own_flops(engine_config: EngineConfig, graph_name: str) -> int:
    """Two for each published weight and each row that it multiplies."""
    model = engine_config.model
    kind, *encoder, size = graph_name.split("-")
    total = 0
    for name, module in model.named_modules():
        if not isinstance(module, Linear) or graph_kind(name) != kind:
            continue
        num_rows = int(size)
        if kind == "encode" and (".layers." in name or "patch" in name):  # a tower has more patches than embeddings
            num_rows = model.graph_inputs(encoder[0]).num_patches(num_rows)
        total += 2 * num_rows * module.weight.numel()
    return total


def rows_for(model: str, target: str, lowering: LoweringProcess) -> list[dict[str, object]]:
    options = OPTIONS_BY_TARGET[target]
    engine_config = EngineConfig(load_config({"model": MODELS / model, **options}), described(target))
    shapes = engine_config.shapes
    chip = engine_config.target.chip
    assert chip
    plan = plan_memory(engine_config.model, engine_config.layout, shapes)
    print(f"{model} on {target}: weights {plan.weights / GIB:.2f} GiB, {shapes.num_kv_tokens} tokens of KV")

    graphs = {graph.name: graph for graph in engine_config.graphs()}
    encoder, buckets = next(iter(shapes.encoder_buckets.items()))
    rows = []
    for name in ("decode-16", "decode-2048", f"encode-{encoder}-{buckets[-1]}", "sample-128"):
        facts = inspect(graphs[name], engine_config, lowering)
        work = facts.pop("work")
        flops = engine_config.layout.tp_size * work.flops
        row = {
            "model": model,
            "target": " ".join([target, *options.values()]),
            "graph": name,
            "weights read, GiB": f"{work.weight_bytes / GIB:.2f}",
            "FLOPs, of the model's": f"{flops / own_flops(engine_config, name):.3f}",
            "roofline, ms": f"{work.roofline_seconds(chip) * 1e3:.2f}",
        }
        rows.append(row | facts)
    return rows


def main() -> None:
    jax.config.update("jax_num_cpu_devices", 4)
    rows = []
    with closing(LoweringProcess()) as lowering:
        for model in sys.argv[1:] or ["llava-1.5-7b", "qwen2.5-vl-7b", "qwen2-audio-7b"]:
            for target in OPTIONS_BY_TARGET:
                rows += rows_for(model, target, lowering)
    print_table(rows)


if __name__ == "__main__":
    main()
