"""Redirects a library's CUDA handlers and lowerings to JAX's CPU platform, so that they run on the simulator."""

import ctypes
import hashlib
import os
import pathlib
import subprocess
import sys
from typing import Any

import jax
import jax.interpreters.mlir

_CUDA = ("cuda", "gpu")


def _load_bridge() -> ctypes.CDLL:
    """The XLA bridge, built against the headers of the jaxlib in use."""
    source = pathlib.Path(__file__).parents[1] / "src" / "xla_bridge.cc"
    headers = jax.ffi.include_dir()
    key = hashlib.sha1(source.read_bytes() + pathlib.Path(headers, "xla/ffi/api/c_api.h").read_bytes())
    library = pathlib.Path(os.environ["PTXSIM"], f"bridge-{key.hexdigest()[:12]}.so")
    if not library.exists():
        temporary_path = library.with_suffix(f".{os.getpid()}")
        flags = ["-std=c++20", "-O1", "-w", "-shared", "-fPIC", f"-I{headers}"]
        subprocess.run(["g++", *flags, source, "-o", temporary_path], check=True)
        temporary_path.rename(library)
    return ctypes.CDLL(str(library))


def _get_capsule_pointer(capsule: object) -> int:
    get_pointer_type = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    get_pointer = get_pointer_type(("PyCapsule_GetPointer", ctypes.pythonapi))
    name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
    return get_pointer(capsule, name(capsule))


def _wrap_for_cpu(stages: dict[str, object]) -> dict[str, object]:
    """The returned execute handler runs the initialize stage too."""
    other_stages = {stage: handler for stage, handler in stages.items() if stage != "initialize"}
    initialize = _get_capsule_pointer(stages["initialize"]) if "initialize" in stages else None
    wrap = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)(("ptxsim_wrap", _load_bridge()))
    execute = wrap(initialize, _get_capsule_pointer(stages["execute"]))
    return other_stages | {"execute": jax.ffi.pycapsule(ctypes.CFUNCTYPE(None)(execute))}


def _is_called_by_jax() -> bool:
    return sys._getframe(2).f_globals["__name__"].split(".")[0] in ("jax", "jaxlib")


def install() -> None:
    register_target = jax.ffi.register_ffi_target
    register_lowering = jax.interpreters.mlir.register_lowering
    platform_dependent = jax.lax.platform_dependent
    simulated_primitives = set()

    def redirect_target(name: str, fn: Any, platform: str = "cpu", *args: Any, **kwargs: Any) -> None:
        if platform.lower() in _CUDA and not _is_called_by_jax():
            fn = _wrap_for_cpu(fn if isinstance(fn, dict) else {"execute": fn})
            platform = "cpu"
        return register_target(name, fn, platform, *args, **kwargs)

    def redirect_lowering(prim: Any, rule: Any, platform: str | None = None, *args: Any, **kwargs: Any) -> None:
        if platform in _CUDA and not _is_called_by_jax():
            simulated_primitives.add(prim)
            register_lowering(prim, rule, "cpu", *args, **kwargs)
        if platform != "cpu" or prim not in simulated_primitives:
            register_lowering(prim, rule, platform, *args, **kwargs)

    def redirect_platform_dependent(*args: Any, **branches: Any) -> Any:
        if "cuda" in branches and not _is_called_by_jax():
            branches["cpu"] = branches["cuda"]
        return platform_dependent(*args, **branches)

    jax.ffi.register_ffi_target = redirect_target
    jax.interpreters.mlir.register_lowering = redirect_lowering
    jax.lax.platform_dependent = redirect_platform_dependent
