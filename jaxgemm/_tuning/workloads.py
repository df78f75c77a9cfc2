"""The calls that are tuned, and the shapes of their operands."""

import dataclasses
import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from .. import blas
from .._ops.batched import batch_fc, bmm
from .._ops.grouped_matmul import grouped_matmul
from .._ops.moe_mlp import moe_mlp
from .models import Model
from .quantization import Quantization
from .routing import draw_expert_ids, draw_group_sizes

Shape = tuple[int, ...]
_ROUTING_BYTES_PER_SCORE = 24  # `draw_expert_ids` and `draw_group_sizes` hold three 64-bit arrays


class CallOptions(NamedTuple):
    """The options with which the tuned program calls the ops. They apply to all workloads of a run."""

    dtype: str
    weights_dtype: str  # the dtype of the biases, and of the weights before any quantisation
    transpose_weights: bool
    bias: bool
    routing: str
    quantization: Quantization | None = None  # its block_shape is along K and N


class Operand(NamedTuple):
    shape: Shape
    dtype: str
    scale: float = 1.0
    quantization: Quantization | None = None  # applied to the random floats

    @property
    def float_bytes(self) -> int:
        return math.prod(self.shape) * jnp.dtype(self.dtype).itemsize


@dataclasses.dataclass(frozen=True)
class Workload:
    name: str
    op: Callable[..., Array]  # takes the operands by name, and `implementation`
    float_operands: dict[str, Operand]
    result: Operand
    draw_routing: Callable[[np.random.Generator], dict[str, np.ndarray]] = lambda rng: {}
    temporary_bytes: int = 0  # the memory for the op's intermediate results, and for drawing the routing


def _make_weight_operand(call_options: CallOptions, leading_shape: Shape, k: int, n: int, transposed: bool) -> Operand:
    """Returns a weight scaled by k**-0.5, which preserves the variance of the activations through the GEMM."""
    axis_step = -1 if transposed else 1
    quantization = call_options.quantization
    if quantization is not None:
        block_shape = tuple(map(min, quantization.block_shape, (k, n)))
        quantization = quantization._replace(block_shape=block_shape[::axis_step])
    return Operand(leading_shape + (k, n)[::axis_step], call_options.weights_dtype, k**-0.5, quantization)


def make_grouped_matmul_workload(call_options: CallOptions, m: int, k: int, n: int, group_count: int) -> Workload:
    float_operands = {
        "lhs": Operand((m, k), call_options.dtype),
        "rhs": _make_weight_operand(call_options, (group_count,), k, n, call_options.transpose_weights),
    }
    if call_options.bias:
        float_operands["bias"] = Operand((group_count, n), call_options.weights_dtype)
    return Workload(
        f"grouped_matmul of {m} x {k} x {n} in {group_count} groups",
        partial(grouped_matmul, transpose_rhs=call_options.transpose_weights),
        float_operands,
        Operand((m, n), call_options.dtype),
        lambda rng: {"group_sizes": draw_group_sizes(call_options.routing, m, group_count, rng)},
        temporary_bytes=_ROUTING_BYTES_PER_SCORE * group_count,
    )


def make_model_workload(call_options: CallOptions, token_count: int, model: Model) -> Workload:
    expert_count, top_k, width, hidden_width, has_bias, gate = model
    float_operands = {
        "x": Operand((token_count, width), call_options.dtype),
        "w_gate_up": _make_weight_operand(
            call_options, (expert_count,), width, 2 * hidden_width, call_options.transpose_weights
        ),
        "w_down": _make_weight_operand(
            call_options, (expert_count,), hidden_width, width, call_options.transpose_weights
        ),
        "expert_weights": Operand((token_count, top_k), "float32"),
    }
    if has_bias or call_options.bias:
        float_operands["gate_up_bias"] = Operand((expert_count, 2 * hidden_width), call_options.weights_dtype)
        float_operands["down_bias"] = Operand((expert_count, width), call_options.weights_dtype)
    sorted_rows = Operand((token_count * top_k, 2 * hidden_width + width), call_options.dtype)  # after each projection
    return Workload(
        f"moe_mlp of {token_count} x {width} x {hidden_width} on {top_k} of {expert_count} experts",
        partial(moe_mlp, gate=gate, transpose_weights=call_options.transpose_weights),
        float_operands,
        float_operands["x"],
        lambda rng: {"expert_ids": draw_expert_ids(call_options.routing, token_count, expert_count, top_k, rng)},
        temporary_bytes=max(sorted_rows.float_bytes, _ROUTING_BYTES_PER_SCORE * token_count * expert_count),
    )


def make_moe_mlp_workload(
    call_options: CallOptions, token_count: int, expert_count: int, top_k: int, width: int, hidden_width: int
) -> Workload:
    if top_k > expert_count:
        raise ValueError(f"--moe-mlp: TOP_K must be at most the {expert_count} EXPERTS, got {top_k}")
    return make_model_workload(call_options, token_count, Model(expert_count, top_k, width, hidden_width))


def make_bmm_workload(call_options: CallOptions, batch_size: int, m: int, k: int, n: int) -> Workload:
    float_operands = {
        "x": Operand((batch_size, m, k), call_options.dtype),
        "y": _make_weight_operand(call_options, (batch_size,), k, n, call_options.transpose_weights),
    }
    op = partial(bmm, transpose_y=call_options.transpose_weights)
    return Workload(
        f"bmm of {batch_size} x {m} x {k} x {n}", op, float_operands, Operand((batch_size, m, n), call_options.dtype)
    )


def make_batch_fc_workload(call_options: CallOptions, batch_size: int, m: int, k: int, n: int) -> Workload:
    float_operands = {
        "x": Operand((batch_size, m, k), call_options.dtype),
        "w": _make_weight_operand(call_options, (batch_size,), k, n, transposed=False),
    }
    if call_options.bias:
        float_operands["bias"] = Operand((batch_size, n), call_options.weights_dtype)
    return Workload(
        f"batch_fc of {batch_size} x {m} x {k} x {n}",
        batch_fc,
        float_operands,
        Operand((batch_size, m, n), call_options.dtype),
    )


def make_gemm_workload(call_options: CallOptions, m: int, k: int, n: int) -> Workload:
    float_operands = {
        "a": Operand((m, k), call_options.dtype),
        "b": _make_weight_operand(call_options, (), k, n, call_options.transpose_weights),
    }
    op = partial(blas.gemm, trans_b=call_options.transpose_weights)
    return Workload(f"blas.gemm of {m} x {k} x {n}", op, float_operands, Operand((m, n), call_options.dtype))


# Keyed by command-line option: the function that makes the op's workload, and the names of its dimensions.
OPS: dict[str, tuple[Callable[..., Workload], tuple[str, ...]]] = {
    "grouped_matmul": (make_grouped_matmul_workload, ("M", "K", "N", "GROUPS")),
    "moe_mlp": (make_moe_mlp_workload, ("TOKENS", "EXPERTS", "TOP_K", "D", "F")),
    "bmm": (make_bmm_workload, ("B", "M", "K", "N")),
    "batch_fc": (make_batch_fc_workload, ("BATCH", "ROWS", "IN", "OUT")),
    "gemm": (make_gemm_workload, ("M", "K", "N")),
}
