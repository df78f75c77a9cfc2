"""Peers in NumPy and torch. Each takes a case and its inputs, prepares them, and returns the call to time."""

# mypy: disable-error-code="import-not-found"
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from cases import GPT_OSS_GATE, GROUPED_OPS, Case

from jaxgemm import Gate

Call = Callable[[], list[Any]]
Gemm = Callable[[Any, Any], Any]


def _make_grouped_call(case: Case, run_m_grouped: Gemm, run_k_grouped: Gemm, a: Any, b: Any, dy: Any) -> Call:
    """Builds `case.op` from an M-grouped and a K-grouped GEMM. Gradients call them directly, without autograd."""

    def run_dgrad(dy: Any, w: Any) -> Any:
        return run_m_grouped(dy, w.mT)

    if case.backward:
        return lambda: [run_m_grouped(a, b), run_dgrad(dy, b), run_k_grouped(a, dy)]
    run_gemm = (run_m_grouped, run_dgrad, run_k_grouped)[GROUPED_OPS.index(case.op)]
    return lambda: [run_gemm(a, b)]


def _list_group_ranges(sizes: Any) -> list[tuple[int, slice]]:
    """Returns the index and the row range of each non-empty group."""
    bounds = itertools.pairwise([0, *itertools.accumulate(sizes.tolist())])
    return [(group_index, slice(start, end)) for group_index, (start, end) in enumerate(bounds) if end > start]


