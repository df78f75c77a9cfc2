"""The interface of a backend. All arrays are local to one device.

An assignment is one of a token's top_k (token, expert) pairs. Rows are the assignments, stably sorted by expert. The
valid rows, which have a local expert, come first, and the padding rows last.
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._dtypes import get_accumulator_dtype
from .._gate import Gate, GateLayout
from .._numerics import Numerics
from .problem import GemmProblem, Operand


class Routing(NamedTuple):
    group_sizes: Array  # [local experts]
    slot_of_row: Array  # [assignments]: each row's assignment index
    token_of_row: Array  # [assignments]
    row_of_slot: Array  # [tokens, top_k]: each assignment's row; -1 if its expert is not local

    def mask_padding_rows(self) -> Array:
        """`slot_of_row`, with -1 in the padding rows."""
        row_indices = jnp.arange(self.slot_of_row.size, dtype=jnp.int32)
        return jnp.where(row_indices < self.group_sizes.sum(dtype=jnp.int32), self.slot_of_row, -1)


class Experts(NamedTuple):
    """The weights of one projection, for all local experts."""

    matrices: Operand  # [E, K, N], or [E, N, K] if transposed
    bias: Array | None  # [E, N]
    transposed: bool
    layer: Array | None = None  # if given, indexes an extra leading axis of every array

    @property
    def local_expert_count(self) -> int:
        return self.matrices.array.shape[-3]

    @property
    def width(self) -> int:
        return self.matrices.array.shape[-2 if self.transposed else -1]

    @property
    def value_bits(self) -> int:
        return jax.dtypes.itemsize_bits(self.matrices.array.dtype)

    def transpose(self) -> "Experts":
        """The weights of the input-gradient GEMM: the transposed matrices, with no bias."""
        return self._replace(bias=None, transposed=not self.transposed)


class Rows(NamedTuple):
    """Activations with one entry for each row or, with `by_token`, one for each token, which the GEMM gathers."""

    array: Array
    by_token: bool = False
    scales: Array | None = None  # [rows], powers of two: if given, row r represents `array[r] * scales[r]`


class GatherGemm(NamedTuple):
    """A GEMM that gathers its rows from the tokens."""

    kind: Literal["gate", "gate_backward", "wgrad"]
    width: int  # the length of the other operand's axis that it does not share with the tokens
    weight_bits: int  # the bit width of the other operand's dtype
    is_transposed: bool  # the weights are stored as [N, K]; for wgrad, the tokens are the second operand


class WgradRequest(NamedTuple):
    """The gradients to compute for one projection."""

    inputs: Rows
    cotangent: Rows
    transposed: bool  # the matrices are [E, N, K]
    dtype: np.dtype | None  # the dtype of the weight gradient; None if it is not needed
    needs_bias: bool
    row_weights: Array | None  # [rows]: multiplies the cotangent in the bias gradient; None for ones


class ExpertGradients(NamedTuple):
    """The gradients of one projection in one layer. If it is quantised, `matrices` is the gradient of its scales."""

    matrices: Any
    bias: Any


class GateGradients(NamedTuple):
    pre_activation: Sequence[Array]  # for each up-projection, [rows, its width]
    scaled_activation: Array  # [rows, F]: the activation times its routing weight
    weights: Array  # [tokens, top_k]


class MoeSteps(Protocol):
    """The GEMMs of the MoE layer for one routing. The padding rows of their results are undefined.

    The activation uses the tokens' dtype, and its backward pass a dtype with f32's range. The experts' matrices may
    have a narrower dtype.
    """

    numerics: Numerics

    def prepare_tokens(self, tokens: Array, gemms: Sequence[GatherGemm], after: Array | None = None) -> Rows:
        """The operand for the GEMMs in `gemms`. A sorted copy is not scheduled until `after` has been computed."""
        return Rows(tokens, by_token=True)

    def make_gradient_operand(self, rows: Array) -> Rows:
        """Makes an operand from a result of `compute_gate_backward`. Only `compute_k_grouped` applies its scales."""
        return Rows(rows)

    def compute_gate(self, x: Rows, up: Sequence[Experts], save_pre_activation: bool) -> tuple[Array, Array | None]:
        """Each row's activation and, with `save_pre_activation`, each assignment's pre-activation.

        A pre-activation is zero if its expert is not local. Those of two projections are concatenated by column.
        """

    def compute_gate_backward(self, dy: Rows, down: Experts, pre_activation: Array, weights: Array) -> GateGradients:
        """Backpropagates each token's `dy` through the down-projection and the activation."""

    def compute_m_grouped(self, rows: Rows, experts: Experts, dtype: np.dtype, numerics: Numerics) -> Array:
        """Multiplies each row by its expert's matrix."""

    def compute_k_grouped(self, a: Rows, b: Rows, dtype: np.dtype, numerics: Numerics) -> Array:
        """`a.T @ b` over each expert's rows. At most one operand has `by_token`, and at most one has `scales`."""

    def compute_wgrad(self, request: WgradRequest) -> ExpertGradients:
        inputs, cotangent, transposed, dtype, needs_bias, row_weights = request
        operands = (cotangent, inputs) if transposed else (inputs, cotangent)
        matrices = None if dtype is None else self.compute_k_grouped(*operands, dtype, self.numerics)
        if not needs_bias:
            return ExpertGradients(matrices, None)
        if row_weights is None:
            row_weights = jnp.ones_like(cotangent.array, shape=cotangent.array.shape[0])
        bias_dtype = get_accumulator_dtype(cotangent.array.dtype)
        bias = self.compute_k_grouped(
            Rows(row_weights[:, None]), cotangent, bias_dtype, self.numerics.with_highest_precision()
        )
        return ExpertGradients(matrices, bias[:, 0])


class Backend(Protocol):
    def compute_gemm(self, problem: GemmProblem) -> Array: ...

    def compute_activation(self, gate: Gate, inputs: Sequence[Array]) -> Array:
        """Applies `gate` to `inputs`: separate gate and up arrays, or a single array."""

    def compute_activation_gradients(
        self, gate: Gate, inputs: Sequence[Array], cotangent: Array
    ) -> Sequence[Array]: ...

    def route(self, expert_ids: Array, expert_count: int) -> Routing:
        """Sorts `expert_ids` [tokens, top_k] into rows. An id outside [0, expert_count) gives a padding row."""

    def dispatch(self, x: Array, slot_of_row: Array, top_k: int, weights: Array | None) -> Array:
        """`rows[r] = x[slot_of_row[r] // top_k] * weights[r]`, or zeros where `slot_of_row[r]` is -1."""

    def combine(self, rows: Array, row_of_slot: Array, weights: Array | None) -> Array:
        """`y[t] = sum over j of rows[row_of_slot[t, j]] * weights[t, j]`, skipping -1.

        `weights` has the accumulator dtype.
        """

    def make_fused_steps(self, routing: Routing, gate: Gate, layout: GateLayout, numerics: Numerics) -> MoeSteps | None:
        """The fused MoE steps, or None if this backend has no fused kernels. The layer then uses `UnfusedSteps`."""
