"""The op variants in cases.VARIANTS, under each transformation and on each sharding layout."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import oracles
import pytest
from cases import (
    ALLOWED_CUSTOM_CALLS,
    VARIANTS,
    assert_trees_close,
    check_transformation,
    evaluate_in_f64,
    jit_unoptimized,
    make_mesh,
)
from checks import assert_exact, get_residual_types, make_integers
from jax.sharding import PartitionSpec as P
from quantized_formats import dequantize_to_f64, make_quantized
from sharding_layouts import (
    LAYOUTS,
    SHARDED_DIMENSIONS,
    check_unreduced_gradients,
    list_collectives,
    make_partition_spec,
    run_with_collectives,
    shard_inputs,
)
from transformations import ALL_TRANSFORMATIONS, VMAP_ORDERS, make_vmap_row, restrict_to_floats, run_vjp

import jaxgemm


@pytest.mark.pairwise
@pytest.mark.parametrize("order", ALL_TRANSFORMATIONS)
@pytest.mark.parametrize("case_name", VARIANTS)
def test_transformed_variant_matches_oracle(case_name, order, implementation):
    check_transformation(ALL_TRANSFORMATIONS[order], case_name, implementation, VARIANTS[case_name].make_inputs())


# vmap maps each operand alone, and then all operands.
VMAP_ROWS = [
    make_vmap_row(name, case.axes, names)
    for name, case in VARIANTS.items()
    for names in [*([operand] for operand in case.axes), list(case.axes)]
]


@pytest.mark.pairwise
@pytest.mark.parametrize("order", VMAP_ORDERS)
@pytest.mark.parametrize(("case_name", "is_mapped"), VMAP_ROWS)
def test_vmap_values_and_gradients(case_name, is_mapped, order, implementation):
    mapped_names = [operand for operand in is_mapped if is_mapped[operand]]
    check_transformation(
        VMAP_ORDERS[order](mapped_names, 0),
        case_name,
        implementation,
        VARIANTS[case_name].make_batched_inputs(mapped_names),
    )


def make_variant_spec(case, axes, layout):
    """Scales are sharded like their values, whose quantisation blocks lie along axis -2."""
    row_axes, weight_axes = LAYOUTS[layout]
    block_axes = {"b": weight_axes.get(case.axes["values"][-2])} if "values" in case.axes else {}
    return make_partition_spec(axes, (row_axes, weight_axes | block_axes))


@pytest.mark.pairwise
@pytest.mark.parametrize("axis_types", ["auto", "explicit"])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("case_name", VARIANTS)
def test_sharded_values_gradients_and_collectives(case_name, layout, axis_types, implementation):
    case, mesh = VARIANTS[case_name], make_mesh(axis_types, data=2, model=2)
    inputs = case.make_inputs(SHARDED_DIMENSIONS)
    expected = evaluate_in_f64(partial(run_vjp, case.compute_oracle), inputs)
    inputs = shard_inputs(
        inputs, mesh, {operand: make_variant_spec(case, axes, layout) for operand, axes in case.axes.items()}
    )
    with jax.set_mesh(mesh):
        output_shardings = {operand: inputs[operand].sharding for operand in expected[1]}
        actual, collectives = run_with_collectives(
            partial(run_vjp, case.bind_op(implementation)), inputs, out_shardings=(None, output_shardings)
        )
    assert_trees_close(actual, expected)
    if case_name != "dispatch_combine" and layout not in ("fsdp", "expert_and_rows"):
        assert not [
            shape for opcode, shape in collectives if opcode == "all-gather" or SHARDED_DIMENSIONS["l"] in shape
        ]


@pytest.mark.parametrize("axis_types", ["auto", "explicit"])
def test_weight_pair_sharded_on_f_needs_only_all_reduce(axis_types):
    case, mesh = VARIANTS["moe_pair_stack"], make_mesh(axis_types, model=2)
    inputs = case.make_inputs(SHARDED_DIMENSIONS)
    specs = {
        operand: P(*("model" if subscript == "f" else None for subscript in axes))
        for operand, axes in case.axes.items()
    }
    actual, collectives = run_with_collectives(partial(run_vjp, case.bind_op(None)), shard_inputs(inputs, mesh, specs))
    assert_trees_close(actual, evaluate_in_f64(partial(run_vjp, case.compute_oracle), inputs))
    assert {opcode for opcode, _ in collectives} == {"all-reduce"}


def test_checkpoint_policy_saves_the_pre_activation_by_name():
    case = VARIANTS["moe_ungated"]
    function, float_inputs = restrict_to_floats(case.bind_op(None), case.make_inputs(SHARDED_DIMENSIONS))

    def get_saved_shapes(*names):
        checkpointed_function = jax.checkpoint(function, policy=jax.checkpoint_policies.save_only_these_names(*names))
        return [x.shape for x in get_residual_types(checkpointed_function, float_inputs) if x.dtype.kind == "f"]

    assert get_saved_shapes("another") == []
    assert get_saved_shapes(jaxgemm.PRE_ACTIVATION) == [
        (SHARDED_DIMENSIONS["m"], SHARDED_DIMENSIONS["j"], SHARDED_DIMENSIONS["f"])
    ]


@pytest.mark.parametrize(("axis_types", "block"), [("auto", (32, 1)), ("explicit", (64, 3))])
def test_4_bit_weights_sharded_along_the_block_axis(axis_types, block):
    """A shard has rows of odd length. If one block spans a whole column, its scale is replicated on every shard."""
    x, mesh = make_integers(0, (3, 64), jnp.bfloat16), make_mesh(axis_types, a=2, b=2)
    w = make_quantized(("uint4", "float32", "uint4", block), (2, 64, 6))
    sharded_weights = dataclasses.replace(
        w, values=jax.device_put(w.values, jax.NamedSharding(mesh, P(None, "a", "b")))
    )
    run_gemm = jax.jit(partial(jaxgemm.grouped_matmul, x, group_sizes=[1, 2], preferred_element_type=jnp.float32))
    assert_exact(run_gemm(sharded_weights), oracles.compute_grouped_gemm(x, dequantize_to_f64(w), [1, 2]))
    assert list_collectives(run_gemm.lower(sharded_weights).compile()) == [("all-reduce", (3, 3))]


@pytest.mark.parametrize("case_name", ["moe_pair_stack", "moe_quantized", "dispatch_combine"])
def test_export_with_symbolic_token_count(case_name, kernels):
    case, inputs = VARIANTS[case_name], VARIANTS[case_name].make_inputs()
    (token_count,) = jax.export.symbolic_shape("m")
    operand_types = {
        operand: jax.ShapeDtypeStruct((token_count, *x.shape[1:]) if "m" in case.axes[operand] else x.shape, x.dtype)
        for operand, x in inputs.items()
    }

    def compute_x_gradient(op, inputs):
        return jax.grad(lambda x: jnp.sum(op(inputs | {"x": x}) ** 2))(inputs["x"])

    exported = jax.export.export(
        jax.jit(partial(compute_x_gradient, case.bind_op(kernels))), disabled_checks=ALLOWED_CUSTOM_CALLS
    )(operand_types)
    assert_trees_close(
        jit_unoptimized(exported.call)(inputs),
        evaluate_in_f64(partial(compute_x_gradient, case.compute_oracle), inputs),
    )


@pytest.mark.parametrize("case_name", ["grouped_stack", "moe_pair_stack"])
def test_reduced_stacks_have_unreduced_gradients(case_name):
    check_unreduced_gradients(VARIANTS[case_name], None)
