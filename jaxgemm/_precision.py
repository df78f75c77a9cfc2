"""Maps any form of the `precision` argument to a `lax.Precision` that is at least as accurate."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ._dtypes import is_integer

_Preset = lax.DotAlgorithmPreset

# The algorithms that round their operands once, to at most TF32's precision, and the dtype that each rounds to.
_ROUNDING_ALGORITHMS = {
    _Preset.BF16_BF16_BF16: "bfloat16",
    _Preset.BF16_BF16_F32: "bfloat16",
    _Preset.F16_F16_F16: "float16",
    _Preset.F16_F16_F32: "float16",
    _Preset.TF32_TF32_F32: "tensorfloat32",
}


def resolve_precision(op: str, precision: Any, dtype: np.dtype) -> lax.Precision:
    """The precision level for operands that are multiplied in `dtype`."""
    setting_name = "precision"
    if precision is None:
        setting_name = "jax.default_matmul_precision"
        precision = jax.config.jax_default_matmul_precision
    if isinstance(precision, str):
        precision = _Preset.__members__.get(precision, precision)

    if precision is None or precision is _Preset.DEFAULT:
        return lax.Precision.DEFAULT
    if isinstance(precision, _Preset | lax.DotAlgorithm):
        return _get_algorithm_precision(op, setting_name, precision, dtype)
    operand_precisions = precision if isinstance(precision, tuple) and len(precision) == 2 else (precision,)
    try:
        return max(map(lax.Precision, operand_precisions), key=lambda operand_precision: operand_precision.value)
    except (ValueError, TypeError):
        raise ValueError(
            f"{op}: {setting_name} must be a lax.Precision, a pair of them, a dot algorithm or the name of one, "
            f"got {precision!r}"
        ) from None


def _get_algorithm_precision(op: str, setting_name: str, algorithm: Any, dtype: np.dtype) -> lax.Precision:
    accumulates_in_f64 = algorithm.accumulation_type is not None and np.dtype(algorithm.accumulation_type) == np.float64
    if accumulates_in_f64 and not is_integer(dtype) and jnp.finfo(dtype).bits < 64:
        raise ValueError(
            f"{op}: {setting_name} is {algorithm}, which accumulates in float64, but {dtype} operands use float32. "
            "Pass float64 operands, or another precision."
        )
    rounding_dtype_name = _ROUNDING_ALGORITHMS.get(algorithm)
    if rounding_dtype_name == dtype.name:
        return lax.Precision.DEFAULT
    # With 16-bit operands, only HIGHEST preserves the extra precision of a wider cotangent.
    return lax.Precision.HIGH if rounding_dtype_name and dtype.itemsize > 2 else lax.Precision.HIGHEST
