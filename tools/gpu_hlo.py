"""Compiles a JAX function with XLA's GPU compiler for an H100, with no GPU, and lists its kernel launches.

Needs jax-cuda13-plugin and jax-cuda13-pjrt of jax's version (`pip install --no-deps` suffices), a ptxas, and a jaxgemm
with its CUDA kernels. Import it before jax: scripts/check_gpu_hlo.py is an example. DUMP=dir also writes XLA's thunk
sequences. make_devices(n) returns n GPUs for a mesh. Tested with jax 0.10.2, 0.11.2 and 0.12.2.
In-place updates and async starts are listed with their whole buffers. Nothing is autotuned.
"""

import math
import os
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

os.environ["JAX_PLATFORMS"] = "cpu"  # the plugin is still registered, and skips its driver check
if "DUMP" in os.environ:
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_dump_to={os.environ['DUMP']}"

import jax
from jax.experimental import topologies

H100_TARGET_CONFIG = """gpu_device_info {
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048 core_count: 132 fpus_per_core: 128
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  memory_bandwidth: 3352320000000 l2_cache_size: 52428800 clock_rate_ghz: 1.98 device_memory_size: 84942979072
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  driver_version: "13.0.0" runtime_version: "13.0.0" compile_time_toolkit_version: "13.0.0"
}
platform_name: "CUDA" dnn_version_info { major: 9 minor: 10 } runtime_version { major: 13 }
device_description_str: "NVIDIA H100 80GB HBM3"
"""
NON_LAUNCH_OPCODES = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast"}


def make_devices(device_count: int = 1) -> list[jax.Device]:
    return topologies.get_topology_desc(
        "h100", "cuda", target_config=H100_TARGET_CONFIG, topology=f"1x1x{device_count}"
    ).devices


def compile_for_h100(
    function: Callable[..., Any], *shapes: Any, compiler_options: dict[str, Any] | None = None, **jit_options: Any
) -> jax.stages.Compiled:
    """Compiles `function` for `shapes`, which are pytrees of ShapeDtypeStruct. The default sharding is one device."""
    default_sharding = jax.sharding.SingleDeviceSharding(make_devices()[0])
    sharded_shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding or default_sharding), shapes
    )
    return jax.jit(function, **jit_options).lower(*sharded_shapes).compile(compiler_options)


class Instruction(NamedTuple):
    computation: str
    is_fused: bool  # whether it is part of another instruction's kernel
    name: str
    result_types: str
    opcode: str
    arguments: str  # the text of the operands and attributes

    @property
    def is_launch(self) -> bool:
        return not self.is_fused and self.opcode not in NON_LAUNCH_OPCODES

    @property
    def target(self) -> str:
        """The target of a custom call, and empty for any other instruction."""
        match = re.search(r'custom_call_target="(.*?)"', self.arguments)
        return match[1] if match else ""

    @property
    def results(self) -> list[tuple[str, int]]:
        """The dtype and element count of each result."""
        shapes = re.findall(r"\b(pred|[a-z]+\d\w*)\[([\d,]*)\]", self.result_types)
        return [(dtype, math.prod(int(length) for length in lengths.split(",") if length)) for dtype, lengths in shapes]


def list_instructions(compiled: jax.stages.Compiled) -> Iterator[Instruction]:
    """Yields the instructions in schedule order within each computation."""
    text = compiled.as_text()
    fused_computations = set(re.findall(r"(?:calls|to_apply)=%?([\w.-]+)", text))
    for computation, body in re.findall(r"^(?:ENTRY )?%?([\w.-]+) \(.*?\{\n(.*?)^\}", text, re.M | re.S):
        for fields in re.findall(r"%([\w.-]+) = (.*?) ([a-z][\w-]*)\((.*)", body):
            yield Instruction(computation, computation in fused_computations, *fields)


def _get_dtype_bits(dtype: str) -> int:
    digits = re.search(r"\d+", dtype)
    return int(digits[0]) if digits else 8


def print_launches(compiled: jax.stages.Compiled) -> None:
    """Prints each instruction for which is_launch is true, with the size of its results in bytes."""
    computation = None
    for launch in list_instructions(compiled):
        if not launch.is_launch:
            continue
        if launch.computation != computation:
            computation = launch.computation
            print(f"{computation}:")
        byte_count = sum(_get_dtype_bits(dtype) * element_count for dtype, element_count in launch.results) // 8
        print(f"  {byte_count:13,} B  {launch.opcode:11} {launch.target or launch.name:34} {launch.result_types[:70]}")
    print(f"temporaries: {compiled.memory_analysis().temp_size_in_bytes:,} B\n")
