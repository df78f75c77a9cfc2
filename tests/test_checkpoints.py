"""jaxgemm.checkpoints, on bytes that each format's own exporter wrote. The scripts in data/ generate them."""

import dataclasses
import json
import re
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from cases import make_mesh
from checks import assert_close, assert_exact, make_normal
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jaxgemm import Quantized, checkpoints, grouped_matmul, quantize

DATA_DIRECTORY = Path(__file__).parent / "data"
EXPORTED_ARRAYS = dict(np.load(DATA_DIRECTORY / "exported_weights.npz"))
CASES = sorted({key.split("/")[0] for key in EXPORTED_ARRAYS} - {"versions", "gptq:act_order"})
VALUE_DTYPES = ["int8", "int4", "uint4", "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"]


def read_case(case):
    """Returns the case's tensors, its other arguments, and the exporter's dequantised weights."""
    tensors = {key.split("/")[1]: array for key, array in EXPORTED_ARRAYS.items() if key.startswith(f"{case}/")}
    return tensors, json.loads(tensors.pop("arguments").item()), tensors.pop("expected")


def load_case(case, tensors, arguments):
    load = getattr(checkpoints, f"from_{case.split(':')[0]}")
    return load(tensors, **arguments) if case.startswith("compressed_tensors") else load(**tensors, **arguments)


@pytest.mark.parametrize("case", CASES)
def test_loader_matches_exporter_dequantization(case):
    tensors, arguments, expected = read_case(case)
    stacked_weights = load_case(case, {name: np.stack([tensor] * 2) for name, tensor in tensors.items()}, arguments)
    weights = load_case(case, tensors, arguments)
    jax.tree.map(lambda stack, unstacked: assert_exact(stack[1], unstacked, unstacked.dtype), stacked_weights, weights)
    actual = weights.dequantize(jnp.float32)
    if case in ("gguf:Q4_1", "gguf:Q4_K", "modelopt_nvfp4:linear"):
        assert_close(actual, expected, 16)  # a zero point, or a product of two scales, is rounded
    elif case == "compressed_tensors:nvfp4":
        assert_close(actual, expected, 4, jnp.bfloat16)  # the exporter dequantises in bf16
    else:
        assert_exact(actual, expected)


@pytest.mark.parametrize("case", ["gptq:v1", "gguf:Q4_K", "compressed_tensors:nvfp4"])
def test_gemm_with_loaded_weights(kernels, case):
    tensors, arguments, expected = read_case(case)
    is_transposed = not case.startswith("gptq")
    matrix = expected.T if is_transposed else expected
    x, weights = make_normal(0, (2, len(matrix)), jnp.bfloat16), load_case(case, tensors, arguments)[None]
    y = grouped_matmul(x, weights, [2], transpose_rhs=is_transposed, implementation=kernels)
    assert_close(y, oracles.compute_grouped_gemm(x, matrix[None], [2]), 8)


def test_gptq_zero_point_of_0_borrows_from_the_next_nibble():
    qzeros = np.array([[0x73008905 - 0x11111111]], np.int32)
    qweight = np.full((1, 8), 0x88888888, np.uint32).view(np.int32)
    weights = checkpoints.from_gptq(qweight, qzeros, np.ones((1, 8), np.float16), 8)
    assert weights.dequantize(jnp.float32)[0].tolist() == [3, 8, -1, 0, 8, 8, 5, 1]


def test_documented_act_order_sample():
    manual_text = (Path(__file__).parents[1] / "docs" / "quantization.md").read_text()
    sample_globals = {}
    exec(
        re.search(r"^## Published.*?^### GPTQ.*?^```python\n(.*?)^```", manual_text, re.DOTALL | re.MULTILINE)[1],
        sample_globals,
    )
    tensors, arguments, expected = read_case("gptq:act_order")
    # The second expert has the same tensors with the identity permutation in g_idx.
    stacked_tensors = {name: np.stack([tensor] * 2) for name, tensor in tensors.items()}
    stacked_tensors["g_idx"][1] = np.arange(64) // 32
    second_expert = load_case("gptq", {name: tensors[name] for name in tensors if name != "g_idx"}, arguments)
    weights, input_permutation = sample_globals["load_act_order"](**stacked_tensors, group_size=32)
    x, sizes = make_normal(0, (5, 64), jnp.float32), np.array([3, 2])
    with jax.default_matmul_precision("highest"):
        y = sample_globals["multiply_act_order"](x, weights, input_permutation, sizes)
    assert_close(
        y, oracles.compute_grouped_gemm(x, np.stack([expected, second_expert.dequantize(jnp.float32)]), sizes), 64
    )


