"""Links a traced PyTorch module into a JAX graph, with each marker replaced by the target's kernel."""

import json
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.extend.mlir import deserialize_portable_artifact, ir
from jax.interpreters import mlir

from precompile.graph import Kernels
from precompile.tracing import Constant, LoweringJob, Shape, TorchModule

DTYPE_OF_MLIR_TYPE = {
    "f32": "float32",
    "bf16": "bfloat16",
    "i32": "int32",
    "i16": "int16",
    "i8": "int8",
    "i1": "bool",
    "f8E4M3FN": "float8_e4m3fn",
}
FP8 = "float8_e4m3fn"
# torch_xla has no fp8 placeholder. Such an array is traced as bytes, so it may only pass through markers.
FP8_STAND_IN = "uint8"
MATMUL_OPS = ("stablehlo.dot_general", "stablehlo.convolution")
HIGHEST_PRECISION = "[#stablehlo<precision HIGHEST>, #stablehlo<precision HIGHEST>]"
MARKER_ATTRIBUTE = "precompile.marker"  # on the call of a kernel: the marker that it has replaced, as JSON

# The JAX primitive that stands for a call of a PyTorch module. Its `splice` parameter does the work.
_torch_module_p = Primitive("torch_module")
_torch_module_p.multiple_results = True
_torch_module_p.def_abstract_eval(lambda *_, splice: splice.result_avals)
mlir.register_lowering(_torch_module_p, lambda ctx, *operands, splice: splice.lower(ctx, operands))


class Marker(NamedTuple):
    name: str
    operands: list[Shape]
    attributes: dict[str, Any]


def marker_of(call: Any) -> Marker | None:
    """What the model asked for, if this operation of a lowered graph calls a kernel."""
    if MARKER_ATTRIBUTE not in call.attributes:
        return None
    name, operands, attributes = json.loads(_string_attribute(call, MARKER_ATTRIBUTE))
    return Marker(name, [Shape(tuple(dims), dtype) for dims, dtype in operands], attributes)


def call_torch(
    lower: Callable[[LoweringJob], TorchModule], kernels: Kernels, function: Callable[..., Any], *args: Any
) -> Any:
    """With its first two arguments bound, this is a `TorchCall`."""
    leaves, tree = jax.tree.flatten(args)
    indexed_args = jax.tree.unflatten(tree, range(len(leaves)))
    module = lower(LoweringJob(function, indexed_args, [_traced_shape(leaf) for leaf in leaves]))
    operands = [leaves[source] for source in module.sources if isinstance(source, int)]
    results = _torch_module_p.bind(*operands, splice=_Splice(module, kernels))
    return jax.tree.map(lambda index: results[index], module.results)


