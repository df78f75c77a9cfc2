"""The candidates in each case of the GPU tables, and the reference that each result is checked against."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import gpu_peers
import jax
import non_jax_peers
from candidates import (
    DEFAULT_CANDIDATE,
    Candidate,
    JaxCandidate,
    TorchCandidate,
    make_dot_candidate,
    make_jnp_candidate,
    make_liger_candidate,
    make_torch_candidate,
    make_variant_candidate,
)
from cases import GROUPED_OPS, Case
from jax_peers import run_tokamax_dot
from layer_chain import ChainProblem
from problem import BaseProblem
from table_cases import DECODE_FORMATS, DEEP_GEMM_SUFFIX
from timings import DENSE_BOUND, FORCED_KERNELS, UNFUSED, XLA
from torch_problem import TorchProblem, compute_error, convert_to_torch, synchronize

import jaxgemm
from jaxgemm._backends.ffi.launches import record_launches
from jaxgemm._tuning.device import get_default_implementation

# Tolerances for peers that quantise bf16 operands themselves. The error is about 0.02 for a GEMM in fp8, and 0.1 for
# a layer in int4. An unrelated result has an error of 0.5 or more.
_FP8_TOLERANCE = 0.06
_INT4_TOLERANCE = 0.2

ErrorFunction = Callable[[Sequence[Any]], float]


@dataclass(frozen=True)
class Entry:
    """A problem and the candidate that runs it: one row of a table."""

    problem: BaseProblem
    candidate: Candidate
    compute_error: ErrorFunction | None  # takes a call's results; None for DENSE_BOUND
    is_default: bool = False  # jaxgemm with no forced config or implementation
    is_profiled: bool = False  # each of its kernels is timed too
    weight_format: str = ""  # set only for a chain of layers
    tolerance: float | None = None  # None selects the tolerance of the case's dtype


def _make_error_function(problem: BaseProblem, baseline: Candidate) -> ErrorFunction:
    @cache
    def compute_expected() -> Sequence[Any]:
        (call,), _ = baseline.prepare_calls(problem)
        synchronize(results := call())
        return results

    return lambda results: compute_error(results, compute_expected())


def _make_default_entry(problem: BaseProblem, baseline: Candidate) -> Entry:
    return Entry(problem, DEFAULT_CANDIDATE, _make_error_function(problem, baseline), is_default=True)


def _make_grouped_entry(case: Case, seed: int) -> Entry:
    return _make_default_entry(
        TorchProblem(case, seed), TorchCandidate("torch.mm", "torch", non_jax_peers.make_torch_loop_call)
    )


def _list_with_baselines(default_entry: Entry, *baselines: Candidate) -> list[Entry]:
    return [
        default_entry,
        *(Entry(default_entry.problem, baseline, default_entry.compute_error) for baseline in baselines),
    ]


def list_layer_entries(case: Case, seed: int) -> list[Entry]:
    torch_layer = make_torch_candidate(case)
    default_entry = replace(_make_default_entry(TorchProblem(case, seed), torch_layer), is_profiled=True)
    return _list_with_baselines(
        default_entry, make_dot_candidate(UNFUSED, "jaxgemm", jaxgemm.grouped_matmul), torch_layer
    )


def _make_chain_entry(case: Case, seed: int, weight_format: str) -> Entry:
    problem = ChainProblem(case, seed, weight_format)
    return Entry(
        problem,
        DEFAULT_CANDIDATE,
        partial(_compute_chain_error, problem, jaxgemm.Gate()),
        is_default=True,
        is_profiled=True,
        weight_format=weight_format,
    )


def _compute_chain_error(problem: ChainProblem, gate: jaxgemm.Gate, results: Sequence[Any]) -> float:
    ((first_output, _),) = results
    return compute_error([first_output], [problem.compute_first_output(gate)])


def list_decode_entries(case: Case, seed: int) -> list[Entry]:
    return [_make_chain_entry(case, seed, weight_format) for weight_format in DECODE_FORMATS[case.label]]


def list_dense_entries(case: Case, seed: int) -> list[Entry]:
    xla_candidate = make_jnp_candidate(XLA)
    forced_candidate = make_variant_candidate(FORCED_KERNELS, implementation=get_default_implementation())
    entries = _list_with_baselines(
        _make_default_entry(TorchProblem(case, seed), xla_candidate), forced_candidate, xla_candidate
    )
    # Many of these calls are shorter than their dispatch, so only their kernels' times differ.
    return [replace(entry, is_profiled=True) for entry in entries]


def list_config_entries(case: Case, seed: int) -> list[Entry]:
    default_entry = _make_grouped_entry(case, seed)
    problem = default_entry.problem
    _, (launch,) = record_launches(lambda: jax.jit(problem.workload.jaxgemm_function)(*problem.inputs[0]))
    forced_candidates = [
        JaxCandidate(
            config, "jaxgemm", default_entry.candidate.make_function, forced_configs={launch.signature: config}
        )
        for config in launch.candidates
        if config != launch.config
    ]
    named_default_entry = replace(default_entry, candidate=replace(default_entry.candidate, name=launch.config))
    return _list_with_baselines(named_default_entry, *forced_candidates, make_torch_candidate(case))


def _list_deep_gemm_entries(default_entry: Entry) -> Iterator[Entry]:
    def compute_unpadded_error(results: Sequence[Any]) -> float:
        sizes = convert_to_torch(default_entry.problem.inputs[0][-1])
        assert default_entry.compute_error is not None
        return default_entry.compute_error([results[0][gpu_peers.get_padded_row_indices(sizes)]])

    for name, is_fp8 in [("deep_gemm", False), ("deep_gemm_fp8", True)]:
        candidate = TorchCandidate(name, "deep_gemm", partial(gpu_peers.make_deep_gemm_call, is_fp8))
        yield Entry(
            default_entry.problem, candidate, compute_unpadded_error, tolerance=_FP8_TOLERANCE if is_fp8 else None
        )


def _list_chain_peer_entries(case: Case, seed: int) -> list[Entry]:
    bf16_entry, int4_entry = (
        replace(_make_chain_entry(case, seed, name), is_profiled=False) for name in ("bf16", "int4")
    )
    problem = bf16_entry.problem
    triton_kernels = TorchCandidate("triton_kernels", "triton_kernels", gpu_peers.make_triton_kernels_call)
    compute_triton_error = partial(_compute_chain_error, problem, gpu_peers.TRITON_KERNELS_GATE)
    humming = TorchCandidate("humming", "humming", gpu_peers.make_humming_call)
    return [
        bf16_entry,
        int4_entry,
        Entry(problem, triton_kernels, compute_triton_error, weight_format="bf16"),
        Entry(problem, humming, bf16_entry.compute_error, weight_format="int4", tolerance=_INT4_TOLERANCE),
    ]


def list_peer_entries(case: Case, seed: int) -> list[Entry]:
    if case.op == "moe_chain":
        return _list_chain_peer_entries(case, seed)
    torch_peer = make_torch_candidate(case)
    tokamax_peers = [
        make_dot_candidate(f"tokamax_{backend}", "tokamax", partial(run_tokamax_dot, implementation=backend))
        for backend in ("mosaic", "triton")
    ]
    if case.op not in GROUPED_OPS:
        default_entry = _make_default_entry(TorchProblem(case, seed), torch_peer)
        return _list_with_baselines(default_entry, torch_peer, *tokamax_peers, make_liger_candidate())
    default_entry = _make_grouped_entry(case, seed)
    if case.label.endswith(DEEP_GEMM_SUFFIX):
        return [*_list_with_baselines(default_entry, torch_peer), *_list_deep_gemm_entries(default_entry)]
    ragged_dot = make_dot_candidate("ragged_dot", "jax", jax.lax.ragged_dot)
    dense_bound = Entry(
        default_entry.problem, TorchCandidate(DENSE_BOUND, "torch", non_jax_peers.make_dense_gemm_call), None
    )
    return [*_list_with_baselines(default_entry, torch_peer, *tokamax_peers, ragged_dot), dense_bound]
