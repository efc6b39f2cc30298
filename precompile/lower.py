"""The child process that traces PyTorch functions to StableHLO. The only importer of torch_xla."""

import ctypes
import pickle
import sys
import sysconfig
import traceback
from collections.abc import Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree as pytree

from precompile import marker
from precompile.tracing import Constant, Lowered, LoweringJob, Shape


def preload_libpython() -> None:
    """torch_xla links against libpython, which conda and uv keep off the loader's path."""
    name = f"libpython{sysconfig.get_python_version()}.so.1.0"
    for folder in (sysconfig.get_config_var("LIBDIR"), Path(sys.base_prefix, "lib")):
        if folder and (library := Path(folder, name)).exists():
            ctypes.CDLL(str(library))
            return


def emit(name: str, operands: Sequence[torch.Tensor], results: Sequence[marker.ResultSpec], attributes: str) -> Any:
    from torch_xla.experimental.stablehlo_custom_call import stablehlo_custom_call

    shapes, dtypes = [list(shape) for shape, _ in results], [dtype for _, dtype in results]
    values = stablehlo_custom_call(list(operands), name, shapes, dtypes, backend_config=attributes)
    return [values] if len(results) == 1 else values


def describe(tensor: torch.Tensor) -> Shape:
    return Shape(tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."))


def lower(job: LoweringJob) -> Lowered:
    """Trace over placeholders, so that no weight is needed."""
    import torch_xla
    from torch_xla.core import xla_builder, xla_model

    holders = [xla_builder.create_placeholder_tensor(leaf.dims, getattr(torch, leaf.dtype)) for leaf in job.leaves]
    with torch.no_grad():
        results, tree = pytree.tree_flatten(job.function(*pytree.tree_map_only(int, holders.__getitem__, job.args)))
    leaf_of = {torch_xla._XLAC._xla_get_tensor_id(holder): index for index, holder in enumerate(holders)}
    # The module's parameters come in torch_xla's order, and include Python scalars and constant tensors.
    sources = [
        leaf_of[tensor_id] if tensor_id in leaf_of else Constant(value.cpu().tolist(), describe(value))
        for tensor_id, value in zip(*torch_xla._XLAC._get_tensors_xla_device_data_node(results))
    ]
    return Lowered(
        bytecode=xla_model.get_stablehlo_bytecode(results),
        sources=sources,
        leaves=[describe(result) for result in results],
        results=tree.unflatten(range(len(results))),
    )


def serve(parent: Connection) -> None:
    """Answer each job with its module, or with the text of its error, until the parent hangs up."""
    preload_libpython()
    marker.emit = emit
    while True:
        try:
            message = parent.recv_bytes()
        except EOFError:
            return
        try:
            parent.send(lower(pickle.loads(message)))
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            parent.send(f"{type(error).__name__}: {error} ({place.filename}:{place.lineno})")


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
