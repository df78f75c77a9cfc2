"""A pre-packed right-hand operand, for reuse in many GEMMs."""

import dataclasses
from functools import partial

import jax
from jax import Array
from jax.typing import ArrayLike

from .._ops.arguments import require_rank
from ._scaling import convert_coefficient, upcast_operands


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packed:
    """The packed matrix that `pack` returns. `gemm` accepts it as its argument b."""

    transposed: Array  # [N, K]: tensor cores read both operands along K


@partial(jax.jit, static_argnames="trans")
def pack(b: ArrayLike, *, alpha: ArrayLike = 1, trans: bool = False) -> Packed:
    """Stores `alpha * op(b)`, rounded to b's dtype, in the kernels' preferred layout.

    Args:
        b: [K, N], or [N, K] with `trans`.
        alpha: a scalar.
        trans: whether b is stored transposed.
    """
    (upcast_b,), dtype = upcast_operands("pack", b=b)
    require_rank("pack", "b", upcast_b, "[N, K]" if trans else "[K, N]")
    scaled = (convert_coefficient("pack", "alpha", alpha, upcast_b) * upcast_b).astype(dtype)
    return Packed(scaled if trans else scaled.T)
