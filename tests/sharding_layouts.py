"""Sharding layouts of the operands, and the collectives in a compiled program."""

import re

import jax
import jax.numpy as jnp
from cases import assert_trees_close, evaluate_in_f64, jit_unoptimized, make_mesh
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

# The dimension sizes are distinct, so a shape in the compiled program identifies its array.
SHARDED_DIMENSIONS = {"g": 2, "s": 4, "m": 12, "k": 10, "n": 14, "d": 18, "f": 22, "j": 3, "l": 13, "b": 2}
COLUMN_AXES = dict.fromkeys("nfh", "model")
# Each layout maps subscripts to mesh axes: first for arrays with a row axis, then for weights.
LAYOUTS = {
    "data": ({"m": "data"}, {}),
    "tensor_n": ({"m": "data"} | COLUMN_AXES, COLUMN_AXES),
    "tensor_k": ({"m": "data", "k": "model"}, {"k": "model"}),
    "expert": ({"m": "data", "g": "model"}, {"g": "model"}),
    "expert_and_rows": ({"m": "model"}, {"g": "model"}),
    "fsdp": ({"m": "data"}, dict.fromkeys("kd", "data")),
}


def make_partition_spec(axes, layout):
    return P() if axes == "g" else P(*map(layout["m" not in axes].get, axes))  # "g" alone is group_sizes


def shard_inputs(inputs, mesh, specs):
    return {name: jax.device_put(x, NamedSharding(mesh, specs.get(name, P()))) for name, x in inputs.items()}


def run_with_collectives(function, inputs, **options):
    """Returns the results, and the collectives in the compiled program."""
    compiled = jit_unoptimized(function, **options).lower(inputs).compile()
    return compiled(inputs), list_collectives(compiled)


def list_collectives(compiled):
    """Returns the opcode and result shape of each collective."""
    matches = re.findall(
        r"= (.*?) (all-\w+(?:-all)?|collective-permute|reduce-scatter)(?:-start)?\(", compiled.as_text()
    )
    shapes = [
        (opcode, shape) for result_types, opcode in matches for shape in re.findall(r"\[([\d,]*)\]", result_types)
    ]
    return [(opcode, tuple(map(int, re.findall(r"\d+", shape)))) for opcode, shape in shapes]


def check_unreduced_gradients(case, implementation):
    mesh = make_mesh("explicit", data=2, model=2)
    inputs = case.make_inputs(SHARDED_DIMENSIONS)
    sharded_inputs = shard_inputs(
        inputs, mesh, {operand: make_partition_spec(axes, LAYOUTS["data"]) for operand, axes in case.axes.items()}
    )
    weight_names = [
        operand for operand, axes in case.axes.items() if "m" not in axes and inputs[operand].dtype.kind == "f"
    ]

    def compute_gradients(inputs):
        reduced_weights = jax.sharding.reshard(
            {operand: inputs[operand] for operand in weight_names}, P(reduced={"data"})
        )
        return jax.grad(lambda w: jnp.sum(case.bind_op(implementation)(inputs | w) ** 2))(reduced_weights)

    with jax.set_mesh(mesh):
        partial_sums, collectives = run_with_collectives(compute_gradients, sharded_inputs)
        actual = jax.sharding.reshard(partial_sums, P())
    assert all(jax.typeof(x).sharding.spec.unreduced == {"data"} for x in partial_sums.values())
    assert not collectives

    def compute_expected(inputs):
        weight_inputs = {operand: inputs[operand] for operand in weight_names}
        return jax.grad(lambda w: jnp.sum(case.compute_oracle(inputs | w) ** 2))(weight_inputs)

    expected = evaluate_in_f64(compute_expected, inputs)
    assert_trees_close(actual, expected)
