"""Invalid input raises an error that names the op, the argument, the expected value and the actual one."""

import inspect
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec

from jaxgemm import (
    Gate,
    Quantized,
    Routing,
    batch_fc,
    bmm,
    combine,
    dispatch,
    grouped_matmul,
    moe_mlp,
    quantize,
    route,
    swiglu,
)
from jaxgemm._backends.ffi.library import LIBRARIES
from jaxgemm._transforms.limits import MAX_BATCH_RANK, MAX_COUNT


def make_zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


def make_quantized_rhs(scales, block_shape=None, zero_points=None, dtype=np.int8):
    """Returns grouped_matmul's rhs keyword argument, as a Quantized."""
    return {"rhs": Quantized(make_zeros(2, 4, 5, dtype=dtype), scales, zero_points, block_shape)}


ROUTING = Routing(make_zeros(2, dtype=np.int32), make_zeros(6, dtype=np.int32), make_zeros(3, 2, dtype=np.int32))
PAIR_ARGUMENTS = {"w_gate_up": (make_zeros(2, 4, 5), make_zeros(2, 4, 5))}
STACK_ARGUMENTS = {"rhs": make_zeros(3, 2, 4, 5)}
VALID_ARGUMENTS = {
    grouped_matmul: {"lhs": make_zeros(6, 4), "rhs": make_zeros(2, 4, 5), "group_sizes": [2, 3]},
    bmm: {"x": make_zeros(2, 3, 4), "y": make_zeros(2, 4, 5)},
    batch_fc: {"x": make_zeros(2, 3, 4), "w": make_zeros(2, 4, 5)},
    swiglu: {"x": make_zeros(3, 4)},
    moe_mlp: {
        "x": make_zeros(3, 4),
        "w_gate_up": make_zeros(2, 4, 10),
        "w_down": make_zeros(2, 5, 4),
        "expert_ids": make_zeros(3, 2, dtype=int),
        "expert_weights": make_zeros(3, 2),
    },
    Gate: {},
    route: {"expert_ids": make_zeros(3, 2, dtype=int), "num_experts": 2},
    dispatch: {"x": make_zeros(3, 4), "routing": ROUTING},
    combine: {"rows": make_zeros(6, 4), "routing": ROUTING},
    quantize: {"w": make_zeros(4, 5), "dtype": jnp.int8, "block_shape": (2, 1)},
}
WGRAD_ARGUMENTS = {"transpose_lhs": True, "rhs": make_zeros(6, 5)}

