"""Pads a model's weights, splits them over the devices and puts them there.

A model's code takes its sizes from its weights, so it never learns of this.

A file stores a matrix row by row, so a shard of its columns cannot be read by itself. On several hosts, each device
gets a shard of such a matrix's rows, and a `regroup` graph then trades them for columns. For a stack of experts'
matrices, a row is one expert.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from precompile.graph import Graph
from precompile.target import AXIS, Target
from tpu_mm.config.options import Config
from tpu_mm.kernels.backend import Backend
from tpu_mm.kernels.page_types import PageLayout, round_up
from tpu_mm.kernels.sharding import MESH_AXES, expert_axes, partition_spec
from tpu_mm.layers.experts import Experts, ExpertStack
from tpu_mm.layers.linear import ZERO, Axes, Heads, Linear, ParamSource, param_sources, quantize
from tpu_mm.loader.weights import READERS, Weights
from tpu_mm.models.interfaces import Model
from tpu_mm.models.names import DECODER

BY_ROWS = PartitionSpec(AXIS)
BY_COLUMNS = PartitionSpec(None, AXIS)


class DeviceTensor(NamedTuple):
    """An array on the devices."""

    shape: tuple[int, ...]
    axes: Axes
    dtype: str | None  # None for the model's
    sources: tuple[str, ...]  # the names of the parameters that it is made from


class WeightLayout:
    """The arrays that hold a model's parameters: padded, and perhaps quantised or fused."""

    def __init__(
        self, model: Model, tp_size: int, backend: Backend, *, int8: bool = False, expert_parallel: bool = False
    ) -> None:
        self.tp_size = tp_size
        self.backend = backend
        self.int8 = int8
        self._experts = {name: module for name, module in model.named_modules() if isinstance(module, Experts)}
        self.expert_parallel = expert_parallel and tp_size > 1 and bool(self._experts)
        self.param_sources = {name: self.padded(source) for name, source in param_sources(model).items()}
        self.tensors = {
            name: DeviceTensor(source.shape, source.axes, dtype=None, sources=(name,))
            for name, source in self.param_sources.items()
        }
        for name, module in model.named_modules():
            packed_modules = getattr(module, "packed_modules", ())
            if int8:
                if isinstance(module, Linear):
                    self._quantize(name)
                elif isinstance(module, ExpertStack):
                    self._quantize_experts(name)
            elif packed_modules and backend.fuses_linears and tp_size == 1 and name.startswith(DECODER):
                self._fuse([f"{name}.{child}" for child in packed_modules])

    @classmethod
    def from_config(cls, config: Config, model: Model, tp_size: int, backend: Backend) -> Self:
        int8 = config.quantization == "int8"
        return cls(model, tp_size, backend, int8=int8, expert_parallel=config.enable_expert_parallel)

    def shard_shape(self, array: ParamSource | DeviceTensor) -> tuple[int, ...]:
        """The shape of one device's part."""
        shape = list(array.shape)
        axis = split_axis(array)
        if axis is not None:
            shape[axis] //= self.tp_size
        return tuple(shape)

    def bytes_per_device(self, dtype: str, names: Iterable[str] | None = None) -> int:
        """Of the named tensors, or of all."""
        total = 0
        for name in self.tensors if names is None else names:
            tensor = self.tensors[name]
            total += math.prod(self.shard_shape(tensor)) * jnp.dtype(tensor.dtype or dtype).itemsize
        return total

    def bytes_per_token(self, dtype: str) -> int:
        """What a device must read for a decode step: the decoder, less the tables that it only looks rows up in.

        Of the experts it reads those that one token chooses.
        """
        lookup_tables = ["embed_positions", "extra_tokens", "per_layer.table"]
        if any(name.startswith(f"{DECODER}lm_head.") for name in self.tensors):  # or else the table is the head too
            lookup_tables.append("embed_tokens")
        looked_up = tuple(f"{DECODER}{table}." for table in lookup_tables)
        names = [name for name in self.tensors if name.startswith(DECODER) and not name.startswith(looked_up)]
        total = self.bytes_per_device(dtype, names)
        for module_name, experts in self._experts.items():
            stacks = [name for name in names if name.startswith(f"{module_name}.")]
            num_held = self.tensors[stacks[0]].shape[0]  # with any padding
            total -= self.bytes_per_device(dtype, stacks) * (num_held - experts.top_k) // num_held
        return total

    def expert_values_per_token(self) -> int:
        """The most temporary values that a device holds for a token in a layer's experts, or 0 if there are none.

        Each choice is compared with every expert, and has a few copies of its row, at both of the row's widths.
        """
        most = 0
        for name, experts in self._experts.items():
            num_experts, intermediate_size, width = self.shard_shape(self.param_sources[f"{name}.gate_proj.weight"])
            most = max(most, experts.top_k * (num_experts + 3 * intermediate_size + 4 * width))
        return most

    def _quantize(self, linear: str) -> None:
        """The scales are split as the matrix is. Where that is by columns, each device gets a column of them."""
        matrix = self.tensors.pop(f"{linear}.weight")
        num_columns = self.tp_size if split_axis(matrix) == 1 else 1
        self.tensors[f"{linear}.int8"] = matrix._replace(dtype="int8")
        self.tensors[f"{linear}.scales"] = matrix._replace(shape=(matrix.shape[0], num_columns), dtype="float32")

    def _quantize_experts(self, module: str) -> None:
        """Each output of each expert has a scale. Where the devices split the inputs, each gets a copy of those."""
        stack = self.tensors.pop(f"{module}.weight")
        output_axis = self.param_sources[f"{module}.weight"].expert_output_axis
        assert output_axis
        num_copies = 1 if split_axis(stack) in (0, output_axis) else self.tp_size
        scales_shape = (stack.shape[0], num_copies * stack.shape[output_axis])
        self.tensors[f"{module}.int8"] = stack._replace(dtype="int8")
        self.tensors[f"{module}.scales"] = stack._replace(shape=scales_shape, dtype="float32")

    def _fuse(self, linears: list[str]) -> None:
        """Stack the matrices of layers that take the same input. The first layer holds the result."""
        matrices = [self.tensors.pop(f"{linear}.weight") for linear in linears]
        num_outputs = sum(matrix.shape[0] for matrix in matrices)
        self.tensors[f"{linears[0]}.joined"] = DeviceTensor(
            shape=(num_outputs, matrices[0].shape[1]),
            axes=matrices[0].axes,
            dtype=None,
            sources=tuple(matrix.sources[0] for matrix in matrices),
        )

    def padded(self, source: ParamSource) -> ParamSource:
        """The same parameter, with each split axis padded so that the devices get equal shards."""
        if source.expert_output_axis:
            source = replace(source, axes=expert_axes(self.expert_parallel))
        select = dict(source.select)
        for axis, (axis_name, size) in enumerate(zip(source.axes, source.shape)):
            if not (axis_name and MESH_AXES[axis_name]):
                continue
            indices = _padded_indices(
                axis_name, size, heads=source.heads, tp_size=self.tp_size, page_layout=self.backend.page_layout
            )
            if len(indices) > size:
                stored_indices = source.select.get(axis, np.arange(size))
                select[axis] = np.where(indices == ZERO, ZERO, stored_indices[indices])
        return replace(source, select=select)


