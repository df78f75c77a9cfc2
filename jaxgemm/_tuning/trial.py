"""Compiles, checks and times one pass of a workload, under any choice of kernels."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._backends.ffi.launches import Launch, record_launches
from .._kernel_choice import KernelChoice, kernel_choice
from .._quantization.quantized import Quantized
from .device import get_free_bytes
from .timing import ROTATION_BYTES, Sampler, is_gpu_backend, time_call
from .values import TOLERANCES, compute_relative_error, draw_normal, require_within_tolerance
from .workloads import Operand, Workload

_FORWARD_PASS = "forward"
_MAX_CALL_COUNT = 8
_SAMPLE_SECONDS = 0.005  # long enough to amortize the timer's resolution and the device synchronization
_BATCH_SECONDS = 0.05


class Inputs(NamedTuple):
    float_operands: dict[str, Array | Quantized]
    routing: dict[str, Array]
    cotangent: Array


def _apply_quantization(operand: Operand, values: Array) -> Array | Quantized:
    return values if operand.quantization is None else operand.quantization.quantize_weight(values)


def _list_differentiated_operands(workload: Workload, with_gradients: bool) -> list[str]:
    """Returns the names of the operands whose gradients are tuned. Quantised weights are frozen."""
    return [
        name for name, operand in workload.float_operands.items() if with_gradients and operand.quantization is None
    ]


def validate_workload(workload: Workload, with_gradients: bool) -> None:
    """Raises ValueError if `workload` cannot fit in memory, and propagates the op's errors. Allocates no operand."""
    operands = workload.float_operands
    required_bytes = workload.temporary_bytes + sum(operand.float_bytes for operand in operands.values())
    required_bytes += 3 * workload.result.float_bytes  # the result, the expected result and the cotangent
    required_bytes += sum(
        2 * operands[name].float_bytes for name in _list_differentiated_operands(workload, with_gradients)
    )
    if required_bytes > (free_bytes := get_free_bytes()):
        raise ValueError(
            f"{workload.name} needs at least {required_bytes / 2**30:,.1f} GiB of memory, "
            f"and the device has {free_bytes / 2**30:,.1f} GiB"
        )

    def call_op(float_operands: dict[str, Array], routing: dict[str, Array]) -> Array:
        return workload.op(
            **{name: _apply_quantization(operands[name], float_operands[name]) for name in float_operands}, **routing
        )

    float_operands = {name: jax.ShapeDtypeStruct(operand.shape, operand.dtype) for name, operand in operands.items()}
    jax.eval_shape(call_op, float_operands, workload.draw_routing(np.random.default_rng(0)))


def _draw_inputs(workload: Workload) -> list[Inputs]:
    """Returns inputs for `_MAX_CALL_COUNT` calls: a routing each, and operand copies up to `ROTATION_BYTES`."""
    rng = np.random.default_rng(0)
    float_operands = {
        name: _apply_quantization(operand, draw_normal(rng, operand.shape, operand.dtype, operand.scale))
        for name, operand in workload.float_operands.items()
    }
    routings = [jax.device_put(workload.draw_routing(rng)) for _ in range(_MAX_CALL_COUNT)]
    result = jax.eval_shape(workload.op, **float_operands, **routings[0])
    cotangent = draw_normal(rng, result.shape, result.dtype.name)

    float_bytes = sum(x.nbytes for x in jax.tree.leaves(float_operands))
    copy_count = min(_MAX_CALL_COUNT, math.ceil(ROTATION_BYTES / float_bytes))
    operand_copies = [float_operands, *(jax.tree.map(jnp.copy, float_operands) for _ in range(copy_count - 1))]
    return [Inputs(operand_copies[index % copy_count], routing, cotangent) for index, routing in enumerate(routings)]


def _compute_passes(
    workload: Workload, inputs: Inputs, gradient_names: Sequence[str], **options: Any
) -> dict[str, Array]:
    """Returns the op's result under the key `_FORWARD_PASS`, and the gradient for each operand in `gradient_names`."""

    def call_op(differentiated_operands: dict[str, Any]) -> Array:
        return workload.op(**(inputs.float_operands | differentiated_operands), **inputs.routing, **options)

    result, vjp_function = jax.vjp(call_op, {name: inputs.float_operands[name] for name in gradient_names})
    (gradients,) = vjp_function(inputs.cotangent)
    return {_FORWARD_PASS: result} | gradients