VALUE_ERRORS = [
    (grouped_matmul, {"lhs": make_zeros(1, 6, 4)}, ["lhs", "[M, K]", "(1, 6, 4)"]),
    (grouped_matmul, {"rhs": make_zeros(4, 5)}, ["rhs", "[G, K, N]", "(4, 5)"]),
    (grouped_matmul, {"rhs": make_zeros(2, 3, 5)}, ["rhs", "(2, 4, 5)", "(6, 4)", "(2, 3, 5)"]),
    (grouped_matmul, {"transpose_rhs": True}, ["rhs", "(2, 4, 4)", "(2, 4, 5)"]),
    (grouped_matmul, {"group_sizes": [1, 1, 1]}, ["group_sizes", "(2,)", "(3,)"]),
    (grouped_matmul, {"group_sizes": [[1, 1]]}, ["group_sizes", "(1, 2)"]),
    (grouped_matmul, {"group_sizes": [3, -1]}, ["group_sizes", "negative", "-1"]),
    (grouped_matmul, {"group_sizes": jnp.array([3, 4])}, ["group_sizes", "6", "7"]),
    (grouped_matmul, {"group_sizes": np.array([2**63 - 1, 2**63 - 1])}, ["group_sizes", str(2**64 - 2)]),
    (grouped_matmul, {"group_offset": [0, 1]}, ["group_offset", "(2,)"]),
    (grouped_matmul, {"bias": make_zeros(5)}, ["bias", "(2, 5)", "(5,)"]),
    (grouped_matmul, {"num_local_groups": 3}, ["num_local_groups", "2", "3"]),
    (grouped_matmul, WGRAD_ARGUMENTS | {"transpose_rhs": True}, ["transpose_lhs", "transpose_rhs"]),
    (grouped_matmul, WGRAD_ARGUMENTS | {"bias": make_zeros(2, 5)}, ["transpose_lhs", "bias"]),
    (grouped_matmul, WGRAD_ARGUMENTS | {"group_offset": 0}, ["num_local_groups"]),
    (grouped_matmul, WGRAD_ARGUMENTS | {"rhs": make_zeros(7, 5)}, ["rhs", "(6, 5)", "(7, 5)"]),
    (grouped_matmul, {"precision": "best"}, ["precision", "best"]),
    (grouped_matmul, {"precision": "F64_F64_F64"}, ["precision", "F64_F64_F64", "float64 operands"]),
    (grouped_matmul, WGRAD_ARGUMENTS | {"batch_invariant": True}, ["transpose_lhs", "batch_invariant"]),
    (grouped_matmul, {"batch_invariant": True, "implementation": "reference"}, ["batch_invariant", "reference"]),
    (moe_mlp, {"batch_invariant": True, "implementation": "reference"}, ["batch_invariant", "reference"]),
    (grouped_matmul, {"implementation": "triton"}, ["implementation", "'cuda'", "triton"]),
    (grouped_matmul, {"out_sharding": PartitionSpec("x")}, ["out_sharding", "explicit"]),
    (bmm, {"x": make_zeros(3, 4)}, ["x", "(3, 4)", "(2, 4, 5)"]),
    (bmm, {"y": make_zeros(1, 4, 5)}, ["y", "(2, 3, 4)", "(1, 4, 5)"]),
    (bmm, {"transpose_x": True}, ["y", "(2, 3, 4)", "(2, 4, 5)"]),
    (batch_fc, {"w": make_zeros(2, 3, 5)}, ["w", "(2, 3, 4)", "(2, 3, 5)"]),
    (batch_fc, {"bias": make_zeros(5)}, ["bias", "(2, 5)", "(5,)"]),
    (swiglu, {"x": make_zeros(3, 5)}, ["x", "even", "(3, 5)"]),
    (swiglu, {"x": make_zeros()}, ["x", "()"]),
    (swiglu, {"y": make_zeros(1, 4)}, ["y", "(3, 4)", "(1, 4)"]),
    (swiglu, {"y": make_zeros(3, 4), "gate": Gate(interleaved=True)}, ["interleaved"]),
    (Gate, {"activation": "mish"}, ["activation", "mish"]),
    (Gate, {"activation": "gelu", "alpha": 2}, ["alpha", "gelu"]),
    (Gate, {"limit": -1}, ["limit", "-1"]),
    (moe_mlp, {"w_gate_up": make_zeros(2, 3, 10)}, ["w_gate_up", "(3, 4)", "(2, 3, 10)"]),
    (moe_mlp, {"w_gate_up": make_zeros(2, 4, 11)}, ["w_gate_up", "even", "(2, 4, 11)"]),
    (moe_mlp, {"w_down": make_zeros(2, 4, 5)}, ["w_down", "(2, 5, 4)", "(2, 4, 5)"]),
    (moe_mlp, {"expert_ids": make_zeros(4, 2, dtype=int)}, ["expert_ids", "(3, 2)", "(4, 2)"]),
    (moe_mlp, {"expert_ids": [[0, 1], [2, 0], [0, 0]]}, ["expert_ids", "2 experts", "got 2"]),
    (moe_mlp, {"expert_weights": make_zeros(3, 1)}, ["expert_weights", "(3, 2)", "(3, 1)"]),
    (moe_mlp, {"gate_up_bias": make_zeros(2, 5)}, ["gate_up_bias", "(2, 10)", "(2, 5)"]),
    (moe_mlp, {"down_bias": make_zeros(2, 5)}, ["down_bias", "(2, 4)", "(2, 5)"]),
    (moe_mlp, {"w_gate_up": (make_zeros(2, 4, 5), make_zeros(2, 4, 6))}, ["w_gate_up", "[2, 4, 5]", "[2, 4, 6]"]),
    (
        moe_mlp,
        {"w_gate_up": (make_zeros(2, 4, 5), make_zeros(2, 4, 5, dtype=np.float16))},
        ["w_gate_up", "float32", "float16"],
    ),
    (moe_mlp, {"w_gate_up": (make_zeros(2, 4, 5),) * 3}, ["w_gate_up", "pair", "3"]),
    (moe_mlp, PAIR_ARGUMENTS | {"gate_up_bias": make_zeros(2, 10)}, ["gate_up_bias", "a pair", "one array"]),
    (
        moe_mlp,
        PAIR_ARGUMENTS | {"gate_up_bias": (make_zeros(2, 4), make_zeros(2, 4))},
        ["gate_up_bias[0]", "(2, 5)", "(2, 4)"],
    ),
    (moe_mlp, PAIR_ARGUMENTS | {"gate": Gate(interleaved=True)}, ["interleaved", "pair"]),
    (moe_mlp, PAIR_ARGUMENTS | {"gate": Gate(gated=False)}, ["gated=False", "pair"]),
    (moe_mlp, {"gate": Gate(gated=False)}, ["w_down", "(2, 10, 4)", "(2, 5, 4)"]),
    (moe_mlp, {"transpose_weights": (False, True)}, ["w_down", "(2, 4, 5)", "(2, 5, 4)"]),
    (moe_mlp, {"layer": 0}, ["w_gate_up", "[L, E, D, 2F]", "(2, 4, 10)"]),
    (moe_mlp, {"layer": 0, "w_gate_up": make_zeros(3, 2, 4, 10)}, ["w_down", "(3, 2, 5, 4)", "(2, 5, 4)"]),
    (moe_mlp, {"layer": 3, "w_gate_up": make_zeros(3, 2, 4, 10)}, ["layer", "3 layers", "got 3"]),
    (moe_mlp, {"expert_axis": "expert"}, ["expert_axis", "shard_map", "'expert'"]),
    (moe_mlp, {"expert_axis": "expert", "group_offset": 0}, ["expert_axis", "group_offset"]),
    (swiglu, {"y": make_zeros(3, 4), "gate": Gate(gated=False)}, ["gated=False", "x and y"]),
    (Gate, {"gated": False, "up_offset": 1}, ["gated=False", "up_offset=1"]),
    (Gate, {"gated": False, "interleaved": True}, ["gated=False", "interleaved=True"]),
    (grouped_matmul, STACK_ARGUMENTS | {"layer": -4}, ["layer", "3 layers", "-4"]),
    (grouped_matmul, STACK_ARGUMENTS | {"layer": 2**70}, ["layer", str(2**70)]),
    (grouped_matmul, STACK_ARGUMENTS | {"layer": jnp.int32(3)}, ["layer", "3 layers", "got 3"]),
    (grouped_matmul, STACK_ARGUMENTS | {"layer": [0, 1]}, ["layer", "scalar", "(2,)"]),
    (grouped_matmul, STACK_ARGUMENTS | {"layer": 0, "bias": make_zeros(2, 5)}, ["bias", "(3, 2, 5)", "(2, 5)"]),
    (grouped_matmul, WGRAD_ARGUMENTS | {"layer": 0}, ["transpose_lhs", "layer"]),
    (grouped_matmul, make_quantized_rhs(make_zeros(2, 5)), ["rhs.scales", "rank", "(2, 4, 5)", "(2, 5)"]),
    (grouped_matmul, make_quantized_rhs(make_zeros(2, 3, 5)), ["rhs", "block_shape", "(2, 4, 5)", "(2, 3, 5)"]),
    (
        grouped_matmul,
        make_quantized_rhs(make_zeros(2, 1, 5), (3, 1)),
        ["rhs.scales", "(2, 2, 5)", "(2, 4, 5)", "(2, 1, 5)"],
    ),
    (grouped_matmul, make_quantized_rhs(make_zeros(2, 1, 5), (0, 1)), ["rhs.block_shape", "positive", "(0, 1)"]),
    (
        grouped_matmul,
        make_quantized_rhs(make_zeros(2, 1, 5), (2, 1, 4, 1)),
        ["rhs.block_shape", "(2, 4, 5)", "(2, 1, 4, 1)"],
    ),
    (
        grouped_matmul,
        make_quantized_rhs(make_zeros(2, 1, 5), None, make_zeros(2, 1, 1)),
        ["rhs.zero_points", "(2, 1, 5)", "(2, 1, 1)"],
    ),
    (
        grouped_matmul,
        WGRAD_ARGUMENTS | {"rhs": Quantized(make_zeros(6, 5, dtype=np.int8), make_zeros(1, 1))},
        ["transpose_lhs", "quantised"],
    ),
    (quantize, {"block_shape": 32}, ["block_shape", "tuple", "32"]),
    (route, {"expert_ids": [[0, 2]]}, ["expert_ids", "2 experts", "got 2"]),
    (route, {"expert_ids": 0}, ["expert_ids", "[..., k]", "()"]),
    (route, {"num_experts": -1}, ["num_experts", "-1"]),
    (dispatch, {"x": make_zeros(2, 4)}, ["x", "(3, 4)", "(2, 4)"]),
    (combine, {"rows": make_zeros(5, 4)}, ["rows", "(6, 4)", "(5, 4)"]),
    (combine, {"expert_weights": make_zeros(3)}, ["expert_weights", "(3, 2)", "(3,)"]),
]

