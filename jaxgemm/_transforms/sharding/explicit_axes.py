"""Runs an operation on one shard, and shard by shard on explicit mesh axes, through `shard_map`."""

from collections.abc import Callable, Sequence, Set
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from .halves import exchange_halves
from .layout import Layout, select_layout
from .partial_sums import make_stacked_spec, reshard_result
from .rule import ShardingRule
from .shard import Shard

# A function of a Shard, followed by that shard of each operand.
ShardFunction = Callable[..., Sequence[Array]]


def run_shard(
    op: ShardingRule,
    layout: Layout,
    compute_shard: ShardFunction,
    operands: Sequence[Array],
    unreduced: Sequence[Set[str]] = (),
) -> tuple[Array, ...]:
    """Computes one shard, and all-reduces each result's partial sums, except along its `unreduced` mesh axes."""
    paired_axis = op.paired_axis
    splits_halves = paired_axis is not None and paired_axis.is_concatenated and paired_axis.base in layout.axes
    has_unaligned_halves = splits_halves and op.exchanges_own_halves(op.get_lengths(operands))
    shard = Shard(layout.axes, paired_axis, has_unaligned_halves)

    def exchange_pairs(x: Array, subscripts: str, inverse: bool) -> Array:
        if (
            paired_axis is not None
            and splits_halves
            and not has_unaligned_halves
            and paired_axis.subscript in subscripts
        ):
            return exchange_halves(
                x, subscripts.index(paired_axis.subscript), layout.axes[paired_axis.base], inverse=inverse
            )
        return x

    def reduce_result(x: Array, subscripts: str, unreduced_axes: Set[str]) -> Array:
        reduction_axes = tuple(axis for axis in layout.get_reduction_axes(subscripts) if axis not in unreduced_axes)
        return exchange_pairs(lax.psum(x, reduction_axes) if reduction_axes else x, subscripts, inverse=True)

    results = compute_shard(shard, *map(partial(exchange_pairs, inverse=False), operands, op.inputs))
    return tuple(map(reduce_result, results, op.outputs, unreduced or [frozenset()] * len(results)))


def _get_partial_sum_axes(layout: Layout, subscripts: str, requested_spec: PartitionSpec) -> frozenset[str]:
    """The requested unreduced axes, if the result is a partial sum over all of them, and otherwise none."""
    return (
        requested_spec.unreduced
        if requested_spec.unreduced <= set(layout.get_reduction_axes(subscripts))
        else frozenset()
    )


def run_on_explicit_axes(
    op: ShardingRule, compute_shard: ShardFunction, shardings: Sequence[NamedSharding], *operands: Array
) -> Sequence[Array]:
    """Runs `compute_shard` under `shard_map`. `shardings` has one entry for each result."""
    mesh = shardings[0].mesh.abstract_mesh
    requested_specs = [sharding.spec for sharding in shardings]
    specs = [jax.typeof(x).sharding.spec for x in operands] + requested_specs
    layout = select_layout(op, specs, op.get_lengths(operands), mesh)
    unreduced_axes = list(map(partial(_get_partial_sum_axes, layout), op.outputs, requested_specs))
    in_specs = tuple(map(layout.get_spec, op.inputs))
    out_specs = tuple(
        layout.get_spec(x).update(unreduced=axes) for x, axes in zip(op.outputs, unreduced_axes, strict=True)
    )
    if op.stacks_partial_sums:
        out_specs = tuple(make_stacked_spec(spec, mesh) for spec in out_specs)

    # XLA's partitioner fails on a shard_map that uses only empty operands, so each shard creates those locally.
    def run_local_shard(*shards: Array | None) -> tuple[Array, ...]:
        local_operands = [
            jnp.zeros(NamedSharding(mesh, spec).shard_shape(x.shape), x.dtype) if shard is None else shard
            for shard, x, spec in zip(shards, operands, in_specs, strict=True)
        ]
        results = run_shard(op, layout, compute_shard, local_operands, unreduced_axes)
        return tuple(lax.broadcast_to_rank(x, len(spec.partitions)) for x, spec in zip(results, out_specs, strict=True))

    with jax.sharding.use_abstract_mesh(mesh):
        resharded_operands = [
            None if 0 in x.shape else jax.sharding.reshard(x, spec) for x, spec in zip(operands, in_specs, strict=True)
        ]
        run_sharded = jax.shard_map(
            run_local_shard, in_specs=in_specs, out_specs=out_specs, axis_names=set(mesh.explicit_axes), check_vma=False
        )
        return list(
            map(partial(reshard_result, stacked=op.stacks_partial_sums), run_sharded(*resharded_operands), shardings)
        )
