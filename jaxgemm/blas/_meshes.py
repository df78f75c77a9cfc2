"""Support for explicit mesh axes, on which JAX rejects many of the functions that the BLAS routines call."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec


def _get_mesh(*arrays: Array) -> Any:
    return max((jax.typeof(x).sharding.mesh for x in arrays), key=lambda mesh: len(mesh.explicit_axes))


def get_mesh_axes(x: Array) -> tuple[Any, ...]:
    """Returns the explicit mesh axes that shard each axis of `x`."""
    return jax.typeof(x).sharding.spec.partitions


def reshard_to_axes(x: Array, *mesh_axes: Any, other: Array) -> Array:
    """Reshards `x` to the mesh axes `mesh_axes`, if `x` or the operand `other` is on a mesh with explicit axes."""
    mesh = _get_mesh(x, other)
    return jax.sharding.reshard(x, NamedSharding(mesh, PartitionSpec(*mesh_axes))) if mesh.explicit_axes else x


def reshard_like(x: Array, target_array: Array) -> Array:
    return reshard_to_axes(x, *get_mesh_axes(target_array), other=target_array)


def call_batch_sharded(function: Callable[..., Any], matrices: Array, *other_operands: Array) -> Any:
    """Calls `function` sharded on the batch axes of `matrices`, the leading axes of all its operands and results."""
    mesh = _get_mesh(matrices, *other_operands)
    if not mesh.explicit_axes:
        return function(matrices, *other_operands)
    batch_sharding = NamedSharding(mesh, PartitionSpec(*get_mesh_axes(matrices)[:-2]))
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=batch_sharding)(
            matrices, *other_operands
        )
