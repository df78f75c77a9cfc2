"""Quantisation blocks: an ambiguous block shape raises, and a shard may start inside a block."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from cases import make_mesh
from checks import assert_close, assert_exact, compute_vjp, make_integers, make_normal
from jax.sharding import PartitionSpec as P
from moe_checks import make_expert_ids
from quantized_formats import WHOLE_AXIS, dequantize_to_f64, make_quantized, subtract_zero_points
from sharding_layouts import list_collectives

from jaxgemm import Quantized, grouped_matmul, moe_mlp
from jaxgemm._primitives import scale_gradient


def make_quantized_ones(length, scales, block_shape=None):
    return Quantized(np.ones((1, length, 1), np.int8), np.float32(scales).reshape(1, -1, 1), None, block_shape)


def sum_weights(w, length):
    return grouped_matmul(np.ones((1, length), np.float32), w, [1]).item()


def test_ambiguous_block_length_raises():
    w = make_quantized_ones(192, [1, 10])
    for operation in (partial(sum_weights, w, 192), partial(w.dequantize, jnp.float32), lambda: w[0]):
        with pytest.raises(ValueError, match="blocks of 96 and of 128 both fit"):
            operation()
    assert sum_weights(dataclasses.replace(w, block_shape=(128, 1)), 192) == 768
    assert sum_weights(dataclasses.replace(w, block_shape=(96, 1)), 192) == 1056


@pytest.mark.parametrize(("length", "count"), [(192, 1), (192, 3), (192, 4), (6, 6)])
def test_unambiguous_block_length_is_inferred(length, count):
    scales = np.arange(count) + 1
    assert sum_weights(make_quantized_ones(length, scales), length) == scales.sum() * length // count


@pytest.mark.parametrize("keeps_padding", [False, True])
def test_qwix_tiles_come_from_the_padded_shape(keeps_padding, monkeypatch):
    qwix = pytest.importorskip("qwix")
    padded_ptq = pytest.importorskip("qwix.contrib.padded_ptq")
    monkeypatch.setattr(padded_ptq, "QARRAY_KEEP_PADDED_SHAPE", keeps_padding)
    quantized_ones = make_quantized_ones(64 if keeps_padding else 48, [1, 10])
    w = padded_ptq.PaddedQArray(
        quantized_ones.values, quantized_ones.scales, padded_shape=(1, 64, 1), original_shape=(1, 48, 1)
    )
    assert sum_weights(w, 48) == 192
    assert sum_weights(qwix.QArray(np.ones((1, 48, 1), np.int8), quantized_ones.scales), 48) == 264

    quantization_config = padded_ptq.HowToQuantize(qtype=jnp.int8, channelwise_axes=[0, 2], tiled_axes={1: 256})
    x = make_normal(0, (2, 2880), jnp.float32)
    w = padded_ptq.quantize(make_normal(1, (1, 2880, 3), jnp.float32), quantization_config)
    assert_close(
        grouped_matmul(x, w, [2], "highest"), oracles.compute_grouped_gemm(x, padded_ptq.dequantize(w), [2]), 256
    )


@pytest.mark.parametrize("check_vma", [True, False])
def test_shard_map_that_splits_a_block_raises(check_vma):
    @partial(jax.shard_map, in_specs=P(None, "model"), out_specs=P(), check_vma=check_vma)
    def run_gemm(x, w):
        return jax.lax.psum(grouped_matmul(x, w, [1]), "model")

    x, w = np.ones((1, 192), np.float32), make_quantized_ones(192, [1, 10], (128, 1))
    with jax.set_mesh(make_mesh("auto", model=2)):
        with pytest.raises(ValueError, match=r"rhs \(1, 96, 1\) is ambiguous .* split_blocks .* 32"):
            jax.jit(run_gemm)(x, w)
        assert jax.jit(run_gemm)(x, w.split_blocks((32, 1))).item() == 768


def test_concatenated_gate_up_with_misaligned_blocks_raises():
    block_fp8_format = ("float8_e4m3fn", "float32", None, (128, 128))
    gate, up, down = (
        make_quantized(block_fp8_format, shape, seed=i) for i, shape in enumerate([(1, 8, 200)] * 2 + [(1, 200, 8)])
    )
    x = make_normal(0, (3, 8), jnp.float32)
    run_layer = partial(moe_mlp, x, w_down=down, expert_ids=[[0]] * 3, expert_weights=x[:, :1], precision="highest")

    def concatenate_weights(*weights):
        return jax.tree.map(lambda *arrays: jnp.concatenate(arrays, -1), *weights)

    with pytest.raises(ValueError, match="w_gate_up is ambiguous with F = 200 in blocks of 128"):
        run_layer(concatenate_weights(gate, up))
    expected = run_layer(np.float32(np.concatenate([dequantize_to_f64(gate), dequantize_to_f64(up)], -1)))
    assert_close(run_layer((gate, up)), expected, 64)
    assert_close(run_layer(concatenate_weights(gate.split_blocks((128, 8)), up.split_blocks((128, 8)))), expected, 64)


def shard_values(w, mesh, spec):
    return dataclasses.replace(w, values=jax.device_put(w.values, jax.NamedSharding(mesh, spec)))


def compute_scale_gradient(w, weight_gradient):
    gradient = subtract_zero_points(w) * weight_gradient
    for axis, block_size in enumerate(w.block_shape, -2):
        gradient = np.add.reduceat(gradient, range(0, gradient.shape[axis], block_size), axis)
    return gradient


@pytest.mark.parametrize("axis_types", ["explicit", "auto"])
def test_gemm_on_shards_that_start_inside_blocks(axis_types):
    """Both matrix axes are sharded, with zero points and a partial last block."""
    x, dy, sizes = make_integers(0, (3, 96), jnp.float32), make_integers(1, (3, 12), jnp.float32), [1, 2]
    w = make_quantized(("uint4", "float32", "uint4", (32, 8)), (3, 2, 96, 12))
    mesh = make_mesh(axis_types, a=2, b=2)

    @jax.jit
    def run_with_gradients(w):
        y, vjp_function = jax.vjp(
            lambda scales: grouped_matmul(x, dataclasses.replace(w, scales=scales), sizes, layer=1), w.scales
        )
        return y, vjp_function(y * 0 + dy)[0]

    sharded_weights = shard_values(w, mesh, P(None, None, "a", "b"))
    with jax.set_mesh(mesh):
        compiled = run_with_gradients.lower(sharded_weights).compile()
        y, d_scales = run_with_gradients(sharded_weights)
    assert_exact(y, oracles.compute_grouped_gemm(x, dequantize_to_f64(w)[1], sizes))
    expected = compute_scale_gradient(w, oracles.compute_wgrad(x, dy, sizes, 2)) * np.c_[[0, 1, 0]][..., None, None]
    assert_exact(d_scales, expected)
    assert {opcode for opcode, _ in list_collectives(compiled)} == {"all-reduce"}


@pytest.mark.parametrize(("axis_types", "is_pair"), [("explicit", True), ("explicit", False), ("auto", True)])
def test_moe_on_shards_that_start_inside_blocks(axis_types, is_pair):
    """F = 384 in blocks of 128. A weight pair is sharded over 2 devices, and a concatenated w_gate_up over 4."""
    block_fp8_format = ("float8_e4m3fn", "float32", None, (128, 128))
    up = [make_quantized(block_fp8_format, (2, 8, 384 if is_pair else 768), seed=seed) for seed in range(1 + is_pair)]
    down = make_quantized(block_fp8_format, (2, 384, 8), seed=2)
    x, ids = make_normal(0, (5, 8), jnp.float32), make_expert_ids(5, 2, 2)

    @jax.jit
    @jax.value_and_grad
    def run_with_gradients(weights):
        *up, down = weights
        return jnp.sum(moe_mlp(x, tuple(up) if is_pair else up[0], down, ids, x[:, :2], precision="highest") ** 2)

    expected_loss, expected_gradients = run_with_gradients([*up, down])
    mesh = make_mesh(axis_types, model=2 if is_pair else 4)
    sharded_weights = [
        *(shard_values(w, mesh, P(None, None, "model")) for w in up),
        shard_values(down, mesh, P(None, "model")),
    ]
    with jax.set_mesh(mesh):
        compiled = run_with_gradients.lower(sharded_weights).compile()
        loss, gradients = compiled(sharded_weights)
    assert_close(loss, expected_loss, 64)
    for actual, expected in zip(gradients, expected_gradients, strict=True):
        assert_close(actual.scales, expected.scales, 256)
    assert "all-gather" not in {opcode for opcode, _ in list_collectives(compiled)}


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(scale_gradient, "_MIN_TILE_ELEMENTS", 200)


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize(("block", "transposed"), [((4, 1), False), ((32, 3), False), ((8, WHOLE_AXIS), True)], ids=str)
def test_tiled_scale_gradient_matches_numpy(implementation, block, transposed):
    """A tile holds several blocks, or part of one, and the last tile is partial."""
    sizes, x, dy = [3, 4], make_integers(0, (8, 46), jnp.float32), make_integers(1, (8, 10), jnp.float32)
    w = make_quantized(("uint4", "float32", "uint4", block), (2, 2, 46, 10), transposed)

    def run_gemm(scales):
        weights = dataclasses.replace(w, scales=scales)
        return grouped_matmul(x, weights, sizes, transpose_rhs=transposed, layer=1, implementation=implementation)

    _, (d_scales,) = compute_vjp(run_gemm, (w.scales,), dy)
    weight_gradient = oracles.compute_wgrad(x, dy, sizes, 2)
    assert_exact(d_scales[1], compute_scale_gradient(w, weight_gradient.mT if transposed else weight_gradient)[1])
    assert not d_scales[0].any()


@pytest.mark.usefixtures("small_tiles")
def test_moe_tiled_scale_gradient_is_differentiable():
    up, down = (make_quantized(("int4", "float32", None, (4, 1)), shape) for shape in [(2, 18, 12), (2, 6, 18)])
    x, ids = make_normal(0, (3, 18), jnp.float32, 0.2), make_expert_ids(3, 2, 2)

    def compute_second_derivative(convert_weights):
        def compute_loss(scales):
            w = convert_weights(dataclasses.replace(up, scales=scales))
            return jnp.sum(moe_mlp(x, w, down, ids, x[:, :2], precision="highest") ** 2)

        return jax.jit(jax.grad(lambda scales: jnp.sum(jax.grad(compute_loss)(scales) ** 2)))(up.scales)

    expected = compute_second_derivative(lambda w: w.dequantize(jnp.float32))
    assert_close(compute_second_derivative(lambda w: w), expected, 256)


@pytest.mark.parametrize("op", ["grouped_matmul", "moe_mlp"])
def test_derivatives_of_replicated_scales_inside_shard_map(op):
    """The weights are not cast to varying, so each derivative rule sums their gradient over the devices itself."""
    w = make_quantized(("float8_e4m3fn", "float32", None, (4, 1)), (2, 1, 8, 8))
    x, down = make_normal(0, (4, 8), jnp.float32, 0.2), make_normal(1, (2, 1, 4, 8), jnp.float32)

    def compute_loss(scales, x):
        options = {"layer": 1, "precision": "highest"}
        weights = dataclasses.replace(w, scales=scales)
        if op == "grouped_matmul":
            return jnp.sum(grouped_matmul(x, weights, [len(x)], **options) ** 2)
        return jnp.sum(moe_mlp(x, weights, down, np.zeros((len(x), 1), int), x[:, :1], **options) ** 2)

    def compute_derivatives(function):
        def compute_squared_gradient_norm(scales):
            return jnp.sum(jax.grad(function)(scales, x) ** 2)

        return jax.jit(
            lambda scales: (
                jax.jvp(lambda scales: function(scales, x), (scales,), (scales,))[1],
                jax.grad(compute_squared_gradient_norm)(scales),
            )
        )(w.scales)

    compute_sharded_loss = jax.shard_map(
        lambda *arguments: jax.lax.psum(compute_loss(*arguments), "data"),
        mesh=make_mesh("auto", data=2),
        in_specs=(P(), P("data")),
        out_specs=P(),
    )
    jax.tree.map(
        partial(assert_close, roundoff_count=256),
        compute_derivatives(compute_sharded_loss),
        compute_derivatives(compute_loss),
    )
