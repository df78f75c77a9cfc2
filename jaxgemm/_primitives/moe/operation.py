"""The MoE layer as a fused operation: its subscripts, its saved residuals, and the passes that each shard runs.

Its subscripts are d (model width), f (hidden width), h (gate and up columns, 2f), j (top_k), q (gate or up), p (the
expert shard that saved a row) and c (the rows of the all-to-all buffers).
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from ..._backends.protocol import Backend, Experts
from ..._dtypes import get_accumulator_dtype
from ..._gate import Gate, GateLayout
from ..._numerics import Numerics
from ..._quantization.blocks import has_scale_gradient
from ..._transforms.autodiff import GradientMask
from ..._transforms.fused import Mask
from ..._transforms.fused_backward import FusedWithBackward
from ..._transforms.limits import require_index_range
from ..._transforms.operation import make_batch_subscripts
from ..._transforms.sharding.rule import BlockSubscript
from ..._transforms.sharding.shard import Shard
from ..activation import get_paired_axis
from ..routing import flatten_tokens
from ..weight_shards import ShardBlocks, StoredWeights, get_zero_point_subscripts, prepare_weights
from .expert_parallel import ExpertParallelMoe
from .expert_placement import ExpertPlacement
from .local import ExpertGradients, LocalMoe, MoeGradients, Tokens

PRE_ACTIVATION = "jaxgemm_pre_activation"

# A shard needs the whole model width d to apply the activation, all top_k entries j to combine a token, every layer l,
# and both the gate and the up value q of a column.
_REPLICATED_SUBSCRIPTS = "djlq"

# The subscripts of the pre-activation's columns.
_SAVED_COLUMN_SUBSCRIPTS = {
    GateLayout.NONE: "f",
    GateLayout.HALVES: "h",
    GateLayout.INTERLEAVED: "h",
    GateLayout.SEPARATE: "qf",
}


class Projection(NamedTuple):
    matrices: Any
    bias: Any = None
    scales: Any = None
    zero_points: Any = None


class MoeOperands(NamedTuple):
    """A pytree with one leaf for each operand: its array, subscripts or gradient. An absent operand is None."""

    x: Any
    ids: Any
    weights: Any
    projections: tuple[Projection, ...]  # the one or two up-projections, then the down-projection
    layer: Any = None


class WeightLayout(NamedTuple):
    """The memory layout of a projection's matrices."""

    transposed: bool
    block_shape: tuple[int, ...] | None  # None unless the matrices are quantised


