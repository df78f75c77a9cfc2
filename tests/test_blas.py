"""jaxgemm.blas against NumPy and SciPy."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
import scipy.special
from cases import jit_unoptimized, make_mesh
from checks import assert_close, assert_exact, compute_vjp, lower_for_cuda, make_integers, make_normal
from jax.sharding import NamedSharding, PartitionSpec
from jax.test_util import check_grads
from oracles import to_f64

from jaxgemm import blas

F32, BF16 = jnp.float32, jnp.bfloat16


def transpose_matrices(x):
    return x.swapaxes(-1, -2)


def compute_multihead_matmul(spec, a, b, head_count):
    """Computes the einsum that defines matmul_with_head. `spec` is the subscripts of `b`."""
    a = a.reshape(*a.shape[:-1], head_count, -1)
    b = b.reshape(*b.shape[:-2], *((head_count, -1, b.shape[-1]) if spec == "hkn" else (b.shape[-2], head_count, -1)))
    result = a.__array_namespace__().einsum(f"...mhk,...{spec}->...mhn", a, b)
    return result.reshape(*result.shape[:-2], -1)


def make_multihead_matmul(**options):
    return lambda a, b, c=None, **call_options: blas.matmul_with_head(a, b, 2, c, **options, **call_options)


# Each case has the routine, its operands' shapes, and its oracle for NumPy or jnp arrays.
GEMM_CASES = {
    "gemm": (blas.gemm, (5, 8), (8, 3), lambda a, b: a @ b),
    "gemm_trans_a": (partial(blas.gemm, trans_a=True), (8, 5), (8, 3), lambda a, b: a.T @ b),
    "gemm_trans_both": (partial(blas.gemm, trans_a=True, trans_b=True), (8, 5), (3, 8), lambda a, b: a.T @ b.T),
    "gemv": (blas.gemv, (5, 8), (8,), lambda a, x: a @ x),
    "gemv_trans": (partial(blas.gemv, trans=True), (8, 5), (8,), lambda a, x: x @ a),
    "batched": (partial(blas.batched_gemm, trans_b=True), (2, 5, 8), (2, 3, 8), lambda a, b: a @ transpose_matrices(b)),
    "batched_shared_a": (blas.batched_gemm, (5, 8), (2, 8, 3), lambda a, b: a @ b),
    "batched_shared_b": (
        partial(blas.batched_gemm, trans_a=True),
        (2, 8, 5),
        (8, 3),
        lambda a, b: transpose_matrices(a) @ b,
    ),
    "matmul_two_batch_axes": (blas.matmul, (2, 3, 5, 4), (2, 3, 4, 6), lambda a, b: a @ b),
    "matmul_flattened": (
        partial(blas.matmul, flatten_a=2, flatten_b=1, trans_b=True),
        (2, 3, 2, 4),
        (5, 4, 2),
        lambda a, b: a.reshape(6, 8) @ b.reshape(5, 8).T,
    ),
    "heads": (make_multihead_matmul(), (3, 5, 8), (8, 3), lambda a, b: compute_multihead_matmul("hkn", a, b, 2)),
    "heads_transposed": (
        make_multihead_matmul(trans_a=True, trans_b=True),
        (3, 8, 5),
        (3, 6, 8),
        lambda a, b: compute_multihead_matmul("hkn", transpose_matrices(a), transpose_matrices(b), 2),
    ),
    "heads_vertical": (
        make_multihead_matmul(split_b_vertical=True),
        (5, 8),
        (3, 4, 6),
        lambda a, b: compute_multihead_matmul("khn", a, b, 2),
    ),
    "heads_vertical_trans_b": (
        make_multihead_matmul(split_b_vertical=True, trans_b=True),
        (5, 8),
        (6, 4),
        lambda a, b: compute_multihead_matmul("khn", a, transpose_matrices(b), 2),
    ),
}


@pytest.mark.parametrize("case", GEMM_CASES)
def test_gemm_values_and_gradients(case, implementation):
    routine, a_shape, b_shape, oracle = GEMM_CASES[case]
    a, b = make_integers(0, a_shape, F32), make_integers(1, b_shape, F32)
    matmul_result = oracle(to_f64(a), to_f64(b))
    c, cotangent = make_integers(2, matmul_result.shape, F32), make_integers(3, matmul_result.shape, F32)
    operands = a, b, c, 0.5, -2.0

    def run_routine(a, b, c, alpha, beta):
        return routine(a, b, c, alpha=alpha, beta=beta, implementation=implementation)

    value, gradients = compute_vjp(run_routine, operands, cotangent)
    assert_exact(value, 0.5 * matmul_result - 2 * to_f64(c), F32)
    _, expected_gradients = compute_vjp(
        lambda a, b, c, alpha, beta: alpha * oracle(a, b) + beta * c, operands, cotangent
    )
    for actual, expected_gradient in zip(gradients, expected_gradients, strict=True):
        assert_exact(actual, expected_gradient)


@pytest.mark.parametrize(
    ("case", "axes"),
    [("gemm", (0, None, 0)), ("gemv", (None, 0, None)), ("batched_shared_a", (0, 0, 0)), ("heads", (None, 0, 0))],
)
def test_gemm_under_vmap(case, axes, implementation):
    routine, a_shape, b_shape, oracle = GEMM_CASES[case]
    stacks = make_integers(0, (2, *a_shape), BF16), make_integers(1, (2, *b_shape), BF16), jnp.array([0.5, 3])
    mapped_gemm = jax.vmap(lambda a, b, alpha: routine(a, b, alpha=alpha, implementation=implementation), axes)
    result = mapped_gemm(*(x[0] if axis is None else x for x, axis in zip(stacks, axes, strict=True)))
    for i in range(2):
        a, b, alpha = (to_f64(x)[0 if axis is None else i] for x, axis in zip(stacks, axes, strict=True))
        assert_exact(result[i], alpha * oracle(a, b), BF16)


def test_alpha_and_beta_round_once(dtype, implementation):
    # Neither a @ b nor 257 is exact in bf16, and alpha * (a @ b) overflows f16 unless beta * c is added first.
    a, b = jnp.abs(make_integers(0, (8, 200), dtype)), jnp.abs(make_integers(1, (200, 8), dtype))
    matmul_result = to_f64(a) @ to_f64(b)
    c = (matmul_result * 256).astype(np.float32)
    result = blas.gemm(a, b, c, alpha=257, beta=-1, implementation=implementation)
    assert_exact(result, matmul_result, dtype)


def test_preferred_element_type_and_precision(implementation):
    a, b = jnp.abs(make_integers(0, (8, 200), BF16)), jnp.abs(make_integers(1, (200, 8), BF16))
    assert_exact(blas.gemm(a, b, preferred_element_type=F32, implementation=implementation), to_f64(a) @ to_f64(b), F32)
    x = jnp.full((16, 16), 1 + 2.0**-12)
    assert_exact(blas.gemm(x, jnp.eye(16), precision="highest", implementation=implementation), x)


def test_zero_beta_ignores_nan_in_c(implementation):
    a, b = make_integers(0, (2, 4), F32), make_integers(1, (4, 2), F32)
    c = jnp.array([[np.nan, np.inf], [1, 2]])
    gemm = partial(blas.gemm, implementation=implementation)
    assert_exact(gemm(a, b, c), to_f64(a) @ to_f64(b))
    value, (dc, dbeta) = compute_vjp(lambda c, beta: gemm(a, b, c, beta=beta), (c, 0.0), jnp.ones((2, 2)))
    assert_exact(value, to_f64(a) @ to_f64(b))
    assert_exact(dc, np.zeros((2, 2)))
    assert dbeta == 3  # a beta initialized to zero must get a nonzero gradient
    assert_exact(gemm(a, b, c, beta=1), to_f64(a) @ to_f64(b) + to_f64(c))


@pytest.mark.parametrize(("batch", "m", "k"), [(0, 2, 4), (2, 0, 4), (2, 2, 0)])
def test_gemm_with_empty_dimensions(batch, m, k, implementation):
    a, b, c = jnp.ones((batch, m, k)), jnp.ones((k, 3)), jnp.ones((batch, m, 6))
    result = blas.matmul_with_head(a, b, 2, c, beta=2, implementation=implementation)
    assert_exact(result, np.full(c.shape, 2))


def test_batched_gemm_accepts_lists(implementation):
    a, b, c = make_integers(0, (2, 5, 4), F32), make_integers(1, (2, 4, 3), F32), make_integers(2, (2, 5, 3), F32)
    result = blas.batched_gemm(list(a), tuple(b), list(c), beta=1, implementation=implementation)
    assert_exact(result, to_f64(a) @ to_f64(b) + to_f64(c))


@pytest.mark.parametrize("trans", [False, True])
@pytest.mark.default_xla_flags
def test_packed_gemm_values_and_gradients(trans, implementation):
    a, b, dy = make_integers(0, (5, 8), BF16), make_integers(1, (8, 3), BF16), make_integers(2, (5, 3), BF16)

    def run_packed_gemm(b):
        return blas.gemm(
            a, blas.pack(b.T if trans else b, alpha=0.5, trans=trans), alpha=4, implementation=implementation
        )

    value, (db,) = compute_vjp(run_packed_gemm, (b,), dy)
    assert_exact(value, 2 * to_f64(a) @ to_f64(b), BF16)
    assert_exact(db, 2 * to_f64(a).T @ to_f64(dy), BF16)


def test_packed_is_a_pytree():
    a, b = make_integers(0, (5, 8), F32), make_integers(1, (2, 8, 3), F32)
    assert_exact(jax.jit(jax.vmap(blas.gemm, (None, 0)))(a, jax.vmap(blas.pack)(b)), to_f64(a) @ to_f64(b))


def test_integer_and_complex_gemm():
    a, b = make_integers(0, (3, 4), jnp.int32), make_integers(1, (4, 2), jnp.int32)
    assert_exact(blas.gemm(a, b, alpha=3), 3 * to_f64(a) @ to_f64(b), jnp.int32)
    result = blas.gemm(1j * a.T, b.astype(jnp.complex64), alpha=1 + 1j, trans_a=True)
    np.testing.assert_array_equal(result, (1j - 1) * to_f64(a) @ to_f64(b))


@pytest.mark.kernels
@pytest.mark.parametrize("case", ["gemm_trans_both", "gemv", "batched_shared_a", "batched_shared_b"])
def test_unscaled_gemm_is_one_kernel_without_copies(case):
    routine, a_shape, b_shape, _ = GEMM_CASES[case]
    operands = jnp.ones(a_shape, BF16), jnp.ones(b_shape, BF16)
    default_program = lower_for_cuda(routine, *operands)
    assert len(re.findall(r"custom_call @jaxgemm_product|stablehlo\.dot_general", default_program)) == 1
    program = lower_for_cuda(partial(routine, implementation="cuda"), *operands)
    assert program.count("custom_call @jaxgemm_product") == 1
    assert not re.search(r"dot_general|stablehlo\.transpose|xf32>", program)
    for input_shape, output_shape in re.findall(
        r"broadcast_in_dim.*\(tensor<([\dx]+)xbf16>\) -> tensor<([\dx]+)xbf16>", program
    ):
        assert np.prod(list(map(int, input_shape.split("x")))) == np.prod(list(map(int, output_shape.split("x"))))


def make_sparse_matrix():
    """The matrix has an empty row, an empty column, unsorted columns and a repeated entry."""
    return scipy.sparse.csr_array(([1.0, 2, -3, 4, 2, 1], [4, 0, 2, 2, 1, 4], [0, 2, 2, 5, 6]), shape=(4, 5))


@pytest.mark.parametrize("trans", [False, True])
@pytest.mark.default_xla_flags
def test_csrmm_and_gradients(trans):
    a = make_sparse_matrix()
    dense = a.toarray().T if trans else a.toarray()
    b, c, dy = (
        make_integers(i, (row_count, 3), BF16) for i, row_count in enumerate((dense.shape[1], len(dense), len(dense)))
    )

    def run_csrmm(values, b):
        return blas.csrmm(values, a.indices, a.indptr, b, c, shape=a.shape, alpha=2, beta=-1, trans=trans)

    value, (dvalues, db) = compute_vjp(run_csrmm, (jnp.asarray(a.data, BF16), b), dy)
    assert_exact(value, 2 * dense @ to_f64(b) - to_f64(c), BF16)
    assert_exact(db, 2 * dense.T @ to_f64(dy))
    ddense = 2 * (to_f64(b) @ to_f64(dy).T if trans else to_f64(dy) @ to_f64(b).T)
    assert_exact(dvalues, ddense[np.repeat(range(4), np.diff(a.indptr)), a.indices])


@pytest.mark.parametrize("trans", [False, True])
def test_csrmm_ignores_padding_and_traced_columns_out_of_range(trans):
    values = jnp.array([[2, np.nan, np.nan], [np.nan, 3, np.nan]])
    columns, row_starts = jnp.array([[1, 0, 0], [-1, 0, 2]]), jnp.array([[0, 1, 1], [0, 1, 3]])
    result = jax.vmap(partial(blas.csrmm, b=jnp.eye(2), shape=(2, 2), trans=trans))(values, columns, row_starts)
    expected = np.array([[[0, 2], [0, 0]], [[0, 0], [3, 0]]])
    assert_exact(result, transpose_matrices(expected) if trans else expected)


@pytest.mark.parametrize("shape", [(2, 3), (0, 3), (2, 0)])
def test_csrmm_without_entries(shape):
    result = blas.csrmm(jnp.zeros(0), [], [0] * (shape[0] + 1), jnp.ones((shape[1], 4)), shape=shape)
    assert_exact(result, np.zeros((shape[0], 4)))


@pytest.mark.parametrize("trans", [False, True])
def test_csrmm_over_several_chunks(trans):
    a = scipy.sparse.csr_array(np.array(make_integers(0, (70, 50), F32)))
    dense = a.toarray().T if trans else a.toarray()
    b, dy = make_integers(1, (dense.shape[1], 3), F32), make_integers(2, (len(dense), 3), F32)
    run_csrmm = partial(blas.csrmm, a.data, a.indices, a.indptr, shape=a.shape, trans=trans)
    value, (db,) = compute_vjp(run_csrmm, (b,), dy)
    assert_exact(value, dense @ to_f64(b))
    assert_exact(db, dense.T @ to_f64(dy))


def test_csrmm_temporary_memory_is_linear_in_operand_size():
    operand_types = [((2**20,), F32), ((2**20,), jnp.int32), ((4097,), jnp.int32), ((4096, 512), F32)]
    operands = [jax.ShapeDtypeStruct(*x) for x in operand_types]
    run_training_step = jax.value_and_grad(lambda *operands: blas.csrmm(*operands, shape=(4096, 4096)).sum(), (0, 3))
    memory = jax.jit(run_training_step).lower(*operands).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 6 * memory.argument_size_in_bytes


def solve_with_lu(a, b):
    return blas.getrs(*blas.getrf(a)[:2], b)


# Each case has a routine, and the shape and sharded axis of each operand.
SHARDED_CASES = {
    "getrf": (blas.getrf, [((2, 4, 4), 0)]),
    "getrf of a sharded matrix": (blas.getrf, [((4, 4), 1)]),
    "vmap of getrf": (jax.vmap(blas.getrf), [((2, 4, 4), 0)]),
    "matinv": (blas.matinv, [((2, 4, 4), 0)]),
    "getrs": (solve_with_lu, [((2, 4, 4), 0), ((2, 4, 2), 2)]),
    "trsm": (blas.trsm, [((2, 4, 4), 0), ((2, 4, 2), 0)]),
    "dot": (blas.dot, [((4,), 0), ((4,), 0)]),
    "axpy": (partial(blas.axpy, 2), [((4, 4), 0), ((4, 4), 1)]),
    "gemm": (partial(blas.gemm, beta=2), [((4, 4), 0), ((4, 4), 1), ((4, 4), 1)]),
    "csrmm": (lambda x, b: blas.csrmm(x, [1, 0, 3, 1], [0, 3, 4], b, shape=(2, 4)), [((4,), 0), ((4, 6), 1)]),
    "csrmm by rows": (lambda x, b: blas.csrmm(x, [1, 0, 3, 1], [0, 3, 4], b, shape=(2, 4)), [((4,), 0), ((4, 6), 0)]),
}


@pytest.mark.parametrize("case_name", SHARDED_CASES)
def test_sharded_operands_give_the_unsharded_values_and_gradients(case_name):
    routine, operand_types = SHARDED_CASES[case_name]
    mesh = make_mesh("explicit", model=2)
    operands = [make_normal(i, shape, F32) for i, (shape, _) in enumerate(operand_types)]
    shardings = [NamedSharding(mesh, PartitionSpec(*[None] * axis, "model")) for _, axis in operand_types]

    def compute_loss(operands):
        results = routine(*operands)
        return jnp.sum(jax.tree.leaves(results)[0] ** 2), results

    function = jit_unoptimized(jax.grad(compute_loss, has_aux=True))
    expected = function(operands)
    with jax.set_mesh(mesh):
        actual = function(jax.device_put(operands, shardings))
    jax.tree.map(lambda x, y: assert_close(x, y, 16, F32), actual, expected)


def make_well_conditioned(shape, dtype):
    """Returns matrices whose largest entries are off the diagonal, so LU factorization must pivot."""
    return make_normal(0, shape, dtype, 0.5) + 4 * np.roll(np.eye(shape[-1]), 1, 0).astype(dtype)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(
    ("lower", "trans", "is_unit_diagonal"), [(False, False, False), (True, True, False), (True, False, True)]
)
def test_trsm_matches_scipy(side, lower, trans, is_unit_diagonal, x64):
    a = np.array(make_normal(0, (2, 4, 4), np.float64, 0.5)) + 3 * np.eye(4)
    b = make_normal(1, (2, 4, 3) if side == "left" else (2, 3, 4), np.float64)
    options = {"side": side == "right", "lower": lower, "trans_a": trans, "diag": is_unit_diagonal}
    expected = [scipy.linalg.blas.dtrsm(1.5, *pair, **options) for pair in zip(a, b, strict=True)]
    is_unreferenced = ~np.tri(4, k=-is_unit_diagonal, dtype=bool)
    a[:, is_unreferenced if lower else is_unreferenced.T] = np.nan
    assert_close(
        blas.trsm(a, b, alpha=1.5, side=side, lower=lower, trans=trans, unit_diagonal=is_unit_diagonal), expected, 16
    )


def test_lu_routines_match_scipy(dtype):
    a, b = make_well_conditioned((2, 4, 4), dtype), make_normal(1, (2, 4, 3), dtype)
    lu, pivots, info = blas.getrf(a)
    expected_lu, expected_pivots = zip(*map(scipy.linalg.lu_factor, to_f64(a)), strict=True)
    # 16-bit results are rounded once, from f32.
    roundoff_count = 1 if dtype.itemsize == 2 else 16
    assert lu.dtype == dtype
    assert_close(lu, expected_lu, roundoff_count)
    assert_exact(pivots, expected_pivots, jnp.int32)
    assert_exact(info, [0, 0], jnp.int32)
    assert_close(blas.matinv(a)[0], np.linalg.inv(to_f64(a)), roundoff_count)

    def solve_with_scipy(b, trans=0):
        return [scipy.linalg.lu_solve((to_f64(lu)[i], expected_pivots[i]), to_f64(b)[i], trans) for i in range(2)]

    assert_close(blas.getri(lu, pivots), solve_with_scipy([np.eye(4)] * 2), roundoff_count)
    assert_close(blas.getrs(lu, pivots, b), solve_with_scipy(b), roundoff_count)
    assert_close(blas.getrs(lu, pivots, b[..., 0], trans=True), solve_with_scipy(b[..., 0], 1), roundoff_count)


def test_singular_matrices_set_info_and_are_isolated():
    a = np.array([[[1, 2, 4], [2, 4, 1], [4, 8, 2]], np.zeros((3, 3)), np.diag([1, 2, 0]), 2 * np.eye(3)], np.float32)
    expected = [np.stack(x) for x in zip(*map(scipy.linalg.lapack.sgetrf, a), strict=True)]
    assert expected[2].tolist() == [2, 1, 3, 0]
    for actual, expected_array in zip(blas.getrf(a), expected, strict=True):
        assert_exact(actual, expected_array)
    inverse, info = jax.vmap(blas.matinv)(a)
    assert_exact(info, expected[2])
    assert np.isfinite(inverse).all(axis=(1, 2)).tolist() == [False, False, False, True]
    assert_exact(inverse[3], np.eye(3) / 2)


@pytest.mark.parametrize("shape", [(0, 3, 3), (2, 0, 0)])
def test_empty_inverse(shape):
    inverse, info = blas.matinv(jnp.ones(shape))
    assert inverse.shape == shape
    assert_exact(info, np.zeros(shape[0]))


SOLVERS = {
    "trsm": lambda a, b: blas.trsm(a + 3 * jnp.eye(3), b, alpha=b[0, 0]),
    "getrs": lambda a, b: blas.getrs(*blas.getrf(a)[:2], b),
    "matinv": lambda a, b: blas.matinv(a)[0] @ b,
}


@pytest.mark.parametrize("case_name", SOLVERS)
@pytest.mark.default_xla_flags
def test_solver_gradients_under_vmap(case_name, x64):
    operands = make_well_conditioned((2, 3, 3), np.float64), make_normal(1, (2, 3, 2), np.float64)
    check_grads(jax.jit(jax.vmap(SOLVERS[case_name])), operands, order=1, modes=["rev"])


def test_level_one_rounds_once(dtype):
    x, y = make_integers(0, (999,), dtype), make_integers(1, (999,), dtype)
    assert_exact(blas.axpy(257, x, y), 257 * to_f64(x) + to_f64(y), dtype)
    assert_exact(blas.scal(257, x), 257 * to_f64(x), dtype)
    assert_exact(blas.dot(x[::2], x[::2]), to_f64(x)[::2] @ to_f64(x)[::2], dtype)
    assert_exact(blas.asum(x), np.abs(to_f64(x)).sum(), dtype)


def test_level_one_gradients_under_vmap():
    x, y = jnp.array([[1.0, -2], [-3, 4]]), jnp.array([5.0, 6])

    def compute_loss(x):
        return blas.dot(blas.axpy(2, x, y), y) + blas.asum(blas.scal(3, x))

    assert_exact(jax.vmap(jax.grad(compute_loss))(x), 2 * to_f64(y) + 3 * np.sign(x))


def test_complex_and_empty_vectors():
    z = np.array([3 - 4j, -1 + 2j], np.complex64)
    assert blas.asum(z) == scipy.linalg.blas.scasum(z)
    assert blas.dot(z, z) == scipy.linalg.blas.cdotu(z, z)
    assert blas.asum(jnp.ones(0)) == blas.dot(jnp.ones(0), jnp.ones(0)) == 0


def test_element_wise_routines():
    x, y = np.array([0.5, 1.25, 3], np.float32), np.array([2, -1, 0.5], np.float32)
    binary_oracles = {"vadd": np.add, "vsub": np.subtract, "vmul": np.multiply, "vdiv": np.divide, "vpow": np.power}
    unary_oracles = {
        "vcopy": np.copy,
        "vexp": np.exp,
        "vsquare": np.square,
        "vinv": np.reciprocal,
        "verf": scipy.special.erf,
    }
    for routines, operands in ((binary_oracles, (x, y)), (unary_oracles, (x,))):
        for name, oracle in routines.items():
            assert_close(getattr(blas, name)(*operands), oracle(*map(to_f64, operands)), 4)


def make_ones(*shape):
    return np.ones(shape, np.float32)


def run_csrmm(columns=(0, 1), row_starts=(0, 1, 2), b_shape=(3, 4), shape=(2, 3)):
    return blas.csrmm(make_ones(2), columns, row_starts, make_ones(*b_shape), shape=shape)


# Each key lists the substrings that the call's error message must contain, in order and separated by "|".
VALUE_ERRORS = {
    "gemm: a must|(2, 3, 4)|(4, 5)": lambda: blas.gemm(make_ones(2, 3, 4), make_ones(4, 5)),
    "gemm: b must have 4 rows|(3, 4)|(5, 6)": lambda: blas.gemm(make_ones(3, 4), make_ones(5, 6)),
    "gemm: b must have 4 columns|(3, 4)|(4, 6)": lambda: blas.gemm(make_ones(3, 4), make_ones(4, 6), trans_b=True),
    "gemm: c must|(3, 5)|(5,)": lambda: blas.gemm(make_ones(3, 4), make_ones(4, 5), make_ones(5)),
    "gemm: alpha must|()|(5,)": lambda: blas.gemm(make_ones(3, 4), make_ones(4, 5), alpha=make_ones(5)),
    "gemm: trans_b|packed": lambda: blas.gemm(make_ones(3, 4), blas.pack(make_ones(4, 4)), trans_b=True),
    "gemm: implementation|'fast'": lambda: blas.gemm(make_ones(3, 4), make_ones(4, 5), implementation="fast"),
    "pack: b must|(4,)": lambda: blas.pack(make_ones(4)),
    "gemv: x must|(4,)|(3, 4)|(3,)": lambda: blas.gemv(make_ones(3, 4), make_ones(3)),
    "gemv: y must|(3,)|(4,)": lambda: blas.gemv(make_ones(3, 4), make_ones(4), make_ones(4), beta=1),
    "batched_gemm: b must have the batch|(2, 3, 4)|(1, 4, 5)": lambda: blas.batched_gemm(
        make_ones(2, 3, 4), make_ones(1, 4, 5)
    ),
    "batched_gemm: a and b must|(3, 4)|(4, 5)": lambda: blas.batched_gemm(make_ones(3, 4), make_ones(4, 5)),
    "batched_gemm: a[1] must|(3, 4)|(2, 4)": lambda: blas.batched_gemm(
        [make_ones(3, 4), make_ones(2, 4)], make_ones(4, 5)
    ),
    "batched_gemm: b must not be an empty list": lambda: blas.batched_gemm(make_ones(3, 4), []),
    "matmul: a and b must|(4,)|(4, 5)": lambda: blas.matmul(make_ones(4), make_ones(4, 5)),
    "matmul: flatten_a must|(3, 4)|3": lambda: blas.matmul(make_ones(3, 4), make_ones(4, 5), flatten_a=3),
    "matmul: b must have 12 rows|(2, 3, 4)|(4, 5)|(2, 12)": lambda: blas.matmul(
        make_ones(2, 3, 4), make_ones(4, 5), flatten_a=1
    ),
    "matmul_with_head: heads must|of a|(3, 4)|(4, 5)": lambda: blas.matmul_with_head(
        make_ones(3, 4), make_ones(4, 5), 3
    ),
    "matmul_with_head: heads must|0 heads": lambda: blas.matmul_with_head(make_ones(3, 4), make_ones(4, 5), 0),
    "matmul_with_head: b must have 2 rows|(3, 4)|(4, 6)": lambda: make_multihead_matmul(split_b_vertical=True)(
        make_ones(3, 4), make_ones(4, 6)
    ),
    "csrmm: row_starts must be non-decreasing, from 0": lambda: run_csrmm(row_starts=(1, 2, 3)),
    "csrmm: row_starts must|(3,)|(2,)": lambda: run_csrmm(row_starts=(0, 2)),
    "csrmm: columns must|2|3": lambda: run_csrmm(columns=(0, 3)),
    "csrmm: b must|(2, 3)|(2, 4)": lambda: run_csrmm(b_shape=(2, 4)),
    "csrmm: shape must|(2,)": lambda: run_csrmm(shape=(2,)),
    "trsm: a must|(3, 4)": lambda: blas.trsm(make_ones(3, 4), make_ones(3, 2)),
    "trsm: b must|(3, 3)|(3, 2)": lambda: blas.trsm(make_ones(3, 3), make_ones(3, 2), side="right"),
    "trsm: side must|'L'": lambda: blas.trsm(make_ones(3, 3), make_ones(3, 2), side="L"),
    "getrf: a must|(3,)": lambda: blas.getrf(make_ones(3)),
    "matinv: a must|(3, 4)": lambda: blas.matinv(make_ones(3, 4)),
    "getrs: b must|(2, 2)|(3, 4)": lambda: blas.getrs(make_ones(2, 2), [0, 1], make_ones(3, 4)),
    "getrs: pivots must be zero-based|2": lambda: blas.getrs(make_ones(2, 2), [1, 2], make_ones(2, 4)),
    "getri: pivots must|(2, 2)|(3,)": lambda: blas.getri(make_ones(2, 2), [0, 1, 2]),
    "axpy: y must|(3,)|(1,)": lambda: blas.axpy(2, make_ones(3), make_ones(1)),
    "dot: x must|(3, 3)|(3,)": lambda: blas.dot(make_ones(3, 3), make_ones(3)),
}
TYPE_ERRORS = {
    "gemm: alpha must|float32|complex64": lambda: blas.gemm(make_ones(3, 4), make_ones(4, 5), alpha=1j),
    "gemv: a must|bool": lambda: blas.gemv(make_ones(3, 4).astype(bool), make_ones(4)),
    "scal: alpha must|int32|float32": lambda: blas.scal(0.5, np.arange(3)),
    "csrmm: columns must|integer|float32": lambda: run_csrmm(columns=make_ones(2)),
}


@pytest.mark.parametrize("message", VALUE_ERRORS | TYPE_ERRORS)
def test_errors_name_the_routine_the_argument_and_the_shapes(message):
    error_type = ValueError if message in VALUE_ERRORS else TypeError
    with pytest.raises(error_type, match="^" + ".*".join(map(re.escape, message.split("|")))):
        (VALUE_ERRORS | TYPE_ERRORS)[message]()
