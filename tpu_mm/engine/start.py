"""From a setup to a runner that is ready: the weights, the graphs and the warm-up. Every host does the same."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from precompile.executable import weights_of
from precompile.key import key_of
from tpu_mm.engine.setup import Setup
from tpu_mm.hosts.agreement import agree
from tpu_mm.hosts.group import Group
from tpu_mm.models.weights import Weights
from tpu_mm.runner.memory import out_of_memory_explained
from tpu_mm.runner.placement import place_weights, regroup
from tpu_mm.runner.runner import Runner


def start_runner(setup: Setup, group: Group | None = None) -> Runner:
    setup.announce()
    layout, shapes, target = setup.layout, setup.shapes, setup.target
    if group:
        agree_on_graphs(setup, group)
    # Weights first: a bad checkpoint is reported in seconds, and a compile can take minutes.
    weights = Weights(setup.model, setup.checkpoint.weight_files())
    if group:
        _agree_on_weights(weights, group)
    with out_of_memory_explained():
        placed = place_weights(weights, layout, shapes.dtype, target)
    graphs = setup.graphs()
    executables: Mapping[str, Any] = setup.builder(group).load(graphs)
    taken = {graph.name: weights_of(executables[graph.name]) for graph in graphs if graph.weighted}
    if group:
        executables = {name: group.progress.counted(each) for name, each in executables.items()}

    def on_devices() -> Runner:
        with out_of_memory_explained():
            regroup(placed, layout, target, executables)
            bound = {name: partial(executables[name], {x: placed[x] for x in names}) for name, names in taken.items()}
            runner = Runner(setup.model, shapes, target, {**executables, **bound})
            if target.chip:
                runner.warm_up()
        return runner

    return group.call(on_devices) if group else on_devices()


def agree_on_graphs(setup: Setup, group: Group) -> None:
    graphs = setup.graphs()
    key = {name: value for name, value in key_of(graphs[0], setup.target).items() if name != "cpu_features"}
    agree(group, "models", key | {"the list of graphs": [graph.name for graph in graphs]})


def _agree_on_weights(weights: Weights, group: Group) -> None:
    """No host reads all of them, so this goes by the files' checksums where all have them, and else by samples."""
    first, *others = everyone = group.gather(weights.checksums())
    known = all(all(checksums.values()) for checksums in everyone)
    if not known or any(checksums != first for checksums in others):
        agree(group, "weights", {f"the tensor {name}": sample for name, sample in weights.samples().items()})
    if known:
        agree(group, "weights", {f"the checksum of {name}": each for name, each in weights.checksums().items()})
