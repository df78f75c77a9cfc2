"""Each op with an independent oracle in plain jnp, which JAX transforms with its own rules."""

import dataclasses
import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_close
from numpy_interpreter import evaluate_with_numpy
from oracles import to_f64

import jaxgemm

# gpt-oss's gate, with `limit` lowered to 1, so that small operands are clamped.
CLIPPING_GATE = jaxgemm.Gate(alpha=1.702, limit=1.0, up_offset=1.0, interleaved=True)
# The disabled_checks that jax.export needs for jaxgemm's custom calls.
ALLOWED_CUSTOM_CALLS = [jax.export.DisabledSafetyCheck.custom_call(name) for name in jaxgemm.CUSTOM_CALLS]
# Dimension sizes by subscript. g: local groups, s: all groups, m: rows, k and n: GEMM dimensions, d: model width,
# f: hidden width (h is 2 * f), j: top_k, l: layers, b: quantisation blocks along one axis.
SMALL_DIMENSIONS = {"g": 2, "s": 4, "m": 4, "k": 2, "n": 3, "d": 2, "f": 3, "j": 2, "l": 3, "b": 2}
# Compilation dominates these tests' time, so LLVM's optimizations are disabled.
jit_unoptimized = partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


@dataclasses.dataclass(frozen=True)
class Case:
    """`spec` is "operand:subscripts ... -> result subscripts". The first operand is the activation."""

    spec: str
    op: Callable
    jnp_function: Callable

    @property
    def axes(self):
        return dict(operand.split(":") for operand in self.spec.split(" -> ")[0].split())

    @property
    def result_axes(self):
        return self.spec.split(" -> ")[1]

    def bind_op(self, implementation):
        return lambda inputs: self.op(**inputs, precision="highest", implementation=implementation)

    def compute_oracle(self, inputs):
        return self.jnp_function(**inputs)

    def make_inputs(self, dimensions=SMALL_DIMENSIONS, dtype=jnp.float32, seed=0):
        rng, dimensions = np.random.default_rng(seed), dimensions | {"h": 2 * dimensions["f"]}

        def make_operand(name, shape):
            if name == "sizes":  # the last row is a padding row
                group_ids = (np.arange(dimensions["m"] - 1) + seed) % shape[0]
                return np.bincount(group_ids, minlength=shape[0]).astype(np.int32)
            if name == "ids":
                return rng.integers(-1, dimensions["s" if "offset" in self.axes else "g"], shape, np.int32)
            if name == "offset":
                return np.array(1 - seed % 2, np.int32)
            if name == "layer":
                return np.array(1 + seed % 2, np.int32)
            if name.endswith("values"):
                return rng.integers(-4, 5, shape, np.int8)
            return rng.standard_normal(shape).astype(dtype)

        return {
            name: make_operand(name, [dimensions[subscript] for subscript in axes]) for name, axes in self.axes.items()
        }

    def make_batched_inputs(self, names, batch_size=2, axis=0, **options):
        """Returns operands in which those in `names` have a batch axis of size `batch_size` at `axis`."""
        batch_elements = [self.make_inputs(seed=seed, **options) for seed in range(batch_size)]
        return batch_elements[0] | {name: np.stack([inputs[name] for inputs in batch_elements], axis) for name in names}


def _make_group_mask(sizes, row_count, group_count, offset):
    """Returns each row's local group as a one-hot mask of shape [row_count, group_count]."""
    group_indices = jnp.sum(jnp.arange(row_count)[:, None] >= jnp.cumsum(sizes), 1)
    return jax.nn.one_hot(jnp.where(group_indices < sizes.size, group_indices - offset, -1), group_count, dtype=bool)


def _compute_grouped_gemm(x, w, sizes, bias=None, offset=0):
    group_mask = _make_group_mask(sizes, len(x), len(w), offset)
    return jnp.einsum("mk,gkn,mg->mn", x, w, group_mask) + (0 if bias is None else group_mask @ bias)


def _apply_gpt_oss_gate(x):
    # Unlike jnp.clip, these jnp.where clamps have a derivative of 1 at the limit.
    g, u = x[..., 0::2], x[..., 1::2]
    g, u = jnp.where(g > 1, 1, g), jnp.where(abs(u) > 1, jnp.sign(u), u)
    return g * jax.nn.sigmoid(1.702 * g) * (u + 1)


def _apply_silu_gate(z):
    g, u = jnp.split(z, 2, -1)
    return jax.nn.silu(g) * u


def _compute_moe(gate, x, up, down, ids, weights, up_bias=0, down_bias=0, offset=0):
    outputs = jnp.einsum("mgf,gfd->mgd", gate(jnp.einsum("md,gdh->mgh", x, up) + up_bias), down) + down_bias
    expert_mask = jax.nn.one_hot(jnp.where(ids < 0, -1, ids - offset), len(up), dtype=x.dtype)
    return jnp.einsum("mgd,mjg,mj->md", outputs, expert_mask, weights)


def _count_local_groups(sizes):
    """Returns the local group count, which excludes two of the groups in `sizes`."""
    return sizes.shape[0] - 2


