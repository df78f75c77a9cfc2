"""Selects the backend for an operation from its `implementation` and the lowering platform."""

import warnings
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from .._numerics import Implementation
from .default import DefaultBackend
from .ffi import KernelBackend
from .ffi.library import LIBRARIES, KernelLibrary
from .protocol import Backend
from .reference import REFERENCE


class LoweringTarget(NamedTuple):
    """The platform that an operation is being lowered for."""

    platform: str | None  # None for any platform that has no kernels
    platform_names: Sequence[str]  # all platforms of the lowering, for error messages
    is_export: bool


@cache
def _warn_missing_kernels(library: KernelLibrary) -> None:
    message = f"jaxgemm is running its slower jnp reference on {library.device}: {library.unavailable_reason}"
    warnings.warn(message, stacklevel=1)


def _get_requested_backend(op: str, implementation: str, target: LoweringTarget) -> Backend:
    library = LIBRARIES[implementation]
    if not library.is_available:
        unavailable_reason = library.unavailable_reason
    elif target.platform != implementation:
        unavailable_reason = f"it is being compiled for {', '.join(target.platform_names)}, not for {library.device}"
    else:
        return KernelBackend(library)
    raise RuntimeError(f"{op}: implementation={implementation!r} is not available: {unavailable_reason}")


def _get_default_backend(target: LoweringTarget) -> Backend:
    if target.platform is None:
        return REFERENCE
    if target.platform == "cpu" and target.is_export:
        return REFERENCE  # the exported module then needs neither jaxgemm nor disabled safety checks
    library = LIBRARIES[target.platform]
    if library.is_available:
        return DefaultBackend(library)
    if not library.is_disabled:
        _warn_missing_kernels(library)
    return REFERENCE


def select_backend(op: str, implementation: Implementation, target: LoweringTarget) -> Backend:
    if implementation is None:
        return _get_default_backend(target)
    if implementation == "reference":
        return REFERENCE
    return _get_requested_backend(op, implementation, target)
