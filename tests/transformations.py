"""JAX's transformations, for functions of a dict of operands. Tangents and cotangents are random."""

import functools
import itertools

import jax
import jax.numpy as jnp
import pytest
from checks import make_numpy_normal
from jax import lax

import jaxgemm


def vmap_operands(function, mapped_names, axis=0):
    return lambda inputs: jax.vmap(function, ({name: axis if name in mapped_names else None for name in inputs},))(
        inputs
    )


def restrict_to_floats(function, inputs):
    """Returns `function` restricted to the floating-point entries of `inputs`, and those entries."""
    float_inputs = {name: x for name, x in inputs.items() if jnp.issubdtype(x.dtype, jnp.floating)}
    return lambda float_inputs: function(inputs | float_inputs), float_inputs


def make_random_like(tree):
    """Returns random arrays sharded like `tree`. They are exact in bf16, so an f64 oracle gets equal values."""
    seeds = itertools.count(1)
    return jax.tree.map(
        lambda x: 0 * lax.stop_gradient(x) + make_numpy_normal(next(seeds), x.shape, jnp.bfloat16).astype(x.dtype), tree
    )


def run_vjp(function, inputs):
    """Returns the value, and the gradients for a random cotangent."""
    function, float_inputs = restrict_to_floats(function, inputs)
    value, vjp_function = jax.vjp(function, float_inputs)
    return value, vjp_function(make_random_like(value))[0]


def make_loss_function(function):
    """The loss is quadratic, so that a GEMM has nonzero second derivatives in every operand."""

    def compute_loss(inputs):
        value = function(inputs)
        return jnp.sum(make_random_like(value) * value * (1 + value))

    return compute_loss


def make_gradient_function(function):
    return functools.partial(apply_to_floats(lambda function: jax.grad(make_loss_function(function))), function)


def run_jvp(function, inputs):
    function, float_inputs = restrict_to_floats(function, inputs)
    return jax.jvp(function, (float_inputs,), (make_random_like(float_inputs),))


def run_linearize(function, inputs):
    function, float_inputs = restrict_to_floats(function, inputs)
    value, linear_function = jax.linearize(function, float_inputs)
    return (
        value,
        linear_function(make_random_like(float_inputs)),
        jax.linear_transpose(linear_function, float_inputs)(make_random_like(value)),
    )


def apply_to_floats(transformation):
    def run_transformed(function, inputs):
        function, float_inputs = restrict_to_floats(function, inputs)
        return transformation(function)(float_inputs)

    return run_transformed


def make_scan_function(function):
    def run_step(inputs, _):
        value = function(inputs)
        return inputs | {"x": inputs["x"] + jnp.mean(value) / 8}, value

    return lambda inputs: lax.scan(run_step, inputs, length=2)[1]


TRANSFORMATIONS = {
    "jvp": run_jvp,
    "linearize": run_linearize,
    "jacfwd": apply_to_floats(jax.jacfwd),
    "jacrev": apply_to_floats(jax.jacrev),
    "hessian": apply_to_floats(lambda function: jax.hessian(make_loss_function(function))),
    "grad_of_grad": lambda function, inputs: run_vjp(make_gradient_function(function), inputs),
    "scan": lambda function, inputs: run_vjp(make_scan_function(function), inputs),
    "checkpoint": lambda function, inputs: make_gradient_function(
        jax.checkpoint(function, policy=jaxgemm.dots_saveable)
    )(inputs),
}
ALL_TRANSFORMATIONS = TRANSFORMATIONS | {
    "jvp_of_jvp": lambda function, inputs: run_jvp(lambda inputs: run_jvp(function, inputs)[1], inputs),
    "grad_of_jvp": lambda function, inputs: run_vjp(lambda inputs: run_jvp(function, inputs)[1], inputs),
}


def make_vmap_row(case_name, operand_names, mapped_names, *other_values):
    """Returns a table row whose dict has one boolean factor for each operand: whether vmap maps it."""
    is_mapped = {operand: operand in mapped_names for operand in operand_names}
    return pytest.param(case_name, is_mapped, *other_values, id=f"{case_name}-{'+'.join(mapped_names)}")


def nest_vmaps(function, mapped_names, axis):
    """Returns `function` under two vmaps: the inner maps `mapped_names`, and the outer maps only x."""

    def run_nested_vmaps(inputs):
        x = jnp.stack([inputs["x"], -inputs["x"], 2 * inputs["x"]])
        return vmap_operands(vmap_operands(function, mapped_names, axis), ["x"])(inputs | {"x": x})

    return run_nested_vmaps


VMAP_ORDERS = {
    "grad_of_vmap": lambda mapped_names, axis: (
        lambda function, inputs: run_vjp(vmap_operands(function, mapped_names, axis), inputs)
    ),
    "vmap_of_grad": lambda mapped_names, axis: (
        lambda function, inputs: vmap_operands(make_gradient_function(function), mapped_names, axis)(inputs)
    ),
    "grad_of_nested": lambda mapped_names, axis: (
        lambda function, inputs: run_vjp(nest_vmaps(function, mapped_names, axis), inputs)
    ),
}
