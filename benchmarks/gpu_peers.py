"""Peers that run only on a GPU, on operands in a custom layout. The layout conversion is not timed."""

# mypy: disable-error-code="import-not-found"
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from cases import Case
from layer_chain import RESIDUAL_SCALE, LayerWeights
from non_jax_peers import Call

from jaxgemm import Gate

TRITON_KERNELS_GATE = Gate(interleaved=True, up_offset=1.0)
_DEEP_GEMM_BLOCK_SIZE = 128  # the row alignment of each group, and the length of an fp8 block


def get_padded_row_indices(sizes: Any) -> Any:
    """Returns the index of each row in DeepGEMM's layout, for the group sizes in the tensor `sizes`."""
    import torch

    padding = -sizes.long() % _DEEP_GEMM_BLOCK_SIZE
    offsets = (padding.cumsum(0) - padding).repeat_interleave(sizes.long())
    return offsets + torch.arange(len(offsets), device=sizes.device)


def make_deep_gemm_call(is_fp8: bool, case: Case, x: Any, w: Any, sizes: Any) -> Call:
    """The call's result includes DeepGEMM's padding rows, which `get_padded_row_indices` skips."""
    import deep_gemm
    import torch

    _, k, n, group_count = case.dims
    padded_sizes = sizes + -sizes % _DEEP_GEMM_BLOCK_SIZE
    layout = torch.arange(group_count, dtype=torch.int32, device=x.device).repeat_interleave(padded_sizes.long())
    a = x.new_zeros(len(layout), k).index_copy_(0, get_padded_row_indices(sizes), x)
    b, y = w.mT.contiguous(), x.new_empty(len(layout), n)
    run_gemm = deep_gemm.m_grouped_bf16_gemm_nt_contiguous
    if is_fp8:
        run_gemm = deep_gemm.m_grouped_fp8_gemm_nt_contiguous
        k_block_count, n_block_count = (-(-length // _DEEP_GEMM_BLOCK_SIZE) for length in (k, n))
        a_scales = deep_gemm.get_mn_major_tma_aligned_tensor(torch.ones(len(a), k_block_count, device=x.device))
        b_scales = torch.full((group_count, n_block_count, k_block_count), k**-0.5, device=x.device)
        a, b = (a.to(torch.float8_e4m3fn), a_scales), ((b * k**0.5).to(torch.float8_e4m3fn), b_scales)

    def call() -> list[Any]:
        run_gemm(a, b, y, layout)
        return [y]

    return call


def _capture_chain_graph(run_layer: Callable[[int, Any], Any], layer_count: int, x: Any) -> Call:
    """Captures `layer_chain`'s program as one CUDA graph. `run_layer` takes the layer's index and its input."""
    import torch

    def run_chain(x: Any) -> tuple[Any, Any]:
        outputs = []
        for index in range(layer_count):
            outputs.append(run_layer(index, x))
            x = torch.add(x, outputs[-1], alpha=RESIDUAL_SCALE)
        return outputs[0], x

    run_chain(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run_chain(x)

    # The graph reads the tensors that `run_layer` closes over, so the call keeps a reference to it.
    def call(_: Any = run_layer) -> list[Any]:
        graph.replay()
        return [results]

    return call


def make_triton_kernels_call(
    case: Case, x: Any, weight_copies: Sequence[LayerWeights], layer_ids: Sequence[Any], weights: Any
) -> Call:
    """OpenAI's inference layer. Its routing includes the top-k, which `moe_mlp` takes as an input."""
    import torch
    from triton_kernels.matmul_ogs import FnSpecs, FusedActivation, matmul_ogs
    from triton_kernels.routing import routing
    from triton_kernels.swiglu import swiglu_fn

    _, expert_count, top_k, _, _ = case.dims
    zeros = torch.zeros(len(x), expert_count, device=x.device)
    layer_logits = [zeros.scatter(1, ids.long(), 1.0).bfloat16() for ids in layer_ids]
    activation = FusedActivation(FnSpecs("swiglu", swiglu_fn, ("alpha", "limit")), (1.0, None), 2)

    def run_layer(index: int, x: Any) -> Any:
        w_gate_up, w_down = weight_copies[index % len(weight_copies)]
        routing_data, gather_indices, scatter_indices = routing(layer_logits[index], top_k)
        hidden = matmul_ogs(
            x, w_gate_up.mT, None, routing_data, gather_indx=gather_indices, fused_activation=activation
        )
        return matmul_ogs(
            hidden, w_down.mT, None, routing_data, scatter_indx=scatter_indices, gammas=routing_data.gate_scal
        )

    return _capture_chain_graph(run_layer, len(layer_ids), x)


def _make_humming_projection(w: Any) -> Callable[..., Any]:
    from humming.layer import HummingLayer

    expert_count, n, k = w.shape
    weight_config = {"dtype": "int4", "group_size": 128}
    layer = HummingLayer(
        shape_n=n, shape_k=k, weight_config=weight_config, num_experts=expert_count, torch_dtype=w.dtype
    ).cuda()
    layer.load_from_unquantized(w)
    layer.transform()
    return partial(layer, compute_config={"gemm_type": "grouped_contiguous"})


def make_humming_call(
    case: Case, x: Any, weight_copies: Sequence[LayerWeights], layer_ids: Sequence[Any], weights: Any
) -> Call:
    """A layer composed around Humming's grouped GEMM, with `weight_copies` in int4. Its sort is not timed."""
    import torch

    _, expert_count, top_k, _, _ = case.dims
    projections = [list(map(_make_humming_projection, copy)) for copy in weight_copies]
    weights = weights.to(x.dtype)[:, None]
    routings = []
    for ids in layer_ids:
        sorted_ids, sort_indices = ids.flatten().long().sort(stable=True)
        offsets = torch.searchsorted(sorted_ids, torch.arange(expert_count + 1, device=x.device))
        routings.append((sort_indices // top_k, offsets, sort_indices.argsort()))

    def run_layer(index: int, x: Any) -> Any:
        project_up, project_down = projections[index % len(weight_copies)]
        token_indices, offsets, inverse_indices = routings[index]
        gate, up = project_up(x[token_indices], expert_layout=offsets).chunk(2, -1)
        rows = project_down(torch.nn.functional.silu(gate) * up, expert_layout=offsets)
        return torch.bmm(weights, rows[inverse_indices].unflatten(0, (-1, top_k)))[:, 0]

    return _capture_chain_graph(run_layer, len(layer_ids), x)