CASES = {
    "grouped": Case(
        "x:mk w:gkn sizes:g -> mn",
        lambda x, w, sizes, **options: jaxgemm.grouped_matmul(x, w, sizes, **options),
        _compute_grouped_gemm,
    ),
    "grouped_transpose_rhs": Case(
        "x:mk w:gnk sizes:s bias:gn offset: -> mn",
        lambda x, w, sizes, offset, **options: jaxgemm.grouped_matmul(
            x, w, sizes, group_offset=offset, transpose_rhs=True, **options
        ),
        lambda w, **inputs: _compute_grouped_gemm(w=w.mT, **inputs),
    ),
    "grouped_transpose_lhs": Case(
        "x:mk y:mn sizes:s offset: -> gkn",
        lambda x, y, sizes, offset, **options: jaxgemm.grouped_matmul(
            x, y, sizes, group_offset=offset, transpose_lhs=True, num_local_groups=_count_local_groups(sizes), **options
        ),
        lambda x, y, sizes, offset: jnp.einsum(
            "mk,mn,mg->gkn", x, y, _make_group_mask(sizes, len(x), _count_local_groups(sizes), offset)
        ),
    ),
    "bmm": Case(
        "x:gkm w:gnk -> gmn",
        lambda x, w, **options: jaxgemm.bmm(x, w, transpose_x=True, transpose_y=True, **options),
        lambda x, w: x.mT @ w.mT,
    ),
    "batch_fc": Case("x:gmk w:gkn bias:gn -> gmn", jaxgemm.batch_fc, lambda x, w, bias: x @ w + bias[:, None]),
    "swiglu": Case(
        "x:mf y:mf -> mf", lambda precision, **options: jaxgemm.swiglu(**options), lambda x, y: jax.nn.silu(x) * y
    ),
    "swiglu_halves": Case(
        "x:mh -> mf", lambda precision, **options: jaxgemm.swiglu(**options), lambda x: _apply_silu_gate(x)
    ),
    "swiglu_interleaved": Case(
        "x:mh -> mf", lambda precision, **options: jaxgemm.swiglu(gate=CLIPPING_GATE, **options), _apply_gpt_oss_gate
    ),
    "moe": Case(
        "x:md up:gdh down:gfd ids:mj weights:mj -> md",
        lambda x, up, down, ids, weights, **options: jaxgemm.moe_mlp(x, up, down, ids, weights, **options),
        partial(_compute_moe, _apply_silu_gate),
    ),
    "moe_gpt_oss": Case(
        "x:md up:ghd down:gdf ids:mj weights:mj up_bias:gh down_bias:gd offset: -> md",
        lambda x, up, down, ids, weights, up_bias, offset, **options: jaxgemm.moe_mlp(
            *(x, up, down, ids, weights),
            gate_up_bias=up_bias,
            gate=CLIPPING_GATE,
            transpose_weights=True,
            group_offset=offset,
            **options,
        ),
        lambda up, down, **inputs: _compute_moe(_apply_gpt_oss_gate, up=up.mT, down=down.mT, **inputs),
    ),
}


