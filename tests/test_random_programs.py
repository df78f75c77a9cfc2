"""Random programs: an op, its types, shapes and routing under a stack of transformations, against the jnp oracle.

JAXGEMM_PROGRAMS=first:last selects the seeds. A failing test's id is its seed.
"""

import contextlib
import dataclasses
import os
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import CASES, evaluate_in_f64, jit_unoptimized, make_mesh
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from oracles import to_f64
from transformations import make_random_like, restrict_to_floats, vmap_operands

SEEDS = range(*map(int, os.environ.get("JAXGEMM_PROGRAMS", "0:16").split(":")))
MATRIX_OPERANDS = ("w", "up", "down")
F32_CAPABLE_OPERANDS = ("bias", "up_bias", "down_bias", "weights")


def compute_weighted_sum(tree):
    """Returns the sum of all elements of `tree`, each with a different random weight."""
    leaf_sums = jax.tree.map(lambda x, weight: jnp.sum(weight * x, dtype=float), tree, make_random_like(tree))
    return sum(jax.tree.leaves(leaf_sums))


def wrap_in_grad(function):
    def compute_gradients(inputs):
        float_function, float_inputs = restrict_to_floats(function, inputs)
        # The values are returned too, so that a GEMM's second derivative is not all zeros.
        return function(inputs), jax.grad(lambda float_inputs: compute_weighted_sum(float_function(float_inputs)))(
            float_inputs
        )

    return compute_gradients


def wrap_in_jvp(function):
    def compute_tangents(inputs):
        float_function, float_inputs = restrict_to_floats(function, inputs)
        return jax.jvp(float_function, (float_inputs,), (make_random_like(float_inputs),))

    return compute_tangents


def wrap_in_scan(function):
    """The first operand is scanned over, and the others are closed over."""
    return lambda inputs: lax.map(lambda x: function(inputs | {"x": x}), jnp.stack([inputs["x"], -inputs["x"]]))


WRAPPERS = {
    "jit": jax.jit,
    "grad": wrap_in_grad,
    "jvp": wrap_in_jvp,
    "checkpoint": jax.checkpoint,
    "scan": wrap_in_scan,
}


