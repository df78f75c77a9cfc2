"""Operands and errors computed by torch on the device. Unlike XLA, it compiles nothing for a new shape."""

# mypy: disable-error-code="import-not-found"
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from cases import LAYER_OPS, Case
from jax import Array
from problem import BaseProblem
from workloads import make_workload

from jaxgemm._tuning.timing import is_gpu_backend

_ROUTING_WEIGHTS_INDEX = 3  # the index in a layer's operand list


def synchronize(results: Any = None) -> None:
    """Waits for the JAX arrays in `results`, and for every kernel that torch has launched."""
    import torch

    jax.block_until_ready(results)
    if is_gpu_backend():
        torch.cuda.synchronize()


def make_normal_tensor(shape: Sequence[int], dtype: str, scale: float = 1.0) -> Any:
    import torch

    return torch.randn(*shape, device="cuda" if is_gpu_backend() else "cpu", dtype=getattr(torch, dtype)).mul_(scale)


def convert_to_jax(tensor: Any) -> Array:
    synchronize()
    return jnp.from_dlpack(tensor)


def convert_to_torch(array: Any) -> Any:
    import torch

    return array.detach() if isinstance(array, torch.Tensor) else torch.from_dlpack(jax.block_until_ready(array))


def compute_error(results: Sequence[Any], expected_results: Sequence[Any]) -> float:
    """Returns the row maximum of norm(error) / (norm(expected row) + the mean of those norms). NaN propagates."""
    import torch

    def compute_row_norms(tensor: Any) -> Any:
        return torch.linalg.vector_norm(tensor, dim=-1, dtype=torch.float32)

    errors = []
    for index, pair in enumerate(zip(results, expected_results, strict=True)):
        actual, expected = map(convert_to_torch, pair)
        if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
            raise ArithmeticError(
                f"result {index} is {actual.dtype}{list(actual.shape)}, expected {expected.dtype}{list(expected.shape)}"
            )
        norms = compute_row_norms(expected)
        errors.append(float((compute_row_norms(actual - expected) / (norms + norms.mean())).max()))
    return float(np.max(errors))


class TorchProblem(BaseProblem):
    """One copy of a case's inputs, which JAX and torch share."""

    def __init__(self, case: Case, seed: int) -> None:
        super().__init__(case, make_workload(case, np.random.default_rng(seed)))
        first_shape, *other_shapes = self.workload.shapes
        # Weights are scaled so that the results have the variance of the input rows.
        tensors = [make_normal_tensor(first_shape, case.dtype)]
        tensors += [
            make_normal_tensor(shape, case.dtype, shape[1] ** -0.5 if len(shape) == 3 else 1) for shape in other_shapes
        ]
        if case.op in LAYER_OPS:
            tensors[_ROUTING_WEIGHTS_INDEX] = tensors[_ROUTING_WEIGHTS_INDEX].float().softmax(-1)

        def draw_cotangent(shape: Sequence[int]) -> Array:
            return convert_to_jax(make_normal_tensor(shape, case.dtype))

        self.inputs = [self._make_inputs(list(map(convert_to_jax, tensors)), draw_cotangent)]
