"""Compiles a few layers of each family for v5e, and prints its name. libtpu needs a process of its own.

The argument is a folder for the config files.
"""

import sys
from pathlib import Path

from precompile.target import named
from scripts.plan_families import SMALLEST_MODELS
from tests.support.shallow import few_layers
from tpu_mm.config.sources import load_config
from tpu_mm.engine.config import EngineConfig
from tpu_mm.runner.graphs import decode_name, encode_name
from tpu_mm.runner.memory_plan import plan_memory

if __name__ == "__main__":
    for case in SMALLEST_MODELS:
        folder = few_layers(case.folder(), Path(sys.argv[1]))
        engine_config = EngineConfig(load_config({"model": folder}), named(case.target))
        shapes = engine_config.shapes
        wanted = {encode_name(encoder, buckets[-1]) for encoder, buckets in shapes.encoder_buckets.items()}
        wanted.add(decode_name(shapes.token_buckets[0]))
        reports = engine_config.builder().store([graph for graph in engine_config.graphs() if graph.name in wanted])
        plan = plan_memory(engine_config.model, engine_config.layout, shapes)
        needed = plan.resident + max(report.temporary_bytes for report in reports) + plan.code
        assert needed <= engine_config.backend.device_memory, case.model
        print(type(engine_config.model).__name__)
