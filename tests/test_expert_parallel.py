"""Expert parallelism: values under any routing, and the bytes that a device sends and saves."""

import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import CASES, VARIANTS, assert_trees_close, evaluate_in_f64, jit_unoptimized, make_mesh
from checks import assert_exact, get_residual_types
from jax.sharding import PartitionSpec as P
from sharding_layouts import SHARDED_DIMENSIONS, run_with_collectives, shard_inputs
from transformations import ALL_TRANSFORMATIONS, make_gradient_function, restrict_to_floats, run_vjp, vmap_operands

from jaxgemm import moe_mlp

# A device has 60 assignments on four devices and 30 on eight. Sending them all to one peer takes two all-to-all rounds.
EXPERT_PARALLEL_DIMENSIONS = SHARDED_DIMENSIONS | {"g": 8, "m": 80, "d": 6, "f": 4, "l": 3}
ALL_CASES = CASES | VARIANTS


def make_partition_specs(case, **mesh_axes):
    """`mesh_axes` maps each subscript to its mesh axes."""
    return {operand: P(*map(mesh_axes.get, axes)) for operand, axes in case.axes.items()}


def make_routed_inputs(case, routing, dimensions=EXPERT_PARALLEL_DIMENSIONS):
    inputs = case.make_inputs(dimensions)
    if routing == "one_expert":
        inputs["ids"] = np.where(inputs["ids"] < 0, -1, 5).astype(np.int32)
    return inputs


def wrap_in_shard_map(case, implementation, axis, **options):
    return jax.shard_map(
        lambda inputs: case.bind_op(implementation)(inputs | {"expert_axis": axis}),
        in_specs=(make_partition_specs(case, m=axis, g=axis),),
        out_specs=P(axis),
        **options,
    )


@pytest.mark.parametrize(
    ("case_name", "sizes", "check_vma"),
    [("moe", {"a": 4}, True), ("moe_pair_stack", {"a": 2, "b": 2}, False), ("moe_quantized", {"a": 8}, True)],
    ids=str,
)
def test_expert_axis_under_any_routing(case_name, sizes, check_vma, implementation):
    case, mesh, axis = ALL_CASES[case_name], make_mesh(**sizes), tuple(sizes)
    function = jit_unoptimized(
        partial(run_vjp, wrap_in_shard_map(case, implementation, axis, mesh=mesh, check_vma=check_vma))
    )
    for routing in ("even", "one_expert"):
        inputs = make_routed_inputs(case, routing)
        actual = function(shard_inputs(inputs, mesh, make_partition_specs(case, m=axis, g=axis)))
        assert_trees_close(actual, evaluate_in_f64(partial(run_vjp, case.compute_oracle), inputs))


@pytest.mark.parametrize(
    ("case_name", "mesh_axes"),
    [
        ("moe_gpt_oss", {"m": "a", "g": "a"}),
        ("moe", {"m": ("b", "a"), "g": "a"}),
        ("moe_ungated", {"m": "b", "g": ("a", "b")}),
        ("moe", {"m": "a", "g": "a", "f": "b", "h": "b"}),
    ],
    ids=str,
)
def test_shared_token_and_expert_axis_uses_all_to_all(case_name, mesh_axes):
    case, mesh = ALL_CASES[case_name], make_mesh("explicit", a=4, b=2)
    inputs = make_routed_inputs(case, "one_expert", EXPERT_PARALLEL_DIMENSIONS | {"s": 8, "m": 160})
    actual, collectives = run_with_collectives(
        partial(run_vjp, case.bind_op(None)), shard_inputs(inputs, mesh, make_partition_specs(case, **mesh_axes))
    )
    assert_trees_close(actual, evaluate_in_f64(partial(run_vjp, case.compute_oracle), inputs))
    opcodes = {opcode for opcode, _ in collectives}
    assert "all-to-all" in opcodes and "all-gather" not in opcodes


@pytest.mark.parametrize("axis_types", ["auto", "explicit"])
def test_expert_axis_in_partially_manual_shard_map(axis_types):
    case, mesh = CASES["moe"], make_mesh(axis_types, a=4, b=2)
    inputs = make_routed_inputs(case, "one_expert")
    with jax.set_mesh(mesh):
        function = wrap_in_shard_map(case, None, "a", axis_names={"a"})
        actual = jit_unoptimized(partial(run_vjp, function))(
            shard_inputs(inputs, mesh, make_partition_specs(case, m="a", g="a", f="b", h="b"))
        )
    assert_trees_close(actual, evaluate_in_f64(partial(run_vjp, case.compute_oracle), inputs))


