"""The variants of a gated activation."""

import dataclasses
import enum
from typing import Literal, get_args

# The names are in the order of the `Activation` enum in ffi/problem/.
Activation = Literal["silu", "gelu", "gelu_tanh", "relu", "relu2"]
ACTIVATIONS = get_args(Activation)


@dataclasses.dataclass(frozen=True)
class Gate:
    """How `swiglu` and `moe_mlp` combine a gate value g and an up value u.

    The result is `act(min(g, limit)) * (clip(u, -limit, limit) + up_offset)`. Exactly at the limit, the clamp's
    derivative is 1. gpt-oss is `Gate(alpha=1.702, limit=7.0, up_offset=1.0, interleaved=True)`.

    Attributes:
        activation: `"silu"`, which is `g * sigmoid(alpha * g)`, `"gelu"`, `"gelu_tanh"`, `"relu"`, or its square
            `"relu2"`.
        alpha: the slope of the sigmoid, for `"silu"` only.
        limit: a positive bound, or None.
        up_offset: added to u after it is clipped.
        interleaved: g is in the even columns and u in the odd ones, not in the first and second half.
        limit_after_activation: the first factor is `min(act(g), limit)` instead. u is still clipped.
        gated: if False there is no u, and the result is the first factor alone, with the shape of the input.
    """

    activation: Activation = "silu"
    alpha: float = 1.0
    limit: float | None = None
    up_offset: float = 0.0
    interleaved: bool = False
    limit_after_activation: bool = False
    gated: bool = True

    def __post_init__(self) -> None:
        if self.activation not in ACTIVATIONS:
            raise ValueError(f"Gate: activation must be one of {ACTIVATIONS}, got {self.activation!r}")
        if self.alpha != 1 and self.activation != "silu":
            raise ValueError(f"Gate: alpha applies to 'silu' only, got alpha={self.alpha} with {self.activation!r}")
        if self.limit is not None and not self.limit > 0:
            raise ValueError(f"Gate: limit must be positive or None, got {self.limit}")
        if not self.gated and (self.interleaved or self.up_offset != 0):
            raise ValueError(
                "Gate: with gated=False there are no up values to interleave or offset, "
                f"got interleaved={self.interleaved} and up_offset={self.up_offset}"
            )
        # Python floats are weakly typed, so they never promote the operands.
        for name in ("alpha", "limit", "up_offset"):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, float(value))


class GateLayout(enum.IntEnum):
    """The memory layout of the gate and up values. The enum values match `GateLayout` in ffi/problem/."""

    NONE = 0  # there are no up values
    HALVES = 1  # in one array: all gate values, then all up values
    INTERLEAVED = 2  # in one array, in pairs
    SEPARATE = 3  # in two arrays

    @classmethod
    def from_gate(cls, gate: Gate, array_count: int = 1) -> "GateLayout":
        if array_count == 2:
            return cls.SEPARATE
        if not gate.gated:
            return cls.NONE
        return cls.INTERLEAVED if gate.interleaved else cls.HALVES

    @property
    def is_packed(self) -> bool:
        return self in (GateLayout.HALVES, GateLayout.INTERLEAVED)

    @property
    def array_count(self) -> int:
        return 2 if self == GateLayout.SEPARATE else 1

    def get_output_width(self, input_width: int) -> int:
        return input_width // 2 if self.is_packed else input_width
