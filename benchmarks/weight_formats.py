"""The quantised weight formats that are timed."""

from typing import Any, NamedTuple

import jax
from jax import Array

import jaxgemm


class WeightFormat(NamedTuple):
    description: str
    values_dtype: str
    block_k: int | None  # None makes the whole K axis one block
    block_n: int = 1

    def quantize_weight(self, weight: Array, is_transposed: bool) -> jaxgemm.Quantized:
        """`weight` is [..., K, N], or [..., N, K] if `is_transposed`."""
        block_shape = self.block_k or weight.shape[-1 if is_transposed else -2], self.block_n
        return jaxgemm.quantize(weight, self.values_dtype, block_shape[::-1] if is_transposed else block_shape)


# The first four keys are the values of the `weights` column in benchmarks/timings.
WEIGHT_FORMATS = {
    "int8": WeightFormat("int8, a scale for each column", "int8", None),
    "fp8": WeightFormat("fp8, blocks of 128 x 128", "float8_e4m3fn", 128, 128),
    "int4": WeightFormat("int4, blocks of 128", "int4", 128),
    "mxfp4": WeightFormat("MXFP4", "float4_e2m1fn", 32),
    "int8-128": WeightFormat("int8, blocks of 128", "int8", 128),
    "int4-32": WeightFormat("int4, blocks of 32", "int4", 32),
    "uint4-128": WeightFormat("uint4 with zero points, blocks of 128", "uint4", 128),
}


def count_packed_bytes(weights: Any) -> int:
    """Returns the size of the pytree `weights`, with its scales and zero points, and 4-bit values packed in pairs."""
    return sum(leaf.size * jax.dtypes.itemsize_bits(leaf.dtype) for leaf in jax.tree.leaves(weights)) // 8