TYPE_ERRORS = [
    (grouped_matmul, {"group_sizes": [2.0, 3.0]}, ["group_sizes", "integer", "float"]),
    (grouped_matmul, {"group_offset": 0.0}, ["group_offset", "integer", "float"]),
    (grouped_matmul, {"rhs": make_zeros(2, 4, 5, dtype=bool)}, ["rhs", "bool"]),
    (
        grouped_matmul,
        {"rhs": make_zeros(2, 4, 5, dtype=jnp.float8_e4m3fn), "implementation": "cpu"},
        ["cpu", "float8_e4m3fn"],
    ),
    (grouped_matmul, {"preferred_element_type": "half a float"}, ["preferred_element_type", "half a float"]),
    (grouped_matmul, WGRAD_ARGUMENTS | {"num_local_groups": 2.0}, ["num_local_groups", "integer", "2.0"]),
    (grouped_matmul, {"transpose_rhs": jnp.array(True)}, ["transpose_rhs", "True or False"]),
    (grouped_matmul, {"preferred_element_type": jnp.int32}, ["preferred_element_type", "int32"]),
    (grouped_matmul, {"bias": make_zeros(2, 5, dtype=np.complex64)}, ["bias", "complex64"]),
    (bmm, {"x": make_zeros(2, 3, 4, dtype=np.complex64), "implementation": "cuda"}, ["cuda", "complex64"]),
    (swiglu, {"x": make_zeros(4, dtype=np.int32), "implementation": "cuda"}, ["cuda", "int32"]),
    (swiglu, {"gate": "gelu"}, ["gate", "Gate", "gelu"]),
    (moe_mlp, {"expert_ids": make_zeros(3, 2)}, ["expert_ids", "integer", "float32"]),
    (grouped_matmul, STACK_ARGUMENTS | {"layer": 1.0}, ["layer", "integer", "float"]),
    (
        grouped_matmul,
        make_quantized_rhs(make_zeros(2, 1, 5), dtype=np.uint8),
        ["rhs.values", "int4", "uint8", "(2, 4, 5)", "(2, 1, 5)"],
    ),
    (grouped_matmul, make_quantized_rhs(make_zeros(2, 1, 5, dtype=np.uint8)), ["rhs.scales", "float", "uint8"]),
    (grouped_matmul, make_quantized_rhs(None), ["rhs.scales", "array", "None"]),
    (
        grouped_matmul,
        make_quantized_rhs(make_zeros(2, 1, 5)) | {"lhs": make_zeros(6, 4, dtype=np.int8)},
        ["lhs", "quantised rhs", "int8"],
    ),
    (quantize, {"dtype": jnp.int16}, ["dtype", "int4", "int16"]),
    (quantize, {"w": make_zeros(4, 5, dtype=np.int8)}, ["w", "float", "int8"]),
]


