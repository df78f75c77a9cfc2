"""Op x layout x mesh type: values and gradients against the jnp oracle, with no unnecessary collectives."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import CASES, assert_error_within_twice_jnp, assert_trees_close, evaluate_in_f64, jit_unoptimized, make_mesh
from checks import assert_close, assert_exact
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from sharding_layouts import (
    COLUMN_AXES,
    LAYOUTS,
    SHARDED_DIMENSIONS,
    check_unreduced_gradients,
    make_partition_spec,
    run_with_collectives,
    shard_inputs,
)
from transformations import TRANSFORMATIONS, run_vjp, vmap_operands

import jaxgemm

# The op's wrapper along the mesh axis "stage" (vmap, or shard_map with or without check_vma), and the axis types.
MESHES = {
    "auto": (None, "auto"),
    "explicit": (None, "explicit"),
    "explicit_data": (None, "explicit auto auto"),
    "explicit_model": (None, "auto auto explicit"),
    "vmap_auto": ("vmap", "auto"),
    "vmap_explicit": ("vmap", "explicit"),
    "manual_auto": ("checked", "auto"),
    "manual_explicit": ("checked", "explicit"),
    "manual_mixed": ("checked", "explicit explicit auto"),
    "unchecked_auto": ("unchecked", "auto"),
    "unchecked_explicit": ("unchecked", "explicit"),
}


def has_rows(shape):
    return SHARDED_DIMENSIONS["m"] in shape or SHARDED_DIMENSIONS["m"] // 2 in shape


@functools.cache
def make_inputs_and_expected(case_name, is_batched):
    case = CASES[case_name]
    inputs = case.make_batched_inputs(["x"] * is_batched, dimensions=SHARDED_DIMENSIONS)
    return inputs, evaluate_in_f64(
        functools.partial(run_vjp, vmap_operands(case.compute_oracle, ["x"]) if is_batched else case.compute_oracle),
        inputs,
    )


def is_applicable(case_name, layout):
    """Whether `layout` is "data", or shards an axis of the op other than its rows."""
    weight_subscripts = "".join(
        axes for axes in CASES[case_name].axes.values() if "m" not in axes or layout.startswith("tensor")
    )
    return layout == "data" or set(weight_subscripts + CASES[case_name].result_axes) & set(LAYOUTS[layout][1])


@pytest.mark.pairwise
@pytest.mark.parametrize("mesh_name", MESHES)
@pytest.mark.parametrize(
    ("case_name", "layout"), [row for row in itertools.product(CASES, LAYOUTS) if is_applicable(*row)]
)
def test_sharded_values_gradients_and_collectives(case_name, layout, mesh_name, implementation):
    case, (wrapper, axis_types) = CASES[case_name], MESHES[mesh_name]
    mesh, op = make_mesh(axis_types, data=2, stage=2, model=2), case.bind_op(implementation)
    inputs, expected = make_inputs_and_expected(case_name, wrapper is not None)
    specs = {operand: make_partition_spec(axes, LAYOUTS[layout]) for operand, axes in case.axes.items()}
    function = op
    if wrapper:
        specs["x"] = P("stage", *specs["x"])
        function = vmap_operands(op, ["x"])
    if wrapper in ("checked", "unchecked"):
        in_specs = {operand: P("stage") if operand == "x" else P() for operand in inputs}
        function = jax.shard_map(
            lambda inputs: op(inputs | {"x": inputs["x"][0]})[None],
            in_specs=(in_specs,),
            out_specs=P("stage"),
            axis_names={"stage"},
            check_vma=wrapper == "checked",
        )
    inputs = shard_inputs(inputs, mesh, specs)
    with jax.set_mesh(mesh):  # As in a training step, each gradient has its operand's sharding.
        output_shardings = {operand: inputs[operand].sharding for operand in expected[1]}
        actual, collectives = run_with_collectives(
            functools.partial(run_vjp, function), inputs, out_shardings=(None, output_shardings)
        )
    assert_trees_close(actual, expected)

    has_explicit_axes_in_shard_map = wrapper in ("checked", "unchecked") and "explicit" in axis_types
    if has_explicit_axes_in_shard_map and ("auto" in axis_types or jax.__version_info__ < (0, 11, 2)):
        return  # JAX's own shard_map gathers its operands over the explicit axes
    gathered_shapes = [shape for opcode, shape in collectives if opcode in ("all-gather", "all-to-all")]
    if case_name.startswith("swiglu") and (case_name, layout) != ("swiglu_halves", "tensor_n"):
        # The only collective is the sum over the stages of the gradient of a shared y.
        assert {opcode for opcode, _ in collectives} <= ({"all-reduce"} if case_name == "swiglu" and wrapper else set())
    if layout == "fsdp":
        # Only weight gradients are summed. With several stages, so is the gradient of each row operand that they share.
        shared_row_operands = [
            operand for operand in expected[1] if wrapper and operand != "x" and "m" in case.axes[operand]
        ]
        allowed_shapes = {
            inputs[operand].sharding.shard_shape(inputs[operand].shape) for operand in shared_row_operands
        }
        reduced_row_shapes = {shape for opcode, shape in collectives if opcode == "all-reduce" and has_rows(shape)}
        assert reduced_row_shapes <= allowed_shapes
        assert case_name == "grouped_transpose_lhs" or not all(map(has_rows, gathered_shapes))
    elif layout == "expert_and_rows":
        # Weights stay on their devices. moe_mlp sends assignments by all-to-all, in buffers of `capacity` rows.
        capacity = SHARDED_DIMENSIONS["m"] // 2 * SHARDED_DIMENSIONS["j"]
        buffer_shapes = [(capacity,), (capacity, 1), (capacity, SHARDED_DIMENSIONS["d"])]
        for opcode, shape in collectives:
            if opcode in ("all-gather", "all-to-all"):
                is_assignment_buffer = case_name.startswith("moe") and opcode == "all-to-all" and shape in buffer_shapes
                assert has_rows(shape) or is_assignment_buffer, collectives
    else:
        assert not gathered_shapes


@pytest.mark.parametrize("axis_types", ["auto", "explicit"])
@pytest.mark.parametrize("transformation", ["jvp", "grad_of_grad", "scan", "checkpoint"])
@pytest.mark.parametrize("case_name", ["grouped_transpose_rhs", "batch_fc", "swiglu_halves", "moe", "moe_gpt_oss"])
@pytest.mark.pairwise
def test_transformations_on_a_mesh(case_name, transformation, axis_types, implementation):
    case, mesh, transform = CASES[case_name], make_mesh(axis_types, data=2, model=2), TRANSFORMATIONS[transformation]
    inputs = case.make_inputs(SHARDED_DIMENSIONS | {"m": 4})
    with jax.set_mesh(mesh):
        sharded_inputs = shard_inputs(
            inputs,
            mesh,
            {operand: make_partition_spec(axes, LAYOUTS["tensor_n"]) for operand, axes in case.axes.items()},
        )
        actual = jit_unoptimized(functools.partial(transform, case.bind_op(implementation)))(sharded_inputs)
    assert_trees_close(actual, evaluate_in_f64(functools.partial(transform, case.compute_oracle), inputs))


@pytest.mark.parametrize(("case_name", "axis_types"), [("grouped_transpose_rhs", "explicit"), ("moe", "auto")])
def test_vmap_of_every_operand_over_a_sharded_axis(case_name, axis_types, implementation):
    case, mesh = CASES[case_name], make_mesh(axis_types, data=2, model=2)
    inputs = case.make_batched_inputs(case.axes, dimensions=SHARDED_DIMENSIONS | {"m": 4})
    specs = {
        operand: P("data", *make_partition_spec(axes, ({}, {"g": "model"}))) for operand, axes in case.axes.items()
    }
    actual, collectives = run_with_collectives(
        functools.partial(run_vjp, jax.vmap(case.bind_op(implementation))), shard_inputs(inputs, mesh, specs)
    )
    assert_trees_close(actual, evaluate_in_f64(functools.partial(run_vjp, jax.vmap(case.compute_oracle)), inputs))
    assert {opcode for opcode, _ in collectives} == {"all-reduce"}


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("case_name", ["grouped_transpose_rhs", "moe_gpt_oss"])
@pytest.mark.pairwise
def test_experts_in_a_fully_manual_shard_map(case_name, check_vma, implementation):
    case, mesh = CASES[case_name], make_mesh(model=2)
    inputs, expected = make_inputs_and_expected(case_name, False)
    specs = {operand: make_partition_spec(axes, ({}, {"g": "model"})) for operand, axes in case.axes.items()}

    @jax.shard_map(mesh=mesh, in_specs=(specs,), out_specs=P(), check_vma=check_vma)
    def run_op(inputs):
        return lax.psum(
            case.bind_op(implementation)(inputs | {"offset": inputs["offset"] + lax.axis_index("model")}), "model"
        )

    actual, collectives = run_with_collectives(functools.partial(run_vjp, run_op), shard_inputs(inputs, mesh, specs))
    assert_trees_close(actual, expected)
    assert {opcode for opcode, _ in collectives} == {"all-reduce"}


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize(("dtype", "width"), [(jnp.float32, 1), (jnp.bfloat16, 128)])
def test_replicated_weights_get_every_shards_gradient(dtype, width, check_vma, implementation):
    x = jnp.tile(jnp.arange(1, 7, dtype=dtype)[:, None], width)
    run_gemm = jax.shard_map(
        lambda x, w: jaxgemm.grouped_matmul(x, w, [1, 1, 1], implementation=implementation),
        mesh=make_mesh(data=2),
        in_specs=(P("data"), P()),
        out_specs=P("data"),
        check_vma=check_vma,
    )
    dw = jit_unoptimized(jax.grad(lambda w: run_gemm(x, w).sum()))(jnp.ones((3, width, width), dtype))
    assert_exact(dw, np.broadcast_to(np.reshape([5, 7, 9], (3, 1, 1)), dw.shape))


@pytest.mark.parametrize("case_name", ["grouped_transpose_rhs", "moe"])
def test_aligned_bf16_shards(case_name, implementation):
    """Runs the aligned kernels with a nonzero row offset and group offset."""
    case, mesh = CASES[case_name], make_mesh(data=2, model=2)
    inputs = case.make_inputs(SHARDED_DIMENSIONS | {"m": 20} | dict.fromkeys("kndf", 128), jnp.bfloat16)
    inputs = {operand: x / 16 if x.ndim == 3 else x for operand, x in inputs.items()}
    sharded_inputs = shard_inputs(
        inputs, mesh, {operand: make_partition_spec(axes, LAYOUTS["expert"]) for operand, axes in case.axes.items()}
    )
    assert_error_within_twice_jnp(run_vjp, case, implementation, inputs, sharded_inputs)


@pytest.mark.pairwise
@pytest.mark.parametrize("axis_types", ["auto", "explicit"])
@pytest.mark.parametrize(
    ("sizes", "axes"),
    [((2, 3), "a"), ((2, 3), "b"), ((4, 1), "a"), ((8, 1), "a"), ((2, 3), ("a", "b"))],
)
def test_gate_up_halves_use_collective_permute(sizes, axes, axis_types, implementation):
    case, mesh = CASES["swiglu_halves"], make_mesh(axis_types, a=sizes[0], b=sizes[1])
    inputs = case.make_inputs(SHARDED_DIMENSIONS | {"f": 24})
    actual, collectives = run_with_collectives(
        functools.partial(run_vjp, case.bind_op(implementation)), shard_inputs(inputs, mesh, {"x": P(None, axes)})
    )
    assert_trees_close(actual, evaluate_in_f64(functools.partial(run_vjp, case.compute_oracle), inputs))
    assert {opcode for opcode, _ in collectives} == {"collective-permute"}


@pytest.mark.pairwise
@pytest.mark.parametrize("axis_types", ["auto", "explicit"])
@pytest.mark.parametrize(
    ("f", "spec"), [(1, P("a", "b")), (3, P(None, "b")), (6, P(None, ("a", "b"))), (4, P(None, ("b", "a")))]
)
def test_gate_up_halves_with_irregular_shardings(f, spec, axis_types, implementation):
    case, mesh = CASES["swiglu_halves"], make_mesh(axis_types, a=2, b=2)
    inputs = case.make_inputs(SHARDED_DIMENSIONS | {"f": f})
    function = functools.partial(run_vjp, case.bind_op(implementation))
    assert_trees_close(
        jit_unoptimized(function)(shard_inputs(inputs, mesh, {"x": spec})),
        evaluate_in_f64(functools.partial(run_vjp, case.compute_oracle), inputs),
    )


@pytest.mark.parametrize("spec", [P(), P("model"), P("data", "model")])
def test_out_sharding_sets_the_result_sharding(spec, implementation):
    case, mesh = CASES["grouped"], make_mesh("explicit", data=2, model=2)
    inputs, expected = make_inputs_and_expected("grouped", False)
    inputs = shard_inputs(inputs, mesh, {"x": P("data", "model"), "w": P(None, "model")})
    with jax.set_mesh(mesh):
        actual = jit_unoptimized(
            functools.partial(run_vjp, lambda inputs: case.bind_op(implementation)(inputs | {"out_sharding": spec}))
        )(inputs)
    assert_trees_close(actual, expected)
    assert actual[0].sharding.is_equivalent_to(NamedSharding(mesh, spec), 2)
    assert all(x.sharding.is_equivalent_to(inputs[name].sharding, x.ndim) for name, x in actual[1].items())


@pytest.mark.parametrize("axis_types", ["auto", "explicit", "explicit auto"])
def test_sharding_propagates_without_a_context_mesh(axis_types, implementation):
    """Covers an eager call, and a jitted call whose mesh comes only from in_shardings."""
    mesh, function = make_mesh(axis_types, data=3, model=2), CASES["grouped"].bind_op(implementation)
    inputs, (expected, _) = make_inputs_and_expected("grouped", False)
    sharded_inputs = shard_inputs(inputs, mesh, {"x": P("data"), "w": P(None, None, "model")})
    jit_result, collectives = run_with_collectives(
        function, inputs, in_shardings=({name: x.sharding for name, x in sharded_inputs.items()},)
    )
    assert not collectives
    for y in (function(sharded_inputs), jit_result):
        assert_trees_close(y, expected)
        assert y.sharding.is_equivalent_to(NamedSharding(mesh, P("data", "model")), 2)


def test_operands_on_two_meshes(implementation):
    inputs, (expected, _) = make_inputs_and_expected("grouped", False)
    inputs = shard_inputs(inputs, make_mesh(a=3, b=2), {"x": P("a")}) | shard_inputs(
        {"w": inputs["w"]}, make_mesh(c=2, d=3), {"w": P("c")}
    )
    assert_trees_close(jit_unoptimized(CASES["grouped"].bind_op(implementation))(inputs), expected)


def test_unsupported_sharding_raises_with_advice():
    x, w = np.ones((4, 2), np.float32), np.ones((1, 2, 2), np.float32)
    with jax.set_mesh(make_mesh(model=2)), pytest.raises(ValueError, match=r"automatic.*with_sharding_constraint"):
        jaxgemm.grouped_matmul(x, w, [4], out_sharding=P("model"))
    with jax.set_mesh(make_mesh("explicit", data=2)):
        run_on_partial_sums = jax.shard_map(
            lambda x: jaxgemm.swiglu(lax.pcast(x, "data", to="unreduced")), in_specs=P("data"), out_specs=P()
        )
        with pytest.raises(NotImplementedError, match=r"swiglu: operands cannot be unreduced.*psum"):
            jax.jit(run_on_partial_sums)(jax.device_put(x, P("data")))


def test_tpu_lowering_has_no_python_callback():
    inputs = shard_inputs(
        CASES["moe"].make_inputs(SHARDED_DIMENSIONS), make_mesh(data=2, model=2), {"x": P("data"), "up": P("model")}
    )
    traced = jax.jit(functools.partial(run_vjp, CASES["moe"].bind_op("reference"))).trace(inputs)
    assert "CustomSPMDPartitioning" in traced.lower(lowering_platforms=("cpu",)).as_text()
    assert "CustomSPMDPartitioning" not in traced.lower(lowering_platforms=("tpu",)).as_text()


@pytest.mark.parametrize("axis_types", ["auto", "explicit"])
@pytest.mark.parametrize(
    ("case_name", "subscript"), [("bmm", "k"), ("batch_fc", "k"), ("grouped_transpose_rhs", "m"), ("moe_gpt_oss", "m")]
)
@pytest.mark.pairwise
def test_sharded_empty_arrays_match_oracle(case_name, subscript, axis_types, implementation):
    case, mesh = CASES[case_name], make_mesh(axis_types, data=2, model=2)
    inputs = case.make_inputs(SHARDED_DIMENSIONS | {subscript: 0})
    sharded_inputs = shard_inputs(
        inputs, mesh, {operand: make_partition_spec(axes, LAYOUTS["expert"]) for operand, axes in case.axes.items()}
    )
    actual = jit_unoptimized(functools.partial(run_vjp, case.bind_op(implementation)))(sharded_inputs)
    jax.tree.map(
        lambda x, y: assert_close(x, y, 128),
        actual,
        evaluate_in_f64(functools.partial(run_vjp, case.compute_oracle), inputs),
    )


@pytest.mark.parametrize("case_name", ["grouped_transpose_rhs", "batch_fc", "moe_gpt_oss"])
def test_reduced_weights_have_unreduced_gradients(case_name, implementation):
    """Microbatches can then accumulate their gradients locally, with one all-reduce at the end."""
    check_unreduced_gradients(CASES[case_name], implementation)


def test_reduced_weights_with_an_automatic_axis(implementation):
    case, mesh = CASES["grouped"], make_mesh("explicit auto", data=2, model=2)
    inputs, expected = make_inputs_and_expected("grouped", False)

    def run_op(inputs):
        return case.bind_op(implementation)(inputs | {"w": jax.sharding.reshard(inputs["w"], P(reduced={"data"}))})

    with jax.set_mesh(mesh):
        assert_trees_close(jit_unoptimized(run_op)(shard_inputs(inputs, mesh, {"x": P("data")})), expected[0])


def test_unreduced_out_sharding_without_a_sharded_reduction(implementation):
    inputs, (expected, _) = make_inputs_and_expected("grouped", False)
    mesh = make_mesh("explicit", data=2)

    def run_op(inputs):
        return jax.sharding.reshard(
            CASES["grouped"].bind_op(implementation)(inputs | {"out_sharding": P(unreduced={"data"})}), P()
        )

    with jax.set_mesh(mesh):
        assert_trees_close(jit_unoptimized(run_op)(shard_inputs(inputs, mesh, {"x": P("data")})), expected)


def test_unreduced_out_sharding_has_no_collective(implementation):
    case, mesh = CASES["grouped_transpose_rhs"], make_mesh("explicit", data=2, model=2)
    inputs, expected = make_inputs_and_expected("grouped_transpose_rhs", False)
    sharded_inputs = shard_inputs(inputs, mesh, {"x": P("data", "model"), "w": P(None, None, "model")})

    def compute_partial_sums(inputs):
        return case.bind_op(implementation)(inputs | {"out_sharding": P("data", unreduced={"model"})})

    with jax.set_mesh(mesh):
        assert not run_with_collectives(compute_partial_sums, sharded_inputs)[1]
        actual = jit_unoptimized(
            functools.partial(run_vjp, lambda inputs: jax.sharding.reshard(compute_partial_sums(inputs), P("data")))
        )(sharded_inputs)
    assert_trees_close(actual, expected)


@pytest.mark.parametrize("case_name", ["moe", "moe_gpt_oss"])
def test_moe_on_four_tensor_parallel_shards(case_name, implementation):
    """On two shards, the permutation of the gate and up halves is its own inverse, which could hide a bug."""
    case, mesh = CASES[case_name], make_mesh("explicit", model=4)
    inputs = case.make_inputs(SHARDED_DIMENSIONS | {"m": 4, "f": 8})
    sharded_inputs = shard_inputs(
        inputs,
        mesh,
        {operand: make_partition_spec(axes, (COLUMN_AXES, COLUMN_AXES)) for operand, axes in case.axes.items()},
    )
    actual = jit_unoptimized(functools.partial(run_vjp, case.bind_op(implementation)))(sharded_inputs)
    assert_trees_close(actual, evaluate_in_f64(functools.partial(run_vjp, case.compute_oracle), inputs))


@pytest.mark.parametrize("axis_types", ["auto", "explicit"])
@pytest.mark.parametrize(("token_count", "permuted_length"), [(2, 2 * 3), (16, 18)])
@pytest.mark.pairwise
def test_tensor_parallel_moe_permutes_the_smaller_array(token_count, permuted_length, axis_types, implementation):
    """The pre-activation has 3 rows for each token, and the gate and up weights have 2 x 18 rows."""
    case, mesh = CASES["moe"], make_mesh(axis_types, model=2)
    inputs = case.make_inputs(SHARDED_DIMENSIONS | {"m": token_count})
    sharded_inputs = shard_inputs(inputs, mesh, {"up": P(None, None, "model"), "down": P(None, "model")})
    actual, collectives = run_with_collectives(case.bind_op(implementation), sharded_inputs)
    assert_trees_close(actual, evaluate_in_f64(case.compute_oracle, inputs))
    assert {shape[-2] for opcode, shape in collectives if opcode == "collective-permute"} == {permuted_length}


def test_automatic_axes_need_shardy():
    x = jax.device_put(np.ones((4, 2), np.float32), NamedSharding(make_mesh(data=2), P("data")))
    jax.config.update("jax_use_shardy_partitioner", False)
    try:
        with pytest.raises(NotImplementedError, match="needs Shardy"):
            jaxgemm.swiglu(x)
    finally:
        jax.config.update("jax_use_shardy_partitioner", True)
