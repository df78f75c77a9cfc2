"""Selects how an operation is partitioned, from the types of the mesh axes."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax import Array
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from .automatic_axes import run_on_automatic_axes
from .explicit_axes import ShardFunction, run_on_explicit_axes
from .partial_sums import reshard_result
from .rule import ShardingRule
from .shard import Shard


def partition_operation(
    op: ShardingRule, compute_shard: ShardFunction, module: Any, shardings: Sequence[NamedSharding], has_callbacks: bool
) -> Callable[..., Any]:
    """Wraps `compute_shard` as a function of global operands. `shardings` has one entry for each result.

    If `has_callbacks` is False, XLA partitions the automatic axes itself.
    """
    context = module.axis_context
    type_mesh = shardings[0].mesh
    if hasattr(context, "manual_axes"):
        mesh = context.mesh.abstract_mesh.update_axis_types(dict.fromkeys(context.manual_axes, AxisType.Manual))
        device_count = mesh.size // math.prod(mesh.shape[axis] for axis in mesh.manual_axes)
    else:
        mesh = None
        device_count = context.num_devices
    if device_count == math.prod(type_mesh.shape[axis] for axis in type_mesh.explicit_axes):
        return (
            partial(run_on_explicit_axes, op, compute_shard, shardings)
            if type_mesh.explicit_axes
            else partial(compute_shard, Shard({}))
        )
    if has_callbacks:
        _require_callback_support(op, module)
        run_partitioned = partial(run_on_automatic_axes, op, compute_shard, mesh, device_count)
    else:
        run_partitioned = partial(compute_shard, Shard({}))
    if not type_mesh.explicit_axes:
        return run_partitioned
    return partial(_run_on_mixed_axes, op, run_partitioned, shardings)


def _require_callback_support(op: ShardingRule, module: Any) -> None:
    if module.lowering_parameters.for_export or not jax.config.values.get("jax_use_shardy_partitioner", True):
        raise NotImplementedError(
            f"{op.name}: automatic mesh axes are partitioned by a Python callback, which cannot be exported and "
            "needs Shardy (jax_use_shardy_partitioner=True). Set the axis types to jax.sharding.AxisType.Explicit, "
            f"or call {op.name} in a shard_map over all automatic axes."
        )


def _drop_reduction_axes(sharding: NamedSharding) -> NamedSharding:
    """`sharding` without its reduced and unreduced axes."""
    return sharding.update(spec=PartitionSpec(*sharding.spec.partitions))


def _run_on_mixed_axes(
    op: ShardingRule, run_partitioned: Callable[..., Any], shardings: Sequence[NamedSharding], *operands: Array
) -> Any:
    """Partitions the explicit axes as automatic ones, which support only fully reduced results."""
    reduced_shardings = list(map(_drop_reduction_axes, shardings))
    resharded_operands = [
        jax.sharding.reshard(x, _drop_reduction_axes(jax.typeof(x).sharding))
        if jax.typeof(x).sharding.spec.reduced
        else x
        for x in operands
    ]
    axes = shardings[0].mesh.explicit_axes
    results = jax.sharding.auto_axes(lambda *x: list(run_partitioned(*x)), axes=axes, out_sharding=reduced_shardings)(
        *resharded_operands
    )
    return list(map(partial(reshard_result, stacked=op.stacks_partial_sums), results, shardings))