def make_numpy_loop_call(
    case: Case, a: np.ndarray, b: np.ndarray, sizes: np.ndarray, dy: np.ndarray | None = None
) -> Call:
    group_ranges = _list_group_ranges(sizes)

    def run_m_grouped(x: np.ndarray, w: np.ndarray) -> np.ndarray:
        y = np.empty((len(x), w.shape[2]), x.dtype)
        for group, row_range in group_ranges:
            np.matmul(x[row_range], w[group], out=y[row_range])
        return y

    def run_k_grouped(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        w = np.empty((len(sizes), x.shape[1], y.shape[1]), x.dtype)
        w[sizes == 0] = 0  # np.zeros would defer the page faults to the first reader, outside the timing
        for group, row_range in group_ranges:
            np.dot(x[row_range].T, y[row_range], out=w[group])  # matmul is several times slower for a group of one row
        return w

    return _make_grouped_call(case, run_m_grouped, run_k_grouped, a, b, dy)


def make_torch_loop_call(case: Case, a: Any, b: Any, sizes: Any, dy: Any = None) -> Call:
    """A `torch.mm` for each group, as `torch._grouped_mm` runs on a CPU, for the widths that it rejects."""
    import torch

    group_ranges = _list_group_ranges(sizes)
    empty_groups = torch.nonzero(sizes == 0).flatten()

    def run_m_grouped(x: Any, w: Any) -> Any:
        y = x.new_empty(len(x), w.shape[2])
        for group, row_range in group_ranges:
            torch.mm(x[row_range], w[group], out=y[row_range])
        return y

    def run_k_grouped(x: Any, y: Any) -> Any:
        w = x.new_empty(len(sizes), x.shape[1], y.shape[1])
        w.index_fill_(0, empty_groups, 0)
        for group, row_range in group_ranges:
            torch.mm(x[row_range].T, y[row_range], out=w[group])
        return w

    return _make_grouped_call(case, run_m_grouped, run_k_grouped, a, b, dy)


def make_torch_grouped_mm_call(case: Case, a: Any, b: Any, sizes: Any, dy: Any = None) -> Call:
    import torch

    group_ends = sizes.cumsum(0, dtype=torch.int32)

    def run_m_grouped(x: Any, w: Any) -> Any:
        return torch._grouped_mm(x, w, offs=group_ends)

    return _make_grouped_call(case, run_m_grouped, lambda x, y: run_m_grouped(x.mT, y), a, b, dy)


def make_torch_bmm_call(case: Case, a: Any, b: Any, sizes: Any, dy: Any = None) -> Call:
    """Runs the grouped GEMM as one `torch.bmm`. All `sizes` must be equal."""

    def split_groups(x: Any) -> Any:
        return x.unflatten(0, (len(sizes), -1))

    return _make_grouped_call(
        case,
        lambda x, w: split_groups(x).bmm(w).flatten(0, 1),
        lambda x, y: split_groups(x).mT.bmm(split_groups(y)),
        a,
        b,
        dy,
    )


def make_dense_gemm_call(case: Case, a: Any, b: Any, sizes: Any) -> Call:
    """One dense GEMM with the FLOPs of the grouped one: an upper bound on its rate. The result differs."""
    return _make_grouped_call(case, lambda x, w: x @ w[0], lambda x, y: x.T @ y, a, b, None)


def run_torch_layer(gate: Gate, ids: Any, x: Any, w_gate_up: Any, w_down: Any, weights: Any, *biases: Any) -> Any:
    """The layer composed around `torch._grouped_mm`, for [E, K, N] weights and a SiLU `gate`."""
    import torch

    sorted_ids, sort_indices = ids.flatten().sort(stable=True)
    expert_indices = torch.arange(len(w_down), device=x.device, dtype=ids.dtype)
    group_ends = torch.searchsorted(sorted_ids, expert_indices, right=True).int()

    def apply_projection(rows: Any, w: Any, bias: Sequence[Any]) -> Any:
        rows = torch._grouped_mm(rows, w, offs=group_ends)
        # The gradient of a one-hot GEMM accumulates in f32. `bias[sorted_ids]` would need a serial 16-bit scatter.
        return rows.addmm((sorted_ids[:, None] == expert_indices).to(x.dtype), *bias) if bias else rows

    projected = apply_projection(x[sort_indices // ids.shape[1]], w_gate_up, biases[:1])
    gate_values, up_values = projected.unflatten(-1, (-1, 2)).unbind(-1) if gate.interleaved else projected.chunk(2, -1)
    if gate.limit is not None:
        gate_values, up_values = gate_values.clamp(max=gate.limit), up_values.clamp(-gate.limit, gate.limit)
    gate_values = (
        torch.nn.functional.silu(gate_values)
        if gate.alpha == 1
        else gate_values * torch.sigmoid(gate.alpha * gate_values)
    )
    rows = apply_projection(
        gate_values * (up_values + gate.up_offset if gate.up_offset else up_values), w_down, biases[1:]
    )
    inverse_indices = torch.empty_like(sort_indices).scatter_(
        0, sort_indices, torch.arange(len(sort_indices), device=x.device)
    )
    return torch.bmm(weights.to(x.dtype)[:, None], rows[inverse_indices].unflatten(0, ids.shape))[:, 0]


def make_torch_layer_call(case: Case, *inputs: Any) -> Call:
    import torch

    *float_operands, ids = inputs[:-1] if case.backward else inputs
    operands = [operand.detach().requires_grad_(case.backward) for operand in float_operands]
    gate = GPT_OSS_GATE if case.op == "gpt_oss_mlp" else Gate()

    def call() -> list[Any]:
        x, w_gate_up, w_down, *other_operands = operands
        matrices = (w_gate_up.mT, w_down.mT) if case.transpose_weights else (w_gate_up, w_down)
        y = run_torch_layer(gate, ids, x, *matrices, *other_operands)
        return [y.detach(), *torch.autograd.grad(y, operands, inputs[-1])] if case.backward else [y]

    return call


def make_liger_call(case: Case, x: Any, w_gate_up: Any, w_down: Any, weights: Any, ids: Any, dy: Any = None) -> Call:
    import torch
    from liger_kernel.ops.fused_moe import LigerFusedMoEFunction

    transposed_operands = x, w_gate_up.mT.contiguous(), w_down.mT.contiguous(), weights
    operands = [operand.detach().requires_grad_(case.backward) for operand in transposed_operands]

    def call() -> list[Any]:
        y = LigerFusedMoEFunction.apply(*operands[:3], ids, operands[3])
        if not case.backward:
            return [y]
        dx, dw_gate_up, dw_down, dweights = torch.autograd.grad(y, operands, dy)
        return [y, dx, dw_gate_up.mT, dw_down.mT, dweights]

    return call


@functools.cache
def _warm_up_autograd() -> None:
    """The first use of autograd imports much of torch, and a slow peer is timed on its first call."""
    import torch

    x = torch.ones(1, requires_grad=True)
    torch.autograd.grad(2 * x, x, torch.ones(1))


def make_transformers_call(
    implementation: str, case: Case, x: Any, w_gate_up: Any, w_down: Any, weights: Any, ids: Any, dy: Any = None
) -> Call:
    import torch
    from transformers import GraniteMoeConfig
    from transformers.models.granitemoe.modeling_granitemoe import GraniteMoeExperts

    def swap_layout(w: Any) -> Any:
        return w if case.transpose_weights else w.mT

    _, expert_count, _, width, hidden_width = case.dims
    config = GraniteMoeConfig(
        hidden_size=width,
        intermediate_size=hidden_width,
        num_local_experts=expert_count,
        num_attention_heads=1,
        experts_implementation=implementation,
    )
    with torch.device("meta"):
        layer = GraniteMoeExperts(config)
    layer.gate_up_proj = torch.nn.Parameter(swap_layout(w_gate_up).contiguous())
    layer.down_proj = torch.nn.Parameter(swap_layout(w_down).contiguous())
    x = x.detach().requires_grad_(case.backward)
    weights = weights.detach().requires_grad_(case.backward)
    ids = ids.long()
    _warm_up_autograd()

    @torch.inference_mode()
    def run_forward() -> list[Any]:
        return [layer(x, ids, weights)]

    def run_with_gradients() -> list[Any]:
        y = layer(x, ids, weights)
        dx, dw_gate_up, dw_down, dweights = torch.autograd.grad(
            y, (x, layer.gate_up_proj, layer.down_proj, weights), dy
        )
        return [y, dx, swap_layout(dw_gate_up), swap_layout(dw_down), dweights]

    return run_with_gradients if case.backward else run_forward