def _make_quantized(values, scales):
    return jaxgemm.Quantized(values, scales, block_shape=(values.shape[-2] // scales.shape[-2], 1))


def _dequantize(values, scales):
    """The quantisation blocks lie along axis -2."""
    return values * jnp.repeat(scales, values.shape[-2] // scales.shape[-2], -2)


def _run_dispatch_combine(x, w, ids, weights, offset, **options):
    backend_options = {"implementation": options["implementation"]}
    routing = jaxgemm.route(ids, len(w), group_offset=offset, **backend_options)
    rows = jaxgemm.grouped_matmul(jaxgemm.dispatch(x, routing, **backend_options), w, routing.group_sizes, **options)
    return jaxgemm.combine(jnp.tanh(rows), routing, weights, **backend_options)


def _compute_dispatch_combine(x, w, ids, weights, offset):
    expert_mask = jax.nn.one_hot(jnp.where(ids < 0, -1, ids - offset), len(w), dtype=x.dtype)
    return jnp.einsum("mgn,mjg,mj->mn", jnp.tanh(jnp.einsum("mk,gkn->mgn", x, w)), expert_mask, weights)


# Variants of the ops in CASES: stacked, paired, ungated and quantised weights, and route, dispatch and combine.
VARIANTS = {
    "grouped_stack": Case(
        "x:mk w:lgnk sizes:g bias:lgn layer: -> mn",
        lambda x, w, sizes, **options: jaxgemm.grouped_matmul(x, w, sizes, transpose_rhs=True, **options),
        lambda x, w, sizes, bias, layer: _compute_grouped_gemm(
            x, jnp.take(w, layer, 0).mT, sizes, jnp.take(bias, layer, 0)
        ),
    ),
    "grouped_quantized": Case(
        "x:mk values:lgkn scales:lgbn sizes:g layer: -> mn",
        lambda x, values, scales, sizes, **options: jaxgemm.grouped_matmul(
            x, _make_quantized(values, scales), sizes, **options
        ),
        lambda x, values, scales, sizes, layer: _compute_grouped_gemm(
            x, jnp.take(_dequantize(values, scales), layer, 0), sizes
        ),
    ),
    "batch_fc_quantized": Case(
        "x:gmk values:gkn scales:gbn bias:gn -> gmn",
        lambda x, values, scales, **options: jaxgemm.batch_fc(x, _make_quantized(values, scales), **options),
        lambda x, values, scales, bias: x @ _dequantize(values, scales) + bias[:, None],
    ),
    "moe_pair_stack": Case(
        "x:md gate:lgfd up:lgfd down:lgfd ids:mj weights:mj gate_bias:lgf up_bias:lgf down_bias:lgd layer: -> md",
        lambda x, gate, up, down, ids, weights, gate_bias, up_bias, **options: jaxgemm.moe_mlp(
            x,
            (gate, up),
            down,
            ids,
            weights,
            gate_up_bias=(gate_bias, up_bias),
            transpose_weights=(True, False),
            **options,
        ),
        lambda x, gate, up, down, ids, weights, gate_bias, up_bias, down_bias, layer: _compute_moe(
            _apply_silu_gate,
            x,
            jnp.take(jnp.concatenate([gate, up], -2), layer, 0).mT,
            jnp.take(down, layer, 0),
            ids,
            weights,
            jnp.take(jnp.concatenate([gate_bias, up_bias], -1), layer, 0),
            jnp.take(down_bias, layer, 0),
        ),
    ),
    "moe_ungated": Case(
        "x:md up:gdf down:gfd ids:mj weights:mj -> md",
        lambda x, up, down, ids, weights, **options: jaxgemm.moe_mlp(
            x, up, down, ids, weights, gate=jaxgemm.Gate("relu2", gated=False), **options
        ),
        partial(_compute_moe, lambda z: jax.nn.relu(z) ** 2),
    ),
    "moe_quantized": Case(
        "x:md values:gdh scales:gbh down:gfd ids:mj weights:mj -> md",
        lambda x, values, scales, down, ids, weights, **options: jaxgemm.moe_mlp(
            x, _make_quantized(values, scales / 4), down, ids, weights, **options
        ),
        lambda x, values, scales, **inputs: _compute_moe(
            _apply_silu_gate, x, _dequantize(values, scales / 4), **inputs
        ),
    ),
    "dispatch_combine": Case(
        "x:mk w:gkn ids:mj weights:mj offset: -> mn", _run_dispatch_combine, _compute_dispatch_combine
    ),
}
GEMM_CASES = [name for name in CASES if not name.startswith(("swiglu", "moe"))]


def evaluate_in_f64(function, inputs):
    with jax.enable_x64(True):
        f64_inputs = jax.tree.map(lambda x: x if x.dtype.kind == "i" else np.asarray(x, np.float64), inputs)
        return evaluate_with_numpy(function, f64_inputs)


def assert_trees_close(actual, expected, dtype=jnp.float32):
    """The tolerance of 128 unit roundoffs covers the accumulated error of consecutive short reductions."""
    assert any(np.any(x) for x in jax.tree.leaves(expected))
    assert {x.dtype for x in jax.tree.leaves(actual)} == {jnp.dtype(dtype)}
    jax.tree.map(lambda x, y: assert_close(x, y, 128), actual, expected)


def check_transformation(transform, case_name, implementation, inputs):
    """Compares `transform(function, inputs)` of the op with that of its oracle in f64."""
    case = (CASES | VARIANTS)[case_name]
    actual = jit_unoptimized(lambda inputs: transform(case.bind_op(implementation), inputs))(inputs)
    assert_trees_close(actual, evaluate_in_f64(lambda inputs: transform(case.compute_oracle, inputs), inputs))


def assert_error_within_twice_jnp(transform, case, implementation, inputs, sharded_inputs=None):
    """Each array's error against f64 is at most twice that of the jnp oracle in the same dtypes."""
    op_results = jit_unoptimized(partial(transform, case.bind_op(implementation)))(sharded_inputs or inputs)
    # XLA may otherwise skip the oracle's intermediate roundings.
    jnp_results = jax.jit(
        partial(transform, case.compute_oracle), compiler_options={"xla_allow_excess_precision": False}
    )(inputs)
    f64_results = evaluate_in_f64(partial(transform, case.compute_oracle), inputs)
    for actual, jnp_result, expected in zip(*map(jax.tree.leaves, (op_results, jnp_results, f64_results)), strict=True):
        assert actual.dtype == jnp_result.dtype
        assert np.linalg.norm(to_f64(actual) - expected) <= 2 * np.linalg.norm(to_f64(jnp_result) - expected)


def make_mesh(axis_types="auto", **axis_sizes):
    """`axis_types` names one AxisType for all axes, or one for each axis, separated by spaces."""
    if jax.device_count() < math.prod(axis_sizes.values()):
        pytest.skip(f"needs {math.prod(axis_sizes.values())} devices; JAX_PLATFORMS=cpu has 8")
    axis_types = [getattr(jax.sharding.AxisType, name.title()) for name in axis_types.split()]
    return jax.make_mesh(
        tuple(axis_sizes.values()), tuple(axis_sizes), tuple(axis_types * (len(axis_sizes) // len(axis_types)))
    )