@pytest.mark.parametrize("case", [case for case in CASES if not case.endswith((":int8", "_tensor", ":fp8_channel"))])
def test_truncated_tensor_error_names_both_shapes(case):
    """In the excluded cases, no other tensor depends on the weight's last axis."""
    tensors, arguments, _ = read_case(case)
    for name, tensor in tensors.items():
        if tensor.ndim > 1:
            truncated_tensor = tensor[..., : tensor.shape[-1] // 2 - (name == "data")]
            with pytest.raises(ValueError, match=rf"^from_.*{name}.*") as exception_info:
                load_case(case, tensors | {name: truncated_tensor}, arguments)
            assert len(set(re.findall(r"\([\d, ]+\)", str(exception_info.value)))) >= 2


def override_scheme(**overrides):
    return {"scheme": read_case("compressed_tensors:int4")[1]["scheme"]["weights"] | overrides}


@pytest.mark.parametrize(
    ("case", "tensor_changes", "argument_changes", "message"),
    [
        ("gguf:Q4_0", {}, {"quantization_type": "Q6_K"}, "Q4_K, MXFP4, got 'Q6_K'"),
        ("gptq:v1", {}, {"group_size": 0}, "group_size .* got 0"),
        ("gptq:v1", {}, {"zero_offset": 2}, "zero_offset .* got 2"),
        ("awq:gemm", {"qzeros": np.zeros((2, 4), np.int8)}, {}, "qzeros must be uint32 or int32, got int8"),
        ("modelopt_nvfp4:linear", {"weight_scale_2": np.ones(3)}, {}, r"weight_scale_2 .*\(\).*\(3,\)"),
        ("compressed_tensors:int4", {}, override_scheme(num_bits=3), r"got \('int', 3\)"),
        ("compressed_tensors:int4", {}, override_scheme(strategy="token"), "strategy .* got 'token'"),
        ("compressed_tensors:int4", {}, override_scheme(symmetric=False), "must have 'weight_zero_point'"),
        ("compressed_tensors:int4", {"weight_g_idx": np.arange(64) % 2}, {}, "weight_g_idx .* out of order"),
    ],
)
def test_unknown_format_raises(case, tensor_changes, argument_changes, message):
    tensors, arguments, _ = read_case(case)
    with pytest.raises((ValueError, TypeError), match=message):
        load_case(case, tensors | tensor_changes, arguments | argument_changes)


@pytest.mark.parametrize("case", [case for case in CASES if "compressed" not in case or "4" in case])
def test_loader_memory_is_under_3_times_the_packed_size(case):
    """The total includes the device's copy of the tensors, the temporaries and the result."""
    tensors, arguments, _ = read_case(case)
    constants = {name: tensors.pop(name) for name in ["weight_shape"] if name in tensors}
    stacks = {name: jax.ShapeDtypeStruct((4096, *tensor.shape), tensor.dtype) for name, tensor in tensors.items()}
    memory = (
        jax.jit(lambda stacks: load_case(case, stacks | constants, arguments)).lower(stacks).compile().memory_analysis()
    )
    assert memory.temp_size_in_bytes + memory.output_size_in_bytes < 2 * memory.argument_size_in_bytes


@pytest.fixture
def orbax():
    return pytest.importorskip("orbax.checkpoint")


def assert_same_trees(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)  # the treedef includes the block shapes
    jax.tree.map(lambda x, y: assert_exact(x, y, y.dtype), actual, expected)


class Model(NamedTuple):
    layers: list
    mask: jax.Array


def test_restore_preserves_dtypes_and_block_shapes(orbax, tmp_path, monkeypatch):
    """K = 192 with a block size of 128, which cannot be inferred from the array shapes."""
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    layers = [
        Quantized(jnp.asarray(rng.integers(0, 16, (3, 192)).astype(jnp.dtype(name))), jnp.ones((3, 2)), None, (1, 128))
        for name in VALUE_DTYPES
    ]
    layers[2] = dataclasses.replace(layers[2], zero_points=jnp.full((3, 2), 9, jnp.uint4))
    layers[5] = dataclasses.replace(layers[5], scales=layers[5].scales.astype(jnp.float8_e8m0fnu))
    model = Model(layers, jnp.full(3, 15, jnp.uint4))
    checkpoints.save("model", model)
    assert_same_trees(checkpoints.restore("model"), model._asdict())
    assert_same_trees(checkpoints.restore("model", jax.eval_shape(lambda: model)), model)
    with orbax.StandardCheckpointer() as checkpointer:
        assert set(checkpointer.restore(tmp_path / "model")["layers"][0]) == {"values", "scales", "zero_points"}

    for overrides, message in [
        ({"block_shape": (1, 96)}, r"layers\[2\] must have block_shape \(1, 128\)"),
        ({"values": layers[1].values}, r"layers\[2\].values must be uint4 \(3, 192\) as stored, got int4"),
        ({"scales": jnp.ones((3, 3))}, r"layers\[2\].scales .*\(3, 2\).*\(3, 3\)"),
        ({"zero_points": None}, "must have zero_points"),
    ]:
        target = model._replace(layers=[*layers[:2], dataclasses.replace(layers[2], **overrides), *layers[3:]])
        with pytest.raises(ValueError, match=message):
            checkpoints.restore("model", target)
    with pytest.raises(FileNotFoundError):
        checkpoints.restore("missing")


@pytest.mark.usefixtures("orbax")
@pytest.mark.parametrize("axis_types", ["explicit", "auto"])
def test_restore_uses_the_target_sharding(axis_types, tmp_path):
    weights = quantize(make_normal(0, (2, 64, 6), jnp.float32), jnp.uint4, (32, 1))
    checkpoints.save(tmp_path / "weights", weights)
    sharding = NamedSharding(make_mesh(axis_types, a=2, b=2), P("a", "b"))
    target = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), weights)
    restored = checkpoints.restore(tmp_path / "weights", target)
    assert_same_trees(restored, weights)
    assert all(x.sharding.is_equivalent_to(sharding, 3) for x in jax.tree.leaves(restored))


