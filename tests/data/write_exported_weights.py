"""Writes exported_weights.npz: small weights as each format's own exporter packs and dequantises them.

Run it in an environment with torch, transformers, gptqmodel, autoawq, compressed-tensors, nvidia-modelopt and gguf.
An array is named CASE/TENSOR. Each case has `expected`, the exporter's own dequantised weights, and `arguments`, its
other arguments as JSON. fp8 tensors are stored as their bytes, and `versions` lists the packages.
"""

import json
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import gguf
import numpy as np
import torch
from awq.modules.linear.gemm import WQLinear_GEMM
from awq.utils.packing_utils import dequantize_gemm
from compressed_tensors.compressors.base import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from gptqmodel.nn_modules.qlinear.torch import TorchLinear
from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

PACKAGES = ["transformers", "gptqmodel", "autoawq", "compressed-tensors", "nvidia-modelopt", "gguf"]
OUTPUT_PATH = Path(__file__).with_name("exported_weights.npz")
OUTPUT_COUNT, INPUT_COUNT = 32, 64

# The case name, the tensors, the other arguments, and the expected weights.
Case = tuple[str, dict[str, Any], dict[str, Any], Any]


def build_linear(group_indices: torch.Tensor) -> tuple[torch.nn.Linear, torch.Tensor, torch.Tensor]:
    """Returns a layer that is exact in 4 bits, its scales and its zero points (some are 0), both [groups, out]."""
    group_count = int(group_indices.max()) + 1
    scales = torch.randint(1, 64, (group_count, OUTPUT_COUNT)) / 256
    zero_points = torch.randint(0, 16, scales.shape).float()
    zero_points[:, 1::5] = 0
    codes = torch.randint(0, 16, (INPUT_COUNT, OUTPUT_COUNT))
    linear = torch.nn.Linear(INPUT_COUNT, OUTPUT_COUNT, bias=False)
    linear.weight.data = ((codes - zero_points[group_indices]) * scales[group_indices]).T.contiguous()
    return linear, scales, zero_points


def export_gptq() -> Iterator[Case]:
    for case_name, group_size in [("v1", 32), ("v2", 32), ("per_channel", -1), ("act_order", 32)]:
        group_indices = torch.arange(INPUT_COUNT, dtype=torch.int32) // (group_size % (INPUT_COUNT + 1))
        if case_name == "act_order":
            group_indices = group_indices[torch.randperm(INPUT_COUNT)]
        linear, scales, zero_points = build_linear(group_indices)
        module = TorchLinear(4, group_size, False, case_name == "act_order", INPUT_COUNT, OUTPUT_COUNT)
        module.pack_original(linear, scales.T, zero_points.T, group_indices)
        module.post_init()
        expected = module.dequantize_weight()
        if case_name != "v2":
            convert_gptq_v2_to_v1_format_module(module, SimpleNamespace(bits=4, pack_dtype=torch.int32))
        tensor_names = ["qweight", "qzeros", "scales"] + ["g_idx"] * (case_name == "act_order")
        arguments = {"group_size": group_size, "zero_offset": int(case_name != "v2")}
        yield f"gptq:{case_name}", {key: getattr(module, key) for key in tensor_names}, arguments, expected


