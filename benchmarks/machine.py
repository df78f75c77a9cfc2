"""Describes the hardware and the installed libraries, and measures the peak FLOP/s and memory bandwidth."""

# mypy: disable-error-code="import-not-found"

import os
import platform
import subprocess
from collections.abc import Sequence
from functools import partial
from importlib import metadata
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from problem import get_rotation_bytes

from jaxgemm._backends.ffi import library
from jaxgemm._tuning.device import get_default_implementation, get_processor_name
from jaxgemm._tuning.timing import Call, is_gpu_backend, time_for_duration
from jaxgemm._tuning.values import draw_normal

_PACKAGES = ("jax", "numpy", "torch", "transformers", "tokamax", "liger_kernel")
_GPU_TABLE_PACKAGES = (*_PACKAGES, "jaxlib", "triton", "sgl_deep_gemm", "humming_kernels")


def _time_fastest_call(calls: Sequence[Call], duration: float) -> float:
    for call in calls:
        jax.block_until_ready(call())
    return min(time_for_duration([call], duration) for call in calls)


def _measure_matmul_rate(dtype: str, duration: float, size_divisor: int) -> float:
    """Returns the peak FLOP/s of a square matmul in `dtype`."""
    n = (8192 if is_gpu_backend() else 1536) // size_divisor
    a, b = (draw_normal(np.random.default_rng(seed), (n, n), dtype) for seed in (0, 1))
    calls = [partial(jax.jit(lambda a, b: jnp.matmul(a, b, preferred_element_type=jnp.float32).astype(dtype)), a, b)]
    if not is_gpu_backend():
        # These run in f32 for any `dtype`, since a CPU with no bf16 arithmetic can upcast and reach the f32 rate.
        calls.append(partial(np.matmul, np.asarray(a, np.float32), np.asarray(b, np.float32)))
        if dtype != "float32":
            calls.append(partial(jax.jit(jnp.matmul), a.astype(jnp.float32), b.astype(jnp.float32)))
    return 2 * n**3 / _time_fastest_call(calls, duration)


def _measure_read_bandwidth(duration: float, size_divisor: int) -> float:
    """Returns bytes per second of a sum or a GEMV, which both read each byte once and have a negligible output."""
    width = 4096
    matrix = jnp.ones((2 * get_rotation_bytes() // (4 * width * size_divisor), width), jnp.float32)
    calls = [partial(jax.jit(jnp.sum), matrix), partial(np.dot, np.asarray(matrix), np.ones(width, np.float32))]
    return matrix.nbytes / _time_fastest_call(calls, duration)


def _measure_copy_bandwidth(duration: float, size_divisor: int) -> float:
    """Returns bytes read plus bytes written per second. The target buffer is reused, which avoids page faults."""
    source, target = (jnp.ones((1 << (28 if is_gpu_backend() else 25)) // size_divisor) for _ in range(2))
    copy = jax.jit(lambda source, _: -source, donate_argnums=1, keep_unused=True)

    def run_copy() -> jax.Array:
        nonlocal target
        target = copy(source, target)
        return target

    return 2 * source.nbytes / _time_fastest_call([run_copy], duration)


def _describe_hardware() -> str:
    if is_gpu_backend():
        return f"{jax.device_count()} x {jax.devices()[0].device_kind}"
    return f"{get_processor_name()}, {os.cpu_count()} cores"


def _describe_implementation() -> str:
    name = get_default_implementation()
    return f"cpu, {library.CPU.module.instruction_set}" if name == "cpu" else name


def _get_versions(packages: Sequence[str]) -> dict[str, str]:
    """Returns the version of each of `packages` that is installed."""
    return {name: distribution.version for name in packages for distribution in metadata.distributions(name=name)}


def measure_machine(duration: float, is_tiny: bool) -> dict[str, Any]:
    """Returns the "machine" entry of results.json. Each peak rate is timed for `duration` seconds."""
    size_divisor = 32 if is_tiny else 1
    dtypes = ("bfloat16", "float32")
    return {
        "gpu": is_gpu_backend(),
        "hardware": "tiny shapes, whose timings mean nothing" if is_tiny else _describe_hardware(),
        "implementation": _describe_implementation(),
        "versions": _get_versions(_PACKAGES),
        "flops_per_second": {dtype: _measure_matmul_rate(dtype, duration, size_divisor) for dtype in dtypes},
        "bytes_per_second": _measure_copy_bandwidth(duration, size_divisor),
        "read_bytes_per_second": None if is_gpu_backend() else _measure_read_bandwidth(duration, size_divisor),
    }


def format_machine(machine: dict[str, Any]) -> str:
    """Returns one line with the implementation, hardware and versions in a result of `measure_machine`."""
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    return f"jaxgemm ({machine['implementation']}) on {machine['hardware']}; {versions}"


def describe_environment(is_tiny: bool) -> dict[str, str]:
    """Returns the entries of a timings directory's environment.json that describe this machine."""
    import torch

    environment = {"device": _describe_hardware(), "implementation": _describe_implementation()}
    environment["shapes"] = "tiny, so the timings mean nothing" if is_tiny else "full size"
    if is_gpu_backend():
        query = ["nvidia-smi", "--id=0", "--query-gpu=driver_version,power.limit", "--format=csv,noheader"]
        driver, power_limit = subprocess.check_output(query, text=True).strip().split(", ")
        environment |= {"driver": driver, "power_limit": power_limit, "cuda": torch.version.cuda}
    return environment | {"python": platform.python_version()} | _get_versions(_GPU_TABLE_PACKAGES)