@pytest.mark.usefixtures("orbax")
@pytest.mark.parametrize("has_target", [True, False])
def test_checkpoint_from_commit_74ebbf9_restores(has_target):
    w = jnp.zeros((2, 2, 64))
    target = {name: jax.eval_shape(lambda name=name: quantize(w, name, (1, 32))) for name in VALUE_DTYPES}
    restored = checkpoints.restore(DATA_DIRECTORY / "released_checkpoint", target if has_target else None)
    for name, expected in np.load(DATA_DIRECTORY / "released_weights.npz").items():
        assert restored[name].dtype == name
        assert_exact(restored[name].dequantize(jnp.float32), expected)


@pytest.mark.parametrize(
    ("length", "zero_point", "message"), [(192, None, "blocks of 96 and of 128"), (64, 3, "either int4 or uint4")]
)
def test_ambiguous_checkpoint_without_metadata_needs_a_target(orbax, tmp_path, length, zero_point, message):
    zero_points = zero_point and jnp.full((1, 2), zero_point, jnp.int4)
    with orbax.StandardCheckpointer() as checkpointer:
        checkpointer.save(
            tmp_path / "w", {"w": Quantized(jnp.ones((1, length), jnp.int4), jnp.ones((1, 2)), zero_points)}
        )
    with pytest.raises(ValueError, match=f"{message}.*pass a target"):
        checkpoints.restore(tmp_path / "w")
