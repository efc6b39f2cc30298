"""Makes a lowered module a JAX function, with each marker replaced by the target's kernel."""

import json
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.extend.mlir import deserialize_portable_artifact, ir
from jax.interpreters import mlir

from precompile.graph import Kernels
from precompile.tracing import Lowered, LoweringJob, Shape

DTYPES = {
    "f32": "float32",
    "bf16": "bfloat16",
    "i32": "int32",
    "i16": "int16",
    "i8": "int8",
    "i1": "bool",
    "f8E4M3FN": "float8_e4m3fn",
}
# torch_xla has no fp8 placeholder. Such an array is traced as bytes, so it may only pass through markers.
FP8, STAND_IN = "float8_e4m3fn", "uint8"
PRODUCTS = ("stablehlo.dot_general", "stablehlo.convolution")
HIGHEST = "[#stablehlo<precision HIGHEST>, #stablehlo<precision HIGHEST>]"


def call_torch(
    lower: Callable[[LoweringJob], Lowered], kernels: Kernels, function: Callable[..., Any], *args: Any
) -> Any:
    """With its first two arguments bound, this is a `TorchCall`."""
    leaves, tree = jax.tree.flatten(args)
    shapes = [Shape(leaf.shape, STAND_IN if leaf.dtype.name == FP8 else leaf.dtype.name) for leaf in leaves]
    lowered = lower(LoweringJob(function, jax.tree.unflatten(tree, range(len(leaves))), shapes))
    operands = [leaves[source] for source in lowered.sources if isinstance(source, int)]
    results = _module.bind(*operands, splice=_Splice(lowered, kernels))
    return jax.tree.map(results.__getitem__, lowered.results)


class _Splice:
    """One module's lowering rule: merge it into the graph, fill in its markers, and call it."""

    def __init__(self, lowered: Lowered, kernels: Kernels) -> None:
        self.lowered, self.kernels = lowered, kernels
        dtypes = [jnp.dtype(FP8 if leaf.dtype == STAND_IN else leaf.dtype) for leaf in lowered.leaves]
        self.results = [jax.core.ShapedArray(leaf.dims, dtype) for leaf, dtype in zip(lowered.leaves, dtypes)]

    def __call__(self, ctx: mlir.LoweringRuleContext, operands: Sequence[ir.Value]) -> Sequence[ir.Value]:
        module, symbols = ctx.module_context.module, ctx.module_context.symbol_table
        theirs = deserialize_portable_artifact(self.lowered.bytecode, module.context)
        name = mlir.merge_mlir_modules(module, "torch", theirs, dst_symtab=symbols)
        function: Any = symbols[name]
        block, given = function.regions[0].blocks[0], iter(operands)
        arguments = [
            next(given) if isinstance(source, int) else _constant(source.values, source.shape)
            for source in self.lowered.sources
        ]
        for parameter, argument in zip(block.arguments, arguments, strict=True):
            parameter.set_type(argument.type)

        @cache  # layers that share a kernel then share one trace of it
        def kernel(marker: str, attributes: str) -> Callable[..., Any]:
            return jax.jit(partial(self.kernels[marker], **json.loads(attributes)))

        # Collect first: a marker's readers are erased with it, and touching an erased operation crashes.
        for op in [op for op in block.operations if op.name != "stablehlo.get_tuple_element"]:
            if op.name in PRODUCTS and _aval(op.operands[0]).dtype == jnp.float32:
                # At the default precision, a TPU multiplies float32 in bfloat16.
                op.attributes["precision_config"] = ir.Attribute.parse(HIGHEST)
            # torch_xla emits custom calls of its own, which stay.
            elif op.name == "stablehlo.custom_call" and (marker := _text(op, "call_target_name")) in self.kernels:
                _replace(ctx, op, kernel(marker, _text(op, "backend_config")))

        returned = [value.type for value in list(block.operations)[-1].operands]
        signature = ir.FunctionType.get([argument.type for argument in arguments], returned)
        function.attributes["function_type"] = ir.TypeAttr.get(signature)
        callee: dict[str, ir.Attribute] = {"callee": ir.FlatSymbolRefAttr.get(name)}
        return list(ir.Operation.create("func.call", function.type.results, arguments, callee).results)


def _replace(ctx: mlir.LoweringRuleContext, marker: Any, kernel: Callable[..., Any]) -> None:
    several = isinstance(marker.result.type, ir.TupleType)
    with ir.InsertionPoint(marker):
        inner = ctx.replace(primitive=None, avals_in=[_aval(value) for value in marker.operands], avals_out=None)
        values = mlir.lower_fun(kernel, multiple_results=several)(inner, *marker.operands)
    if several:
        for reader in [use.owner for use in marker.result.uses]:
            reader.result.replace_all_uses_with(values[ir.IntegerAttr(reader.attributes["index"]).value])
            reader.erase()
    else:
        marker.result.replace_all_uses_with(values[0])
    marker.erase()


def _constant(values: Any, shape: Shape) -> Any:
    return mlir.ir_constant(np.asarray(values, jnp.dtype(shape.dtype)).reshape(shape.dims))


def _text(op: Any, attribute: str) -> str:
    return ir.StringAttr(op.attributes[attribute]).value


def _aval(value: ir.Value) -> jax.core.ShapedArray:
    kind = ir.RankedTensorType(value.type)
    return jax.core.ShapedArray(tuple(kind.shape), jnp.dtype(DTYPES[str(kind.element_type)]))


_module = Primitive("torch_module")
_module.multiple_results = True
_module.def_abstract_eval(lambda *_, splice: splice.results)
mlir.register_lowering(_module, lambda ctx, *operands, splice: splice(ctx, operands))
