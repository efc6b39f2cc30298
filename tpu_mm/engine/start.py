"""From a setup to a runner that is ready: the weights, the graphs and the warm-up. Every host does the same."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from precompile.executable import weights_of
from precompile.key import key_of
from tpu_mm.engine.setup import Setup
from tpu_mm.hosts.agreement import agree
from tpu_mm.hosts.group import Group
from tpu_mm.models.digests import checksums, digests
from tpu_mm.models.tensor_files import TensorFile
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
    files = setup.checkpoint.weight_files()
    if group:
        agree_on_weights(files, group)
    weights = Weights(setup.model, files)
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


def agree_on_weights(files: Sequence[TensorFile], group: Group) -> None:
    """By the store's own checksums where every host has them, since those cost nothing."""
    stored = checksums(files)
    everyone_has_them = all(group.gather(stored is not None))
    found = stored if stored and everyone_has_them else digests(files)
    agree(group, "weights", {f"the digest of {name}": digest for name, digest in found.items()})