def split_axis(array: ParamSource | DeviceTensor) -> int | None:
    for axis, axis_name in enumerate(array.axes):
        if MESH_AXES[axis_name]:
            return axis
    return None


def arrange_heads(heads: Heads, tp_size: int, page_layout: PageLayout) -> dict[str, np.ndarray]:
    """For the axes of query heads and of KV heads: the checkpoint's head, or ZERO, at each index.

    Every device gets whole KV heads, with the query heads that read them. Where there are devices to spare, each KV
    head is copied, and its query heads are dealt out among the copies.
    """
    num_copies = max(tp_size // heads.kv, 1)
    kv_heads_per_device = math.ceil(heads.kv * num_copies / tp_size)
    if heads.paged:
        kv_heads_per_device = page_layout.padded_kv_heads(kv_heads_per_device)
    num_kv_heads = tp_size * kv_heads_per_device
    queries_per_kv = heads.query // heads.kv
    queries_per_copy = math.ceil(queries_per_kv / num_copies)
    query_groups = np.arange(heads.query).reshape(heads.kv, queries_per_kv)
    query_heads = _pad_indices(query_groups, num_copies * queries_per_copy).ravel()
    kv_heads = np.arange(heads.kv).repeat(num_copies)
    return {
        "query_heads": _pad_indices(query_heads, num_kv_heads * queries_per_copy),
        "kv_heads": _pad_indices(kv_heads, num_kv_heads),
    }


@cache
def _padded_indices(
    axis_name: str, size: int, *, heads: Heads | None, tp_size: int, page_layout: PageLayout
) -> np.ndarray:
    """For each index of the padded axis, the parameter's own index or ZERO."""
    if not heads:
        return _pad_indices(np.arange(size), round_up(size, tp_size))
    head_indices = arrange_heads(heads, tp_size, page_layout)[axis_name][:, None]
    return np.where(head_indices == ZERO, ZERO, head_indices * heads.dim + np.arange(heads.dim)).ravel()


def _pad_indices(indices: np.ndarray, length: int) -> np.ndarray:
    """Pad the last axis to `length` with ZERO."""
    padding = [(0, 0)] * indices.ndim
    padding[-1] = (0, length - indices.shape[-1])
    return np.pad(indices, padding, constant_values=ZERO)


def place_weights(weights: Weights, layout: WeightLayout, dtype: str, target: Target) -> dict[str, jax.Array]:
    """Read the weights onto the devices. On several hosts, `regroup` must follow."""

    def place_group(names: list[str]) -> dict[str, jax.Array]:
        """A group is one array, or an int8 matrix and its scales. Those two come from one reading."""
        arrays_by_rows: dict[tuple[int, int], list[np.ndarray]] = {}

        def read_shard(number: int, index: tuple[slice, ...]) -> np.ndarray:
            rows = index[0]
            key = (rows.start, rows.stop)
            if key not in arrays_by_rows:
                arrays_by_rows[key] = _read_rows(weights, layout, names=names, dtype=dtype, rows=rows)
            return arrays_by_rows[key][number]

        return {
            name: _put(layout.tensors[name], partial(read_shard, number), target) for number, name in enumerate(names)
        }

    groups: dict[tuple[str, ...], list[str]] = {}
    for name, tensor in layout.tensors.items():
        groups.setdefault(tensor.sources, []).append(name)
    placed = {}
    threads = ThreadPoolExecutor(READERS)
    try:
        for arrays in threads.map(place_group, groups.values()):
            placed.update(arrays)
    finally:
        threads.shutdown(cancel_futures=True)
    return placed


def _read_rows(
    weights: Weights, layout: WeightLayout, *, names: list[str], dtype: str, rows: slice
) -> list[np.ndarray]:
    """Some rows of each array of a group."""
    tensor = layout.tensors[names[0]]
    is_quantized = tensor.dtype is not None
    if is_quantized and layout.param_sources[tensor.sources[0]].expert_output_axis:
        return _read_quantized_experts(weights, layout, names=names, rows=rows)
    read_dtype = "float32" if is_quantized else dtype
    parts = [weights.read(name, layout.param_sources[name], read_dtype, rows) for name in tensor.sources]
    if not is_quantized:
        return parts if len(parts) == 1 else [np.concatenate(parts)]
    matrix, scales = quantize(parts[0])
    num_scale_columns = layout.tensors[names[1]].shape[1]
    return [matrix, scales.repeat(num_scale_columns, axis=1)]


def _read_quantized_experts(
    weights: Weights, layout: WeightLayout, *, names: list[str], rows: slice
) -> list[np.ndarray]:
    """One expert at a time, since a whole stack in float32 takes gigabytes."""
    stack_tensor, scales_tensor = (layout.tensors[name] for name in names)
    (name,) = stack_tensor.sources
    source = layout.param_sources[name]
    experts = range(rows.start or 0, rows.stop or stack_tensor.shape[0])
    stack = np.empty((len(experts), *stack_tensor.shape[1:]), np.int8)
    scales = np.empty((len(experts), scales_tensor.shape[1]), np.float32)
    outputs_first = source.expert_output_axis == 1
    for place, expert in enumerate(experts):
        (matrix,) = weights.read(name, source, "float32", slice(expert, expert + 1))
        values, output_scales = quantize(matrix if outputs_first else matrix.T)
        stack[place] = values if outputs_first else values.T
        scales[place] = np.resize(output_scales, scales.shape[1])  # which repeats them for each device
    return [stack, scales]


def _put(tensor: DeviceTensor, read_shard: Callable[[Any], np.ndarray], target: Target) -> jax.Array:
    if split_axis(tensor) != 1:
        array = jax.make_array_from_callback(tensor.shape, target.sharding(partition_spec(tensor.axes)), read_shard)
    elif target.hosts > 1:
        shape = _with_padded_rows(tensor.shape, len(target.devices))
        array = jax.make_array_from_callback(shape, target.sharding(BY_ROWS), read_shard)
    else:
        matrix = read_shard((slice(None),))
        array = jax.device_put(matrix, target.sharding(BY_COLUMNS))
    return array.block_until_ready()  # waiting lets go of the host's copy


def regroup(placed: dict[str, jax.Array], layout: WeightLayout, target: Target, executables: Mapping[str, Any]) -> None:
    """Trade rows for columns. It works in place, so that a device never holds two copies of more than one tensor."""
    for name, tensor in _tensors_to_regroup(layout, target).items():
        executable = executables[_regroup_name(tensor)]
        placed[name] = executable(placed[name]).block_until_ready()


def regroup_graphs(layout: WeightLayout, *, dtype: str, target: Target, key: Mapping[str, Any]) -> list[Graph]:
    """One graph for each shape and type of matrix that `regroup` handles."""

    def make_graph(name: str, tensor: DeviceTensor) -> Graph:
        def trade_shards(rows: jax.Array) -> jax.Array:
            columns = jax.lax.all_to_all(rows, AXIS, split_axis=1, concat_axis=0, tiled=True)
            return columns[: tensor.shape[0]]

        trade = jax.shard_map(trade_shards, mesh=target.mesh, in_specs=BY_ROWS, out_specs=BY_COLUMNS)
        shape = _with_padded_rows(tensor.shape, layout.tp_size)
        matrix = jax.ShapeDtypeStruct(shape, jnp.dtype(tensor.dtype or dtype), sharding=target.sharding(BY_ROWS))
        return Graph(name=name, function=lambda _, rows: trade(rows), args=(matrix,), key=key, results=BY_COLUMNS)

    by_graph_name = {_regroup_name(tensor): tensor for tensor in _tensors_to_regroup(layout, target).values()}
    return [make_graph(name, by_graph_name[name]) for name in sorted(by_graph_name)]


def _tensors_to_regroup(layout: WeightLayout, target: Target) -> dict[str, DeviceTensor]:
    if target.hosts == 1:
        return {}
    return {name: tensor for name, tensor in layout.tensors.items() if split_axis(tensor) == 1}


def _with_padded_rows(shape: tuple[int, ...], tp_size: int) -> tuple[int, ...]:
    return round_up(shape[0], tp_size), *shape[1:]


def _regroup_name(tensor: DeviceTensor) -> str:
    name = f"regroup-{'x'.join(map(str, tensor.shape))}"
    return f"{name}-{tensor.dtype}" if tensor.dtype else name
