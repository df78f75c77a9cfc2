"""Applies the coefficients alpha and beta in the accumulator's dtype, so that a result is rounded once."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._dtypes import get_accumulator_dtype
from .._numerics import resolve_numerics
from .._ops.arguments import require_accumulator_compatible, require_shape, validate_operand, validate_optional_operand
from ._meshes import reshard_like


def upcast_operands(op: str, inexact: bool = False, **operands: Any) -> tuple[list[Array], np.dtype]:
    """Returns the operands in the accumulator's dtype, and the result's dtype. `inexact` casts integers to float."""
    arrays = {name: jnp.asarray(validate_operand(op, name, x)) for name, x in operands.items()}
    _, dtype = resolve_numerics(op, arrays, "default", None, None, inexact)
    return [x.astype(get_accumulator_dtype(dtype)) for x in arrays.values()], dtype


def _convert_to_accumulator_dtype(op: str, name: str, x: Any, accumulators: Array) -> Array:
    x = jnp.asarray(validate_operand(op, name, x))
    require_accumulator_compatible(op, name, x.dtype, accumulators.dtype)
    return x.astype(accumulators.dtype)


def convert_coefficient(op: str, name: str, value: Any, accumulators: Array) -> Array:
    """Checks that `value` is a scalar, and converts it to the dtype of `accumulators`."""
    value = _convert_to_accumulator_dtype(op, name, value, accumulators)
    require_shape(op, name, value, (), "as a scalar")
    return value


def _drop_if_identity(value: Any, identity: int) -> Any:
    return None if isinstance(value, int | float | np.number) and value == identity else value


class Scaling(NamedTuple):
    """`alpha * accumulators + beta * c`. A constant alpha = 1 or beta = 0 is None; other values are traced."""

    alpha: Any
    beta: Any
    c: Any

    @classmethod
    def create(cls, op: str, alpha: Any, beta: Any, c: Any, c_name: str = "c") -> "Scaling":
        alpha = validate_operand(op, "alpha", alpha)
        beta = validate_operand(op, "beta", beta)
        c = validate_optional_operand(op, c_name, c)
        return cls(_drop_if_identity(alpha, 1), None if c is None else _drop_if_identity(beta, 0), c)

    @property
    def is_applied(self) -> bool:
        return self.alpha is not None or self.beta is not None

    def apply(self, op: str, accumulators: Array, c_name: str = "c") -> Array:
        if self.alpha is not None:
            accumulators = convert_coefficient(op, "alpha", self.alpha, accumulators) * accumulators
        if self.c is not None:
            require_shape(op, c_name, jnp.asarray(self.c), accumulators.shape, "like the result")
        if self.beta is None:
            return accumulators
        beta = convert_coefficient(op, "beta", self.beta, accumulators)
        c = reshard_like(_convert_to_accumulator_dtype(op, c_name, self.c, accumulators), accumulators)
        # At beta = 0, only the non-finite elements of c are zeroed, since beta's gradient depends on the finite ones.
        return accumulators + beta * jnp.where((beta != 0) | jnp.isfinite(c), c, 0)
