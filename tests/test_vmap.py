"""vmap over every subset of operands: its values, and the lowered program."""

import itertools
import re
from functools import partial

import jax
import jax.numpy as jnp
import pytest
from cases import CASES, SMALL_DIMENSIONS, assert_error_within_twice_jnp, check_transformation
from checks import assert_exact, compute_vjp, make_integers
from oracles import to_f64
from transformations import (
    VMAP_ORDERS,
    make_gradient_function,
    make_vmap_row,
    nest_vmaps,
    run_jvp,
    run_vjp,
    vmap_operands,
)

from jaxgemm import bmm, grouped_matmul


def list_operand_subsets(case_name):
    operand_names = list(CASES[case_name].axes)
    subset_sizes = range(len(operand_names), 0, -1)
    return [subset for size in subset_sizes for subset in itertools.combinations(operand_names, size)]


VMAP_ROWS = [
    make_vmap_row(name, case.axes, mapped_names, -(len(mapped_names) % 2))
    for name, case in CASES.items()
    for mapped_names in list_operand_subsets(name)
]


@pytest.mark.pairwise
@pytest.mark.parametrize("order", VMAP_ORDERS)
@pytest.mark.parametrize(("case_name", "is_mapped", "axis"), VMAP_ROWS)
def test_values_and_gradients(case_name, is_mapped, axis, order, implementation):
    mapped_names = [operand for operand in is_mapped if is_mapped[operand]]
    check_transformation(
        VMAP_ORDERS[order](mapped_names, axis),
        case_name,
        implementation,
        CASES[case_name].make_batched_inputs(mapped_names, axis=axis),
    )


@pytest.mark.parametrize("case_name", [case_name for case_name in CASES if case_name != "moe_gpt_oss"])
def test_values_for_every_subset(case_name, implementation):
    """moe_mlp flattens mapped token operands into the token axis. Other mapped operands share one general path."""
    subsets = [
        subset for subset in list_operand_subsets(case_name) if case_name != "moe" or not {"up", "down"} & set(subset)
    ]

    def run_vmaps(function, input_sets):
        return [
            vmap_operands(function, mapped_names, -1)(inputs)
            for mapped_names, inputs in zip(subsets, input_sets, strict=True)
        ]

    check_transformation(
        run_vmaps,
        case_name,
        implementation,
        [CASES[case_name].make_batched_inputs(mapped_names, axis=-1) for mapped_names in subsets],
    )


@pytest.mark.parametrize(
    ("case_name", "mapped_names"),
    [("grouped_transpose_rhs", "x+sizes+offset"), ("grouped_transpose_lhs", "y+sizes"), ("batch_fc", "w")],
)
def test_aligned_bf16_error_is_within_twice_that_of_jnp(case_name, mapped_names, implementation):
    """These shapes select the aligned kernels."""
    inputs = CASES[case_name].make_batched_inputs(
        mapped_names.split("+"), dimensions=SMALL_DIMENSIONS | {"m": 12, "k": 128, "n": 128}, dtype=jnp.bfloat16
    )
    assert_error_within_twice_jnp(
        VMAP_ORDERS["grad_of_vmap"](mapped_names.split("+"), 0), CASES[case_name], implementation, inputs
    )


@pytest.mark.parametrize(
    ("case_name", "bias"), [("batch_fc", "bias"), ("grouped_transpose_rhs", "bias"), ("moe_gpt_oss", "down_bias")]
)
def test_second_derivatives_where_only_a_bias_is_mapped(case_name, bias, implementation):
    def run_second_derivative(function, inputs):
        return run_jvp(make_gradient_function(vmap_operands(function, [bias])), inputs)

    check_transformation(run_second_derivative, case_name, implementation, CASES[case_name].make_batched_inputs([bias]))


@pytest.mark.parametrize("mapped_sizes", [False, True])
def test_batch_reduction_is_rounded_once(implementation, mapped_sizes):
    x, w = jnp.ones((2, 1), jnp.bfloat16), jnp.ones((2, 1, 1, 2), jnp.bfloat16)
    dy = jnp.bfloat16([[[256, 1], [0, 0]], [[-256, 0], [0, 0]]])
    sizes = jnp.array([[2], [2]]) if mapped_sizes else jnp.array([2])
    run_gemm = partial(grouped_matmul, implementation=implementation)
    sizes_axis = 0 if mapped_sizes else None
    _, (dx,) = compute_vjp(lambda x: jax.vmap(run_gemm, (None, 0, sizes_axis))(x, w, sizes), (x,), dy)
    assert_exact(dx, [[1], [0]])
    mapped_gemm = jax.vmap(run_gemm, (0, None, sizes_axis))
    dy = jnp.bfloat16([[[256, 0], [1, 0]], [[-256, 0], [0, 0]]])
    _, (dw,) = compute_vjp(lambda w: mapped_gemm(jnp.stack([x, x]), w, sizes), (w[0],), dy)
    assert_exact(dw, [[[1, 0]]])


def test_bf16_bmm_with_a_shared_operand(implementation):
    x, y = make_integers(0, (2, 3, 4, 4), "bfloat16"), make_integers(1, (3, 4, 4), "bfloat16")
    assert_exact(jax.vmap(partial(bmm, implementation=implementation), (0, None))(x, y), to_f64(x) @ to_f64(y))