class _Splice:
    """One module's lowering rule: merge it into the graph, fill in its markers, and call it."""

    def __init__(self, module: TorchModule, kernels: Kernels) -> None:
        self._module = module
        self._kernels = kernels
        self.result_avals = [_aval_of_traced(leaf) for leaf in module.leaves]

    def lower(self, ctx: mlir.LoweringRuleContext, operands: Sequence[ir.Value]) -> Sequence[ir.Value]:
        graph_module = ctx.module_context.module
        symbols = ctx.module_context.symbol_table
        torch_module = deserialize_portable_artifact(self._module.bytecode, graph_module.context)
        name = mlir.merge_mlir_modules(graph_module, "torch", torch_module, dst_symtab=symbols)
        function: Any = symbols[name]
        block = function.regions[0].blocks[0]

        # The parameters take their arguments' types, which turns the stand-in back into fp8.
        arguments = self._arguments(operands)
        for parameter, argument in zip(block.arguments, arguments, strict=True):
            parameter.set_type(argument.type)
        self._rewrite_operations(ctx, block)
        return_op = list(block.operations)[-1]
        argument_types = [argument.type for argument in arguments]
        result_types = [value.type for value in return_op.operands]
        function.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(argument_types, result_types))

        attributes: dict[str, ir.Attribute] = {"callee": ir.FlatSymbolRefAttr.get(name)}
        call = ir.Operation.create("func.call", results=result_types, operands=arguments, attributes=attributes)
        return list(call.results)

    def _arguments(self, operands: Sequence[ir.Value]) -> list[Any]:
        """A value for each of the module's parameters: the next operand, or a constant."""
        remaining = iter(operands)
        return [next(remaining) if isinstance(source, int) else _constant(source) for source in self._module.sources]

    def _rewrite_operations(self, ctx: mlir.LoweringRuleContext, block: Any) -> None:
        """Replace each marker with its kernel, and give float32 products their full precision."""

        @cache  # layers that share a kernel then share one trace of it
        def jitted_kernel(marker: str, attributes: str) -> Callable[..., Any]:
            return jax.jit(partial(self._kernels[marker], **json.loads(attributes)))

        # Collect first: a marker's readers are erased with it, and touching an erased operation crashes.
        ops = [op for op in block.operations if op.name != "stablehlo.get_tuple_element"]
        for op in ops:
            if op.name in MATMUL_OPS and _aval_of_value(op.operands[0]).dtype == jnp.float32:
                # At the default precision, a TPU multiplies float32 in bfloat16.
                op.attributes["precision_config"] = ir.Attribute.parse(HIGHEST_PRECISION)
            elif op.name == "stablehlo.custom_call":
                name = _string_attribute(op, "call_target_name")
                if name in self._kernels:  # torch_xla emits custom calls of its own, which stay
                    kernel = jitted_kernel(name, _string_attribute(op, "backend_config"))
                    _replace_marker(ctx, op, kernel)


def _replace_marker(ctx: mlir.LoweringRuleContext, marker: Any, kernel: Callable[..., Any]) -> None:
    returns_tuple = isinstance(marker.result.type, ir.TupleType)
    avals = [_aval_of_value(operand) for operand in marker.operands]
    with ir.InsertionPoint(marker):
        kernel_ctx = ctx.replace(primitive=None, avals_in=avals, avals_out=None)
        lower_kernel = mlir.lower_fun(kernel, multiple_results=returns_tuple)
        values = lower_kernel(kernel_ctx, *marker.operands)
    _record_marker(marker, avals, call=values[0].owner)
    if returns_tuple:
        readers = [use.owner for use in marker.result.uses]  # each takes one element of the tuple
        for reader in readers:
            index = ir.IntegerAttr(reader.attributes["index"]).value
            reader.result.replace_all_uses_with(values[index])
            reader.erase()
    else:
        marker.result.replace_all_uses_with(values[0])
    marker.erase()


def _record_marker(marker: Any, avals: Sequence[jax.core.ShapedArray], call: Any) -> None:
    """A kernel is jitted, so one call gives all its results."""
    attributes = json.loads(_string_attribute(marker, "backend_config"))
    operands = [Shape(aval.shape, aval.dtype.name) for aval in avals]
    record = Marker(_string_attribute(marker, "call_target_name"), operands, attributes)
    call.attributes[MARKER_ATTRIBUTE] = ir.StringAttr.get(json.dumps(record))


def _constant(constant: Constant) -> Any:
    array = np.asarray(constant.values, jnp.dtype(constant.shape.dtype))
    return mlir.ir_constant(array.reshape(constant.shape.dims))


def _string_attribute(op: Any, name: str) -> str:
    return ir.StringAttr(op.attributes[name]).value


def _traced_shape(array: Any) -> Shape:
    dtype = FP8_STAND_IN if array.dtype.name == FP8 else array.dtype.name
    return Shape(array.shape, dtype)


def _aval_of_traced(shape: Shape) -> jax.core.ShapedArray:
    dtype = FP8 if shape.dtype == FP8_STAND_IN else shape.dtype
    return jax.core.ShapedArray(shape.dims, jnp.dtype(dtype))


def _aval_of_value(value: ir.Value) -> jax.core.ShapedArray:
    tensor_type = ir.RankedTensorType(value.type)
    dtype = DTYPE_OF_MLIR_TYPE[str(tensor_type.element_type)]
    return jax.core.ShapedArray(tuple(tensor_type.shape), jnp.dtype(dtype))
