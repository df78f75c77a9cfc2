"""For each op: the jaxgemm call, its equivalent in plain jnp, its operand shapes and its FLOP count."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from cases import GPT_OSS_GATE, GROUPED_OPS, Case
from jax import Array

import jaxgemm
from jaxgemm import blas
from jaxgemm._tuning.routing import draw_expert_ids, draw_group_sizes

Dot = Callable[[Array, Array, Array], Array]  # like lax.ragged_dot


@dataclass(frozen=True)
class Workload:
    """One op at one shape. Both functions take the float operands, then the routing if there is one."""

    jaxgemm_function: Callable[..., Array]  # also takes `implementation`
    jnp_function: Callable[..., Array]  # shares no code with the library
    shapes: Sequence[tuple[int, ...]]
    flops: int  # the FLOP count of the forward pass
    routing: Sequence[np.ndarray] = ()
    unread_weight_count: int = 0  # the weights of empty groups, which no candidate needs to read


def _run_padded_dot(sizes: np.ndarray, x: Array, w: Array, _: Array, bias: Array | None = None) -> Array:
    """A grouped GEMM for concrete `sizes`. Groups that pad to the same power of two share one batched GEMM."""
    y, starts = jnp.zeros((len(x), w.shape[2]), x.dtype), np.cumsum(sizes) - sizes
    padded_sizes = np.where(sizes, 2 ** np.ceil(np.log2(sizes.clip(1))), 0).astype(int)
    for padded_size in np.unique(padded_sizes[sizes > 0]):
        groups, row_offsets = np.flatnonzero(padded_sizes == padded_size), np.arange(padded_size)
        rows = np.where(row_offsets < sizes[groups, None], starts[groups, None] + row_offsets, len(x))
        y = y.at[rows].add(x.at[rows].get(mode="fill", fill_value=0) @ w[groups], mode="drop")
    return y if bias is None else y + jnp.repeat(bias, sizes, 0)


def _apply_swiglu(gate: Array, up: Array) -> Array:
    return jax.nn.silu(gate) * up


def _apply_swiglu_to_halves(x: Array) -> Array:
    return _apply_swiglu(*jnp.split(x, 2, -1))


def _apply_gpt_oss_gate(x: Array) -> Array:
    limit = GPT_OSS_GATE.limit
    gate, up = jnp.minimum(x[:, ::2], limit), jnp.clip(x[:, 1::2], -limit, limit)
    return gate * jax.nn.sigmoid(GPT_OSS_GATE.alpha * gate) * (up + GPT_OSS_GATE.up_offset)


@jax.custom_vjp
def _permute_rows(rows: Array, permutation: Array) -> Array:
    """Returns `rows[permutation]`. Its gradient is a gather, where autodiff would emit a scatter."""
    return rows[permutation]


_permute_rows.defvjp(
    lambda rows, permutation: (rows[permutation], permutation),
    lambda permutation, dy: (dy[jnp.argsort(permutation)], None),
)


def _run_unfused_layer(
    run_experts: Callable[[Array, Array], Array], expert_count: int, x: Array, weights: Array, ids: Array
) -> Array:
    """`run_experts` takes the rows sorted by expert, and the group sizes."""
    sort_indices = jnp.argsort(ids.ravel())
    sizes = jnp.bincount(ids.ravel(), length=expert_count).astype(jnp.int32)
    rows = run_experts(_permute_rows(jnp.repeat(x, ids.shape[1], 0), sort_indices), sizes)
    rows = _permute_rows(rows, jnp.argsort(sort_indices))
    return (rows.reshape(*ids.shape, -1) * weights[..., None]).sum(1).astype(x.dtype)


def _run_swiglu_layer(dot: Dot, x: Array, w_gate_up: Array, w_down: Array, weights: Array, ids: Array) -> Array:
    def run_experts(rows: Array, sizes: Array) -> Array:
        return dot(_apply_swiglu_to_halves(dot(rows, w_gate_up, sizes)), w_down, sizes)

    return _run_unfused_layer(run_experts, len(w_down), x, weights, ids)


def _run_gpt_oss_layer(dot: Callable[..., Array], *operands: Array) -> Array:
    """`dot` also takes `bias`, as `grouped_matmul` does."""
    x, w_gate_up, w_down, weights, gate_up_bias, down_bias, ids = operands

    def run_experts(rows: Array, sizes: Array) -> Array:
        return dot(_apply_gpt_oss_gate(dot(rows, w_gate_up, sizes, bias=gate_up_bias)), w_down, sizes, bias=down_bias)

    return _run_unfused_layer(run_experts, len(w_down), x, weights, ids)


def build_op_from_dot(dot: Dot, case: Case) -> Callable[..., Array]:
    """Builds `case.op` from the grouped GEMM `dot`. The transposed ops are its VJPs, without their forward pass."""

    def run_dgrad(dy: Array, w: Array, sizes: Array) -> Array:
        x = jnp.zeros((len(dy), w.shape[1]), dy.dtype)
        return jax.vjp(lambda x: dot(x, w, sizes), x)[1](dy)[0]

    def run_wgrad(x: Array, dy: Array, sizes: Array) -> Array:
        w = jnp.zeros((len(sizes), x.shape[1], dy.shape[1]), x.dtype)
        return jax.vjp(lambda w: dot(x, w, sizes), w)[1](dy)[0]

    def run_layer(x: Array, w_gate_up: Array, w_down: Array, weights: Array, ids: Array) -> Array:
        if case.transpose_weights:
            return _run_swiglu_layer(dot, x, w_gate_up.mT, w_down.mT, weights, ids)
        return _run_swiglu_layer(dot, x, w_gate_up, w_down, weights, ids)

    if case.op == "gpt_oss_mlp":
        return partial(_run_gpt_oss_layer, dot)
    return run_layer if case.op == "moe_mlp" else (dot, run_dgrad, run_wgrad)[GROUPED_OPS.index(case.op)]


def _make_grouped_workload(case: Case, rng: np.random.Generator, m: int, k: int, n: int, group_count: int) -> Workload:
    """The three ops are the forward pass, dgrad and wgrad of one [M, K] x [G, K, N] grouped GEMM."""
    sizes, op_index = draw_group_sizes(case.routing, m, group_count, rng), GROUPED_OPS.index(case.op)
    x_shape, w_shape, y_shape = (m, k), (group_count, k, n), (m, n)
    return Workload(
        partial(jaxgemm.grouped_matmul, transpose_rhs=op_index == 1, transpose_lhs=op_index == 2),
        build_op_from_dot(partial(_run_padded_dot, sizes), case),
        ((x_shape, w_shape), (y_shape, w_shape), (x_shape, y_shape))[op_index],
        2 * m * k * n,
        [sizes],
        unread_weight_count=0 if op_index == 2 else int(np.sum(sizes == 0)) * k * n,
    )


def _make_moe_mlp_workload(
    case: Case, rng: np.random.Generator, token_count: int, expert_count: int, top_k: int, width: int, hidden_width: int
) -> Workload:
    ids = draw_expert_ids(case.routing, token_count, expert_count, top_k, rng)
    sizes = np.bincount(ids.ravel(), minlength=expert_count)
    matrix_shapes = (
        [(2 * hidden_width, width), (width, hidden_width)]
        if case.transpose_weights
        else [(width, 2 * hidden_width), (hidden_width, width)]
    )

    def jaxgemm_function(
        x: Array, w_gate_up: Array, w_down: Array, weights: Array, ids: Array, **options: Any
    ) -> Array:
        return jaxgemm.moe_mlp(x, w_gate_up, w_down, ids, weights, transpose_weights=case.transpose_weights, **options)

    return Workload(
        jaxgemm_function,
        build_op_from_dot(partial(_run_padded_dot, sizes), case),
        [(token_count, width), *((expert_count, *matrix_shape) for matrix_shape in matrix_shapes), ids.shape],
        6 * ids.size * width * hidden_width,
        [ids],
        unread_weight_count=int(np.sum(sizes == 0)) * 3 * width * hidden_width,
    )


def _make_gpt_oss_workload(case: Case, rng: np.random.Generator, *dims: int) -> Workload:
    """The operands of `_make_moe_mlp_workload`, with the two biases before the expert ids."""
    _, expert_count, _, width, hidden_width = dims
    workload = _make_moe_mlp_workload(case, rng, *dims)

    def run_layer(*operands: Array, **options: Any) -> Array:
        *float_operands, gate_up_bias, down_bias, ids = operands
        return workload.jaxgemm_function(
            *float_operands, ids, gate_up_bias=gate_up_bias, down_bias=down_bias, gate=GPT_OSS_GATE, **options
        )

    return replace(
        workload,
        jaxgemm_function=run_layer,
        shapes=[*workload.shapes, (expert_count, 2 * hidden_width), (expert_count, width)],
    )


def _multiply_by_head(head_count: int, a: Array, b: Array) -> Array:
    a, b = a.reshape(*a.shape[:2], head_count, -1), b.reshape(len(b), head_count, -1, b.shape[2])
    return jnp.einsum("bmhk,bhkn->bmhn", a, b).reshape(*a.shape[:2], -1)


_DENSE_WORKLOADS: dict[str, Callable[..., Workload]] = {
    "bmm": lambda b, m, k, n: Workload(jaxgemm.bmm, jnp.matmul, [(b, m, k), (b, k, n)], 2 * b * m * k * n),
    "batch_fc": lambda b, m, k, n: Workload(
        jaxgemm.batch_fc, lambda x, w, bias: x @ w + bias[:, None], [(b, m, k), (b, k, n), (b, n)], 2 * b * m * k * n
    ),
    "swiglu": lambda m, f: Workload(jaxgemm.swiglu, _apply_swiglu_to_halves, [(m, 2 * f)], 0),
    "swiglu_pair": lambda m, f: Workload(jaxgemm.swiglu, _apply_swiglu, [(m, f), (m, f)], 0),
    "gemm": lambda m, k, n: Workload(
        partial(blas.gemm, alpha=2.0, beta=0.5),
        lambda a, b, c: 2.0 * (a @ b) + 0.5 * c,
        [(m, k), (k, n), (m, n)],
        2 * m * k * n,
    ),
    "gemm_packed": lambda m, k, n: Workload(
        lambda a, b, **options: blas.gemm(a, blas.Packed(b), **options),
        lambda a, b: a @ b.T,
        [(m, k), (n, k)],
        2 * m * k * n,
    ),
    "batched_gemm": lambda b, m, k, n: Workload(blas.batched_gemm, jnp.matmul, [(b, m, k), (k, n)], 2 * b * m * k * n),
    "matmul": lambda b, m, k, n: Workload(
        partial(blas.matmul, flatten_a=2), lambda x, y: x.reshape(-1, k) @ y, [(b, m, k), (k, n)], 2 * b * m * k * n
    ),
    "matmul_with_head": lambda b, m, h, k, n: Workload(
        partial(blas.matmul_with_head, heads=h),
        partial(_multiply_by_head, h),
        [(b, m, h * k), (b, h * k, n)],
        2 * b * m * h * k * n,
    ),
    "gemv": lambda m, k: Workload(blas.gemv, jnp.matmul, [(m, k), (k,)], 2 * m * k),
}


def make_workload(case: Case, rng: np.random.Generator) -> Workload:
    if case.op in _DENSE_WORKLOADS:
        return _DENSE_WORKLOADS[case.op](*case.dims)
    make_routed_workload: Any = {"moe_mlp": _make_moe_mlp_workload, "gpt_oss_mlp": _make_gpt_oss_workload}.get(
        case.op, _make_grouped_workload
    )
    return make_routed_workload(case, rng, *case.dims)
