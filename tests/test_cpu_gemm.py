"""Values of each CPU kernel variant, at the sizes where kernel selection changes.

CI runs these tests on every instruction set. Each shape costs a compilation, so traced group sizes supply most cases.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from checks import assert_close, assert_exact, make_normal, make_numpy_integers
from gemm_checks import check_grouped_gemm
from moe_checks import GPT_OSS, check_moe, make_expert_ids, make_operands

from jaxgemm import Gate, batch_fc, bmm, grouped_matmul, swiglu

pytestmark = pytest.mark.cpu

# Group sizes that cover each row count of the microkernel and GEMV kernels, and both sides of each selection threshold.
ALL_ROW_COUNTS = [*range(14), 18, 19, 24, 25, 30, 31, 96, 97, 193]

SHAPES = {
    "all row counts": (545, 83, ALL_ROW_COUNTS),
    "all row counts, aligned": (512, 576, ALL_ROW_COUNTS),
    "narrow": (70, 3, ALL_ROW_COUNTS),
    "few columns": (1030, 4, [15, 16, 17, 200]),
    "k = 1": (1, 50, ALL_ROW_COUNTS),
    "wider than a tile": (9, 2100, [200, 1, 70]),
    "wider than a GEMV tile": (66, 45_000, [2, 0]),
    "large_k": (90_001, 65, [1, 3, 17]),
    "split-K": (20, 33, [5000, 2048, 2049, 0, 9000]),
}
# (batch, m, k, n): tiled GEMMs; small matrices with odd and even k, up to 64 x 64 x 64; split-K; n = 1.
DENSE_SHAPES = [
    (3, 200, 301, 150),
    (3000, 5, 7, 3),
    (90, 13, 18, 35),
    (9, 64, 64, 64),
    (2, 7, 9001, 20),
    (2, 2, 700, 300),
    (5, 70, 90, 1),
]


@pytest.mark.parametrize("shape_name", SHAPES)
def test_kernel_variants_match_numpy(dtype, shape_name):
    k, n, sizes = SHAPES[shape_name]
    # An f32 result keeps the dot products of f16 operands exact for a large k.
    result_dtype = jnp.float32 if dtype == jnp.float16 and k > 5000 else None
    check_grouped_gemm("cpu", dtype, sum(sizes) + 3, k, n, sizes, result_dtype=result_dtype)


@pytest.mark.parametrize("transpose_x", [False, True])
@pytest.mark.parametrize("transpose_y", [False, True])
@pytest.mark.parametrize("shape", DENSE_SHAPES, ids=str)
def test_dense_orientations(shape, transpose_x, transpose_y):
    batch_size, m, k, n = shape
    for dtype in ("bfloat16", "float32"):
        x, y = make_numpy_integers(0, (batch_size, m, k), dtype), make_numpy_integers(1, (batch_size, k, n), dtype)
        operands = x.mT if transpose_x else x, y.mT if transpose_y else y
        result = bmm(*operands, transpose_x=transpose_x, transpose_y=transpose_y, implementation="cpu")
        assert_exact(result, oracles.to_f64(x) @ oracles.to_f64(y), dtype)


@pytest.mark.parametrize("gate", [Gate(), GPT_OSS], ids=["halves", "interleaved"])
@pytest.mark.parametrize(
    ("shape", "transposed"), [((200, 16, 700, 1, 1), False), ((2, 128, 2500, 2, 1), False), ((3, 128, 900, 2, 2), True)]
)
def test_moe_wider_than_a_tile(shape, transposed, gate):
    token_count, d, _, expert_count, top_k = shape
    operands = make_operands(jnp.float32, *shape)
    operands[0] *= np.arange(d) % (d // 16) == 0
    check_moe("cpu", operands, make_expert_ids(token_count, expert_count, top_k), gate, transposed=transposed)


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("row_count", [1, 5, 40])
def test_infinity_propagates_only_to_its_row_and_column(dtype, row_count, transpose):
    """A vector load may read past the end of a row, into the next row or group."""
    k, n = 131, 67
    x, w = np.ones((2 * row_count, k), dtype), np.ones((2, k, n), dtype)
    x[row_count:, 0], w[1], w[0, 0, 1] = np.inf, np.nan, np.inf
    y = grouped_matmul(
        x, w.mT if transpose else w, [row_count, row_count], transpose_rhs=transpose, implementation="cpu"
    )
    assert_exact(np.asarray(y)[:row_count], np.broadcast_to(np.where(np.arange(n) == 1, np.inf, k), (row_count, n)))


def convert_with_gemm(values, result_dtype):
    ones = jnp.ones((1, 1, 1), values.dtype)
    return batch_fc(ones, values[None, None], preferred_element_type=result_dtype, implementation="cpu").ravel()


@pytest.mark.parametrize("narrow_dtype", [jnp.bfloat16, jnp.float16])
def test_every_16_bit_value_is_upcast_exactly(narrow_dtype):
    values = np.arange(2**16, dtype=np.uint16).view(narrow_dtype)
    expected = values.astype(np.float32)
    is_flushed = abs(expected) < np.finfo(np.float32).tiny
    upcast_values = convert_with_gemm(jnp.asarray(values), jnp.float32)
    np.testing.assert_array_equal(np.asarray(upcast_values)[~is_flushed], expected[~is_flushed])


@pytest.mark.parametrize("narrow_dtype", [jnp.bfloat16, jnp.float16])
def test_accumulators_are_rounded_to_nearest_even(narrow_dtype):
    """An f32 bias supplies each value and tie of the 16-bit dtype, and the f32 values on either side of it."""
    high_bits = np.arange(2**20, dtype=np.uint32) << 12
    values = np.concatenate([high_bits, high_bits + 1, high_bits - 1]).view(np.float32)
    values = values[~(abs(values) < np.finfo(np.float32).tiny)]
    x, w = jnp.zeros((1, 1, 1), narrow_dtype), jnp.zeros((1, 1, len(values)), narrow_dtype)
    rounded = batch_fc(x, w, values[None], implementation="cpu").ravel()
    with np.errstate(over="ignore", invalid="ignore"):
        np.testing.assert_array_equal(oracles.to_f64(rounded), oracles.to_f64(values.astype(narrow_dtype)))


@pytest.mark.parametrize("activation", ["silu", "gelu"])
@pytest.mark.parametrize("dtype_name", ["float32", "float64"])
def test_activations_keep_their_relative_accuracy_in_the_tails(x64, dtype_name, activation):
    gate = Gate(activation)
    g = jnp.linspace(-80 if activation == "silu" else -4, 10, 20_000, dtype=dtype_name)
    expected, _, _ = oracles.compute_gate(gate, g, np.ones(g.shape))
    # In gelu's tail, the argument's rounding error is amplified by g squared.
    roundoff_count = 6 + (2 * oracles.to_f64(g) ** 2 if activation == "gelu" else 0)
    if dtype_name == "float64":
        roundoff_count *= 2  # the f64 oracle has the same error
    error = abs(oracles.to_f64(swiglu(g, jnp.ones_like(g), gate=gate, implementation="cpu")) - expected)
    np.testing.assert_array_less(
        error, roundoff_count * np.finfo(dtype_name).eps / 2 * abs(expected) + np.finfo(dtype_name).tiny
    )


def test_wgrad_sums_over_batch_with_mapped_group_sizes():
    sizes = np.random.default_rng(0).multinomial(300, [0.6, 0, 0.1, 0.3], 5)
    x, w, dy = (make_normal(i, shape, "float32") for i, shape in enumerate([(5, 310, 40), (4, 40, 50), (5, 310, 50)]))
    mapped_gemm = jax.vmap(partial(grouped_matmul, implementation="cpu"), (0, None, 0))
    (dw,) = jax.vjp(lambda w: mapped_gemm(x, w, sizes), w)[1](dy)
    assert_close(dw, sum(oracles.compute_wgrad(*element, 4) for element in zip(x, dy, sizes, strict=True)), 128)