EXPERT_TRANSFORMATIONS = ALL_TRANSFORMATIONS.copy()
EXPERT_TRANSFORMATIONS["vmap_of_grad"] = lambda function, inputs: vmap_operands(
    make_gradient_function(function), ["x"]
)(inputs | {"x": jnp.stack([inputs["x"], -inputs["x"]])})


@pytest.mark.parametrize(
    "order", [name for name in EXPERT_TRANSFORMATIONS if name not in ("jacfwd", "jacrev", "hessian")]
)
def test_expert_axis_under_transformations(order):
    case, mesh = CASES["moe"], make_mesh(a=4)
    inputs = make_routed_inputs(case, "one_expert")
    function = wrap_in_shard_map(case, None, "a", mesh=mesh)
    actual = jit_unoptimized(partial(EXPERT_TRANSFORMATIONS[order], function))(
        shard_inputs(inputs, mesh, make_partition_specs(case, m="a", g="a"))
    )
    assert_trees_close(actual, evaluate_in_f64(partial(EXPERT_TRANSFORMATIONS[order], case.compute_oracle), inputs))


def test_token_output_is_rounded_once_across_all_to_all_rounds(implementation):
    """Every expert output is 3, with routing weights 129 and -128. The term 3 * 129 is not exact in bf16."""
    token_count, mesh = 4 * 35, make_mesh("explicit", a=4)
    x = jnp.ones((token_count, 1), jnp.bfloat16)
    up, down = jnp.ones((4, 1, 2), jnp.bfloat16), jnp.zeros((4, 1, 1), jnp.bfloat16)
    ids = jnp.zeros((token_count, 2), jnp.int32).at[::35, 0].set(-1)  # a round boundary then splits a token
    weights = jnp.tile(jnp.array([129.0, -128.0]), (token_count, 1))
    arguments = jax.device_put((x, up, down, ids, weights), jax.NamedSharding(mesh, P("a")))
    y = moe_mlp(*arguments, down_bias=jnp.full((4, 1), 3.0), implementation=implementation)
    assert_exact(y, np.where(ids[:, :1] < 0, -384, 3))


@pytest.mark.parametrize("axis_types", ["auto", "explicit"])
def test_pre_activation_is_not_communicated(axis_types):
    case, mesh = CASES["moe"], make_mesh(axis_types, data=2, model=2)
    inputs = case.make_inputs(SHARDED_DIMENSIONS)
    sharded_inputs = shard_inputs(inputs, mesh, make_partition_specs(case, m="data", g="model"))
    output_shardings = {operand: x.sharding for operand, x in sharded_inputs.items() if operand != "ids"}
    actual, collectives = run_with_collectives(
        partial(run_vjp, case.bind_op(None)), sharded_inputs, out_shardings=(None, output_shardings)
    )
    assert_trees_close(actual, evaluate_in_f64(partial(run_vjp, case.compute_oracle), inputs))
    assert not [
        shape for _, shape in collectives if SHARDED_DIMENSIONS["j"] in shape and 2 * SHARDED_DIMENSIONS["f"] in shape
    ]
    if axis_types == "explicit":
        (residual_type,) = get_residual_types(*restrict_to_floats(case.bind_op(None), sharded_inputs))[-1:]
        assert (
            np.prod(residual_type.sharding.shard_shape(residual_type.shape))
            == SHARDED_DIMENSIONS["m"] // 2 * SHARDED_DIMENSIONS["j"] * 2 * SHARDED_DIMENSIONS["f"]
        )


def test_per_device_communication_memory_and_row_count_are_bounded():
    script_path = Path(__file__).parent.parent / "benchmarks" / "expert_parallel.py"
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    output = subprocess.run(
        [sys.executable, script_path, "--json"], env=environment, check=True, capture_output=True
    ).stdout
    small_mesh_counts, large_mesh_counts = json.loads(output)
    assert (small_mesh_counts["devices"], large_mesh_counts["devices"]) == (8, 32)
    for counts in (small_mesh_counts, large_mesh_counts):
        assert all(1 <= counts[metric] / counts[f"min_{metric}"] <= 1.5 for metric in ("sent", "saved", "rows"))
    # Buffer sizes are static, so this bound holds under any routing.
    assert large_mesh_counts["temporary"] <= small_mesh_counts["temporary"]


def test_single_device_has_no_all_to_all():
    case, mesh = CASES["moe"], make_mesh(a=1)
    inputs = case.make_inputs()
    function = wrap_in_shard_map(case, None, "a", mesh=mesh)
    assert "all_to_all" not in jax.jit(function).lower(inputs).as_text()
    assert_trees_close(jax.jit(function)(inputs), evaluate_in_f64(case.compute_oracle, inputs))
