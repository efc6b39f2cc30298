"""A digest of a lowered graph, by which hosts compare their builds."""

import base64
import re
from functools import cache

from jax._src.lib import tpu
from jax.extend.mlir import ir
from jax.interpreters import mlir
from jax.stages import Lowered

from precompile.graph import compiler_flags, digest
from precompile.target import Target

# A Pallas kernel is MLIR bytecode, in base64, in the JSON of its call's backend_config. MLIR prints a quote as \22.
KERNEL_BODY = re.compile(r"(?<=\\22body\\22: \\22)[A-Za-z0-9+/=]+")


def program_digest(lowered: Lowered, target: Target) -> str:
    """Of what the compiler is given, less the source locations, which depend on where the packages are installed.

    A module's text leaves out its own locations, but not those inside its kernels.
    """
    kernel_digest = cache(_kernel_digest)  # layers share their kernels
    text = KERNEL_BODY.sub(lambda body: kernel_digest(body[0]), lowered.as_text())
    return digest(f"{text}{compiler_flags(target)}")


def _kernel_digest(body: str) -> str:
    with mlir.make_ir_context() as context:
        tpu.register_dialect(context)
        context.allow_unregistered_dialects = True  # a serialised kernel's operations belong to no dialect
        kernel = ir.Module.parse(base64.b64decode(body))
        return digest(str(kernel))
