"""patch_ragged_dot, against JAX's own lowering, and models under qwix's rules."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from cases import make_mesh
from checks import (
    assert_close,
    assert_exact,
    compute_vjp,
    get_residual_types,
    lower_for_cuda,
    make_integers,
    make_normal,
)
from jax.interpreters import mlir
from jax.lax import RaggedDotDimensionNumbers, ragged_dot, ragged_dot_general
from jax.sharding import PartitionSpec as P

import jaxgemm
from jaxgemm._backends.ffi.library import LIBRARIES, find_implementation
from jaxgemm._private_jax import get_lowering_rule, ragged_dot_general_p

pytestmark = pytest.mark.cpu
SIZES = np.array([3, 0, 4], np.int32)


@pytest.fixture
def apply_patch():
    """Restores the lowering rules afterwards, since other tests compare with JAX's own."""
    original_rules = {platform: get_lowering_rule(ragged_dot_general_p, platform) for platform in LIBRARIES}

    def patch_lowering():
        jaxgemm.patch_ragged_dot.cache_clear()
        jaxgemm.patch_ragged_dot()

    yield patch_lowering
    for platform, rule in original_rules.items():
        mlir.register_lowering(ragged_dot_general_p, rule, platform=platform)


def compile_and_run(function, *operands):
    """Retraces `function`, and returns its result and the name of the implementation that computed it."""
    lowered = jax.jit(lambda *operands: function(*operands)).lower(*operands)
    return lowered.compile()(*operands), find_implementation(lowered.as_text())


def make_ragged_dot_general(contracting_axes, batch_axes, ragged_axis, group_axes):
    dimension_numbers = RaggedDotDimensionNumbers((contracting_axes, batch_axes), [ragged_axis], group_axes)
    return partial(ragged_dot_general, ragged_dot_dimension_numbers=dimension_numbers)


NO_BATCH = ([], [])
RAGGED_DOT_CASES = {
    "plain": (ragged_dot, (8, 5), (3, 5, 6), (), "cpu"),
    "transposed_rhs": (make_ragged_dot_general(([1], [2]), NO_BATCH, 0, [0]), (8, 5), (3, 6, 5), (), "cpu"),
    "groups_inside": (make_ragged_dot_general(([0], [0]), NO_BATCH, 1, [1]), (5, 8), (5, 3, 6), (), "cpu"),
    "weight_gradient": (make_ragged_dot_general(([0], [0]), NO_BATCH, 0, []), (8, 5), (8, 6), (), "cpu"),
    "batched": (make_ragged_dot_general(([2], [2]), ([0], [1]), 1, [0]), (2, 8, 5), (3, 2, 5, 6), (2,), "cpu"),
    "batched_gradient": (make_ragged_dot_general(([1], [1]), ([0], [0]), 1, []), (2, 8, 5), (2, 8, 6), (2,), "cpu"),
    "shared_weights": (make_ragged_dot_general(([2], [1]), NO_BATCH, 1, [0]), (2, 8, 5), (3, 5, 6), (2,), "cpu"),
    "mapped": (jax.vmap(ragged_dot), (2, 8, 5), (2, 3, 5, 6), (2,), "cpu"),
    "two_contracted_axes": (
        make_ragged_dot_general(([1, 2], [1, 2]), NO_BATCH, 0, [0]),
        (8, 2, 5),
        (3, 2, 5, 6),
        (),
        "reference",
    ),
    "ragged_batch": (make_ragged_dot_general(([2], [1]), ([0], [0]), 0, []), (8, 2, 5), (8, 5, 6), (), "reference"),
}


@pytest.mark.parametrize("case_name", RAGGED_DOT_CASES)
def test_dimension_numbers_match_jax_lowering(case_name, apply_patch):
    function, lhs_shape, rhs_shape, batch_shape, expected_backend = RAGGED_DOT_CASES[case_name]
    sizes = np.stack([SIZES, SIZES[::-1]]) if batch_shape else SIZES
    operands = make_integers(0, lhs_shape, jnp.float32), make_integers(1, rhs_shape, jnp.float32), sizes
    expected, backend_before = compile_and_run(function, *operands)
    apply_patch()
    actual, backend_after = compile_and_run(function, *operands)
    assert (backend_before, backend_after) == ("reference", expected_backend)
    assert_exact(actual, expected, expected.dtype)


@pytest.mark.default_xla_flags
def test_gradients_use_cpu_kernels_and_lower_for_cuda(apply_patch):
    apply_patch()
    x, w, dy = (make_integers(i, shape, jnp.bfloat16) for i, shape in enumerate([(8, 5), (3, 5, 6), (8, 6)]))
    run_with_gradients = partial(compute_vjp, lambda x, w: ragged_dot(x, w, SIZES))
    y, gradients = run_with_gradients((x, w), dy)
    assert_exact(y, oracles.compute_grouped_gemm(x, w, SIZES), jnp.bfloat16)
    for actual, expected in zip(gradients, oracles.compute_grouped_gradients(x, w, SIZES, dy), strict=False):
        assert_exact(actual, expected, jnp.bfloat16)
    assert "dot_general" not in jax.jit(run_with_gradients).lower((x, w), dy).as_text()
    if LIBRARIES["cuda"].is_built:
        assert find_implementation(lower_for_cuda(run_with_gradients, (x, w), dy)) == "cuda"


