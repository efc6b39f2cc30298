"""The child process that traces PyTorch functions to StableHLO. It is the only importer of torch_xla."""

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
from precompile.tracing import Constant, LoweringJob, Shape, TorchModule


def serve(parent: Connection) -> None:
    """Answer each job with its module, or with the text of its error, until the parent hangs up."""
    _preload_libpython()
    marker.emit = _emit_marker
    while True:
        try:
            message = parent.recv_bytes()
        except EOFError:
            return
        try:
            parent.send(lower(pickle.loads(message)))
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            parent.send(f"{type(error).__name__}: {error} ({frame.filename}:{frame.lineno})")


def lower(job: LoweringJob) -> TorchModule:
    """Trace the function on placeholder tensors, so that no weights are needed."""
    import torch_xla
    from torch_xla.core import xla_builder, xla_model

    inputs = [xla_builder.create_placeholder_tensor(leaf.dims, getattr(torch, leaf.dtype)) for leaf in job.leaves]
    args = pytree.tree_map_only(int, lambda index: inputs[index], job.args)
    with torch.no_grad():
        results, result_tree = pytree.tree_flatten(job.function(*args))

    # The module's parameters come in torch_xla's order, and include Python scalars and constant tensors.
    input_indices = {torch_xla._XLAC._xla_get_tensor_id(tensor): index for index, tensor in enumerate(inputs)}
    tensor_ids, tensors = torch_xla._XLAC._get_tensors_xla_device_data_node(results)
    sources: list[int | Constant] = []
    for tensor_id, tensor in zip(tensor_ids, tensors):
        if tensor_id in input_indices:
            sources.append(input_indices[tensor_id])
        else:
            sources.append(Constant(tensor.cpu().tolist(), Shape.of(tensor)))

    return TorchModule(
        bytecode=xla_model.get_stablehlo_bytecode(results),
        sources=sources,
        leaves=[Shape.of(result) for result in results],
        results=result_tree.unflatten(range(len(results))),
    )


def _emit_marker(
    name: str, operands: Sequence[torch.Tensor], results: Sequence[marker.ResultSpec], attributes: str
) -> Any:
    """A marker is a custom call, with its attributes as the backend config."""
    from torch_xla.experimental.stablehlo_custom_call import stablehlo_custom_call

    shapes = [list(shape) for shape, _ in results]
    dtypes = [dtype for _, dtype in results]
    values = stablehlo_custom_call(list(operands), name, shapes, dtypes, backend_config=attributes)
    return [values] if len(results) == 1 else values


def _preload_libpython() -> None:
    """torch_xla links against libpython, which conda and uv keep off the loader's path."""
    name = f"libpython{sysconfig.get_python_version()}.so.1.0"
    for folder in (sysconfig.get_config_var("LIBDIR"), Path(sys.base_prefix, "lib")):
        if folder and Path(folder, name).exists():
            ctypes.CDLL(str(Path(folder, name)))
            return


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