@dataclasses.dataclass
class Program:
    name: str
    dimensions: dict
    dtypes: dict  # the dtype of each operand, by name
    stack: list  # innermost first: a wrapper's name, or the operands that a vmap maps
    mesh_types: str | None
    sharded_subscripts: dict  # the mesh axis of each sharded subscript

    @classmethod
    def generate(cls, rng):
        name = rng.choice(list(CASES))
        operand_names = list(CASES[name].axes)
        dimensions = {subscript: rng.choice([0, 1, 2, 2, 3, 4, 4, 5, 6, 8, 8, 16, 16, 24, 34]) for subscript in "kndf"}
        dimensions |= {
            "g": rng.choice([1, 2, 2, 4]),
            "m": rng.choice([0, 1, 2, 4, 4, 6, 6, 14]),
            "j": rng.choice([1, 2, 3]),
        }
        dimensions["s"] = dimensions["g"] + 2

        # Whether the gate clamps would depend on how the pre-activation was rounded.
        row_dtype = "float32" if name == "moe_gpt_oss" else rng.choice(["float32", "float32", "bfloat16", "float16"])
        weight_dtype = (
            rng.choice([row_dtype, row_dtype, "bfloat16", "float16"]) if row_dtype == "float32" else row_dtype
        )
        dtypes = {operand: weight_dtype if operand in MATRIX_OPERANDS else row_dtype for operand in operand_names}
        dtypes |= {
            operand: rng.choice([row_dtype, "float32"]) for operand in operand_names if operand in F32_CAPABLE_OPERANDS
        }

        stack = []
        for _ in range(rng.randint(1, 4)):
            transformation = rng.choice([*WRAPPERS, "grad", "vmap", "vmap"])
            if transformation == "vmap":
                stack.append(rng.sample(operand_names, rng.randint(1, min(3, len(operand_names)))))
            elif transformation not in ("grad", "jvp") or stack.count("grad") + stack.count("jvp") < 2:
                stack.append(transformation)
        mesh_types = rng.choice([None, None, "auto", "explicit", "explicit auto"])
        subscripts = sorted(set("".join(CASES[name].axes.values())) & set("gmknfh"))
        sharded_subscripts = dict(
            zip(rng.sample(subscripts, 2 if len(subscripts) > 1 else 1), ["a", "b"], strict=False)
        )
        return cls(name, dimensions, dtypes, stack, mesh_types, sharded_subscripts)

    def apply_transformations(self, function):
        for transformation in self.stack:
            function = (
                WRAPPERS[transformation](function)
                if isinstance(transformation, str)
                else vmap_operands(function, transformation)
            )
        return function

    def make_inputs(self, rng):
        dimensions = self.dimensions | {"h": 2 * self.dimensions["f"]}
        inputs = {}
        for operand, axes in CASES[self.name].axes.items():
            batch_shape = [
                2 for transformation in self.stack if not isinstance(transformation, str) and operand in transformation
            ]
            shape = (*batch_shape, *(dimensions[subscript] for subscript in axes))
            if operand == "sizes":  # the sum of the sizes may be below or above the row count
                inputs[operand] = rng.integers(0, 2 * dimensions["m"] // shape[-1] + 2, shape, np.int32)
            elif operand in ("ids", "offset"):
                inputs[operand] = rng.integers(-1, dimensions["g"] + 1, shape, np.int32)
            else:
                scale = max(dimensions["d"], dimensions["f"], 1) ** -0.5 if operand in MATRIX_OPERANDS else 1
                inputs[operand] = np.asarray(scale * rng.standard_normal(shape)).astype(self.dtypes[operand])
        return inputs

    def shard_inputs(self, inputs, mesh):
        def shard_array(x, axes):
            axis_sizes = zip(axes, x.shape[x.ndim - len(axes) :], strict=True)
            spec = [
                self.sharded_subscripts.get(subscript) if length % 2 == 0 else None for subscript, length in axis_sizes
            ]
            return jax.device_put(x, NamedSharding(mesh, P(*[None] * (x.ndim - len(axes)), *spec)))

        return {operand: shard_array(inputs[operand], axes) for operand, axes in CASES[self.name].axes.items()}


@pytest.mark.parametrize("seed", SEEDS)
def test_random_program_matches_oracle(seed, implementation):
    program = Program.generate(random.Random(f"{implementation} {seed}"))
    print(program)
    case, inputs = CASES[program.name], program.make_inputs(np.random.default_rng(seed))
    expected = evaluate_in_f64(program.apply_transformations(case.compute_oracle), inputs)
    with contextlib.ExitStack() as exit_stack:
        if program.mesh_types:
            mesh = make_mesh(program.mesh_types, a=2, b=2)
            exit_stack.enter_context(jax.set_mesh(mesh))
            inputs = program.shard_inputs(inputs, mesh)
        actual = jit_unoptimized(program.apply_transformations(case.bind_op(implementation)))(inputs)

    # Intermediate values are rounded to x's dtype. A weight's derivative may have a narrower dtype.
    for result, expected_array in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert result.shape == expected_array.shape
        if not expected_array.size:
            continue  # jax 0.10 cannot fetch an empty sharded result
        dtypes = [result.dtype, program.dtypes["x"]]
        if program.stack.count("grad") + program.stack.count("jvp") > 1:
            dtypes += program.dtypes.values()
        roundoff = max(max(float(jnp.finfo(dtype).eps) for dtype in dtypes), 2**-18)
        assert np.abs(to_f64(result) - expected_array).max() <= 4 * roundoff * max(np.abs(expected_array).max(), 1)
