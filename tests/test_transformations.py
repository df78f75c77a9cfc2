"""Op x transformation x implementation: each transformed op equals its jnp oracle under the same transformation."""

import jax
import jax.numpy as jnp
import pytest
from cases import CASES, GEMM_CASES, assert_trees_close, check_transformation, evaluate_in_f64, jit_unoptimized
from jax.extend.core import jaxprs_in_params
from transformations import ALL_TRANSFORMATIONS, make_random_like, restrict_to_floats, run_jvp, run_vjp

import jaxgemm


@pytest.mark.pairwise
@pytest.mark.parametrize("transformation", ALL_TRANSFORMATIONS)
@pytest.mark.parametrize("case_name", CASES)
def test_transformed_op_matches_oracle(case_name, transformation, implementation):
    check_transformation(ALL_TRANSFORMATIONS[transformation], case_name, implementation, CASES[case_name].make_inputs())


@pytest.mark.parametrize("case_name", GEMM_CASES)
def test_linear_transpose(case_name, implementation):
    def run_linear_transpose(function, inputs):
        def make_transpose(operand):
            zero_bias_inputs = inputs | {"bias": 0 * inputs["bias"]} if "bias" in inputs else inputs
            return jax.linear_transpose(lambda x: function(zero_bias_inputs | {operand: x}), inputs[operand])

        return [
            make_transpose(operand)(make_random_like(function(inputs))) for operand in list(CASES[case_name].axes)[:2]
        ]

    check_transformation(run_linear_transpose, case_name, implementation, CASES[case_name].make_inputs())


@pytest.mark.parametrize("case_name", CASES)
def test_x64_with_strict_promotion(case_name, implementation):
    case = CASES[case_name]
    with jax.enable_x64(True):
        inputs = jax.tree.map(lambda x: x.astype(int if x.dtype.kind == "i" else float), case.make_inputs())
        with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
            actual = jit_unoptimized(lambda inputs: run_vjp(case.bind_op(implementation), inputs))(inputs)
        assert_trees_close(
            actual, evaluate_in_f64(lambda inputs: run_vjp(case.compute_oracle, inputs), inputs), jnp.float64
        )


@pytest.mark.parametrize("case_name", CASES)
def test_x64_and_strict_promotion_keep_narrow_types(case_name, implementation):
    """Routing weights and biases are f32, and the matrices are bf16."""
    case, dtype = CASES[case_name], jnp.bfloat16
    inputs = case.make_inputs(dtype=dtype)
    inputs |= {name: x.astype(jnp.float32) for name, x in inputs.items() if "bias" in name or name == "weights"}
    with jax.enable_x64(True), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        lowered = jax.jit(
            lambda inputs: (
                run_vjp(case.bind_op(implementation), inputs),
                run_jvp(case.bind_op(implementation), inputs),
            )
        ).lower(inputs)
    (value, gradients), (_, tangent) = lowered.out_info
    assert value.dtype == tangent.dtype == dtype
    assert {name: x.dtype for name, x in gradients.items()} == {name: inputs[name].dtype for name in gradients}


@pytest.mark.parametrize("case_name", ["grouped_transpose_rhs", "batch_fc", "swiglu_halves", "moe"])
def test_disable_jit(case_name, implementation):
    case, inputs = CASES[case_name], CASES[case_name].make_inputs()
    with jax.disable_jit():
        actual = run_vjp(case.bind_op(implementation), inputs)
    assert_trees_close(actual, evaluate_in_f64(lambda inputs: run_vjp(case.compute_oracle, inputs), inputs))


def count_jaxgemm_primitives(jaxpr):
    primitive_count = sum(equation.primitive.name.startswith("jaxgemm") for equation in jaxpr.eqns)
    inner_jaxprs = [x for equation in jaxpr.eqns for x in jaxprs_in_params(equation.params)]
    return primitive_count + sum(map(count_jaxgemm_primitives, inner_jaxprs))


@pytest.mark.parametrize("case_name", CASES)
def test_checkpoint_policy_saves_gemms_and_recomputes_gates(case_name):
    def count_primitives(wrap):
        compute_loss, float_inputs = restrict_to_floats(
            wrap(lambda inputs: jnp.sin(CASES[case_name].bind_op(None)(inputs)).sum()), CASES[case_name].make_inputs()
        )
        return count_jaxgemm_primitives(jax.make_jaxpr(jax.value_and_grad(compute_loss))(float_inputs).jaxpr)

    baseline_count = count_primitives(lambda f: f)
    assert (
        count_primitives(lambda f: jax.checkpoint(f, policy=jax.checkpoint_policies.dots_saveable))
        == baseline_count + 1
    )
    assert count_primitives(
        lambda f: jax.checkpoint(f, policy=jaxgemm.dots_saveable)
    ) == baseline_count + case_name.startswith("swiglu")


def test_checkpoint_policy_saves_dot_general():
    compute_loss = jax.checkpoint(lambda x: jnp.sin(x @ x).sum(), policy=jaxgemm.dots_saveable)
    assert str(jax.make_jaxpr(jax.value_and_grad(compute_loss))(jnp.eye(2))).count("dot_general") == 3
