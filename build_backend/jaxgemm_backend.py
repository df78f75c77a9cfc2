"""Wraps scikit-build-core's backend, and adds the kernels' build requirements only if the kernels are built."""

import os
import platform
import shutil
import sys
from typing import Any

from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403 - the other hooks are unchanged

# A module loads only where XLA's FFI is at least as new as its headers, so it is built against the oldest jaxlib
# that supports this Python version.
OLDEST_JAXLIB = "0.11.1" if sys.version_info >= (3, 15) else "0.10.2"
MODULE_REQUIREMENTS = [f"jaxlib=={OLDEST_JAXLIB}", "nanobind>=3.1"]
CUTLASS_REQUIREMENT = "nvidia-cutlass==4.2.0.0"
CUDA_TOOLKIT_PACKAGE = "cuda-toolkit[nvcc,cccl,crt,nvvm,cudart]"

Settings = dict[str, Any] | None


def _get_build_mode(name: str, settings: Settings) -> str:
    return (settings or {}).get(f"cmake.define.{name}", os.environ.get(name, "AUTO"))


def _get_nvcc_requirement() -> str:
    """nvcc 13.0, whose PTX every CUDA 13 driver loads, or 13.2+ on glibc 2.42+, whose `rsqrt` conflicts with 13.0's."""
    libc, version = platform.libc_ver()
    has_conflict = libc == "glibc" and tuple(map(int, version.split(".")[:2])) >= (2, 42)
    return f"{CUDA_TOOLKIT_PACKAGE}>=13.2,<14" if has_conflict else f"{CUDA_TOOLKIT_PACKAGE}==13.0.*"


def _get_kernel_requirements(settings: Settings) -> list[str]:
    cuda_mode = _get_build_mode("JAXGEMM_CUDA", settings)
    # CMake reports an invalid CUDACXX as an error, and never falls back to another compiler.
    has_nvcc = os.environ.get("CUDACXX") or shutil.which("nvcc")
    if cuda_mode != "OFF" and has_nvcc:
        return [*MODULE_REQUIREMENTS, CUTLASS_REQUIREMENT]
    if cuda_mode == "ON":
        return [*MODULE_REQUIREMENTS, CUTLASS_REQUIREMENT, _get_nvcc_requirement()]
    # Whether a C++ compiler exists is not known until CMake runs.
    return [] if _get_build_mode("JAXGEMM_CPU", settings) == "OFF" else MODULE_REQUIREMENTS


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    return build.get_requires_for_build_wheel(config_settings) + _get_kernel_requirements(config_settings)


def get_requires_for_build_editable(config_settings: Settings = None) -> list[str]:
    return build.get_requires_for_build_editable(config_settings) + _get_kernel_requirements(config_settings)
