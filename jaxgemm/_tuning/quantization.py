"""The quantisation parameters of the weights in a tuned call."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from .._quantization.formats import QUANTIZED_DTYPES
from .._quantization.quantize import quantize
from .._quantization.quantized import Quantized

VALUE_DTYPES = tuple(dtype.name for dtype in QUANTIZED_DTYPES)
SCALE_DTYPES = ("bfloat16", "float16", "float32", "float8_e4m3fn", "float8_e8m0fnu")
ZERO_POINT_DTYPES = ("int4", "uint4", "int8", "uint8", "int32", "bfloat16", "float16", "float32")


class Quantization(NamedTuple):
    """A weight format. It must match the tuned program's, since its dtypes and shapes are part of a GEMM signature."""

    values_dtype: str
    block_shape: tuple[int, ...]
    scales_dtype: str | None  # None keeps the dtype that `quantize` returns
    zero_points_dtype: str | None  # None keeps the zero points that `quantize` returns

    def quantize_weight(self, weight: Array) -> Quantized:
        quantized = quantize(weight, self.values_dtype, self.block_shape)
        scales, zero_points = quantized.scales, quantized.zero_points
        if self.scales_dtype is not None:
            # No scale may underflow to zero. Its sign is arbitrary, since the weights are random.
            min_scale = float(jnp.finfo(self.scales_dtype).smallest_subnormal)
            scales = jnp.maximum(abs(scales.astype(jnp.float32)), min_scale).astype(self.scales_dtype)
        if self.zero_points_dtype is not None:
            zero_points = jnp.zeros(scales.shape) if zero_points is None else zero_points
            zero_points = zero_points.astype(self.zero_points_dtype)
        return dataclasses.replace(quantized, scales=scales, zero_points=zero_points)