def export_awq() -> Iterator[Case]:
    linear, scales, zero_points = build_linear(torch.arange(INPUT_COUNT) // 32)
    module = WQLinear_GEMM.from_linear(linear, 4, 32, scales=scales, zeros=zero_points)
    tensors = {key: getattr(module, key) for key in ("qweight", "qzeros", "scales")}
    yield "awq:gemm", tensors, {"group_size": 32}, dequantize_gemm(*tensors.values(), 4, 32)


def export_compressed_tensors() -> Iterator[Case]:
    group_settings = {"strategy": "group", "group_size": 32}
    fp4_settings, fp8_settings = {"num_bits": 4, "type": "float"}, {"num_bits": 8, "type": "float"}
    schemes = {
        "int4": ("pack-quantized", {"num_bits": 4, **group_settings}, (1, 32)),
        "int4_asymmetric": ("pack-quantized", {"num_bits": 4, "symmetric": False, **group_settings}, (1, 32)),
        "int8_packed": ("pack-quantized", {"num_bits": 8, "symmetric": False, "strategy": "channel"}, (1, 64)),
        "int8": ("int-quantized", {"num_bits": 8, "symmetric": False, "strategy": "tensor"}, (12, 64)),
        "fp8_tensor": ("float-quantized", {**fp8_settings, "strategy": "tensor"}, (12, 64)),
        "fp8_channel": ("float-quantized", {**fp8_settings, "strategy": "channel"}, (1, 64)),
        "fp8_block": ("float-quantized", {**fp8_settings, "strategy": "block", "block_structure": [4, 32]}, (4, 32)),
        "nvfp4": ("nvfp4-pack-quantized", {**fp4_settings, "strategy": "tensor_group", "group_size": 16}, (1, 16)),
        "mxfp4": ("mxfp4-pack-quantized", {**fp4_settings, **group_settings, "scale_dtype": torch.uint8}, (1, 32)),
    }
    for name, (format_name, settings, (block_rows, block_columns)) in schemes.items():
        if name == "nvfp4":
            settings["scale_dtype"] = torch.float8_e4m3fn
        scheme = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**settings))
        weight = 0.02 * torch.randn(12, INPUT_COUNT)
        blocks = weight.reshape(-1, block_rows, INPUT_COUNT // block_columns, block_columns)
        minimums, maximums = blocks.amin((1, 3)), blocks.amax((1, 3))
        if settings["strategy"] == "tensor":
            minimums, maximums = minimums.flatten(), maximums.flatten()
        state_dict = {"weight": weight}
        if name == "nvfp4":
            state_dict["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
        state_dict["weight_scale"], state_dict["weight_zero_point"] = calculate_qparams(
            minimums, maximums, scheme.weights, global_scale=state_dict.get("weight_global_scale")
        )
        compressor = BaseCompressor.get_value_from_registry(format_name)
        tensors = compressor.compress(state_dict, scheme)
        arguments = {"scheme": json.loads(scheme.model_dump_json())}
        yield f"compressed_tensors:{name}", tensors, arguments, compressor.decompress(tensors, scheme)["weight"]


def export_modelopt() -> Iterator[Case]:
    torch.jit.script = lambda function: function  # torch 2.16 removed it, and ModelOpt 0.49 needs it to be imported
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    weight, block_scales, tensor_scale = NVFP4QTensor.quantize(0.02 * torch.randn(12, INPUT_COUNT), 16)
    expected = weight.dequantize(torch.float32, scale=block_scales, double_scale=tensor_scale, block_sizes={-1: 16})
    tensors = {"weight": weight._quantized_data, "weight_scale": block_scales, "weight_scale_2": tensor_scale}
    yield "modelopt_nvfp4:linear", tensors, {}, expected


def export_transformers() -> Iterator[Case]:
    """gpt-oss's packer needs a GPU. Any bytes are valid MXFP4, so `blocks` is random."""
    blocks = torch.randint(0, 256, (2, 6, 2, 16), dtype=torch.uint8)
    scales = torch.randint(120, 130, (2, 6, 2), dtype=torch.uint8)
    expected = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).mT
    yield "mxfp4:experts", {"blocks": blocks, "scales": scales}, {}, expected

    for scale_format in ("float", "ue8m0"):
        config = FineGrainedFP8Config(weight_block_size=(4, 32), scale_fmt=scale_format)
        quantizer = SimpleNamespace(quantization_config=config)
        quantized_tensors = Fp8Quantize(quantizer).convert({"proj.weight": torch.randn(12, INPUT_COUNT)})
        tensors = {name.removeprefix("proj."): tensor for name, tensor in quantized_tensors.items()}
        expected = Fp8Dequantize(quantizer).convert(dict(tensors))["weight"]
        yield f"block_fp8:{scale_format}", tensors, {"block_shape": [4, 32]}, expected


def export_gguf() -> Iterator[Case]:
    """The gguf package cannot write Q4_K. Any bytes with finite scales are valid Q4_K, so its blocks are random."""
    rng = np.random.default_rng(0)
    weight = rng.standard_normal((6, INPUT_COUNT), np.float32)
    weight[0, :32] = 0.75  # a scale of 0 with a nonzero minimum
    for name in ("Q8_0", "Q4_0", "Q4_1", "Q4_K", "MXFP4"):
        quantization_type = gguf.GGMLQuantizationType[name]
        if name == "Q4_K":
            blocks = rng.integers(0, 256, (3, 2, 144), np.uint8)
            blocks[..., :4] = rng.uniform(0.001, 0.01, (3, 2, 2)).astype(np.float16).view(np.uint8)
            blocks[0, 0, :2] = blocks[1, 0, 4] = 0  # scales of 0, for a block and for a sub-block
            packed_bytes = blocks.reshape(3, -1)
        else:
            packed_bytes = gguf.quantize(weight, quantization_type)
        yield (
            f"gguf:{name}",
            {"data": packed_bytes},
            {"quantization_type": name},
            gguf.dequantize(packed_bytes, quantization_type),
        )


def convert_to_numpy(tensor: Any) -> np.ndarray:
    if isinstance(tensor, np.ndarray):
        return tensor
    is_fp8 = tensor.is_floating_point() and tensor.element_size() == 1
    return (tensor.view(torch.uint8) if is_fp8 else tensor).detach().numpy()


def main() -> None:
    torch.manual_seed(0)
    arrays: dict[str, Any] = {"versions": json.dumps({package: version(package) for package in PACKAGES})}
    for export in (
        export_gptq,
        export_awq,
        export_compressed_tensors,
        export_modelopt,
        export_transformers,
        export_gguf,
    ):
        for case, tensors, arguments, expected in export():
            arrays |= {f"{case}/{name}": convert_to_numpy(tensor) for name, tensor in tensors.items()}
            arrays[f"{case}/arguments"] = json.dumps(arguments)
            arrays[f"{case}/expected"] = torch.as_tensor(expected).detach().float().numpy()
    np.savez_compressed(OUTPUT_PATH, **arrays)


if __name__ == "__main__":
    main()
