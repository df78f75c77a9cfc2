"""Temporary and collective bytes of compiled programs. Most are never executed, so the shapes can be large."""

import dataclasses
import math
import os
import random
import re
from functools import partial

import jax
import jax.numpy as jnp
import pytest
from cases import make_mesh
from checks import assert_exact, make_integers
from jax import ShapeDtypeStruct, lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jaxgemm import Quantized, dots_saveable, grouped_matmul, moe_mlp, quantize

pytestmark = pytest.mark.cpu
MIB = 2**20
# The dtypes of the values, scales and zero points, and the block shape. "scalar" is an int32 scalar.
FORMATS = {
    "float32": ("float32", None, None, None),
    "bfloat16": ("bfloat16", None, None, None),
    "plain_int8": ("int8", None, None, None),
    "plain_int16": ("int16", None, None, None),
    "int8": ("int8", "float32", None, (32, 1)),
    "uint4": ("uint4", "float16", "uint4", (32, 1)),
    "uint8_zero_points": ("uint4", "float16", "uint8", (32, 1)),
    "int32_zero_points": ("int4", "float32", "int32", (32, 1)),
    "int16_zero_points": ("uint4", "float32", "int16", (32, 1)),
    "scalar_zero_point": ("uint4", "float32", "scalar", (32, 1)),
    "float_zero_points": ("float8_e5m2", "float32", "float32", (32, 1)),
    "block_fp8": ("float8_e4m3fn", "float32", None, (128, 128)),
    "mxfp4": ("float4_e2m1fn", "float8_e8m0fnu", None, (32, 1)),
    "nvfp4": ("float4_e2m1fn", "float8_e4m3fn", None, (16, 1)),
}