class Trial:
    """The op's forward pass, or its gradient for one operand. With few GEMMs in it, each GEMM's time is measurable."""

    def __init__(self, workload: Workload, inputs: list[Inputs], name: str, expected: Array) -> None:
        """`name` is an operand's name, or `_FORWARD_PASS`. `expected` is the reference's result for `inputs[0]`."""
        self.title = name if name == _FORWARD_PASS else f"gradient of {name}"
        self._workload = workload
        self._inputs = inputs
        self._name = name
        self._expected = expected

    def _compute_pass(self, inputs: Inputs) -> Array:
        gradient_names = [] if self._name == _FORWARD_PASS else [self._name]
        return _compute_passes(self._workload, inputs, gradient_names)[self._name]

    def _compile_batch(self, forced_configs: Mapping[str, str], call_count: int) -> Callable[[], Array]:
        """Returns a function that makes `call_count` calls under `forced_configs`, and returns the first result."""
        inputs = self._inputs[:call_count]
        with kernel_choice(KernelChoice().force_configs(forced_configs)):
            if is_gpu_backend():
                # All calls are one program, so that the dispatch time does not dominate a short kernel.
                program = jax.jit(lambda inputs: list(map(self._compute_pass, inputs))).lower(inputs).compile()
                return lambda: jax.block_until_ready(program(inputs))[0]
            # XLA would run the calls of one program concurrently on a CPU.
            call = jax.jit(self._compute_pass).lower(inputs[0]).compile()

        def run_calls() -> Array:
            results = [call(operands).block_until_ready() for operands in inputs]
            return results[0]

        return run_calls

    def get_dense_backends(self) -> dict[str, str]:
        """Returns the default backend of each dense GEMM, keyed by signature."""
        backends: dict[str, str] = {}
        with kernel_choice(KernelChoice(on_dense_gemm=backends.__setitem__)):
            jax.jit(self._compute_pass).lower(self._inputs[0])
        return backends

    def list_launches(self, forced_configs: Mapping[str, str]) -> list[Launch]:
        return record_launches(lambda: jax.jit(self._compute_pass)(self._inputs[0]), forced_configs)[1]

    @cached_property
    def _call_count(self) -> int:
        """The number of calls in a batch. It is equal for all candidates, so that they get the same inputs."""
        run_one_call = self._compile_batch({}, call_count=1)
        result_bytes = run_one_call().nbytes
        max_count_by_time = int(_BATCH_SECONDS / time_call(run_one_call))
        return max(1, min(_MAX_CALL_COUNT, max_count_by_time, ROTATION_BYTES // result_bytes))

    def make_checked_sampler(self, forced_configs: Mapping[str, str]) -> Sampler:
        """Raises ArithmeticError if the result under `forced_configs` differs from the reference's."""
        call_count = self._call_count
        run_batch = self._compile_batch(forced_configs, call_count)
        error = float(compute_relative_error(run_batch(), self._expected))
        tolerance = max(TOLERANCES[operand.dtype] for operand in self._workload.float_operands.values())
        require_within_tolerance("its result", error, tolerance)
        repeat_count = math.ceil(_SAMPLE_SECONDS / time_call(run_batch))
        return lambda: time_call(run_batch, repeat_count) / call_count


def make_trials(workload: Workload, with_gradients: bool) -> list[Trial]:
    inputs = _draw_inputs(workload)
    gradient_names = _list_differentiated_operands(workload, with_gradients)
    reference = partial(_compute_passes, workload, gradient_names=gradient_names, implementation="reference")
    # The reference runs once, so only its compile time matters.
    options = {"xla_gpu_autotune_level": 0} if is_gpu_backend() else None
    expected = jax.jit(reference, compiler_options=options)(inputs[0])
    return [Trial(workload, inputs, name, expected[name]) for name in [_FORWARD_PASS, *gradient_names]]
