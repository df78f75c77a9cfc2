"""grouped_matmul's values and gradients, against the NumPy loop."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from checks import assert_close, assert_exact, compute_vjp, make_integers, make_normal
from gemm_checks import check_grouped_gemm
from hypothesis import given
from hypothesis import strategies as st
from jax.test_util import check_grads

from jaxgemm import grouped_matmul


@pytest.mark.sanitize
@pytest.mark.parametrize(("k", "n"), [(72, 136), (33, 19)], ids=["aligned", "odd"])
def test_values_and_gradients_in_every_dtype(implementation, dtype, k, n):
    check_grouped_gemm(implementation, dtype, 400, k, n, [150, 0, 131, 70])


# (m, k, n, group sizes). On four SMs, these cover each tile shape, each cluster shape, split-K and stream-K.
SHAPES = {
    "large k": (640, 1024, 256, [300, 65, 200]),
    "large k, cluster along n": (260, 1024, 512, [60, 190]),
    "one large group": (2200, 128, 256, [2200]),
    "cluster along m": (4200, 64, 64, [2100, 1930]),
    "cluster along n": (500, 64, 512, [129, 1, 0, 250, 64]),
    "decode": (5, 1024, 384, [0, 2, 0, 0, 3, 0]),
    "skewed groups": (3000, 64, 64, [20, 2500, 0, 300, 100]),
    "many groups": (900, 16, 8, [i % 3 for i in range(700)]),
    "several rasterization groups": (2500, 8, 264, [2400]),
}


@pytest.mark.sanitize
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.all_tile_heights
def test_gemm_tiles_and_schedules(implementation, shape):
    check_grouped_gemm(implementation, jnp.bfloat16, *SHAPES[shape])


@pytest.mark.accelerator
@pytest.mark.parametrize("sizes", [[1024] * 16, [9000, 0, 3, 2500, 129] + [400] * 11, [6000, 9000]])
@pytest.mark.parametrize(("k", "n"), [(2048, 1536), (512, 1024)])
def test_training_sizes(implementation, sizes, k, n):
    check_grouped_gemm(implementation, jnp.bfloat16, 16384, k, n, sizes)


DIMENSION_SIZES = st.integers(0, 40) | st.sampled_from([8, 64, 72, 128, 136])


@pytest.mark.all_tile_heights
@given(
    st.sampled_from(["bfloat16", "bfloat16", "float16", "float32", "float64"]),
    st.integers(0, 300),
    DIMENSION_SIZES,
    DIMENSION_SIZES,
    st.lists(st.integers(-5, 120) | st.sampled_from([0, 0, 2**31 - 1, -(2**31)]), max_size=7),
    st.none() | st.tuples(st.integers(-2, 8), st.integers(0, 4)),
    st.booleans(),
    st.booleans(),
)
def test_random_shapes_dtypes_and_group_sizes(
    implementation, dtype_name, m, k, n, sizes, local_range, transpose, has_f32_result
):
    offset, group_count = local_range or (None, None)
    result_dtype = jnp.float32 if has_f32_result and dtype_name != "float64" else None
    with jax.enable_x64(dtype_name == "float64"):
        options = {"group_count": group_count, "offset": offset, "transpose": transpose, "result_dtype": result_dtype}
        check_grouped_gemm(implementation, jnp.dtype(dtype_name), m, k, n, sizes, **options)


@pytest.mark.default_xla_flags
def test_transpose_lhs_and_its_gradients(implementation):
    x = make_integers(0, (50, 24), "bfloat16")
    y = make_integers(1, (50, 40), "bfloat16")
    dw = make_integers(2, (2, 24, 40), "bfloat16")
    sizes = [7, 20, 11, 9]
    options = {"group_offset": jnp.array([1]), "num_local_groups": 2, "implementation": implementation}
    run_gemm = partial(grouped_matmul, group_sizes=sizes, transpose_lhs=True, **options)
    w, (dx, dy) = compute_vjp(run_gemm, (x, y), dw)
    assert_exact(w, oracles.compute_wgrad(x, y, sizes, 2, offset=1))
    assert_exact(dx, oracles.compute_grouped_gemm(y, dw.mT, sizes, offset=1))
    assert_exact(dy, oracles.compute_grouped_gemm(x, dw, sizes, offset=1))


@pytest.mark.parametrize("mapped_operands", ["rows", "rows and sizes", "weights", "weights and sizes"])
def test_vmap_with_split_k(implementation, mapped_operands):
    """Gradients of shared operands are summed over the batch in the kernel, which may also use split-K."""
    xs, ws, dy = (
        make_integers(i, shape, "bfloat16") for i, shape in enumerate([(3, 700, 16), (3, 2, 16, 24), (3, 700, 24)])
    )
    sizes = np.array([[600, 70], [0, 700], [650, 3]])
    axes = [0 if name in mapped_operands else None for name in ("rows", "weights", "sizes")]
    x, w, sizes = (array if axis == 0 else array[0] for array, axis in zip((xs, ws, sizes), axes, strict=True))
    run_gemm = jax.vmap(partial(grouped_matmul, implementation=implementation), axes)
    y, gradients = compute_vjp(lambda x, w: run_gemm(x, w, sizes), (x, w), dy)

    batch_elements = [
        [array[i] if axis == 0 else array for array, axis in zip((x, w, sizes), axes, strict=True)] for i in range(3)
    ]
    assert_exact(y, [oracles.compute_grouped_gemm(*element) for element in batch_elements])
    for i, gradient in enumerate(gradients):
        element_gradients = np.stack(
            [
                oracles.compute_grouped_gradients(*element, dy[batch_index])[i]
                for batch_index, element in enumerate(batch_elements)
            ]
        )
        assert_exact(gradient, element_gradients if axes[i] == 0 else element_gradients.sum(0))


def test_results_are_rounded_once(implementation, dtype):
    x, w, sizes = make_normal(0, (70, 200), dtype), make_normal(1, (2, 200, 24), dtype), [30, 40]
    y = grouped_matmul(x, w, sizes, "highest", implementation=implementation)
    # Rounding to 16 bits dominates the f32 accumulation error. A wider dtype exposes the error of the 200 additions.
    assert_close(y, oracles.compute_grouped_gemm(x, w, sizes), roundoff_count=1 if dtype.itemsize == 2 else 32)


def test_repeated_calls_are_bitwise_equal(implementation):
    x, y = make_normal(0, (4000, 32), "bfloat16"), make_normal(1, (4000, 32), "bfloat16")
    options = {"preferred_element_type": jnp.float32, "transpose_lhs": True, "implementation": implementation}
    first_result, *other_results = (grouped_matmul(x, y, [3900, 100], **options) for _ in range(4))
    for other_result in other_results:
        np.testing.assert_array_equal(other_result, first_result)


@pytest.mark.parametrize("form", ["plain", "transpose_rhs", "transpose_lhs"])
def test_gradients_match_finite_differences(implementation, x64, form):
    shapes = {"plain": [(3, 4, 5), (3, 5)], "transpose_rhs": [(3, 5, 4), (3, 5)], "transpose_lhs": [(9, 5)]}[form]
    operands = [make_normal(i, shape, "float64") for i, shape in enumerate([(9, 4), *shapes])]
    options = {"implementation": implementation} | ({} if form == "plain" else {form: True})

    def run_gemm(x, w, bias=None):
        return grouped_matmul(x, w, [3, 0, 5], bias=bias, **options)

    check_grads(jax.jit(run_gemm), operands, order=2)


def test_signature_and_values_match_ragged_dot(implementation):
    x, w, sizes = make_integers(0, (20, 6), "float32"), make_integers(1, (3, 6, 7), "float32"), jnp.array([4, 0, 13])
    arguments = x, w, sizes, jax.lax.Precision.HIGHEST, jnp.float32
    assert_exact(grouped_matmul(*arguments, implementation=implementation), jax.lax.ragged_dot(*arguments))
