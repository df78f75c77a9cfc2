"""Queries the default device: its jaxgemm implementation, its free memory, and its kind, which keys tuned configs."""

import os
import platform
from pathlib import Path

import jax
import jax.numpy as jnp

from .._backends.ffi import library
from .._ops.swiglu import swiglu


def get_default_device() -> jax.Device:
    configured_device = jax.config.jax_default_device
    if configured_device is None or isinstance(configured_device, str):
        return jax.local_devices(backend=configured_device)[0]
    return configured_device


def get_default_implementation() -> str:
    """Returns the implementation that `swiglu` lowers to, since that op never falls back to XLA if kernels exist."""
    lowered = jax.jit(swiglu).lower(jax.ShapeDtypeStruct((1, 2), jnp.float32))
    return library.find_implementation(lowered.as_text())


def get_free_bytes() -> int:
    """Returns the free memory of the default device. For a CPU, returns the total physical memory."""
    memory_stats = get_default_device().memory_stats()
    if memory_stats and "bytes_limit" in memory_stats:
        return memory_stats["bytes_limit"] - memory_stats["bytes_in_use"]
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or str(error).startswith("RESOURCE_EXHAUSTED")


def get_processor_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")  # only on Linux
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())


def get_device_kind(device: jax.Device) -> str:
    if device.platform != "cpu":
        return device.device_kind
    # JAX reports device_kind="cpu" for every CPU.
    if not library.CPU.is_built:
        return get_processor_name()
    return f"{get_processor_name()}, {library.CPU.module.instruction_set}"
