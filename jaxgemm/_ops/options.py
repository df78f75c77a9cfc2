"""The static arguments that every GEMM op takes."""

from typing import Any, NamedTuple

import numpy as np
from jax import Array
from jax.typing import DTypeLike

from .._numerics import Implementation, Numerics, PrecisionLike, resolve_numerics
from .arguments import validate_static_argument


class GemmOptions(NamedTuple):
    precision: PrecisionLike
    preferred_element_type: DTypeLike | None
    implementation: Implementation

    @classmethod
    def from_arguments(cls, op: str, precision: Any, preferred_element_type: Any, implementation: Any) -> "GemmOptions":
        return cls(
            validate_static_argument(op, "precision", precision),
            validate_static_argument(op, "preferred_element_type", preferred_element_type),
            validate_static_argument(op, "implementation", implementation),
        )

    def resolve_numerics(
        self, op: str, operands: dict[str, Array], inexact: bool = False, batch_invariant: bool = False
    ) -> tuple[Numerics, np.dtype]:
        return resolve_numerics(op, operands, *self, inexact, batch_invariant)
