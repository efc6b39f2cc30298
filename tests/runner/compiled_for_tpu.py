"""Prints facts about a model's decode graph as the TPU compiler leaves it. libtpu needs a process of its own."""

import json
import sys

from precompile.build import compile_graph
from precompile.child import LoweringProcess
from precompile.target import named
from tpu_mm.config.sources import load_config
from tpu_mm.engine.setup import Setup

setup, lowering = Setup(load_config(json.loads(sys.argv[1])), named("v5e-1")), LoweringProcess()
graph = setup.graphs()[0]
compiled = compile_graph(graph, setup.target, lowering)
lowering.close()
kernels = [line for line in compiled.as_text().splitlines() if '"tpu_custom_call"' in line]
facts = {
    "attention_kernels": sum("ragged_paged_attention" in line for line in kernels),
    "in_place_bytes": compiled.memory_analysis().alias_size_in_bytes,
    "temporary_bytes": compiled.memory_analysis().temp_size_in_bytes,
    "kv_bytes": sum(pages.size * pages.dtype.itemsize for pages in graph.args[1]),
}
print(json.dumps(facts))