def describe_weight(format_name, shape):
    value_dtype, scale_dtype, zero_point_dtype, block_shape = FORMATS[format_name]
    values = ShapeDtypeStruct(shape, value_dtype)
    if scale_dtype is None:
        return values
    scale_shape = (
        *shape[:-2],
        *(length // block_size for length, block_size in zip(shape[-2:], block_shape, strict=True)),
    )
    zero_points = None
    if zero_point_dtype is not None:
        zero_points = ShapeDtypeStruct(
            *(((), "int32") if zero_point_dtype == "scalar" else (scale_shape, zero_point_dtype))
        )
    return Quantized(values, ShapeDtypeStruct(scale_shape, scale_dtype), zero_points, block_shape)


def compile_program(function, *arguments):
    return jax.jit(function).lower(*arguments).compile()


def get_temporary_bytes(compiled):
    return compiled.memory_analysis().temp_size_in_bytes


def count_collective_bytes(compiled):
    """Sums the bytes of each collective's result, times the trip counts of the loops around it."""
    hlo_text = compiled.as_text()
    computation_bodies = dict(
        re.findall(r"^(?:ENTRY )?%?([\w.-]+) \([^\n]*\{\n(.*?)^\}", hlo_text, re.MULTILINE | re.DOTALL)
    )

    def count_computation_bytes(name):
        total_bytes = 0
        for line in computation_bodies[name].splitlines():
            if match := re.search(
                r"= (.*?) (all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)\(", line
            ):
                for element_bits, shape in re.findall(r"\b[a-z]+(\d+)\w*\[([\d,]*)\]", match[1]):
                    total_bytes += int(element_bits) * math.prod(map(int, filter(None, shape.split(",")))) // 8
            trip_count = re.search(r'"known_trip_count":\{"n":"(\d+)"', line)
            for callees in re.findall(r"(?:body|calls|to_apply|\w+_computations?)=(\{[^}]*\}|\S+)", line):
                for callee in re.findall(r"[\w.-]+", callees):
                    total_bytes += count_computation_bytes(callee) * (int(trip_count[1]) if trip_count else 1)
        return total_bytes

    return count_computation_bytes(re.search(r"^ENTRY %?([\w.-]+)", hlo_text, re.MULTILINE)[1])


def scan_gemms(x, w):
    def run_step(x, layer):
        return grouped_matmul(x, w, [len(x) // 2] * 2, layer=layer), None

    return lax.scan(run_step, x, jnp.arange(w.shape[0]))[0].sum()


@pytest.mark.parametrize("format_name", ["plain_int8", "int8", "float_zero_points", "mxfp4"])
def test_scan_saves_no_weight(format_name):
    x, w = ShapeDtypeStruct((8, 512), jnp.float32), describe_weight(format_name, (40, 2, 512, 512))
    assert get_temporary_bytes(compile_program(jax.value_and_grad(scan_gemms), x, w)) < MIB


def test_scan_inside_shard_map_reduces_each_layers_gradient_once():
    x, w = ShapeDtypeStruct((16, 512), jnp.float32), describe_weight("float32", (40, 2, 512, 512))

    @partial(jax.shard_map, in_specs=(P("data"), P()), out_specs=P())
    def compute_loss(x, w):
        return lax.psum(scan_gemms(x, w), "data")

    with jax.set_mesh(make_mesh("auto", data=2)):
        compiled = compile_program(jax.grad(compute_loss, (0, 1)), x, w)
    assert get_temporary_bytes(compiled) < 88 * MIB
    assert 80 * MIB <= count_collective_bytes(compiled) < 81 * MIB


@pytest.mark.skipif(
    jax.__version_info__ < (0, 12), reason="jax 0.10 cannot differentiate an index into a reduced array"
)
def test_scan_inside_shard_map_saves_no_reduced_weight():
    reduced_spec = P(reduced={"data"})

    @partial(jax.shard_map, in_specs=(P("data"), reduced_spec), out_specs=P())
    def compute_loss(x, w):
        return lax.psum(scan_gemms(x, w), "data")

    x, w = make_integers(0, (8, 4), jnp.float32), make_integers(1, (3, 2, 4, 4), jnp.float32)
    expected = jax.jit(jax.grad(lambda w: scan_gemms(x[:4], w) + scan_gemms(x[4:], w)))(w)
    with jax.set_mesh(make_mesh("explicit", data=2)):
        compute_gradient = jax.grad(lambda x, w: compute_loss(x, jax.reshard(w, reduced_spec)), 1)
        assert_exact(jax.jit(compute_gradient)(jax.device_put(x, P("data")), jax.device_put(w, P())), expected)
        x = ShapeDtypeStruct((16, 512), jnp.float32, sharding=P("data"))
        w = ShapeDtypeStruct((40, 2, 512, 512), jnp.float32, sharding=reduced_spec)
        assert get_temporary_bytes(compile_program(jax.grad(compute_loss, (0, 1)), x, w)) < 88 * MIB


@pytest.mark.parametrize("format_name", ["uint8_zero_points", "int32_zero_points", "nvfp4", "plain_int8"])
def test_layer_argument_does_not_convert_the_stack(format_name):
    x, w = ShapeDtypeStruct((2, 1024), jnp.bfloat16), describe_weight(format_name, (24, 16, 1024, 1024))
    compiled = compile_program(lambda x, w, i: grouped_matmul(x, w, [1, 1] + [0] * 14, layer=i), x, w, 0)
    assert get_temporary_bytes(compiled) < MIB / 2


# Older XLA:CPU copies 4-bit values, still packed, before it slices them.
PACKED_COPY_COUNT = int(jax.__version_info__ < (0, 11, 2))


@pytest.mark.parametrize("format_name", ["int16_zero_points", "scalar_zero_point"])
def test_unsupported_zero_point_dtype_converts_one_layer(format_name):
    x, w = ShapeDtypeStruct((2, 1024), jnp.bfloat16), describe_weight(format_name, (24, 16, 1024, 1024))
    compiled = compile_program(lambda x, w, i: grouped_matmul(x, w, [1, 1] + [0] * 14, layer=i), x, w, 0)
    assert get_temporary_bytes(compiled) < (20 + 200 * PACKED_COPY_COUNT) * MIB


@pytest.mark.parametrize("op", ["grouped_matmul", "moe_mlp"])
def test_scale_gradient_memory_is_under_the_packed_size(op):
    x, w = ShapeDtypeStruct((8, 4096), jnp.bfloat16), describe_weight("uint4", (6, 4096, 16384))

    def compute_loss(scales, w, x, down):
        w = dataclasses.replace(w, scales=scales)
        if op == "grouped_matmul":
            return grouped_matmul(x, w, [1] * 6).sum()
        return moe_mlp(x, w, down, jnp.zeros((8, 2), jnp.int32), x[:, :2]).sum()

    compiled = compile_program(jax.grad(compute_loss), w.scales, w, x, describe_weight("uint4", (6, 8192, 4096)))
    assert get_temporary_bytes(compiled) < 192 * MIB * (1 + PACKED_COPY_COUNT)


@pytest.mark.parametrize(
    ("source", "target", "block_shape"),
    [
        ("bfloat16", "int4", (32, 1)),
        ("float32", "uint4", (1, 32)),
        ("bfloat16", "float4_e2m1fn", (1, 32)),
        ("bfloat16", "float8_e4m3fn", (128, 128)),
        ("float32", "int8", (2880, 1)),
    ],
)
def test_quantize_memory_is_under_the_packed_size(source, target, block_shape):
    w = ShapeDtypeStruct((8, 2880, 4096), source)
    compiled = compile_program(lambda w: quantize(w, target, block_shape), w)
    packed_bytes = w.size * jax.dtypes.itemsize_bits(target) / 8
    # Older XLA also stores each block's candidate scales.
    assert get_temporary_bytes(compiled) < packed_bytes * (1 if jax.__version_info__ >= (0, 12, 2) else 1.6)


@dataclasses.dataclass(frozen=True)
class Program:
    """A scan over a stack of layers, under a random choice of transformations."""

    op: str
    format_name: str
    row_dtype: str
    has_bias: bool
    is_transposed: bool
    derivative: str
    checkpoint: str
    vmap: str
    mesh: str
    sharded_axis: str
    implementation: str

    @classmethod
    def generate(cls, seed):
        choose = random.Random(seed).choice
        return cls(
            op=choose(["grouped_matmul", "moe_mlp"]),
            format_name=choose(["float32"] * 3 + list(FORMATS)),
            row_dtype=choose(["float32", "bfloat16"]),
            has_bias=choose([False, True]),
            is_transposed=choose([False, True]),
            derivative=choose(["none", "rows", "rows", "all", "all", "all", "jvp"]),
            checkpoint=choose(["none", "none", "step", "dots", "model"]),
            vmap=choose(["none", "none", "step", "model"]),
            mesh=choose(["none", "explicit", "auto", "check_vma", "check_vma", "no_check_vma"]),
            sharded_axis=choose(["tokens", "experts", "columns"]),
            implementation=choose(["cpu", "cpu", "reference"]),
        )

    @property
    def is_manual(self):
        return self.mesh.endswith("check_vma")

    def describe_arguments(self, layer_count):
        """Returns the argument types and PartitionSpecs. Every matrix is square, and moe_mlp has a weight pair."""
        expert_count, width = 4, 256
        expert_axis = "devices" if self.sharded_axis == "experts" else None
        weights, specs = [], []
        for index in range(3 if self.op == "moe_mlp" else 1):
            matrix_axes = ["devices" if self.sharded_axis == "columns" else None, None]
            if (index < 2) != self.is_transposed:
                matrix_axes.reverse()
            w = describe_weight(self.format_name, (layer_count, expert_count, width, width))
            bias = ShapeDtypeStruct((layer_count, expert_count, width), self.row_dtype) if self.has_bias else None
            spec = P(None, expert_axis, *matrix_axes)
            bias_spec = P(None, expert_axis, matrix_axes[0 if self.is_transposed else 1])
            weights.append((w, bias))
            specs.append((jax.tree.map(lambda x, spec=spec: spec if x.ndim else P(), w), bias and bias_spec))
        x = ShapeDtypeStruct((2, 8, width), self.row_dtype)
        return (x, weights), (P(None, "devices" if self.sharded_axis == "tokens" else None), specs)

    def apply_layer(self, weights, layer, x):
        matrices, biases = zip(*weights, strict=True)
        options = {"layer": layer, "implementation": self.implementation}
        if self.is_manual and self.sharded_axis == "experts":
            options["group_offset"] = lax.axis_index("devices") * matrices[0].shape[1]
        if self.op == "moe_mlp":
            if self.has_bias:
                options |= {"gate_up_bias": biases[:2], "down_bias": biases[2]}
            ids = (x[:, :2] > 0).astype(jnp.int32)
            y = moe_mlp(x, matrices[:2], matrices[2], ids, x[:, :2], transpose_weights=self.is_transposed, **options)
        else:
            y = grouped_matmul(x, matrices[0], [1] * 4, bias=biases[0], transpose_rhs=self.is_transposed, **options)
            if self.sharded_axis == "columns":
                y = y.sum(1, keepdims=True)
        if self.is_manual and self.sharded_axis != "tokens":
            y = lax.psum(y, "devices")
        return jnp.tanh(x + y).astype(x.dtype)

    def compute_loss(self, x, weights):
        def run_step(x, layer):
            apply_layer = partial(self.apply_layer, weights, layer)
            return jax.vmap(apply_layer)(x) if self.vmap == "step" else apply_layer(x), None

        if self.checkpoint in ("step", "dots"):
            run_step = jax.checkpoint(run_step, policy=dots_saveable if self.checkpoint == "dots" else None)

        def run_model(x):
            return lax.scan(run_step, x, jnp.arange(weights[0][0].shape[0]))[0].astype(jnp.float32).sum()

        if self.checkpoint == "model":
            run_model = jax.checkpoint(run_model)
        loss = jax.vmap(run_model)(x).sum() if self.vmap == "model" else run_model(x if self.vmap == "step" else x[0])
        return lax.psum(loss, "devices") if self.is_manual else loss

    def compile(self, layer_count):
        arguments, specs = self.describe_arguments(layer_count)
        compute_loss = self.compute_loss
        if self.is_manual:
            compute_loss = jax.shard_map(
                compute_loss, in_specs=specs, out_specs=P(), check_vma=self.mesh == "check_vma"
            )

        def differentiate_all(x, weights):
            gradients = jax.grad(compute_loss, (0, 1), allow_int=True)(x, weights)
            return [leaf for leaf in jax.tree.leaves(gradients) if leaf.dtype != jax.dtypes.float0]

        function = {
            "none": compute_loss,
            "rows": jax.grad(compute_loss),
            "all": differentiate_all,
            "jvp": lambda x, weights: jax.jvp(lambda x: compute_loss(x, weights), (x,), (x,)),
        }[self.derivative]
        if self.mesh == "none":
            return compile_program(function, *arguments)
        mesh = make_mesh("auto" if self.mesh == "auto" else "explicit", devices=2)
        arguments = jax.tree.map(lambda x, spec: x.update(sharding=NamedSharding(mesh, spec)), arguments, specs)
        with jax.set_mesh(mesh):
            return compile_program(function, *arguments)


@pytest.mark.parametrize("seed", range(*map(int, os.environ.get("JAXGEMM_COST_SEEDS", "0:8").split(":"))))
def test_memory_and_collective_bytes_are_linear_in_layer_count(seed):
    program = Program.generate(seed)
    small_compiled, large_compiled = program.compile(4), program.compile(40)
    # XLA packs buffers differently in the two programs. Quadratic growth would be a factor of 100.
    assert get_temporary_bytes(large_compiled) <= 12 * get_temporary_bytes(small_compiled), program
    assert count_collective_bytes(large_compiled) <= 10 * count_collective_bytes(small_compiled), program
