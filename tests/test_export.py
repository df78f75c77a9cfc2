"""Serialized programs: jax.export and the persistent compilation cache."""

import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from cases import ALLOWED_CUSTOM_CALLS, CASES, assert_trees_close, evaluate_in_f64, jit_unoptimized, make_mesh
from jax import export
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from transformations import make_gradient_function, restrict_to_floats, vmap_operands

import jaxgemm


@pytest.mark.parametrize(
    "case_name", [case_name for case_name in CASES if case_name not in ("grouped", "moe")]
)  # the other cases subsume "grouped" and "moe"
def test_export_with_all_dimensions_symbolic(case_name, implementation):
    case, dimensions = (
        CASES[case_name],
        dict(zip("bgmkndfj", export.symbolic_shape("b, g, m, k, n, d, f, j"), strict=True)),
    )
    dimensions |= {"h": 2 * dimensions["f"], "s": dimensions["g"] + 2}
    inputs, axes = case.make_batched_inputs(["x"]), case.axes | {"x": "b" + case.axes["x"]}
    operand_types = {
        operand: jax.ShapeDtypeStruct([dimensions[i] for i in axes[operand]], x.dtype) for operand, x in inputs.items()
    }

    def make_training_step(op):
        def run_step(inputs):
            function, floats = restrict_to_floats(vmap_operands(op, ["x"]), inputs)
            value, vjp_function = jax.vjp(function, floats)
            return value, vjp_function(jax.numpy.cos(value))

        return run_step

    exported = export.export(
        jax.jit(make_training_step(case.bind_op(implementation))), disabled_checks=ALLOWED_CUSTOM_CALLS
    )(operand_types)
    assert ("custom_call @jaxgemm_" in exported.mlir_module()) == (implementation != "reference")
    assert_trees_close(
        jit_unoptimized(exported.call)(inputs), evaluate_in_f64(make_training_step(case.compute_oracle), inputs)
    )


@pytest.mark.skipif("jaxgemm_product" not in jaxgemm.CUSTOM_CALLS, reason="the CUDA kernels were not built")
def test_multi_platform_export_supports_cpu_and_gpu():
    case, inputs = CASES["moe"], CASES["moe"].make_inputs()
    exported = export.export(
        jax.jit(case.bind_op(None)), platforms=("cpu", "cuda"), disabled_checks=ALLOWED_CUSTOM_CALLS
    )(inputs)
    assert "custom_call @jaxgemm_gated_product" in exported.mlir_module()
    assert_trees_close(jit_unoptimized(exported.call)(inputs), evaluate_in_f64(case.compute_oracle, inputs))


def make_sharded_types(mesh):
    specs = {"x": P("data"), "w": P(None, None, "model"), "sizes": P()}
    inputs = CASES["grouped"].make_inputs({"g": 2, "m": 4, "k": 3, "n": 6, "f": 0})
    shardings = {name: NamedSharding(mesh, spec) for name, spec in specs.items()}
    return inputs, {
        name: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=shardings[name]) for name, x in inputs.items()
    }


def test_export_for_an_abstract_explicit_mesh(implementation):
    case, mesh = CASES["grouped"], make_mesh("explicit", data=2, model=2)
    inputs, operand_types = make_sharded_types(mesh.abstract_mesh)
    function = jax.jit(make_gradient_function(case.bind_op(implementation)))
    exported = export.export(
        function, platforms=[export.default_export_platform()], disabled_checks=ALLOWED_CUSTOM_CALLS
    )(operand_types)
    with jax.set_mesh(mesh):
        actual = jit_unoptimized(exported.call)(
            {name: jax.device_put(x, operand_types[name].sharding.spec) for name, x in inputs.items()}
        )
    assert_trees_close(actual, evaluate_in_f64(make_gradient_function(case.compute_oracle), inputs))


def test_export_on_an_automatic_mesh_raises_with_advice(implementation):
    _, operand_types = make_sharded_types(make_mesh(data=2, model=2))
    with pytest.raises(NotImplementedError, match=r"grouped_matmul: .*cannot be exported.*Explicit.*shard_map"):
        export.export(jax.jit(CASES["grouped"].bind_op(implementation)), disabled_checks=ALLOWED_CUSTOM_CALLS)(
            operand_types
        )


CACHED_PROGRAMS = """
import sys
import jax, numpy as np, jaxgemm
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P

hits = []
jax.monitoring.register_event_listener(lambda event, **_: hits.append(event.endswith("/cache_hits")))
gate, implementation = jaxgemm.Gate(up_offset=float(sys.argv[1])), sys.argv[2]
x, w = np.full((2, 2, 2), 10, np.float32), np.ones((2, 2, 2), np.float32)
run_bmm = lambda x, w: jaxgemm.bmm(x, w, implementation=implementation)
run_swiglu = lambda x, w: jaxgemm.swiglu(x * 2, w, gate=gate, implementation=implementation)
for function in (run_bmm, run_swiglu):
    for axis_type in (AxisType.Explicit, AxisType.Auto):
        sharding = NamedSharding(jax.make_mesh((min(jax.device_count(), 2),), ("data",), (axis_type,)), P("data"))
        hits.clear()
        print(np.max(np.asarray(jax.jit(function)(*jax.device_put((x, w), sharding)))), sum(hits))
"""


def test_persistent_cache_hits_only_for_identical_ops(implementation, tmp_path):
    """On an automatic mesh, the gate is only in a callback, which this configuration excludes from the cache key."""
    environment = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "JAX_REMOVE_CUSTOM_PARTITIONING_PTR_FROM_CACHE_KEY": "1",
        "JAX_NUM_CPU_DEVICES": "2",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }

    def get_values_and_cache_hits(up_offset):
        command = [sys.executable, "-P", "-c", CACHED_PROGRAMS, up_offset, implementation]
        output = subprocess.check_output(command, env=os.environ | environment, text=True, timeout=300)
        return np.loadtxt(output.splitlines()).T.tolist()

    assert get_values_and_cache_hits("0") == [[20, 20, 20, 20], [0, 0, 0, 0]]
    assert get_values_and_cache_hits("1") == [[20, 20, 40, 40], [1, 1, 0, 0]]
