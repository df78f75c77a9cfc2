"""Argument validation and conversion shared by the public ops.

Arguments that jit would reject are checked before it, since its errors name neither the op nor the argument.
"""

import reprlib
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._dtypes import FLOAT_DTYPES, check_dtype, get_accumulator_dtype, is_complex, is_integer
from .._gate import Gate
from .._numerics import Numerics

# These tuples are module constants, since building them would add microseconds to every eager call.
_OPERAND_TYPES = (Array, int, float, complex, list, tuple, jax.ShapeDtypeStruct)
_FLAG_TYPES = (int, np.bool_, np.integer, type(None))


def unwrap_array(x: Any) -> Any:
    """The value inside a wrapper with `__jax_array__`, such as Flax's `Param`. It need not be an array."""
    is_wrapper = not isinstance(x, _OPERAND_TYPES) and hasattr(x, "__jax_array__")
    return unwrap_array(x.__jax_array__()) if is_wrapper else x


def validate_operand(op: str, name: str, x: Any) -> Any:
    """Unwraps `x`, and raises unless it is a valid argument of both jit and `jnp.asarray`."""
    x = unwrap_array(x)
    if isinstance(x, _OPERAND_TYPES):
        return x
    if isinstance(x, np.ndarray | np.generic) and x.dtype.kind not in "OSUMm":
        return x
    raise TypeError(f"{op}: {name} must be an array, got {reprlib.repr(x)}")


def validate_optional_operand(op: str, name: str, x: Any) -> Any:
    return None if x is None else validate_operand(op, name, x)


def validate_flag(op: str, name: str, value: Any) -> bool:
    if not isinstance(value, _FLAG_TYPES):
        raise TypeError(f"{op}: {name} must be True or False, and not traced, got {reprlib.repr(value)}")
    return bool(value)


def validate_count(op: str, name: str, value: Any) -> Any:
    if not isinstance(value, int | np.integer) and not jax.export.is_symbolic_dim(value):
        raise TypeError(f"{op}: {name} must be a Python integer, and not traced, got {reprlib.repr(value)}")
    return value


def validate_static_argument(op: str, name: str, value: Any) -> Any:
    """Makes a static argument hashable. Its value is validated later, under jit."""
    if value is None:
        return None
    if isinstance(value, list):
        value = tuple(value)
    if not isinstance(value, Hashable) or isinstance(value, Array):
        raise TypeError(f"{op}: {name} must be a hashable constant, got {reprlib.repr(value)}")
    return value


def validate_gate(op: str, gate: Any) -> Gate:
    if not isinstance(gate, Gate):
        raise TypeError(f"{op}: gate must be a jaxgemm.Gate, got {gate!r}")
    return gate


def require_separate_inputs_supported(op: str, gate: Gate, actual: str) -> None:
    """Raises unless `gate` accepts separate gate and up arrays. `actual` describes the arguments that were passed."""
    if gate.interleaved:
        raise ValueError(f"{op}: an interleaved gate takes one input with both gate and up values, got {actual}")
    if not gate.gated:
        raise ValueError(f"{op}: a Gate with gated=False takes one input, got {actual}")


def get_static_shape(x: Any) -> tuple[Any, ...]:
    """The shape of `jnp.asarray(x)`, without creating the array."""
    return x.shape if hasattr(x, "shape") else jax.eval_shape(jnp.asarray, x).shape


def require_rank(op: str, name: str, x: Array, axes: str, context: str = "") -> None:
    """Raises unless `x` has the rank of `axes`, the expected shape as text, such as "[M, K]"."""
    if x.ndim != axes.count(",") + 1:
        raise ValueError(f"{op}: {name} must have shape {axes}, got {x.shape}{context}")


def require_shape(op: str, name: str, x: Array, expected_shape: tuple[Any, ...], reason: str) -> None:
    if x.shape != expected_shape:
        raise ValueError(f"{op}: {name} must have shape {expected_shape} {reason}, got {x.shape}")


def require_accumulator_compatible(op: str, name: str, dtype: np.dtype, accumulator_dtype: np.dtype) -> None:
    check_dtype(op, name, dtype)
    drops_imaginary_part = is_complex(dtype) and not is_complex(accumulator_dtype)
    drops_fraction = is_integer(accumulator_dtype) and not is_integer(dtype)
    if drops_imaginary_part or drops_fraction:
        raise TypeError(
            f"{op}: {name} must have a dtype that {accumulator_dtype} accumulators can represent, got {dtype}"
        )


def cast_epilogue_operand(op: str, name: str, x: Array, numerics: Numerics) -> Array:
    """Casts a bias or routing weight. It is applied to the accumulators, so it does not affect the result dtype."""
    require_accumulator_compatible(op, name, x.dtype, numerics.dtype)
    is_upcast_by_backend = x.dtype in FLOAT_DTYPES and numerics.dtype in FLOAT_DTYPES
    return x if is_upcast_by_backend else x.astype(get_accumulator_dtype(numerics.dtype))
