"""Prints facts about graphs as the TPU compiler leaves them. libtpu needs a process of its own.

The argument is JSON: a list of [target, options, names of graphs].
"""

import json
import math
import re
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import jax

from precompile.compile import compile_graph, lower_graph
from precompile.target import named
from precompile.tracing import LoweringProcess
from tpu_mm.config.sources import load_config
from tpu_mm.engine.config import EngineConfig
from tpu_mm.runner.memory_plan import plan_memory

INSTRUCTION = re.compile(r"^ +(?:ROOT )?%(\S+) = (.*?) ([a-z-]+)\((.*?)\)(.*)$", re.MULTILINE)
COLLECTIVES = ("all-reduce", "all-gather", "all-to-all", "reduce-scatter", "collective-permute")
TYPES = {"bfloat16": "bf16", "int8": "s8", "float8_e4m3fn": "f8e4m3fn"}
READS = re.compile(r" (convolution|dot|gather|scatter|dynamic-slice|dynamic-update-slice)\(")


def values(shape):
    return max(math.prod(map(int, filter(None, dims.split(",")))) for dims in re.findall(r"\w\[([\d,]*)\]", shape))


def resident(graph):
    """A device's part of each matrix, each layer's pages and the pool. A table of positions is there to be added."""
    weights, state = graph.args[:2]
    arrays = [each for name, each in weights.items() if "position" not in name] + jax.tree.leaves(state)
    shapes = [(each.sharding.shard_shape(each.shape) if each.sharding else each.shape) for each in arrays]
    typed = [(TYPES.get(each.dtype.name), shape) for each, shape in zip(arrays, shapes)]
    return tuple(f"{kind}[{','.join(map(str, shape))}]" for kind, shape in typed if kind and len(shape) > 1)


def copies(text, shapes):
    """What reads an argument of these shapes, or a view of one, other than to prefetch, multiply or index it."""
    bodies = dict(re.findall(r"^(?:ENTRY )?%(\S+) \([^\n]*\{\n(.*?)^\}", text, re.MULTILINE | re.DOTALL))

    def does_work(rest):
        called = [bodies[name] for name in re.findall(r"calls=%([\w.-]+)", rest)]
        return "tpu_custom_call" in rest or any(READS.search(body) or does_work(body) for body in called)

    held, found = {}, []
    for name, shape, op, operands, rest in INSTRUCTION.findall(text[text.index("\nENTRY") :]):
        sources = [held[each] for each in re.findall(r"%([\w.-]+)", operands) if each in held]
        prefetch = op in ("copy-start", "slice-start") and "S(1)" in shape
        view = op in ("bitcast", "copy-done", "slice-done", "get-tuple-element") or "ConcatBitcast" in rest
        if op == "parameter" and shape.startswith(shapes):
            held[name] = values(shape)
        elif sources and (prefetch or view or (does_work(rest) and values(shape) in sources and "scatter" in rest)):
            held[name] = max(sources)
        elif sources and op != "tuple" and not does_work(rest) and values(shape) >= max(sources) / 2:
            found.append(f"{name} = {shape} {op}({operands})")
    assert held
    return found


def facts(graph, engine_config, lowering):
    compiled, entry = compile_graph(graph, engine_config.target, lower_graph(graph, engine_config.target, lowering))
    text, plan = compiled.as_text(), plan_memory(engine_config.model, engine_config.layout, engine_config.shapes)
    instructions = INSTRUCTION.findall(text)
    return entry.facts | {
        "kernels": Counter(name.split(".")[0] for name, *_, rest in instructions if '"tpu_custom_call"' in rest),
        "collectives": Counter(
            kind for each in instructions if (kind := each[2].removesuffix("-start")) in COLLECTIVES
        ),
        "copies": copies(text, resident(graph)),
        "in_place_bytes": compiled.memory_analysis().alias_size_in_bytes,
        "plan": vars(plan),
    }


def spoiled(graph):
    """Decode as it must not be: the cache is not given up, and a weight is scaled on every step."""

    def function(call, weights, *rest):
        name = next(name for name in weights if "down_proj" in name)
        return graph.function(call, weights | {name: jax.lax.optimization_barrier(weights[name] * 2)}, *rest)

    return replace(graph, function=function, donate=())


if __name__ == "__main__":
    lowering, jobs = LoweringProcess(), {}
    with ThreadPoolExecutor(2) as threads:
        for target, options, names in json.loads(sys.argv[1]):
            engine_config = EngineConfig(load_config(options), named(target))
            graphs = {graph.name: graph for graph in engine_config.graphs()}
            graphs["spoiled"] = spoiled(graphs["decode-16"])
            jobs |= {f"{target} {name}": threads.submit(facts, graphs[name], engine_config, lowering) for name in names}
    lowering.close()
    print(json.dumps({name: job.result() for name, job in jobs.items()}))
