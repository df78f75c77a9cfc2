"""Queries the CUDA version of the installed NVIDIA driver."""

import ctypes
from functools import cache


@cache
def get_cuda_major_version() -> int | None:
    """The newest major version of CUDA that the driver supports. None if there is no driver."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    status = driver.cuDriverGetVersion(ctypes.byref(version))  # this call neither needs nor creates a context
    return version.value // 1000 if status == 0 else None


def is_older_than_cuda_13() -> bool:
    """Whether a driver is installed and is older than version 580, the first to support CUDA 13."""
    major_version = get_cuda_major_version()
    return major_version is not None and major_version < 13
