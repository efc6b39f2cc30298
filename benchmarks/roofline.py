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
CASES = [("v5e-4", {}), ("v6e-1", {}), ("v5e-1", {"quantization": "int8", "kv_cache_dtype": "fp8"})]
COLLECTIVES = ("all_reduce", "all_gather", "all_to_all", "collective_permute")


class Described(Target):
    """CPU devices in the chips' places. JAX keeps one mesh for them, so they can then serve for nothing else."""

    @property
    def platform(self) -> str:
        return "tpu"

    @cached_property
    def mesh(self) -> Mesh:
        assert self.chip
        mesh, device = super().mesh, AbstractDevice(self.chip.kind, 1, "tpu")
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
        "largest_upcast": max((math.prod(each.shape) for each in widened), default=0),
    }


def own_flops(engine_config: EngineConfig, name: str) -> int:
    """Two for each published weight and row that it meets. A tower's layers meet patches, and its projector rows."""
    kind, *_, size = name.split("-")
    total = 0
    for part, module in engine_config.model.named_modules():
        own = "sample" if "lm_head" in part else "decode" if part.startswith("decoder.") else "encode"
        if isinstance(module, Linear) and own == kind:
            patches = kind == "encode" and (".layers." in part or "patch" in part)
            rows = engine_config.model.graph_inputs(name.split("-")[1]).patches(int(size)) if patches else int(size)
            total += 2 * rows * module.weight.numel()
    return total


def rows_of(model: str, target: str, options: dict[str, str], lowering: LoweringProcess) -> list[dict[str, object]]:
    engine_config = EngineConfig(load_config({"model": MODELS / model, **options}), described(target))
    graphs, shapes, rows = {graph.name: graph for graph in engine_config.graphs()}, engine_config.shapes, []
    encoder, buckets = next(iter(shapes.encoder_buckets.items()))
    plan = plan_memory(engine_config.model, engine_config.layout, shapes)
    kv_tokens = shapes.num_kv_pages * shapes.page_size
    print(f"{model} on {target}: weights {plan.weights / GIB:.2f} GiB, {kv_tokens} tokens of KV")
    for name in ("decode-16", "decode-2048", f"encode-{encoder}-{buckets[-1]}", "sample-128"):
        facts = inspect(graphs[name], engine_config, lowering)
        work = facts.pop("work")
        assert engine_config.target.chip
        flops = engine_config.layout.tp_size * work.flops
        figures = {
            "weights read, GiB": f"{work.weight_bytes / GIB:.2f}",
            "FLOPs, of the model's": f"{flops / own_flops(engine_config, name):.3f}",
            "roofline, ms": f"{work.roofline_seconds(engine_config.target.chip) * 1e3:.2f}",
        }
        rows.append(
            {"model": model, "target": " ".join([target, *options.values()]), "graph": name, **figures, **facts}
        )
    return rows


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    with closing(LoweringProcess()) as process:
        models = sys.argv[1:] or ["llava-1.5-7b", "qwen2.5-vl-7b", "qwen2-audio-7b"]
        print_table([row for model in models for case in CASES for row in rows_of(model, *case, process)])
