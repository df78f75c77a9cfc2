"""`python -m jaxgemm`: prints the installed versions, tests each op and explains how to fix any problem."""

import importlib.metadata
import platform
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from . import batch_fc, bmm, grouped_matmul, moe_mlp, swiglu
from ._backends.ffi import driver, library

_EXPERT_IDS = np.arange(160).reshape(80, 2) % 3
_OPS_AND_SHAPES: dict[str, tuple[Callable[..., Array], list[tuple[int, ...]]]] = {
    "grouped_matmul": (partial(grouped_matmul, group_sizes=[130, 0, 50]), [(200, 64), (3, 64, 72)]),
    "bmm": (bmm, [(2, 72, 64), (2, 64, 72)]),
    "batch_fc": (batch_fc, [(5, 40, 9), (5, 9, 13), (5, 13)]),
    "swiglu": (swiglu, [(9, 50)]),
    "moe_mlp": (
        lambda x, up, down, weights, **options: moe_mlp(x, up, down, _EXPERT_IDS, weights, **options),
        [(80, 64), (3, 64, 64), (3, 32, 64), (80, 2)],
    ),
}
# The maximum error, relative to the largest expected magnitude: 8 times f16's unit roundoff.
_RELATIVE_TOLERANCE = 2**-8


def _check_op(op: Callable[..., Array], shapes: list[tuple[int, ...]]) -> tuple[str, float]:
    """Returns the default implementation of `op`, and the maximum relative error of its f16 result and gradients."""
    rng = np.random.default_rng(0)
    operands = [jnp.asarray(rng.standard_normal(shape) / 2, jnp.float16) for shape in shapes]

    def run_forward_and_backward(*operands: Array, **options: Any) -> list[Array]:
        result, vjp_function = jax.vjp(partial(op, **options), *operands)
        return [result, *vjp_function(np.random.default_rng(1).integers(-2, 3, result.shape).astype(result.dtype))]

    lowered = jax.jit(run_forward_and_backward).lower(*operands)
    with jax.default_matmul_precision("highest"):
        expected = jax.jit(partial(run_forward_and_backward, implementation="reference"))(
            *(x.astype(jnp.float32) for x in operands)
        )
    errors = [abs(x - y).max() / abs(y).max() for x, y in zip(lowered.compile()(*operands), expected, strict=True)]
    return library.find_implementation(lowered.as_text()), float(np.max(errors))


def _list_installation_hints() -> Iterator[str]:
    has_driver = shutil.which("nvidia-smi") is not None
    is_on_gpu = jax.default_backend() == "gpu"
    if not library.CPU.is_built:
        yield f"The CPU kernels are missing: {library.CPU.unavailable_reason}"
    if not library.CUDA.is_available and (has_driver or is_on_gpu):
        yield f"The CUDA kernels cannot run: {library.CUDA.unavailable_reason}"
    if not is_on_gpu:
        if has_driver:
            yield "There is an NVIDIA driver, but JAX is not using a GPU. Install its plugin: pip install 'jax[cuda13]'"
            if driver.is_older_than_cuda_13():
                yield "That needs a driver of version 580 or later. With this one: pip install 'jax[cuda12]<=0.12.2'"
        return
    is_on_hopper = getattr(jax.devices()[0], "compute_capability", None) == "9.0"
    if is_on_hopper and library.ARCHITECTURES and not any(target.startswith("90a") for target in library.ARCHITECTURES):
        yield f"The kernel for this Hopper GPU was not built. {library.CUDA.build_instructions}"


def _describe_cpu_kernels() -> str:
    if not library.CPU.is_built:
        return "not built"
    module = library.CPU.module
    return f"{module.instruction_set} (this CPU runs {', '.join(module.instruction_sets)})"


def check_installation() -> int:
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("jaxgemm", "jax", "jaxlib"))
    print(f"{versions}, Python {platform.python_version()}")
    print(f"package: {Path(__file__).parent}")
    print(f"devices: {jax.device_count()} x {jax.devices()[0].device_kind}")
    print(f"CPU kernels: {_describe_cpu_kernels()}")
    print(f"CUDA kernels: {' '.join(f'sm_{target}' for target in library.ARCHITECTURES) or 'not built'}\n")
    all_passed = True
    for name, (op, shapes) in _OPS_AND_SHAPES.items():
        try:
            implementation, relative_error = _check_op(op, shapes)
            is_accurate = relative_error <= _RELATIVE_TOLERANCE
            report = f"{implementation}, relative error {relative_error:.0e}"
        except jax.errors.JaxRuntimeError as failure:
            is_accurate = False
            report = str(failure)
            if jax.default_backend() == "gpu":
                report += f"\nIf the kernels are for another GPU, rebuild them here. {library.CUDA.build_instructions}"
        print(f"{name:15} {'ok' if is_accurate else 'FAILED':7} {report}", flush=True)
        all_passed &= is_accurate
    for hint in _list_installation_hints():
        print(f"\n{hint}")
    return 0 if all_passed else 1
