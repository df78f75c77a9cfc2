"""Lowers an operation on its platform's backend, partitioned for its mesh."""

from functools import partial
from typing import Any

import jax
from jax.interpreters import mlir

from .._backends.selection import LoweringTarget, select_backend
from .._private_jax import disable_variance_types
from .operation import Operation
from .sharding.partition import partition_operation


def lower_operation(ctx: Any, *operands: Any, op: Operation, platform: str | None) -> Any:
    """The MLIR lowering rule for `op`. `platform` is None for any platform that has no kernels."""
    module = ctx.module_context
    target = LoweringTarget(platform, ctx.platforms or module.platforms, module.lowering_parameters.for_export)
    backend = select_backend(op.name, op.implementation, target)
    shardings = [result.sharding for result in ctx.avals_out]
    if op.stacks_partial_sums and op.shardings:
        shardings = list(op.shardings)
    function = partition_operation(
        op, partial(op.compute, backend), module, shardings, has_callbacks="tpu" not in target.platform_names
    )
    # Variance inside shard_map has already been checked, and would cause carry type errors in the reference's loops.
    invariant_avals = [jax.core.ShapedArray(x.shape, x.dtype, sharding=x.sharding) for x in ctx.avals_in]
    with disable_variance_types():
        return mlir.lower_fun(function, multiple_results=True)(ctx.replace(avals_in=invariant_avals), *operands)
