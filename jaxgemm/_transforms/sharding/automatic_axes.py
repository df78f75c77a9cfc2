"""Runs an operation shard by shard on automatic mesh axes, through `custom_partitioning`."""

import zlib
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from ..._private_jax import call_without_devices, get_device_grid
from .device_grids import infer_mesh, infer_mesh_from_probe, infer_spec
from .explicit_axes import ShardFunction, run_shard
from .layout import select_layout
from .rule import ShardingRule
from .shard import Shard


def _make_shardy_rule(op: ShardingRule, probe: Array, operands: Sequence[Array]) -> dict[str, Any]:
    """The keyword arguments of `def_partition` that describe the subscripts of `op` to Shardy."""
    lengths = op.get_lengths(operands)
    paired_axis = op.paired_axis
    if paired_axis is not None and (paired_axis.subscript not in lengths or lengths[paired_axis.base] == 1):
        paired_axis = None  # Shardy rejects a compound factor with a component of size 1

    def format_factors(array_subscripts: Sequence[str]) -> str:
        text = ", ".join(" ".join(subscripts) for subscripts in array_subscripts)
        return text.replace(paired_axis.subscript, f"({paired_axis.base} pair)") if paired_axis else text

    probe_factors = " ".join(f"axis{i}" for i in range(probe.ndim))
    used_subscripts = dict.fromkeys("".join(op.inputs + op.outputs))  # Shardy requires the order of first use
    replicated_subscripts = {*op.replicated_subscripts, *(subscript for subscript, axes in op.placement if not axes)}
    rule: dict[str, Any] = {
        "sharding_rule": f"{probe_factors}, {format_factors(op.inputs)} -> {format_factors(op.outputs)}",
        "need_replication_factors": tuple(
            subscript for subscript in used_subscripts if subscript in replicated_subscripts
        ),
    }
    if paired_axis:
        rule["pair"] = 2
    return rule


def run_on_automatic_axes(
    op: ShardingRule, compute_shard: ShardFunction, known_mesh: AbstractMesh | None, device_count: int, *operands: Array
) -> Sequence[Array]:
    """Runs `compute_shard` on each shard. `known_mesh` is given inside `shard_map`, and is otherwise inferred.

    With manual axes, XLA's collectives use the device ids of the whole mesh, but its shardings number only the devices
    along the other axes, in an order that varies between calls. A probe array, sharded along each of those axes,
    reveals that order.
    """
    probe_axes = (
        {axis: size for axis, size in known_mesh.shape.items() if axis not in known_mesh.manual_axes}
        if known_mesh
        else {}
    )

    def make_partition(_: Any, arguments: Sequence[Any], results: Sequence[Any]) -> tuple[Any, ...]:
        probe, *operands = arguments
        grids = [get_device_grid(x) for x in (*operands, *results)]
        device_mesh = (
            infer_mesh_from_probe(get_device_grid(probe), probe_axes) if known_mesh else infer_mesh(grids, device_count)
        )
        mesh = known_mesh or device_mesh
        layout = select_layout(op, [infer_spec(grid, device_mesh) for grid in grids], op.get_lengths(operands), mesh)

        def run_partition(probe: Array, *operands: Array) -> Sequence[Array]:
            with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):  # compiling may happen under jax.set_mesh
                return run_shard(op, layout, compute_shard, operands)

        input_shardings = tuple(NamedSharding(device_mesh, layout.get_spec(subscripts)) for subscripts in op.inputs)
        output_shardings = tuple(NamedSharding(device_mesh, layout.get_spec(subscripts)) for subscripts in op.outputs)
        return mesh, run_partition, output_shardings, (probe.sharding, *input_shardings)

    # The jit hides constants, which custom_partitioning rejects.
    compute_unsharded = jax.jit(partial(compute_shard, Shard({})))
    # The persistent cache's key excludes the callback, so the probe's value is a fingerprint of the computation.
    fingerprint = zlib.crc32(str(compute_unsharded.trace(*operands).jaxpr).encode())
    probe = jnp.full(tuple(probe_axes.values()), np.uint32(fingerprint))
    if known_mesh:
        probe = lax.with_sharding_constraint(probe, PartitionSpec(*probe_axes))
    partitioned = custom_partitioning(lambda probe, *operands: tuple(compute_unsharded(*operands)))
    partitioned.def_partition(make_partition, decode_shardings=False, **_make_shardy_rule(op, probe, operands))
    return call_without_devices(partitioned, probe, *operands)
