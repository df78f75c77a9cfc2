"""The candidates that run each case: jaxgemm, its variants and its peers, and an adapter for each framework."""

import abc
import importlib.util
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import non_jax_peers
import numpy as np
from cases import GROUPED_OPS, Case
from jax import Array, lax
from jax_peers import MOSAIC_BLOCK_CONFIGS, run_mosaic_dot, run_tokamax_dot
from non_jax_peers import Call
from problem import BaseProblem, Problem
from workloads import Dot, build_op_from_dot

from jaxgemm._kernel_choice import KernelChoice, kernel_choice
from jaxgemm._tuning.device import get_free_bytes
from jaxgemm._tuning.timing import is_gpu_backend

JAXGEMM = "jaxgemm"
TORCH = "torch._grouped_mm"
REFERENCE = "reference"
BATCH_INVARIANT = "batch_invariant"
UPCAST_FIRST = "widened_first"
# Other ways to call jaxgemm. They are shown for comparison, but are not peers.
VARIANTS = (REFERENCE, BATCH_INVARIANT, UPCAST_FIRST)


class InsufficientMemoryError(Exception):
    """Running this candidate would exhaust the device's memory."""


@dataclass(frozen=True)
class Candidate(abc.ABC):
    name: str
    module: str  # the candidate is skipped if this module is not installed
    make_function: Callable[..., Any]
    timeout_factor: int = 1

    @property
    def is_installed(self) -> bool:
        return importlib.util.find_spec(self.module) is not None

    @abc.abstractmethod
    def prepare_calls(self, problem: BaseProblem) -> tuple[list[Call], int | None]:
        """Returns a compiled call for each copy of the inputs and, if known, a call's peak bytes without its inputs."""

    def synchronize(self, results: Sequence[Any]) -> None:
        jax.block_until_ready(results)

    def check_results(self, problem: Problem, results: Sequence[Any]) -> None:
        problem.check_results(results)


@dataclass(frozen=True)
class JaxCandidate(Candidate):
    forced_configs: Mapping[str, str] = field(default_factory=dict)  # keyed by signature

    def prepare_calls(self, problem: BaseProblem) -> tuple[list[Call], int | None]:
        call: Any = problem.transform_function(self.make_function(problem))
        peak_bytes = None
        if problem.case.mode != "eager":
            with kernel_choice(KernelChoice().force_configs(self.forced_configs)):
                call = jax.jit(call).lower(*problem.inputs[0]).compile()
            memory = call.memory_analysis()
            peak_bytes = memory.temp_size_in_bytes + memory.output_size_in_bytes
            if peak_bytes > get_free_bytes():
                raise InsufficientMemoryError(
                    f"it needs {peak_bytes / 1e9:.1f} GB, and {get_free_bytes() / 1e9:.1f} GB are free"
                )
        return [partial(call, *inputs) for inputs in problem.inputs], peak_bytes


class NonJaxCandidate(Candidate):
    """Runs outside JAX, where a vmap or shard_map is a loop over its batch elements or shards."""

    @abc.abstractmethod
    def convert_from_jax(self, operand: Array) -> Any: ...

    @abc.abstractmethod
    def convert_to_jax(self, result: Any) -> Array: ...

    def prepare_calls(self, problem: BaseProblem) -> tuple[list[Call], int | None]:
        return [self._make_call(problem, inputs) for inputs in problem.inputs], None

    def _make_call(self, problem: BaseProblem, inputs: Sequence[Array]) -> Call:
        calls = [
            self.make_function(problem.case, *map(self.convert_from_jax, element))
            for element in problem.split_batch(inputs)
        ]

        def run_calls() -> list[Any]:
            results = [call() for call in calls]
            return results[-1]  # all batch elements have the same inputs

        return run_calls

    def check_results(self, problem: Problem, results: Sequence[Any]) -> None:
        problem.check_results([problem.replicate(self.convert_to_jax(result)) for result in results])


class NumpyCandidate(NonJaxCandidate):
    def convert_from_jax(self, operand: Array) -> Any:
        return np.asarray(operand)

    def convert_to_jax(self, result: Any) -> Array:
        return jnp.asarray(result)


class TorchCandidate(NonJaxCandidate):
    def convert_from_jax(self, operand: Array) -> Any:
        import torch

        return jax.tree.map(torch.from_dlpack, operand)

    def prepare_calls(self, problem: BaseProblem) -> tuple[list[Call], int | None]:
        import torch

        calls, _ = super().prepare_calls(problem)
        if not is_gpu_backend():
            return calls, None
        torch.set_float32_matmul_precision("high")  # TF32, as in JAX
        calls[0]()  # autotuning is excluded from the peak memory
        torch.cuda.reset_peak_memory_stats()
        allocated_bytes = torch.cuda.memory_allocated()
        calls[0]()
        return calls, torch.cuda.max_memory_allocated() - allocated_bytes

    def synchronize(self, results: Sequence[Any]) -> None:
        import torch

        if is_gpu_backend():
            torch.cuda.synchronize()

    def convert_to_jax(self, result: Any) -> Array:
        return jnp.from_dlpack(result.detach().contiguous(), copy=True)