@dataclasses.dataclass(frozen=True, kw_only=True)
class Moe(FusedWithBackward):
    treedef: Any = dataclasses.field(repr=False)  # the treedef of its `MoeOperands`
    weight_layouts: tuple[WeightLayout, ...]  # one for each projection
    gate: Gate
    gate_layout: GateLayout
    numerics: Numerics
    experts: ExpertPlacement
    saves_pre_activation: bool = False  # if True, the second output is the pre-activation

    @classmethod
    def create(
        cls,
        operands: MoeOperands,
        weight_layouts: tuple[WeightLayout, ...],
        gate: Gate,
        numerics: Numerics,
        expert_axes: tuple[str, ...],
    ) -> "Moe":
        """The operation for `operands`. `expert_axes` are the manual mesh axes that shard both tokens and experts."""
        layout = GateLayout.from_gate(gate, len(weight_layouts) - 1)
        subscripts, block_subscripts = _make_subscripts(operands, weight_layouts, layout)
        inputs, treedef = jax.tree.flatten(subscripts)
        experts = ExpertPlacement.from_shardings(
            subscripts.x[:-1], operands.x, operands.ids, operands.projections[0][0], expert_axes
        )
        return cls(
            name="moe_mlp",
            inputs=tuple(inputs),
            outputs=(subscripts.x,),
            dtypes=(numerics.dtype,),
            implementation=numerics.implementation,
            paired_axis=get_paired_axis(layout),
            replicated_subscripts=_REPLICATED_SUBSCRIPTS,
            gate_layout=layout,
            known_lengths=(("q", 2), *experts.known_lengths),
            placement=experts.placement,
            block_subscripts=block_subscripts,
            treedef=treedef,
            weight_layouts=weight_layouts,
            gate=gate,
            numerics=numerics,
            experts=experts,
        )

    def unflatten_operands(self, items: Sequence[Any]) -> MoeOperands:
        """Builds `MoeOperands` from one item for each input."""
        return self.treedef.unflatten(items)

    def with_residuals(self) -> Self:
        if self.experts.saved_row_subscripts is None:
            return self
        outputs = (self.outputs[0], self.experts.saved_row_subscripts + _SAVED_COLUMN_SUBSCRIPTS[self.gate_layout])
        return dataclasses.replace(self, outputs=outputs, dtypes=(self.numerics.dtype,) * 2, saves_pre_activation=True)

    def forward(self, *operands: Array) -> tuple[Array, Sequence[Array]]:
        result, saved = super().forward(*operands)
        return result, [checkpoint_name(x, PRE_ACTIVATION) for x in saved]

    def get_layer_index(self, operands: Sequence[Array]) -> Array | None:
        return self.unflatten_operands(operands).layer

    def get_differentiable_mask(self, operands: Sequence[Array]) -> Mask:
        mask = self.unflatten_operands([True] * len(operands))
        projections = tuple(
            projection_mask
            if arrays.scales is None
            else Projection(
                False,
                projection_mask.bias,
                has_scale_gradient(arrays.scales.dtype),
                None if arrays.zero_points is None else False,
            )
            for projection_mask, arrays in zip(
                mask.projections, self.unflatten_operands(operands).projections, strict=True
            )
        )
        return tuple(jax.tree.leaves(mask._replace(projections=projections)))

    def check_limits(self, lengths: dict[str, int]) -> None:
        require_index_range(self.name, "the number of expert_ids", self._count_assignments(lengths))
        require_index_range(self.name, "the number of experts", lengths["g"] * lengths.get("l", 1))
        require_index_range(self.name, "the length D", lengths["d"])
        require_index_range(self.name, "the length 2F", 2 * lengths["f"])

    @property
    def is_batch_invariant(self) -> bool:
        return self.numerics.batch_invariant

    def exchanges_own_halves(self, lengths: dict[str, int]) -> bool:
        assignment_count = self._count_assignments(lengths)
        weight_row_count = lengths["g"] * lengths["d"]
        is_symbolic = any(map(jax.export.is_symbolic_dim, (assignment_count, weight_row_count)))
        # Exchanging the weights would also exchange the saved pre-activation, the scales and all other layers.
        can_exchange_weights = not (
            self.saves_pre_activation or self.block_subscripts or "l" in lengths or self.experts.exchange_axes
        )
        return (
            not can_exchange_weights or is_symbolic or self.is_batch_invariant or assignment_count <= weight_row_count
        )

    def get_row_masks(self) -> tuple[Mask, Mask]:
        if self.experts.exchange_axes:
            return super().get_row_masks()  # the all-to-all capacity depends on the token count
        token_input_count = 3  # the first inputs are x, ids and weights
        return tuple(index < token_input_count for index in range(len(self.inputs))), (True,) * len(self.outputs)

    def compute(self, backend: Backend, shard: Shard, *operands: Array) -> Sequence[Array]:
        inputs = self.unflatten_operands(operands)
        local_moe, tokens = self._prepare_shard(backend, shard, inputs)
        y, pre_activation = local_moe.forward(*tokens, self.saves_pre_activation)
        y = y.astype(self.numerics.dtype).reshape(inputs.x.shape)
        if pre_activation is None:
            return [y]
        # A shard has one entry along p, and its local buffer rows along c.
        lengths = self.get_lengths(operands) | {"p": 1, "c": pre_activation.shape[0]}
        return [y, pre_activation.reshape([lengths[subscript] for subscript in self.outputs[1]])]

    def compute_gradients(
        self, backend: Backend, shard: Shard, needs_gradient: GradientMask, *arguments: Array
    ) -> Sequence[Array | None]:
        inputs = self.unflatten_operands(arguments[: len(needs_gradient)])
        *saved, dy = arguments[len(needs_gradient) :]
        local_moe, tokens = self._prepare_shard(backend, shard, inputs)
        needed_operands = self.unflatten_operands(needs_gradient)
        projection_needs = tuple(
            ExpertGradients(needed.matrices or needed.scales, needed.bias) for needed in needed_operands.projections
        )
        local_gradients = local_moe.backward(
            tokens,
            self._get_saved_pre_activation(shard, saved),
            flatten_tokens(dy),
            MoeGradients(needed_operands.x, needed_operands.weights, projection_needs),
        )

        def assemble_projection(arrays: Projection, subscripts: Projection, gradients: ExpertGradients) -> Projection:
            if arrays.scales is None or gradients.matrices is None:
                return Projection(gradients.matrices, gradients.bias)
            shard_blocks = ShardBlocks.from_shard(self._get_block_subscripts(subscripts), shard, arrays.matrices.shape)
            return Projection(None, gradients.bias, shard_blocks.merge_blocks(gradients.matrices))

        gradients = MoeOperands(
            x=None if local_gradients.x is None else local_gradients.x.reshape(inputs.x.shape),
            ids=None,
            weights=None if local_gradients.weights is None else local_gradients.weights.reshape(inputs.weights.shape),
            projections=tuple(
                map(
                    assemble_projection,
                    inputs.projections,
                    self.unflatten_operands(self.inputs).projections,
                    local_gradients.projections,
                )
            ),
        )
        gradient_iterator = iter(jax.tree.leaves(gradients))  # the requested gradients, in operand order
        return [
            next(gradient_iterator).astype(x.dtype) if is_needed else None
            for x, is_needed in zip(arguments, needs_gradient, strict=False)
        ]

    def _get_block_subscripts(self, subscripts: Projection) -> tuple[BlockSubscript, ...]:
        return tuple(block for block in self.block_subscripts if block.subscript in (subscripts.scales or ""))

    def _count_assignments(self, lengths: dict[str, int]) -> int:
        return math.prod(lengths[subscript] for subscript in self.unflatten_operands(self.inputs).ids)

    def _get_saved_pre_activation(self, shard: Shard, saved: Sequence[Array]) -> Array | None:
        """The saved pre-activation as a matrix, or None if it must be recomputed."""
        # Without a fixed placement, the saved array is all-reduced over the expert shards. XLA drops it if unused.
        is_all_reduced = shard.get_shard_count("g") > 1 and not self.experts.placement
        if not saved or is_all_reduced:
            return None
        (pre_activation,) = saved
        row_rank = pre_activation.ndim - len(_SAVED_COLUMN_SUBSCRIPTS[self.gate_layout])
        return pre_activation.reshape(
            math.prod(pre_activation.shape[:row_rank]), math.prod(pre_activation.shape[row_rank:])
        )

    def _prepare_shard(
        self, backend: Backend, shard: Shard, inputs: MoeOperands
    ) -> tuple[LocalMoe | ExpertParallelMoe, Tokens]:
        def prepare_experts(arrays: Projection, subscripts: Projection, weight_layout: WeightLayout) -> Experts:
            stored_weights = StoredWeights(*arrays, inputs.layer)
            matrices, bias, layer = prepare_weights(
                stored_weights, self._get_block_subscripts(subscripts), shard, self.numerics
            )
            return Experts(matrices, bias, weight_layout.transposed, layer)

        *up, down = map(
            prepare_experts,
            inputs.projections,
            self.unflatten_operands(self.inputs).projections,
            self.weight_layouts,
        )
        if down.bias is not None:
            down = down._replace(bias=shard.keep_on_first_shard(down.bias, "f"))
        local_moe = LocalMoe(backend, shard, self.gate, self.numerics, tuple(up), down)
        weights = flatten_tokens(inputs.weights).astype(get_accumulator_dtype(self.numerics.dtype))
        tokens = Tokens(flatten_tokens(inputs.x), flatten_tokens(inputs.ids), weights)

        if self.experts.exchange_axes:
            expert_axes = self.experts.manual_axes + shard.axes.get("g", ())
            return ExpertParallelMoe(local_moe, expert_axes, self.experts.exchange_axes), tokens
        if shard.get_shard_count("g") > 1:
            tokens = tokens._replace(
                ids=jnp.where(tokens.ids < 0, -1, tokens.ids - shard.get_offset("g", down.local_expert_count))
            )
        return local_moe, tokens


