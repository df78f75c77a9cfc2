"""route, dispatch and combine, against NumPy."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_exact, compute_vjp, find_atomic_scatters, find_float_scatters, lower_for_cuda, make_integers
from oracles import to_f64

from jaxgemm import combine, dispatch, route


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("token_shape", "top_k", "d", "expert_count", "offset"),
    [((3, 23), 3, 72, 4, 2), ((), 2, 5, 7, None), ((0,), 2, 8, 2, 0), ((4,), 0, 8, 2, 0), ((5,), 2, 3, 0, 0)],
    ids=str,
)
@pytest.mark.default_xla_flags
def test_values_and_gradients(implementation, token_shape, top_k, d, expert_count, offset):
    ids = np.random.default_rng(0).integers(-1, 7, (*token_shape, top_k))
    local_ids = np.where(ids < 0, -1, ids - (offset or 0)).ravel()
    local_indices = np.flatnonzero((local_ids >= 0) & (local_ids < expert_count))
    assignment_indices = local_indices[np.argsort(local_ids[local_indices], kind="stable")]
    token_count = int(np.prod(token_shape))
    token_matrix = np.zeros((ids.size, token_count))  # one-hot: each row's token
    token_matrix[np.arange(assignment_indices.size), assignment_indices // max(top_k, 1)] = 1

    routing = route(ids, expert_count, group_offset=offset, implementation=implementation)
    assert_exact(routing.group_sizes, np.bincount(local_ids[local_indices], minlength=expert_count), jnp.int32)
    assert_exact(routing.slot_of_row, [*assignment_indices, *[-1] * (ids.size - assignment_indices.size)], jnp.int32)

    x = make_integers(0, (*token_shape, d), jnp.bfloat16)
    finite_rows = to_f64(make_integers(1, (ids.size, d), jnp.bfloat16))
    rows = jnp.asarray(finite_rows, jnp.bfloat16).at[assignment_indices.size :].set(jnp.nan)
    flat_x = to_f64(x).reshape(token_count, d)
    y, (dx,) = compute_vjp(partial(dispatch, routing=routing, implementation=implementation), (x,), rows)
    assert_exact(y, token_matrix @ flat_x, jnp.bfloat16)
    assert_exact(dx, (token_matrix.T @ finite_rows).reshape(x.shape))
    assert_exact(combine(rows, routing, implementation=implementation), dx, jnp.bfloat16)

    weights = np.full(ids.size, np.nan, np.float32)
    weights[assignment_indices] = 257 + np.arange(assignment_indices.size)  # more bits than bf16 has
    weighted_matrix = token_matrix.copy()
    weighted_matrix[: assignment_indices.size] *= weights[assignment_indices, None]
    expected_d_weights = np.zeros(ids.size)
    expected_d_weights[assignment_indices] = np.sum(finite_rows * (token_matrix @ flat_x), 1)[: assignment_indices.size]
    y, (d_rows, d_weights) = compute_vjp(
        lambda rows, weights: combine(rows, routing, weights, implementation=implementation),
        (rows, weights.reshape(ids.shape)),
        x,
    )
    assert_exact(y, (weighted_matrix.T @ finite_rows).reshape(x.shape), jnp.bfloat16)
    assert_exact(d_rows, weighted_matrix @ flat_x)
    assert_exact(d_weights, expected_d_weights.reshape(ids.shape), jnp.float32)


def test_second_derivatives_have_no_atomic_scatter():
    def compute_loss(x, weights, ids):
        routing = route(ids, 3, implementation="reference")
        rows = jnp.sin(dispatch(x, routing, implementation="reference"))
        return jnp.sum(combine(rows, routing, weights, implementation="reference") ** 2)

    second_derivative = jax.grad(
        lambda *arguments: sum(map(jnp.sum, jax.grad(compute_loss, (0, 1))(*arguments))), (0, 1)
    )
    program = lower_for_cuda(second_derivative, jnp.ones((4, 8)), jnp.ones((4, 2)), jnp.zeros((4, 2), jnp.int32))
    assert ("f32", True) in find_float_scatters(program)
    assert not find_atomic_scatters(program)