DEFAULT_CANDIDATE = JaxCandidate(JAXGEMM, "jaxgemm", lambda problem: problem.workload.jaxgemm_function)


def make_variant_candidate(name: str, **options: Any) -> Candidate:
    """Returns jaxgemm's op, called with the keyword arguments `options`."""
    return JaxCandidate(name, "jaxgemm", lambda problem: partial(problem.workload.jaxgemm_function, **options))


def make_jnp_candidate(name: str) -> Candidate:
    return JaxCandidate(name, "jax", lambda problem: problem.workload.jnp_function)


def make_dot_candidate(name: str, module: str, dot: Dot) -> Candidate:
    return JaxCandidate(name, module, lambda problem: build_op_from_dot(dot, problem.case))


def make_liger_candidate() -> Candidate:
    """Liger autotunes about 160 configs for each shape, unless LIGER_FUSED_MOE_AUTOTUNE turns that off."""
    if os.environ.get("LIGER_FUSED_MOE_AUTOTUNE", "1").lower() in ("0", "false", "no"):
        return TorchCandidate("liger-untuned", "liger_kernel", non_jax_peers.make_liger_call)
    return TorchCandidate("liger", "liger_kernel", non_jax_peers.make_liger_call, timeout_factor=5)


def _upcast_weights_first(function: Callable[..., Array]) -> Callable[..., Array]:
    """Wraps `function` to upcast all weights to the rows' dtype on each call, as an op without mixed dtypes needs."""

    def call(rows: Array, *other_operands: Array) -> Array:
        return function(rows, *(x.astype(rows.dtype) if x.ndim == 3 else x for x in other_operands))

    return call


def make_torch_candidate(case: Case) -> Candidate:
    """Returns the candidate for `torch._grouped_mm`, or for the layer composed around it if `case` is a layer."""
    make_call = (
        non_jax_peers.make_torch_grouped_mm_call if case.op in GROUPED_OPS else non_jax_peers.make_torch_layer_call
    )
    return TorchCandidate(TORCH, "torch", make_call)


def _list_gpu_peers(case: Case) -> Iterator[Candidate]:
    if case.mode in ("jit", "eager"):
        yield make_torch_candidate(case)
        if case.routing == "equal":
            yield TorchCandidate("torch.bmm", "torch", non_jax_peers.make_torch_bmm_call)
    yield make_dot_candidate("ragged_dot", "jax", lax.ragged_dot)
    if case.mode == "jit":
        yield make_dot_candidate("tokamax", "tokamax", run_tokamax_dot)
        for block_config in MOSAIC_BLOCK_CONFIGS if case.dtype == "bfloat16" else ():
            yield make_dot_candidate(
                f"mosaic-{block_config[0]}x{block_config[1]}", "absl", partial(run_mosaic_dot, block_config)
            )
        if case.op == "moe_mlp":
            yield make_liger_candidate()


def _is_aligned(case: Case, *widths: int) -> bool:
    """Whether rows of `widths` elements have the 16-byte alignment that `torch._grouped_mm` requires."""
    return all(width * jnp.dtype(case.dtype).itemsize % 16 == 0 for width in widths)


def _list_cpu_peers(case: Case) -> Iterator[Candidate]:
    if case.op == "moe_mlp":
        for experts_implementation in ("eager", "grouped_mm"):
            yield TorchCandidate(
                f"transformers-{experts_implementation}",
                "transformers",
                partial(non_jax_peers.make_transformers_call, experts_implementation),
            )
    else:
        _, k, n, _ = case.dims
        if _is_aligned(case, k, n):
            yield make_torch_candidate(case)
        else:
            yield TorchCandidate("torch.mm", "torch", non_jax_peers.make_torch_loop_call)
        if case.dtype == "float32":  # NumPy has no BLAS for bf16
            yield NumpyCandidate("numpy", "numpy", non_jax_peers.make_numpy_loop_call)
    yield make_dot_candidate("ragged_dot", "jax", lax.ragged_dot)


def list_candidates(case: Case, is_gpu: bool) -> Iterator[Candidate]:
    yield DEFAULT_CANDIDATE
    yield make_variant_candidate(REFERENCE, implementation="reference")
    if case.has_row_results and case.mode == "jit":
        yield make_variant_candidate(BATCH_INVARIANT, batch_invariant=True)
    if case.weights_dtype:
        yield JaxCandidate(
            UPCAST_FIRST, "jaxgemm", lambda problem: _upcast_weights_first(problem.workload.jaxgemm_function)
        )
        yield JaxCandidate(
            "ragged_dot", "jax", lambda problem: _upcast_weights_first(build_op_from_dot(lax.ragged_dot, case))
        )
    elif case.routing:
        yield from _list_gpu_peers(case) if is_gpu or case.tiny else _list_cpu_peers(case)
    else:
        yield make_jnp_candidate("jnp")
