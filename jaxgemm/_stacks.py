"""Indexes one layer of a stack of weights. A traced index is clamped."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax


def slice_layer(stack: Array, layer: Array | None, axis: int = 0) -> Array:
    """A copy of the layer `layer` along `axis`, or `stack` itself if `layer` is None."""
    if layer is None:
        return stack
    return lax.dynamic_index_in_dim(stack, layer, axis, keepdims=False, allow_negative_indices=False)


def get_layer_aval(stack_aval: Any, axis: int = 0) -> Any:
    spec = stack_aval.sharding.spec
    partitions = (*spec.partitions[:axis], *spec.partitions[axis + 1 :])
    shape = (*stack_aval.shape[:axis], *stack_aval.shape[axis + 1 :])
    return stack_aval.update(shape=shape, sharding=stack_aval.sharding.update(spec=spec.update(partitions=partitions)))


def scatter_into_layer(gradient: Array, layer: Any, aval: Any, axis: int = 0) -> Array:
    """A stack of type `aval` with `gradient` at index `layer`, and zeros elsewhere.

    A scan adds each step's stack to its total. XLA optimises that addition to an in-place update only for a scatter
    into zeros, so that a step's cost is proportional to one layer.
    """
    sharding = aval.sharding if aval.sharding.mesh.explicit_axes else None
    zeros = jnp.zeros_like(gradient, shape=aval.shape, out_sharding=sharding)
    indexer = zeros.at[(slice(None),) * axis + (layer,)]
    return indexer.add(gradient, unique_indices=True, mode="clip", wrap_negative_indices=False, out_sharding=sharding)
