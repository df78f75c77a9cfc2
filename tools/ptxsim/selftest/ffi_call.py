"""A CUDA FFI handler must run from jitted JAX code, with its faults raised as errors."""

import ctypes
import sys
from typing import Any

import jax
import jax.extend
import numpy as np
from jax.interpreters import mlir
from jax.typing import ArrayLike

jax.config.update("jax_num_cpu_devices", 2)
library = ctypes.CDLL(sys.argv[1])
execute = jax.ffi.pycapsule(library.DoubleElements)
jax.ffi.register_ffi_target("double_elements", execute, platform="CUDA")
for name, initialize in [("with_load", library.InitializeAndLoad), ("without_load", library.InitializeWithoutLoad)]:
    stages = {"initialize": jax.ffi.pycapsule(initialize), "execute": execute}
    jax.ffi.register_ffi_target(name, stages, platform="CUDA")
x = np.arange(700, dtype=np.float32)


def call_kernel(
    x: ArrayLike, overrun: int = 0, fault_id: int = 0, name: str = "double_elements", **options: Any
) -> jax.Array:
    call = jax.ffi.ffi_call(name, jax.ShapeDtypeStruct(x.shape, x.dtype), **options)
    return call(x, overrun=np.int32(overrun), fault_id=np.int32(fault_id))


def get_fault_message(*args: Any, **kwargs: Any) -> str:
    try:
        call_kernel(*args, **kwargs).block_until_ready()
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        return str(error)
    return ""


primitive = jax.extend.core.Primitive("double_elements")
primitive.def_abstract_eval(lambda x: x)
mlir.register_lowering(primitive, mlir.lower_fun(call_kernel, multiple_results=False), platform="cuda")
mlir.register_lowering(primitive, mlir.lower_fun(lambda x: -x, multiple_results=False))

np.testing.assert_array_equal(jax.jit(primitive.bind)(x), 2 * x)
np.testing.assert_array_equal(jax.lax.platform_dependent(x, cuda=call_kernel, default=lambda x: -x), 2 * x)
assert np.isnan(call_kernel(x, -1)[-1]), "an unwritten result must read as NaN"
np.testing.assert_array_equal(call_kernel(x, input_output_aliases={0: 0}), 2 * x)
assert "out of bounds" in get_fault_message(x, 1) and "ffi_call.cu:7" in get_fault_message(x, 1)
assert "another stream" in get_fault_message(x, fault_id=1)
assert not get_fault_message(x, fault_id=2) and "on device 1" in get_fault_message(
    jax.device_put(x, jax.devices()[1]), fault_id=2
)
assert "did not load" in get_fault_message(x, name="without_load") and not get_fault_message(x, name="with_load")
print(f"ok   CUDA FFI handler under jax {jax.__version__}")
