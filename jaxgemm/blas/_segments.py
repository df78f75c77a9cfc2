"""Gathers rows and sums them by index, with no floating-point atomics in any derivative.

JAX transposes a gather into a scatter, which is nondeterministic on a GPU. `gather_rows` transposes into a sort and a
grouped GEMM. It is a primitive, since `scan` and `checkpoint` drop a custom rule before a second derivative.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from .._ops.grouped_matmul import grouped_matmul
from .._transforms.primitive import unify_varying_axes

# Takes rows [*B, R, N] and indices [*B, I], and returns [*B, I, N].
_gather_p = Primitive("jaxgemm_gather_rows")


def gather_rows(rows: Array, indices: Array) -> Array:
    """Returns `rows[indices]`, with zeros for an out-of-bounds index. `indices` must not be negative."""
    return _gather_p.bind(*unify_varying_axes([rows, indices]))


def sum_sorted_rows(rows: Array, weights: Array, indices: Array, segment_count: int) -> Array:
    """A weighted segment sum, [segment_count, N]. `indices` must be sorted; those >= `segment_count` are dropped."""
    segment_sizes = jnp.zeros(segment_count, jnp.int32).at[indices].add(1, mode="drop")
    return grouped_matmul(weights, rows, segment_sizes, "highest", transpose_lhs=True).squeeze(1)


def _map_over_batch(function: Callable[[Array, Array], Array], rows: Array, indices: Array) -> Array:
    for _ in indices.shape[:-1]:
        function = jax.vmap(function)
    return function(rows, indices)


def _take_rows(rows: Array, indices: Array) -> Array:
    sharding = jax.typeof(rows).sharding
    out_sharding = sharding if sharding.mesh.explicit_axes else None
    return rows.at[indices].get(mode="fill", fill_value=0, out_sharding=out_sharding)


def _run_gather(rows: Array, indices: Array) -> Array:
    return _map_over_batch(_take_rows, rows, indices)


def _transpose_gather(cotangent: Array, rows: Any, indices: Array) -> tuple[Array, None]:
    def sum_by_index(row_cotangents: Array, indices: Array) -> Array:
        sort_indices = jnp.argsort(indices, stable=True)
        ones = jnp.ones((len(row_cotangents), 1), row_cotangents.dtype)
        return sum_sorted_rows(
            gather_rows(row_cotangents, sort_indices), ones, indices[sort_indices], rows.aval.shape[-2]
        )

    return _map_over_batch(sum_by_index, ad.instantiate_zeros(cotangent), indices), None


def _batch_gather(operands: Sequence[Array], axes: Sequence[int | None]) -> tuple[Array, int]:
    return gather_rows(*jax.vmap(lambda *arrays: arrays, tuple(axes))(*operands)), 0


_gather_p.def_impl(_run_gather)
_gather_p.def_abstract_eval(lambda rows, indices: rows.update(shape=(*indices.shape, rows.shape[-1]), weak_type=False))
mlir.register_lowering(_gather_p, mlir.lower_fun(_run_gather, multiple_results=False))
ad.defjvp(_gather_p, lambda tangent, rows, indices: gather_rows(tangent, indices), None)
ad.primitive_transposes[_gather_p] = _transpose_gather
batching.primitive_batchers[_gather_p] = _batch_gather