def test_unsupported_calls_keep_the_jax_lowering(apply_patch):
    apply_patch()
    x, w = make_integers(0, (8, 5), jnp.int8), make_integers(1, (3, 5, 6), jnp.int8)
    y, backend = compile_and_run(partial(ragged_dot, preferred_element_type=jnp.int32), x, w, SIZES)
    assert_exact(y, oracles.compute_grouped_gemm(x, w, SIZES), jnp.int32)
    f32_operands = x.astype(jnp.float32), w.astype(jnp.float32), SIZES
    f64_lowered = jax.jit(partial(ragged_dot, precision="F64_F64_F64")).lower(*f32_operands)
    exported = jax.export.export(jax.jit(ragged_dot), platforms=["cpu", "cuda"])(*f32_operands)
    assert (
        backend
        == find_implementation(f64_lowered.as_text())
        == find_implementation(exported.mlir_module())
        == "reference"
    )


@pytest.mark.parametrize("dtype", ["int8", "int4", "float8_e4m3fn"])
def test_narrow_weights_use_the_kernels_without_a_copy(dtype, apply_patch):
    function = partial(ragged_dot, preferred_element_type=jnp.float32)
    x, w = make_integers(0, (8, 1024), jnp.bfloat16), make_integers(1, (3, 1024, 1024), jnp.dtype(dtype))
    apply_patch()
    program = jax.jit(function).lower(x, w, SIZES).compile()
    assert "jaxgemm_cpu_product" in program.as_text()
    assert program.memory_analysis().temp_size_in_bytes < 2**19
    assert_exact(program(x, w, SIZES), oracles.compute_grouped_gemm(x, w, SIZES), jnp.float32)


def test_dots_saveable_saves_the_result(apply_patch):
    apply_patch()
    x, w = make_integers(0, (8, 5), jnp.float32), make_integers(1, (3, 5, 6), jnp.float32)
    function = jax.checkpoint(lambda x, w: jnp.sin(ragged_dot(x, w, SIZES)), policy=jaxgemm.dots_saveable)
    assert (8, 6) in [saved.shape for saved in get_residual_types(function, x, w)]


def test_reduction_order_keeps_the_jax_lowering(apply_patch):
    order_enum = pytest.importorskip("jax._src.reduction_order").ReductionOrder
    apply_patch()
    operands = make_integers(0, (8, 5), jnp.float32), make_integers(1, (3, 5, 6), jnp.float32), SIZES
    fixed_order = next(member for member in order_enum if member is not order_enum.unordered)
    with pytest.raises(NotImplementedError, match="no XLA lowering for reduction_order"):
        compile_and_run(partial(ragged_dot, reduction_order=fixed_order), *operands)


@pytest.mark.parametrize("kind", ["auto", "explicit", "manual"])
def test_sharded_call_uses_the_kernels(kind, apply_patch):
    apply_patch()
    x, w = make_integers(0, (8, 5), jnp.float32), make_integers(1, (3, 5, 6), jnp.float32)
    column_spec = P(None, None, "model")
    function = partial(ragged_dot, group_sizes=SIZES)
    if kind == "explicit":
        function = partial(function, out_sharding=P(None, "model"))
    if kind == "manual":
        function = jax.shard_map(function, in_specs=(P(), column_spec), out_specs=P(None, "model"))
    with jax.set_mesh(make_mesh("auto" if kind == "auto" else "explicit", model=2)):
        lowered = jax.jit(function).lower(x, jax.device_put(w, column_spec))
        assert "jaxgemm_cpu_product" in lowered.compile().as_text()
        assert_exact(lowered.compile()(x, jax.device_put(w, column_spec)), oracles.compute_grouped_gemm(x, w, SIZES))


@pytest.mark.parametrize(("dtype_name", "method"), [("int8", "absmax"), ("int4", "minmax"), ("mxfp4", "absmax")])
def test_qwix_qarray_is_accepted_as_rhs(dtype_name, method):
    qwix = pytest.importorskip("qwix")
    x, w = make_normal(0, (8, 64), jnp.float32), make_normal(1, (3, 64, 6), jnp.float32)
    qarray = qwix.quantize(w, dtype_name, channelwise_axes=[0, 2], tiled_axes={1: 32}, calibration_method=method)
    y = jax.jit(jaxgemm.grouped_matmul)(x, qarray, SIZES)
    assert_close(y, oracles.compute_grouped_gemm(x, qwix.dequantize(qarray), SIZES), 16)
    with pytest.raises(TypeError, match=r"rhs.*nf4"):
        jaxgemm.grouped_matmul(x, qwix.quantize(w, "nf4"), SIZES)


def test_model_under_qwix_rules_keeps_its_experts_quantised(apply_patch):
    qwix = pytest.importorskip("qwix")
    from flax import linen

    class Experts(linen.Module):
        @linen.compact
        def __call__(self, x):
            return jax.lax.ragged_dot(x, self.param("w", linen.initializers.normal(1), (3, 64, 6)), SIZES)

    rule = qwix.QtRule(weight_qtype="int8", act_qtype="int8")
    model = qwix.quantize_model(Experts(), qwix.QtProvider([rule]))
    x = make_normal(0, (8, 64), jnp.float32)
    parameters = Experts().init(jax.random.key(0), x)
    run_step = jax.value_and_grad(lambda parameters, x: jnp.sum(model.apply(parameters, x) ** 2))
    expected, _ = compile_and_run(run_step, parameters, x)
    apply_patch()
    actual, backend = compile_and_run(run_step, parameters, x)
    assert backend == "cpu"
    jax.tree.map(lambda x, y: assert_close(x, y, 64), actual, expected)
    unquantized_loss = jnp.sum(Experts().apply(parameters, x) ** 2)
    assert abs(actual[0] - unquantized_loss) > 100 * abs(actual[0] - expected[0]) + 1e-5 * unquantized_loss