@pytest.mark.parametrize(
    ("error", "op", "overrides", "substrings"),
    [
        pytest.param(error, *case, id=f"{case[0].__name__}-{'-'.join(case[1])}")
        for error, cases in [(ValueError, VALUE_ERRORS), (TypeError, TYPE_ERRORS)]
        for case in cases
    ],
)
def test_error_names_the_cause(error, op, overrides, substrings):
    with pytest.raises(error) as exception_info:
        op(**VALID_ARGUMENTS[op] | overrides)
    for substring in [f"{op.__name__}:", *substrings]:
        assert substring in str(exception_info.value)


@pytest.mark.parametrize("invalid_value", [None, Gate(), {"kernel": 1}, "x"], ids=repr)
@pytest.mark.parametrize(
    "op", [grouped_matmul, bmm, batch_fc, swiglu, moe_mlp, route, dispatch, combine], ids=lambda op: op.__name__
)
def test_every_argument_rejects_invalid_objects(op, invalid_value):
    for name, parameter in inspect.signature(op).parameters.items():
        is_flag = parameter.default is False
        is_valid = invalid_value == parameter.default or (invalid_value is None and is_flag)
        if not is_valid:
            with pytest.raises((TypeError, ValueError), match=f"^{op.__name__}: {name} "):
                op(**VALID_ARGUMENTS[op] | {name: invalid_value})


