"""Resolves an op's compute dtype, result dtype, precision and implementation from its arguments."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from ._dtypes import (
    FLOAT_DTYPES,
    check_dtype,
    get_accumulator_dtype,
    get_arithmetic_dtype,
    get_dot_dtype,
    is_complex,
    is_integer,
    is_storage_only,
    promote_dtypes,
)
from ._kernel_choice import KernelChoice, kernel_choice
from ._precision import resolve_precision

Implementation = Literal["cuda", "cpu", "reference"] | None
PrecisionLike = lax.PrecisionLike


@dataclasses.dataclass(frozen=True)
class Numerics:
    dtype: np.dtype  # the dtype in which operands are multiplied; never a storage-only dtype
    precision: lax.Precision
    implementation: Implementation
    batch_invariant: bool
    kernel_choice: KernelChoice

    def cast_operand(self, x: Array) -> Array:
        """Casts `x` to `dtype`, unless a backend can upcast it tile by tile. Its gradient is then rounded only once."""
        is_upcast_by_backend = is_storage_only(x.dtype) or (x.dtype in FLOAT_DTYPES and self.dtype in FLOAT_DTYPES)
        return x if is_upcast_by_backend else x.astype(self.dtype)

    def get_compute_dtype(self, *dtypes: np.dtype) -> np.dtype:
        """The compute dtype for operands of `dtypes`. A cotangent may be wider than `self.dtype`."""
        preserves_precision = self.precision == lax.Precision.HIGHEST
        preserves_range = self.dtype == jnp.float16
        arithmetic_dtypes = [dtype for dtype in dtypes if not is_storage_only(dtype)]
        return promote_dtypes(self.dtype, *arithmetic_dtypes) if preserves_precision or preserves_range else self.dtype

    def with_highest_precision(self) -> "Numerics":
        return dataclasses.replace(self, precision=lax.Precision.HIGHEST)


def raise_batch_invariance_error(op: str) -> None:
    raise ValueError(
        f"{op}: batch_invariant=True needs the CUDA or CPU kernels, and operands of their dtypes. "
        "This call would run on the reference backend, where XLA chooses the accumulation order."
    )


def resolve_implementation(op: str, implementation: Implementation, dtypes: Sequence[np.dtype]) -> Implementation:
    if implementation is not None and implementation not in get_args(get_args(Implementation)[0]):
        raise ValueError(f"{op}: implementation must be None, 'cuda', 'cpu' or 'reference', got {implementation!r}")
    unsupported_dtypes = [dtype for dtype in dtypes if dtype not in FLOAT_DTYPES]
    if unsupported_dtypes and implementation in ("cuda", "cpu"):
        raise TypeError(
            f"{op}: implementation={implementation!r} takes bfloat16, float16, float32 or float64 operands, "
            f"got {unsupported_dtypes[0]}; use 'reference'"
        )
    return "reference" if unsupported_dtypes else implementation


def _validate_result_dtype(op: str, preferred_element_type: DTypeLike, common_dtype: np.dtype) -> np.dtype:
    try:
        result_dtype = jax.dtypes.canonicalize_dtype(preferred_element_type)
    except TypeError:
        raise TypeError(f"{op}: preferred_element_type must be a dtype, got {preferred_element_type!r}") from None
    check_dtype(op, "preferred_element_type", result_dtype)
    if (is_integer(result_dtype) and not is_integer(common_dtype)) or (
        is_complex(common_dtype) and not is_complex(result_dtype)
    ):
        raise TypeError(
            f"{op}: preferred_element_type must be able to represent {common_dtype} results, got {result_dtype}"
        )
    return result_dtype


def _select_compute_dtype(common_dtype: np.dtype, result_dtype: np.dtype) -> np.dtype:
    """`common_dtype` if its accumulator dtype is at least as wide as `result_dtype`, and otherwise their promotion."""
    common_dtype, result_dtype = get_arithmetic_dtype(common_dtype), get_arithmetic_dtype(result_dtype)
    is_wide_enough = (
        common_dtype in FLOAT_DTYPES
        and result_dtype in FLOAT_DTYPES
        and result_dtype.itemsize <= get_accumulator_dtype(common_dtype).itemsize
    )
    return common_dtype if is_wide_enough else promote_dtypes(common_dtype, result_dtype)


def resolve_numerics(
    op: str,
    operands: dict[str, Array],
    precision: PrecisionLike,
    preferred_element_type: DTypeLike | None,
    implementation: Implementation,
    inexact: bool = False,
    batch_invariant: bool = False,
) -> tuple[Numerics, np.dtype]:
    """The numerics and result dtype of an op with these matrix operands. `inexact` promotes integers to floats."""
    for name, x in operands.items():
        check_dtype(op, name, x.dtype)
    dtypes = [x.dtype for x in operands.values()]
    storage_only_dtypes = list(filter(is_storage_only, dtypes))
    promoted_dtype = (
        functools.reduce(get_dot_dtype, dtypes) if storage_only_dtypes else jnp.result_type(*operands.values())
    )
    common_dtype = promoted_dtype
    if inexact and is_integer(common_dtype):
        common_dtype = promote_dtypes(get_arithmetic_dtype(common_dtype), float)
    result_dtype = (
        common_dtype
        if preferred_element_type is None
        else _validate_result_dtype(op, preferred_element_type, common_dtype)
    )

    implementation = resolve_implementation(op, implementation, [*storage_only_dtypes, promoted_dtype, result_dtype])
    if batch_invariant and implementation == "reference":
        raise_batch_invariance_error(op)
    dtype = _select_compute_dtype(common_dtype, result_dtype)
    resolved_precision = resolve_precision(op, precision, dtype)
    return Numerics(dtype, resolved_precision, implementation, batch_invariant, kernel_choice.value), result_dtype
