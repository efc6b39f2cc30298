"""tpu-mm precompile"""

import json
from argparse import Namespace
from dataclasses import asdict

from precompile.target import named
from tpu_mm.cli.table import print_table
from tpu_mm.config.options import Config


def run(arguments: Namespace, config: Config) -> int:
    target = named(arguments.target) if arguments.target else None

    from tpu_mm.engine.setup import Setup  # after the target, whose errors should not wait for torch to import

    setup = Setup(config, target)
    setup.announce()
    reports = setup.builder().store(setup.graphs())
    summary = {"model": config.model, "target": setup.target.name, "bundle": str(config.bundle_path)}
    if arguments.json:
        print(json.dumps(summary | {"options": setup.summary(), "graphs": list(map(asdict, reports))}, indent=2))
        return 0
    print_table(
        [
            {
                "graph": report.graph,
                "status": "compiled" if report.compiled else "in bundle",
                "compile, s": f"{report.compile_seconds:.1f}",
                "temporaries, MiB (estimate)": f"{report.temporary_bytes / 2**20:.1f}",
            }
            for report in reports
        ]
    )
    print(f"{len(reports)} graphs for {summary['target']} are in {summary['bundle']}")
    return 0