def test_invalid_default_precision_error_names_its_source():
    with jax.default_matmul_precision("F64_F64_F64"), pytest.raises(ValueError, match=r"bmm: jax\.default_matmul_prec"):
        bmm(**VALID_ARGUMENTS[bmm])


def test_batch_invariance_never_falls_back_to_the_reference():
    traced = jax.jit(partial(grouped_matmul, group_sizes=[2, 3], batch_invariant=True)).trace(
        make_zeros(6, 4), make_zeros(2, 4, 5)
    )
    with pytest.raises(ValueError, match="grouped_matmul: batch_invariant"):
        traced.lower(lowering_platforms=("tpu",))


@pytest.mark.parametrize(
    ("op", "shapes", "quantity"),
    [
        (grouped_matmul, [(2**31, 1), (1, 1, 1), (1,)], "the length M"),
        (bmm, [(2**31, 1, 1), (2**31, 1, 1)], "the number of matrices"),
        (batch_fc, [(1, 1, 2**31), (1, 2**31, 1)], "the length K"),
        (moe_mlp, [(2**30, 1), (1, 1, 2), (1, 1, 1), (2**30, 2), (2**30, 2)], "the number of expert_ids"),
    ],
)
def test_sizes_above_the_limit_raise_at_trace_time(op, shapes, quantity):
    operands = map(jax.numpy.asarray, VALID_ARGUMENTS[op].values())
    operand_types = [jax.ShapeDtypeStruct(shape, x.dtype) for shape, x in zip(shapes, operands, strict=True)]
    with pytest.raises(ValueError, match=rf"{op.__name__}: {quantity} must be at most 2\^31 - 2\^16, got {2**31}"):
        jax.eval_shape(op, *operand_types)


def test_python_limits_match_kernel_limits():
    modules = [library.module for library in LIBRARIES.values() if library.is_built]
    if not modules:
        pytest.skip("no kernels were built")
    assert {(module.max_extent, module.max_batch_rank) for module in modules} == {(MAX_COUNT, MAX_BATCH_RANK)}


def test_concrete_sizes_are_checked_under_jit_too():
    with pytest.raises(ValueError, match="at most the 6 rows"):
        jax.jit(partial(grouped_matmul, group_sizes=np.array([4, 4])))(make_zeros(6, 4), make_zeros(2, 4, 5))
