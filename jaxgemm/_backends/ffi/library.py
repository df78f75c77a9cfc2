"""Loads the compiled kernels, if they were built, and calls them."""

import importlib
import importlib.util
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ..._kernel_choice import resolve_config
from . import driver

_XLA_PLATFORMS = {"cpu": "cpu", "cuda": "CUDA"}


def _import_if_built(name: str) -> Any:
    """Imports the module `name`, or returns None if it is not installed. Errors in loading it propagate."""
    package = name.partition(".")[0]
    is_built = importlib.util.find_spec(package) and importlib.util.find_spec(name)
    return importlib.import_module(name) if is_built else None


class KernelLibrary:
    """The custom calls of one compiled module. It has none if the module was not built."""

    def __init__(self, name: str, *, prefix: str, device: str, missing_reason: str, is_disabled: bool = False) -> None:
        """`missing_reason` explains why the module was not built. `is_disabled` means that the user disabled it."""
        self.module: Any = _import_if_built(f"jaxgemm_kernels.{name}")
        self.name = name
        self.device = device
        self.is_disabled = is_disabled
        self._prefix = prefix
        self._missing_reason = missing_reason

        handlers = self.module.handlers() if self.module else {}
        for call, handler in handlers.items():
            jax.ffi.register_ffi_target(call, handler, platform=_XLA_PLATFORMS[name])
        self.custom_calls: tuple[str, ...] = tuple(handlers)

    @property
    def is_built(self) -> bool:
        return self.module is not None

    @property
    def is_available(self) -> bool:
        return self.is_built

    @property
    def unavailable_reason(self) -> str:
        """Why `is_available` is False, followed by the build instructions."""
        kernels = f"{self.name.upper()} kernels"
        return (
            f"this copy of jaxgemm was installed without its {kernels}, because {self._missing_reason}. "
            f"{self.build_instructions}"
        )

    @property
    def build_instructions(self) -> str:
        setting = f"JAXGEMM_{self.name.upper()}=ON"
        return f"In a clone, run: {setting} pip install --force-reinstall --no-deps --no-cache-dir ."

    def call(
        self,
        name: str,
        operands: Sequence[Array | None],
        results: Sequence[jax.ShapeDtypeStruct | None],
        **attributes: Any,
    ) -> Sequence[Array]:
        """Emits the custom call `name`. An operand or result of None is passed as an empty boolean array."""
        absent_operand = jnp.zeros(0, bool)
        absent_type = jax.ShapeDtypeStruct(absent_operand.shape, absent_operand.dtype)
        result_types = [absent_type if result is None else result for result in results]
        if all(0 in result.shape for result in result_types):
            # The handler would launch no kernel, and older XLA rejects the empty CUDA graph.
            return [jnp.zeros(result.shape, result.dtype) for result in result_types]
        if "config" in attributes:
            attributes["config"] = resolve_config(self.name, attributes["config"])
        arrays = [absent_operand if x is None else x for x in operands]
        return jax.ffi.ffi_call(self._prefix + name, result_types)(*arrays, **attributes)


_record = _import_if_built("jaxgemm_kernels.build_record")


class CudaKernelLibrary(KernelLibrary):
    """A module that is linked with the CUDA 13 runtime fails every call on a driver older than 580."""

    @property
    def is_available(self) -> bool:
        needs_cuda_13 = getattr(_record, "CUDA_MAJOR_VERSION", 0) >= 13
        return self.is_built and not (needs_cuda_13 and driver.is_older_than_cuda_13())

    @property
    def unavailable_reason(self) -> str:
        if not self.is_built:
            return super().unavailable_reason
        return f"this copy of jaxgemm was built with CUDA 13. {self.build_instructions}"

    @property
    def build_instructions(self) -> str:
        if not driver.is_older_than_cuda_13():
            return super().build_instructions
        return (
            "This NVIDIA driver is older than 580, so it cannot run CUDA 13, the version of PyPI's nvcc. Update it, or "
            f"install a CUDA 12 toolkit and set CUDACXX to its nvcc. {super().build_instructions}"
        )


CUDA = CudaKernelLibrary(
    "cuda",
    prefix="jaxgemm_",
    device="an NVIDIA GPU",
    missing_reason=getattr(_record, "CUDA_UNAVAILABLE_REASON", "") or "it was never built for this Python",
)
CPU = KernelLibrary(
    "cpu",
    prefix="jaxgemm_cpu_",
    device="a CPU",
    missing_reason=getattr(_record, "CPU_UNAVAILABLE_REASON", "") or "it was never built for this Python",
    is_disabled=_record is not None and _record.JAXGEMM_CPU == "OFF",
)
# Keyed by the `implementation` argument, which is also JAX's platform name.
LIBRARIES = {"cpu": CPU, "cuda": CUDA}

ARCHITECTURES: tuple[str, ...] = tuple(CUDA.module.architectures.split()) if CUDA.is_built else ()
CUSTOM_CALLS = CUDA.custom_calls + CPU.custom_calls


def find_implementation(program: str) -> str:
    """The implementation whose custom calls appear in the StableHLO text `program`, or "reference" if none do."""
    for name, library in LIBRARIES.items():
        if any(f"custom_call @{call}(" in program for call in library.custom_calls):
            return name
    return "reference"
