"""Values and gradients of bmm and batch_fc."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_exact, compute_vjp, lower_for_cuda, make_integers, make_normal
from hypothesis import given
from hypothesis import strategies as st
from jax.test_util import check_grads
from oracles import to_f64

from jaxgemm import batch_fc, bmm


def check_bmm(implementation, dtype, batch_size, m, k, n, transpose_x=False, transpose_y=False, result_dtype=None):
    x = make_integers(0, (batch_size, m, k), dtype)
    y = make_integers(1, (batch_size, k, n), dtype)
    dz = make_integers(2, (batch_size, m, n), result_dtype or dtype)

    def run_gemm(x, y):
        options = {"transpose_x": transpose_x, "transpose_y": transpose_y, "implementation": implementation}
        return bmm(
            x.mT if transpose_x else x, y.mT if transpose_y else y, preferred_element_type=result_dtype, **options
        )

    z, (dx, dy) = compute_vjp(run_gemm, (x, y), dz)
    assert_exact(z, to_f64(x) @ to_f64(y), dz.dtype)
    assert_exact(dx, to_f64(dz) @ to_f64(y).mT, dtype)
    assert_exact(dy, to_f64(x).mT @ to_f64(dz), dtype)


@pytest.mark.sanitize
@pytest.mark.parametrize("transposes", [(False, False), (True, True)])
@pytest.mark.parametrize("shape", [(70, 5, 7, 3), (5, 33, 17, 40), (2, 136, 72, 80)], ids=str)
def test_bmm_dtypes_and_transposes(implementation, dtype, shape, transposes):
    check_bmm(implementation, dtype, *shape, *transposes)


@pytest.mark.parametrize(
    "shape", [(2, 256, 1024, 256), (3, 256, 64, 128), (1, 8, 3000, 8), (5, 1, 600, 1), (2, 64, 64, 64)], ids=str
)
@pytest.mark.parametrize("transposes", [(True, False), (False, True)])
def test_bmm_tiles_and_schedules(implementation, shape, transposes):
    check_bmm(implementation, jnp.bfloat16, *shape, *transposes)


DIMENSION_SIZES = st.integers(0, 66) | st.sampled_from([8, 16, 64, 72, 130])


@given(
    st.sampled_from(["bfloat16", "float16", "float32", "float64"]),
    st.tuples(st.integers(0, 20), DIMENSION_SIZES, DIMENSION_SIZES, DIMENSION_SIZES),
    st.tuples(st.booleans(), st.booleans()),
    st.booleans(),
)
def test_bmm_random_shapes(implementation, dtype_name, shape, transposes, has_f32_result):
    with jax.enable_x64(dtype_name == "float64"):
        check_bmm(
            implementation,
            jnp.dtype(dtype_name),
            *shape,
            *transposes,
            jnp.float32 if has_f32_result and dtype_name != "float64" else None,
        )


def test_batch_size_exceeds_grid_dimension_limit(implementation):
    check_bmm(implementation, jnp.float32, 100_000, 2, 3, 2)


@pytest.mark.parametrize("unmapped_index", [0, 1])
@pytest.mark.parametrize("shape", [(9, 11, 5), (72, 80, 88)], ids=str)
@pytest.mark.default_xla_flags
def test_vmap_with_one_unmapped_operand(implementation, unmapped_index, shape):
    m, k, n = shape
    operands = [
        make_integers(i, (1, *matrix_shape) if i == unmapped_index else (6, 1, *matrix_shape), "bfloat16")
        for i, matrix_shape in enumerate([(m, k), (k, n)])
    ]
    dz = make_integers(2, (6, 1, m, n), "bfloat16")
    run_gemm = jax.vmap(partial(bmm, implementation=implementation), (None, 0) if unmapped_index == 0 else (0, None))
    z, gradients = compute_vjp(run_gemm, operands, dz)
    x, y = map(to_f64, operands)
    assert_exact(z, x @ y)
    for i, expected in enumerate([to_f64(dz) @ y.mT, x.mT @ to_f64(dz)]):
        assert_exact(gradients[i], expected.sum(0) if i == unmapped_index else expected)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "shape", [(26, 32, 9, 13), (3, 700, 21, 35), (2, 70, 72, 136), (3, 4, 0, 5), (3, 0, 4, 5)], ids=str
)
@pytest.mark.parametrize(
    ("dtype_name", "bias_dtype_name"), [("bfloat16", "bfloat16"), ("float16", "float32"), ("float32", "bfloat16")]
)
def test_batch_fc_values_and_gradients(implementation, shape, dtype_name, bias_dtype_name):
    batch_size, m, k, n = shape
    x = make_integers(0, (batch_size, m, k), dtype_name)
    w = make_integers(1, (batch_size, k, n), dtype_name)
    bias = make_integers(2, (batch_size, n), bias_dtype_name)
    dy = make_integers(3, (batch_size, m, n), dtype_name)
    y, (dx, dw, dbias) = compute_vjp(partial(batch_fc, implementation=implementation), (x, w, bias), dy)
    assert_exact(y, to_f64(x) @ to_f64(w) + to_f64(bias)[:, None], dtype_name)
    assert_exact(dx, to_f64(dy) @ to_f64(w).mT)
    assert_exact(dw, to_f64(x).mT @ to_f64(dy))
    assert_exact(dbias, to_f64(dy).sum(1), bias_dtype_name)


def test_nan_is_isolated_between_packed_matrices(implementation):
    x, y = np.ones((40, 13, 11), np.float32), np.ones((40, 11, 12), np.float32)
    x[1::2], y[1::2] = np.nan, np.inf
    assert_exact(bmm(x, y, implementation=implementation)[::2], np.full((20, 13, 12), 11))


@pytest.mark.kernels
def test_batch_fc_is_one_launch():
    program = lower_for_cuda(batch_fc, *(jnp.ones(shape, jnp.bfloat16) for shape in [(3, 4, 5), (3, 5, 6), (3, 6)]))
    assert program.count("custom_call @jaxgemm_product") == 1
    assert "stablehlo.add" not in program


def test_gradients_match_finite_differences(implementation, x64):
    x, w, bias = (make_normal(i, shape, "float64") for i, shape in enumerate([(2, 3, 4), (2, 4, 3), (2, 3)]))
    check_grads(partial(batch_fc, implementation=implementation), (x, w, bias), order=2)
    check_grads(partial(bmm, transpose_x=True, transpose_y=True, implementation=implementation), (x, w), order=2)
