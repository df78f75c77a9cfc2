"""The cases of the GPU tables. Their labels, shapes and routings are those of benchmarks/timings."""

from dataclasses import replace

from cases import Case, list_both_passes, list_grouped_ops, make_layer_case

from jaxgemm._tuning.models import MODELS_BY_LABEL

DEEP_GEMM_SUFFIX = "-deep_gemm"


def _make_model_case(model: str, token_count: int, routing: str) -> Case:
    return make_layer_case(model, MODELS_BY_LABEL[model], token_count, routing)


def _make_chain_case(model: str, token_count: int) -> Case:
    return replace(_make_model_case(model, token_count, "uniform"), op="moe_chain", transpose_weights=True)


def _make_projection_case(model: str, projection: str, token_count: int, routing: str) -> Case:
    dims = MODELS_BY_LABEL[model].get_projection_dims(projection, token_count)
    return Case("grouped", f"{model}-{projection}", dims, routing)


_QWEN_LAYER = _make_model_case("qwen3-30b", 16384, "zipf")
_SONIC_LAYER = _make_model_case("sonic-7b", 24576, "uniform")
_GPT_OSS_LAYER = _make_model_case("gpt-oss", 16384, "zipf")

LAYER_CASES = list_both_passes(
    _QWEN_LAYER,
    _SONIC_LAYER,
    _make_model_case("sonic-512", 32768, "uniform"),
    _make_model_case("sonic-2048", 32768, "uniform"),
    _GPT_OSS_LAYER,
    _make_model_case("mixtral", 8192, "zipf"),
    _make_model_case("qwen3-next", 16384, "zipf"),
    _make_model_case("qwen3-30b", 2048, "zipf"),
    replace(_QWEN_LAYER, dtype="float16"),
    replace(_GPT_OSS_LAYER, op="gpt_oss_mlp", label="gpt-oss-biases"),
)

DECODE_FORMATS = {"qwen3-30b": ("bf16", "int8", "fp8", "int4", "mxfp4"), "gpt-oss": ("bf16", "mxfp4")}
DECODE_CASES = [
    _make_chain_case(model, token_count) for model in DECODE_FORMATS for token_count in (1, 8, 64, 512, 8192)
]

DENSE_CASES = list_both_passes(
    *(
        Case(op, label, dims, dtype=dtype)
        for op, label, dims, dtypes in [
            ("swiglu", "large", (65536, 2048), ["bfloat16"]),
            ("swiglu", "unaligned", (10001, 683), ["float32"]),
            ("batch_fc", "few-slots", (26, 2048, 16, 64), ["bfloat16", "float32"]),
            ("batch_fc", "many-slots", (300, 32, 9, 11), ["float32"]),
            ("batch_fc", "unaligned", (100, 8192, 33, 31), ["bfloat16", "float32"]),
            ("bmm", "tiny", (65536, 8, 16, 8), ["bfloat16", "float32"]),
            ("bmm", "large", (8, 4096, 4096, 4096), ["bfloat16", "float32"]),
            ("bmm", "attention", (256, 512, 64, 512), ["bfloat16"]),
            ("bmm", "unaligned", (64, 1001, 333, 777), ["bfloat16"]),
            ("bmm", "few-rows", (1, 16, 8192, 8192), ["bfloat16"]),
        ]
        for dtype in dtypes
    )
)

CONFIG_CASES = list_grouped_ops(
    *(
        _make_projection_case(model, projection, token_count, routing)
        for model, projections, token_count, routing in [
            ("qwen3-30b", ["down"], 16384, "zipf"),
            ("sonic-7b", ["down"], 24576, "uniform"),
            ("gpt-oss", ["up", "down"], 16384, "zipf"),
            ("qwen3-next", ["up", "down"], 16384, "zipf"),
            ("deepseek-shard", ["up", "down"], 16384, "zipf"),
            ("mixtral", ["up", "down"], 8192, "zipf"),
            ("qwen3-30b", ["up", "down"], 2048, "zipf"),
            ("qwen3-30b", ["up", "down"], 16384, "equal"),
            ("qwen3-30b", ["up", "down"], 16384, "hot"),
            ("qwen3-30b", ["up", "down"], 256, "uniform"),
        ]
        for projection in projections
    ),
    *(
        Case("grouped", "sweep", (rows_per_group * group_count, k, n, group_count), routing)
        for rows_per_group, k, n, group_count, routing in [
            (64, 4096, 3072, 64, "uniform"),
            (192, 1024, 1024, 256, "uniform"),
            (256, 7168, 4096, 16, "uniform"),
            (384, 2048, 2048, 64, "uniform"),
            (512, 7168, 4096, 32, "uniform"),
            (768, 3072, 1280, 48, "zipf"),
            (1024, 512, 4096, 96, "uniform"),
            (1536, 5120, 3072, 20, "zipf"),
            (2048, 1024, 512, 32, "uniform"),
            (300, 1408, 2816, 60, "zipf"),
            (96, 2560, 1536, 160, "zipf"),
            (512, 1024, 1024, 8, "zipf"),
        ]
    ),
    Case("grouped", "f32", (65536, 1024, 1024, 32), "zipf", dtype="float32"),
    Case("grouped", "f16", (131072, 2048, 1536, 128), "zipf", dtype="float16"),
    Case("grouped", "unaligned", (65536, 1001, 1499, 64), "zipf"),
    Case("grouped", "lora-shrink", (65536, 2048, 16, 1024), "zipf"),
    Case("grouped", "lora-expand", (65536, 16, 2048, 1024), "zipf"),
    Case("grouped", "graph", (1048576, 64, 32, 48), "zipf", dtype="float32"),
)

PEER_CASES = [
    *list_both_passes(_QWEN_LAYER, _SONIC_LAYER),
    *(case for case in DECODE_CASES if case.label == "qwen3-30b"),
    *list_grouped_ops(
        _make_projection_case("gpt-oss", "up", 16384, "zipf"),
        _make_projection_case("qwen3-30b", "up", 16384, "zipf"),
        _make_projection_case("sonic-7b", "up", 24576, "uniform"),
    ),
    # DeepGEMM can corrupt the CUDA context, so it has separate cases, and they come last.
    *(
        replace(case, label=case.label + DEEP_GEMM_SUFFIX)
        for case in [
            _make_projection_case("qwen3-30b", "up", 16384, "equal"),
            _make_projection_case("deepseek-shard", "up", 16384, "zipf"),
        ]
    ),
]
