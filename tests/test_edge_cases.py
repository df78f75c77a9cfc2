"""Edge cases that have caused bugs in other grouped GEMM libraries, each with its expected values.

The fixture is x = 1..6, w = [1, 10, 100] and sizes [2, 0, 3]. Its wide variant expands each scalar to 128 bf16
elements, which selects the aligned kernels.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from checks import assert_exact, compute_vjp, copy_to_device, make_constant_array, make_integers

from jaxgemm import grouped_matmul, swiglu

X, W, SIZES = [1, 2, 3, 4, 5, 6], [1, 10, 100], [2, 0, 3]
Y, DX, DW = [1, 2, 300, 400, 500, 0], [1, 1, 100, 100, 100, 0], [3, 0, 12]


class OperandFactory:
    def __init__(self, width, dtype):
        self.width, self.dtype = width, dtype

    def make_rows(self, values):
        return copy_to_device(np.multiply.outer(values, np.ones(self.width)), self.dtype)

    def make_diagonals(self, values):
        return copy_to_device(np.multiply.outer(values, np.eye(self.width)), self.dtype)

    def make_matrices(self, values):
        return np.multiply.outer(values, np.ones((self.width, self.width)))


@pytest.fixture(params=[OperandFactory(1, jnp.float32), OperandFactory(128, jnp.bfloat16)], ids=["narrow", "wide"])
def factory(request):
    return request.param


@pytest.fixture
def run_gemm(implementation):
    return partial(grouped_matmul, implementation=implementation)


def run_with_gradients(run_gemm, x, w, sizes, dy, **options):
    y, (dx, dw) = compute_vjp(lambda x, w: run_gemm(x, w, sizes, **options), (x, w), dy)
    return y, dx, dw


@pytest.mark.parametrize("padding", [6, np.nan, np.inf])
def test_padding_rows_are_zeroed_and_isolated(run_gemm, factory, padding):
    for _ in range(2):
        y, dx, dw = run_with_gradients(
            run_gemm,
            factory.make_rows([*X[:5], padding]),
            factory.make_diagonals(W),
            SIZES,
            factory.make_rows([1] * 5 + [padding]),
        )
        assert_exact(y, factory.make_rows(Y))
        assert_exact(dx, factory.make_rows(DX))
        assert_exact(dw, factory.make_matrices(DW))


def test_empty_group_has_zero_gradient_and_unread_weights(run_gemm, factory):
    y, dx, dw = run_with_gradients(
        run_gemm,
        factory.make_rows([1] * 16),
        factory.make_diagonals([1, np.nan, 2, np.nan]),
        [8, 0, 8, 0],
        factory.make_rows([1] * 16),
    )
    assert_exact(y, factory.make_rows([1] * 8 + [2] * 8))
    assert_exact(dx, y)
    assert_exact(dw, factory.make_matrices([8, 0, 8, 0]))


@pytest.mark.parametrize("empty_dimension", ["sizes", "m", "k", "n", "groups"])
def test_empty_reduction_is_zero(run_gemm, factory, empty_dimension):
    m, k, n, group_count = (
        0 if name == empty_dimension else n
        for name, n in [("m", 6), ("k", factory.width), ("n", factory.width), ("groups", 3)]
    )
    sizes = [0] * group_count if empty_dimension in ("sizes", "m", "groups") else SIZES
    x, w, dy = (make_constant_array(shape, 1, factory.dtype) for shape in [(m, k), (group_count, k, n), (m, n)])
    for result, operand in zip(run_with_gradients(run_gemm, x, w, sizes, dy), (dy, x, w), strict=True):
        assert_exact(result, np.zeros(operand.shape))


@pytest.mark.parametrize("second_group_value", [1, np.nan])
def test_weight_gradients_of_unaligned_groups(run_gemm, factory, second_group_value):
    rows = factory.make_rows([1] * 3 + [second_group_value] * 13)
    assert_exact(run_gemm(rows, rows, [3, 13], transpose_lhs=True), factory.make_matrices([3, 13 * second_group_value]))


def test_nan_is_isolated_to_its_group(run_gemm, factory):
    y = run_gemm(
        factory.make_rows([1, 2, np.nan, 4, 5, 6]),
        factory.make_diagonals([1, np.nan, 100]),
        [2, 1, 2],
        bias=factory.make_rows([0, np.nan, 0]),
    )
    assert_exact(y, factory.make_rows([1, 2, np.nan, 400, 500, 0]))


@pytest.mark.parametrize(
    ("k", "n", "sizes"),
    [(96, 128, [100, 28]), (128, 160, [257, 255]), (1025, 128, [30, 9])]
    + [(k, n, [30, 9]) for rank in (1, 4, 8) for k, n in [(rank, 128), (128, rank)]],
)
@pytest.mark.all_tile_heights
def test_partial_tiles_and_unaligned_rows(run_gemm, k, n, sizes):
    x, w, dy = (
        make_integers(i, shape, "bfloat16") for i, shape in enumerate([(sum(sizes), k), (2, k, n), (sum(sizes), n)])
    )
    expected = oracles.compute_grouped_gemm(x, w, sizes), *oracles.compute_grouped_gradients(x, w, sizes, dy)[:2]
    for result, expected_array in zip(run_with_gradients(run_gemm, x, w, sizes, dy), expected, strict=True):
        assert_exact(result, expected_array)


@pytest.mark.all_tile_heights
def test_all_rows_of_a_large_group_are_computed(run_gemm):
    x, w = make_integers(0, (900, 2), "float32"), make_integers(1, (1, 2, 3), "float32")
    for row_count in (432, 433, 576, 577, 900):
        assert_exact(run_gemm(x, w, [row_count]), oracles.compute_grouped_gemm(x, w, [row_count]))


def test_group_size_sum_above_2_to_the_32_does_not_overflow(run_gemm):
    row_count = 2**16
    w = jnp.arange(1.0, row_count + 3).reshape(-1, 1, 1)
    assert_exact(jax.jit(run_gemm)(jnp.ones((row_count, 1)), w, jnp.full(len(w), row_count)), np.ones((row_count, 1)))


def pad_with_leading_zeros(tail, length):
    """Returns `length` rows of zeros that end in `tail`.

    The buffer is aligned so that a CPU device uses it without a copy, and pages that nothing reads are never mapped.
    """
    byte_count, alignment = length * tail.nbytes // len(tail), 64
    buffer = np.zeros(byte_count + alignment, np.uint8)
    start = -buffer.ctypes.data % alignment
    array = buffer[start : start + byte_count].view(tail.dtype).reshape(length, *tail.shape[1:])
    array[-len(tail) :] = tail
    return jax.device_put(array)


@pytest.mark.slow
@pytest.mark.parametrize("n", [1024, 1023])
def test_weight_offsets_exceed_int32(run_gemm, n):
    x, w, group_count = make_integers(0, (3, 1024), "float16"), make_integers(1, (1, 1024, n), "float16"), 2060
    assert group_count * w.size > 2**31
    assert_exact(
        run_gemm(x, pad_with_leading_zeros(w, group_count), [0] * (group_count - 1) + [3]),
        oracles.compute_grouped_gemm(x, w, [3]),
    )


@pytest.mark.slow
@pytest.mark.parametrize("k", [1024, 1023])
def test_row_offsets_exceed_int32(run_gemm, k):
    x, y, row_count = make_integers(0, (3, k), "float16"), make_integers(1, (3, 8), "float16"), 2**21 + 2**12
    options = {"group_offset": 1, "num_local_groups": 1, "transpose_lhs": True}
    dw = run_gemm(
        pad_with_leading_zeros(x, row_count), pad_with_leading_zeros(y, row_count), [row_count - 3, 3], **options
    )
    assert_exact(dw, oracles.compute_wgrad(x, y, [3], 1))


@pytest.mark.slow
@pytest.mark.accelerator
def test_result_offsets_exceed_int32(implementation, run_gemm):
    x, w, row_count = make_integers(0, (3, 8), "bfloat16"), make_integers(1, (1, 8, 1024), "bfloat16"), 2**21 + 2**12
    y = run_gemm(pad_with_leading_zeros(x, row_count), w, [row_count])
    assert_exact(y[-3:], oracles.compute_grouped_gemm(x, w, [3]))
    assert_exact(swiglu(y, implementation=implementation)[-3:], swiglu(y[-3:], implementation=implementation))


def test_compiled_program_reads_group_sizes_at_run_time(run_gemm, factory):
    # By default XLA puts no program of one launch into a CUDA graph.
    graph_function = jax.jit(run_gemm, compiler_options={"xla_gpu_graph_min_graph_size": 1})
    compiled = graph_function.lower(factory.make_rows(X), factory.make_diagonals(W), jnp.array(SIZES)).compile()
    for sizes, expected in [(SIZES, Y), ([1, 4, 1], [1, 20, 30, 40, 50, 600])] * 2:
        assert_exact(
            compiled(factory.make_rows(X), factory.make_diagonals(W), jnp.array(sizes)), factory.make_rows(expected)
        )


def test_traced_group_offset(run_gemm, factory):
    run_with_offset = jax.jit(
        lambda offset: run_with_gradients(
            run_gemm,
            factory.make_rows(X),
            factory.make_diagonals([10]),
            [2, 1, 3],
            factory.make_rows([1] * 6),
            group_offset=offset,
        )
    )
    y, _, dw = run_with_offset(1)
    assert_exact(y, factory.make_rows([0, 0, 30, 0, 0, 0]))
    assert_exact(dw, factory.make_matrices([3]))


def test_padding_rows_do_not_offset_the_next_batch_element(run_gemm, factory):
    y = jax.vmap(run_gemm, (0, None, 0))(
        factory.make_rows([X, X]), factory.make_diagonals(W), jnp.array([SIZES, [1, 4, 1]])
    )
    assert_exact(y, factory.make_rows([Y, [1, 20, 30, 40, 50, 600]]))


def test_hessian_vector_product(run_gemm, factory):
    def compute_loss(w):
        return jnp.sum(run_gemm(factory.make_rows(X), w, SIZES) ** 2) / 2

    _, hessian_times_ones = jax.jvp(
        jax.grad(compute_loss), (factory.make_diagonals(W),), (factory.make_diagonals([1, 1, 1]),)
    )
    assert_exact(hessian_times_ones, factory.make_matrices([5, 0, 50]))


@pytest.mark.parametrize("width", [1, 128])
@pytest.mark.parametrize("uses_context_manager", [False, True])
def test_highest_precision_is_true_f32_in_both_passes(run_gemm, width, uses_context_manager):
    x, w = jnp.full((70, width), 1 + 2**-12), jnp.eye(width)[None]
    with jax.default_matmul_precision("highest" if uses_context_manager else "default"):
        y, dx, _ = run_with_gradients(run_gemm, x, w, [70], x, precision=None if uses_context_manager else "highest")
    assert_exact(y, x)
    assert_exact(dx, x)


def test_silu_does_not_overflow(implementation, dtype):
    gates = jnp.array([-1e4, -100, 0, 100, 1e4], dtype)
    gradient = jax.grad(lambda g: swiglu(g, jnp.ones_like(g), implementation=implementation).sum())(gates)
    np.testing.assert_allclose(oracles.to_f64(gradient), [0, 0, 0.5, 1, 1], rtol=0, atol=1e-40)


@pytest.mark.skipif(jax.default_backend() == "gpu" and jax.device_count() < 2, reason="needs two GPUs")
def test_no_state_is_shared_between_devices(run_gemm, factory):
    operands = factory.make_rows(X), factory.make_diagonals(W), jnp.array(SIZES)
    first_device, second_device = jax.devices()[:2]
    for y in [run_gemm(*jax.device_put(operands, device)) for device in (second_device, first_device, second_device)]:
        assert_exact(y, factory.make_rows(Y))
