"""The inputs of a case, their expected results, and the transformation that wraps a candidate."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from cases import GROUPED_OPS, Case
from jax import Array
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from non_jax_peers import make_numpy_loop_call
from workloads import Workload, make_workload

from jaxgemm._tuning.timing import ROTATION_BYTES, is_gpu_backend
from jaxgemm._tuning.values import TOLERANCES, compute_relative_error, draw_normal, require_within_tolerance

_MIN_CPU_ROTATION_BYTES = 128 << 20
_VMAP_SIZE = 2


def get_rotation_bytes() -> int:
    """Returns the bytes that calls must read before an input is reused, so that it is no longer cached."""
    if is_gpu_backend():
        return ROTATION_BYTES
    size_paths = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")  # only on Linux
    cache_sizes = [int(path.read_text().strip().removesuffix("K")) << 10 for path in size_paths]
    return max([_MIN_CPU_ROTATION_BYTES, *(4 * size for size in cache_sizes)])


def _is_float(x: Array) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


class BaseProblem:
    """A call takes the float operands, then the routing if any, then the cotangent of a backward case."""

    inputs: list[list[Any]]  # one argument list for each copy of the inputs

    def __init__(self, case: Case, workload: Workload) -> None:
        self.case, self.workload = case, workload
        self._mesh = jax.make_mesh((jax.device_count(),), ("devices",), (AxisType.Auto,))
        self._batch_size = _VMAP_SIZE if case.mode == "vmap" else 1
        self.flops = self._batch_size * workload.flops * (3 if case.backward else 1)

    def _make_inputs(
        self, float_operands: Sequence[Array], draw_cotangent: Callable[[tuple[int, ...]], Array]
    ) -> list[Array]:
        """Returns the arguments of one call. `draw_cotangent` takes the result's shape."""
        inputs = [*float_operands, *map(jnp.asarray, self.workload.routing)]
        if self.case.backward:
            inputs.append(draw_cotangent(jax.eval_shape(self.workload.jaxgemm_function, *inputs).shape))
        return inputs

    def _run_with_gradients(self, function: Callable[..., Array], *inputs: Array) -> list[Array]:
        if not self.case.backward:
            return [function(*inputs)]
        float_operand_count = len(self.workload.shapes)
        result, vjp_function = jax.vjp(
            lambda *operands: function(*operands, *inputs[float_operand_count:-1]), *inputs[:float_operand_count]
        )
        return [result, *vjp_function(inputs[-1])]

    def replicate(self, x: Array) -> Array:
        """Replicates `x` for each batch element of a vmap, or each device of a shard_map."""
        if self.case.mode == "shard_map":
            sharding = NamedSharding(self._mesh, PartitionSpec("devices"))
            return jax.device_put(jnp.concatenate([x] * self._mesh.size), sharding)
        return jnp.stack([x] * _VMAP_SIZE) if self.case.mode == "vmap" else x

    def split_batch(self, inputs: Sequence[Array]) -> list[Sequence[Array]]:
        """Returns the inputs of each batch element or device: the inverse of `replicate`."""
        if self.case.mode == "shard_map":
            return [[x.addressable_shards[index].data for x in inputs] for index in range(self._mesh.size)]
        if self.case.mode == "vmap":
            return [[x[index] for x in inputs] for index in range(_VMAP_SIZE)]
        return [inputs]

    def transform_function(self, function: Callable[..., Array]) -> Callable[..., list[Array]]:
        """Wraps `function` in the case's gradient, and its vmap or shard_map, but not in jit."""
        call = partial(self._run_with_gradients, function)
        if self.case.mode == "shard_map":
            spec = PartitionSpec("devices")
            return jax.shard_map(call, mesh=self._mesh, in_specs=spec, out_specs=spec)
        return jax.vmap(call) if self.case.mode == "vmap" else call


class Problem(BaseProblem):
    """A case with enough input copies to exceed the caches, and with expected results that are computed in f32."""

    def __init__(self, case: Case, seed: int) -> None:
        rng = np.random.default_rng(seed)
        super().__init__(case, make_workload(case, rng))
        first_shape, *other_shapes = self.workload.shapes
        float_operands = [draw_normal(rng, first_shape, case.dtype)]
        for shape in other_shapes:
            dtype = case.weights_dtype if case.weights_dtype and len(shape) == 3 else case.dtype
            # Weights are scaled to keep the gate's inputs near unit variance.
            float_operands.append(draw_normal(rng, shape, dtype, shape[-2:][0] ** -0.5))
        inputs = self._make_inputs(float_operands, partial(draw_normal, rng, dtype=case.dtype))
        expected = self._compute_expected(inputs)

        batch_size = self._batch_size
        unread_bytes = self.workload.unread_weight_count * jnp.dtype(case.weights_dtype or case.dtype).itemsize
        self.total_bytes = batch_size * (sum(x.nbytes for x in inputs + expected) - unread_bytes)
        inputs, self._expected = list(map(self.replicate, inputs)), list(map(self.replicate, expected))
        self.read_bytes = self.total_bytes - batch_size * sum(x.nbytes for x in expected)
        copy_count = 1 if case.tiny else math.ceil(get_rotation_bytes() / self.read_bytes)
        self.inputs = jax.block_until_ready([inputs, *(list(map(jnp.copy, inputs)) for _ in range(copy_count - 1))])

    def _compute_expected(self, inputs: Sequence[Array]) -> list[Array]:
        if self.case.op in GROUPED_OPS and not is_gpu_backend():
            return self._compute_expected_in_numpy(inputs)

        def compute_in_f32(*inputs: Array) -> list[Array]:
            upcast_inputs = [x.astype(jnp.float32) if _is_float(x) else x for x in inputs]
            return [
                x.astype(self.case.dtype) for x in self._run_with_gradients(self.workload.jnp_function, *upcast_inputs)
            ]

        # The reference runs once, so only its compile time matters.
        options = {"xla_gpu_autotune_level": 0} if is_gpu_backend() else {"xla_backend_optimization_level": 1}
        with jax.default_matmul_precision("highest"):
            return jax.jit(compute_in_f32, compiler_options=options)(*inputs)

    def _compute_expected_in_numpy(self, inputs: Sequence[Array]) -> list[Array]:
        """On a CPU, NumPy computes a grouped GEMM in far less time than the jnp reference takes to compile."""
        dtype = jnp.dtype(self.case.dtype)
        upcast_inputs = [np.asarray(x, np.float32 if _is_float(x) else x.dtype) for x in inputs]
        return [jax.device_put(x.astype(dtype, copy=False)) for x in make_numpy_loop_call(self.case, *upcast_inputs)()]

    def check_results(self, results: Sequence[Any]) -> None:
        for index, (actual, expected) in enumerate(zip(results, self._expected, strict=True)):
            if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
                raise ArithmeticError(f"result {index} is {jax.typeof(actual)}, expected {jax.typeof(expected)}")
            error = float(compute_relative_error(actual, expected))
            require_within_tolerance(f"result {index}", error, TOLERANCES[self.case.dtype])
