"""Applies a tuning file to the ops that are traced in a context."""

import importlib.metadata
import os
import warnings
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import jax

from .._kernel_choice import kernel_choice, qualify_config
from . import tuning_file
from .device import get_default_device, get_device_kind


def use_tuning(path: str | os.PathLike[str], *, device: jax.Device | None = None) -> AbstractContextManager[Any]:
    """A context manager in which ops run on the kernels that `python -m jaxgemm tune` found fastest.

    Like `jax.default_matmul_precision`, it is thread-local, applies at trace time, and is part of the jit cache key.
    GEMMs that the file does not list, and ops with `batch_invariant`, keep their default kernels. A different kernel
    may accumulate in a different order, so the least significant bits of a result may change.

    A corrupt file, or one of a newer format, raises `ValueError`. A file that was not tuned for this device kind and
    this version of jaxgemm emits a warning and has no effect.

    Args:
        path: the file that `tune` wrote. It is read immediately.
        device: the device whose kind selects the file's entry. None selects JAX's default device.
    """
    tuning = tuning_file.read_tuning(Path(path))
    device_kind = get_device_kind(device or get_default_device())
    version = importlib.metadata.version("jaxgemm")
    device_tuning = tuning.get(device_kind)
    if device_tuning is None or device_tuning.jaxgemm_version != version:
        descriptions = [f"{name!r} with {other_tuning.jaxgemm_version}" for name, other_tuning in tuning.items()]
        warnings.warn(
            f"{path} was not tuned for {device_kind!r} with jaxgemm {version}, so the default kernels run. "
            f"It was tuned for: {', '.join(descriptions) or 'nothing'}.",
            stacklevel=2,
        )
        return nullcontext()
    configs = {
        signature: qualify_config(device_tuning.implementation, config.kernel)
        for signature, config in device_tuning.configs.items()
    }
    return kernel_choice(kernel_choice.value.force_configs(configs))
