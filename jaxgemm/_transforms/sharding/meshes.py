"""Helpers for the meshes in array types, which may be empty or have no explicit axis."""

from collections.abc import Iterable
from typing import Any

import jax
from jax import Array
from jax.sharding import NamedSharding


def get_common_mesh(meshes: Iterable[Any]) -> Any:
    """The non-empty mesh among `meshes`, each of which is either that mesh or empty."""
    return max(meshes, key=lambda mesh: len(mesh.axis_names))


def reshard_if_explicit(x: Array, sharding: NamedSharding) -> Array:
    """Reshards `x`, unless the mesh has no explicit axis, in which case JAX would raise."""
    return jax.sharding.reshard(x, sharding) if sharding.mesh.explicit_axes else x
