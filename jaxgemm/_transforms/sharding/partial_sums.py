"""Unreduced results. Recent JAX lowers each to an array whose leading axes index the partial sums."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec


def make_stacked_spec(spec: PartitionSpec, mesh: Any) -> PartitionSpec:
    """`spec` with a leading axis for each of its unreduced mesh axes, in the mesh's order."""
    axes = [axis for axis in mesh.axis_names if axis in spec.unreduced]
    return PartitionSpec(*axes, *spec.partitions, reduced=spec.reduced)


def reshard_result(x: Array, sharding: NamedSharding, stacked: bool) -> Array:
    """Reshards `x`. If `stacked`, a fully reduced `x` becomes the first partial sum, and the others are zero."""
    if not stacked:
        return jax.sharding.reshard(x, sharding)
    spec = make_stacked_spec(sharding.spec, sharding.mesh)
    missing_axes = spec.partitions[: len(spec.partitions) - x.ndim]
    if missing_axes:
        padding = [(0, sharding.mesh.shape[axis] - 1) for axis in missing_axes] + [(0, 0)] * x.ndim
        x = jnp.pad(jax.lax.broadcast_to_rank(x, len(padding)), padding)
    return jax.sharding.reshard(x, sharding.update(spec=spec))