def nest_alternating_vmaps(function, depth):
    """Consecutive levels map different operands, so no two batch axes can be merged."""
    for nesting_level in range(depth):
        function = jax.vmap(function, (0, None) if nesting_level % 2 else (None, 0))
    return function


def test_eight_nested_vmaps_work_and_nine_raise(implementation):
    x, y = make_integers(0, (2,) * 4 + (2, 1, 3), "float32"), make_integers(1, (2,) * 4 + (2, 3, 1), "float32")
    run_gemm = partial(bmm, implementation=implementation)
    assert_exact(nest_alternating_vmaps(run_gemm, 8)(x, y), nest_alternating_vmaps(jnp.matmul, 8)(x, y))
    if implementation != "reference":
        with pytest.raises(ValueError, match="bmm: at most 9 nested batch axes"):
            jax.eval_shape(nest_alternating_vmaps(run_gemm, 9), x, jnp.stack([y, y]))


@pytest.mark.parametrize("mapped_names", ["x", "x+sizes+offset", "sizes"])
def test_batch_with_shared_weights_is_one_gemm(mapped_names, implementation):
    """With one GEMM per batch element, each would read the weights and write their gradient for only a few rows."""
    case, mapped_names = CASES["grouped_transpose_rhs"], mapped_names.split("+")
    inputs = case.make_batched_inputs(
        mapped_names, batch_size=7, dimensions=SMALL_DIMENSIONS | {"m": 5, "k": 24, "n": 16}
    )
    check_transformation(VMAP_ORDERS["grad_of_vmap"](mapped_names, 0), "grouped_transpose_rhs", implementation, inputs)
    assert "35x24xf32" in lower_to_text(
        lambda inputs: run_vjp(vmap_operands(case.bind_op(implementation), mapped_names), inputs)[1]["w"], inputs
    )


def test_batch_is_merged_inside_a_vmap_over_weights(implementation):
    case = CASES["grouped_transpose_rhs"]
    inputs = case.make_batched_inputs(["w", "sizes"], dimensions=SMALL_DIMENSIONS | {"k": 8, "n": 8})
    check_transformation(
        lambda op, inputs: run_vjp(vmap_operands(vmap_operands(op, ["sizes"]), ["w"]), inputs),
        "grouped_transpose_rhs",
        implementation,
        inputs,
    )


def lower_to_text(function, inputs):
    return jax.jit(function).lower(inputs).as_text()


def find_launches(program_text):
    assert "stablehlo.while" not in program_text
    return sorted(re.findall(r"custom_call @jaxgemm_(\w+)", program_text))


@pytest.mark.kernels
@pytest.mark.parametrize("case_name", [case_name for case_name in CASES if not case_name.startswith("moe")])
def test_vmap_is_one_launch(case_name):
    for mapped_names in list_operand_subsets(case_name):
        function = vmap_operands(CASES[case_name].bind_op("cuda"), mapped_names)
        inputs = CASES[case_name].make_batched_inputs(mapped_names)
        assert len(find_launches(lower_to_text(function, inputs))) == 1, mapped_names


@pytest.mark.kernels
@pytest.mark.parametrize("case_name", ["swiglu", "swiglu_halves", "moe", "moe_gpt_oss"])
def test_gradient_over_more_tokens_runs_the_same_fused_kernels(case_name):
    case, function = CASES[case_name], CASES[case_name].bind_op("cuda")
    expected = find_launches(lower_to_text(lambda inputs: run_vjp(function, inputs), case.make_inputs()))
    assert {"swiglu_backward", "gated_product_backward"} & set(expected)
    for mapped_names in (["x"], [operand for operand, axes in case.axes.items() if "m" in axes]):
        gradient_function = partial(run_vjp, nest_vmaps(function, mapped_names, 0))
        assert find_launches(lower_to_text(gradient_function, case.make_batched_inputs(mapped_names))) == expected


@pytest.mark.parametrize("case_name", ["grouped", "grouped_transpose_rhs", "bmm", "batch_fc", "moe", "moe_gpt_oss"])
def test_shared_weights_and_their_gradient_have_no_batch_axis(case_name, implementation):
    case, dimensions = CASES[case_name], SMALL_DIMENSIONS | {"k": 11, "n": 13, "d": 11, "f": 13}
    mapped_names = [operand for operand, axes in case.axes.items() if "m" in axes or operand in ("sizes", "bias")]
    inputs = case.make_batched_inputs(mapped_names, batch_size=7, dimensions=dimensions)
    program_text = lower_to_text(
        lambda inputs: run_vjp(vmap_operands(case.bind_op(implementation), mapped_names), inputs), inputs
    )
    shapes = {tuple(map(int, shape.split("x")[:-1])) for shape in re.findall(r"tensor<((?:\d+x)+)", program_text)}
    matrix_shapes = [shape for shape in shapes if 11 in shape and {13, 26} & set(shape)]
    assert matrix_shapes
    assert not [shape for shape in matrix_shapes if any(length % 7 == 0 for length in shape)]