def _make_subscripts(
    operands: MoeOperands, weight_layouts: Sequence[WeightLayout], layout: GateLayout
) -> tuple[MoeOperands, tuple[BlockSubscript, ...]]:
    leading_subscripts = "g" if operands.layer is None else "lg"
    up_subscripts = "dh" if layout.is_packed else "df"
    projection_subscripts = [up_subscripts] * (len(weight_layouts) - 1) + ["fd"]

    projections = []
    block_subscripts: tuple[BlockSubscript, ...] = ()
    for arrays, (transposed, block_shape), input_output_subscripts in zip(
        operands.projections, weight_layouts, projection_subscripts, strict=True
    ):
        matrix_subscripts = input_output_subscripts[::-1] if transposed else input_output_subscripts
        matrix_blocks = BlockSubscript.for_matrix(matrix_subscripts, block_shape, used_count=len(block_subscripts))
        block_subscripts += matrix_blocks
        scale_subscripts = leading_subscripts + "".join(block.subscript for block in matrix_blocks)
        all_subscripts = Projection(
            leading_subscripts + matrix_subscripts,
            leading_subscripts + input_output_subscripts[1],
            scale_subscripts,
            get_zero_point_subscripts(arrays.zero_points, scale_subscripts),
        )
        projections.append(
            Projection._make(None if x is None else y for x, y in zip(arrays, all_subscripts, strict=True))
        )

    token_subscripts = make_batch_subscripts(operands.x.ndim - 1)
    layer_subscripts = None if operands.layer is None else ""
    return MoeOperands(
        token_subscripts + "d", token_subscripts + "j", token_subscripts + "j", tuple(projections), layer_subscripts
    ), block_subscripts
