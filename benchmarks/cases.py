"""The benchmark cases of run.py: shapes, dtypes, routings and transformations."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from jaxgemm._tuning.models import MODELS_BY_LABEL, Model

GROUPED_OPS = ("grouped", "grouped_transpose_rhs", "grouped_transpose_lhs")
# A single layer; a layer with gpt-oss's biases and gate; a chain of layers in one program.
LAYER_OPS = ("moe_mlp", "gpt_oss_mlp", "moe_chain")


@dataclass(frozen=True)
class Case:
    op: str
    label: str
    dims: tuple[int, ...]  # the arguments of the op's function in workloads.py
    routing: str = ""
    backward: bool = False  # the forward pass and every gradient
    mode: str = "jit"
    dtype: str = "bfloat16"
    transpose_weights: bool = False  # moe_mlp's weights are [E, N, K], as PyTorch stores them
    weights_dtype: str = ""  # the dtype of a routed op's weights, if it differs from `dtype`
    tiny: bool = False  # reduced to a size that only checks that the code runs

    @property
    def has_row_results(self) -> bool:
        """Whether the case is routed, and each result row depends on only one input row."""
        return bool(self.routing) and not self.backward and self.op != "grouped_transpose_lhs"

    @property
    def name(self) -> str:
        dims, direction = "x".join(map(str, self.dims)), "backward" if self.backward else "forward"
        dtypes = f"{self.dtype}-on-{self.weights_dtype}" if self.weights_dtype else self.dtype
        return "/".join(filter(None, (self.op, self.label, dims, self.routing, direction, self.mode, dtypes)))


_GPU_MODEL_LABELS = ("qwen3-30b", "mixtral", "olmoe", "qwen3-next", "gpt-oss", "deepseek-shard", "fine-grained")
BASE_MODEL = "qwen3-30b"  # its shape is fixed while the routing, token count and transformation vary
GRANITE = MODELS_BY_LABEL["granite"]  # small enough for a CPU at full size
GPT_OSS_GATE = MODELS_BY_LABEL["gpt-oss"].gate
FRESH_LABEL = "fresh"  # the label of the grouped GEMMs whose shapes --seed draws
CPU_SHAPES = {"long": (2048, 1024, 1024, 32), "short": (2048, 512, 256, 128), "decode": (64, 2048, 768, 64)}


class CaseScale(NamedTuple):
    """The size of the cases on one platform. A CPU runs a subset of a GPU's cases, with smaller shapes."""

    is_gpu: bool
    width_divisor: int
    token_count: int

    def scale_model(self, label: str) -> Model:
        model, divisor = MODELS_BY_LABEL[label], self.width_divisor
        return model._replace(width=model.width // divisor, hidden_width=model.hidden_width // divisor)


def make_layer_case(label: str, model: Model, token_count: int, routing: str) -> Case:
    return Case("moe_mlp", label, model.get_layer_dims(token_count), routing)


def list_grouped_ops(*cases: Case) -> list[Case]:
    """Returns each of `cases` as the forward GEMM, as dgrad and as wgrad."""
    return [replace(case, op=op) for case in cases for op in GROUPED_OPS]


def list_both_passes(*cases: Case) -> list[Case]:
    return [replace(case, backward=backward) for case in cases for backward in (False, True)]


def _list_grouped_cases(label: str, dims: tuple[int, ...], routing: str) -> list[Case]:
    """Returns a training step of one grouped GEMM, and each of that step's three GEMMs alone."""
    case = Case("grouped", label, dims, routing)
    return [replace(case, backward=True), *list_grouped_ops(case)]


def _list_gpu_expert_cases(scale: CaseScale) -> Iterator[Case]:
    token_count = scale.token_count
    for label in _GPU_MODEL_LABELS:
        model = scale.scale_model(label)
        yield from _list_grouped_cases(f"{label}-up", model.get_projection_dims("up", token_count), "skewed")
        yield Case("grouped", f"{label}-down", model.get_projection_dims("down", token_count), "skewed", backward=True)
        yield Case("grouped", f"{label}-decode", model.get_projection_dims("up", 8), "balanced")
        yield make_layer_case(f"{label}-decode", model, 8, "balanced")
        yield from list_both_passes(make_layer_case(label, model, token_count, "skewed"))
    model = scale.scale_model(BASE_MODEL)
    for routing in ("equal", "balanced", "hot", "sparse"):
        yield from _list_grouped_cases(f"{BASE_MODEL}-up", model.get_projection_dims("up", token_count), routing)
    for decode_token_count in (1, 128):
        yield Case("grouped", f"{BASE_MODEL}-decode", model.get_projection_dims("up", decode_token_count), "balanced")


def _list_cpu_expert_cases(scale: CaseScale) -> Iterator[Case]:
    for label, dims in CPU_SHAPES.items():
        yield from _list_grouped_cases(label, dims, "skewed")
    model = scale.scale_model(BASE_MODEL)
    up_dims = model.get_projection_dims("up", scale.token_count)
    for routing in ("hot", "sparse"):
        yield Case("grouped", f"{BASE_MODEL}-up", up_dims, routing, backward=True)
    yield replace(make_layer_case("granite-decode", GRANITE, 1, "balanced"), transpose_weights=True)
    yield from list_both_passes(replace(make_layer_case("granite", GRANITE, 256, "skewed"), transpose_weights=True))
    yield make_layer_case(f"{BASE_MODEL}-decode", model, 8, "balanced")
    for label in (BASE_MODEL, "mixtral", "gpt-oss"):
        yield from list_both_passes(make_layer_case(label, scale.scale_model(label), scale.token_count, "skewed"))


def _list_fresh_cases(seed: int) -> Iterator[Case]:
    """Yields grouped GEMMs whose dimensions are drawn log-uniformly from `seed`, with no alignment."""
    rng = np.random.default_rng(seed)
    log_min_dims = np.log([32, 16, 16, 8])  # M, K, N and the group count
    log_max_dims = np.log([10_000, 1500, 1500, 300])
    for _ in range(12):
        dims = np.exp(rng.uniform(log_min_dims, log_max_dims)).round().astype(int)
        yield Case("grouped", FRESH_LABEL, tuple(dims.tolist()), "dirichlet", backward=True)


def _list_skinny_cases(scale: CaseScale) -> Iterator[Case]:
    row_count, width, adapter_count = 4 * scale.token_count, 2048 // scale.width_divisor, 4096 if scale.is_gpu else 1024
    yield Case("grouped", "lora-shrink", (row_count, width, 16, adapter_count), "skewed", backward=True)
    yield Case("grouped", "lora-expand", (row_count, 8, width, adapter_count), "sparse")
    yield Case("grouped", "graph", (64 * scale.token_count, 64, 32, 48), "skewed", backward=True, dtype="float32")


def _list_dense_cases(scale: CaseScale) -> Iterator[Case]:
    width, row_count = 4096 // scale.width_divisor, 4 * scale.token_count
    yield from list_both_passes(
        Case("bmm", "large", (8, width, width, width)),
        Case("bmm", "tiny", (row_count, 8, 16, 8)),
        Case("batch_fc", "few-slots", (26, 2048, 16, 64)),
        Case("batch_fc", "many-slots", (300, 32, 9, 11)),
        Case("swiglu", "joined", (row_count, width)),
        Case("swiglu_pair", "pair", (row_count, width)),
        Case("gemm", "square", (width, width, width)),
        Case("gemm_packed", "few-rows", (16, 2 * width, 2 * width)),
        Case("batched_gemm", "shared-b", (32, width // 4, width, width // 2)),
        Case("matmul", "flattened", (8, width // 4, width, width // 2)),
        Case("matmul_with_head", "attention", (8, width // 2, 8, 64, width // 4)),
        Case("gemv", "square", (4 * width, 4 * width)),
    )


def _list_random_cases(scale: CaseScale, seed: int) -> Iterator[Case]:
    """Yields cases whose shapes are drawn from `seed`, so that no heuristic can be fitted to them."""
    rng, width = np.random.default_rng(seed), 4096 // scale.width_divisor

    def draw_dims(*max_dims: int, alignment: int = 1) -> tuple[int, ...]:
        return tuple(alignment * int(np.ceil(max_dim / alignment / 8 ** rng.random())) for max_dim in max_dims)

    # Most peers reject widths that are not a multiple of 8.
    for (label, alignment), op in itertools.product((("random", 8), ("random-unaligned", 1)), GROUPED_OPS):
        dims = draw_dims(16 * scale.token_count, width, width, alignment=alignment) + draw_dims(128)
        yield Case(op, label, dims, str(rng.choice(["balanced", "skewed", "sparse"])))
    yield Case(
        "moe_mlp",
        "random",
        (*draw_dims(scale.token_count, 128, 8), *draw_dims(width, width // 2, alignment=8)),
        "skewed",
        True,
    )
    yield Case("bmm", "random", draw_dims(64, width, width, width), backward=True)
    yield Case("batch_fc", "random", draw_dims(300, 2048, 64, 64), backward=True)
    yield Case("swiglu", "random", draw_dims(4 * scale.token_count, 2 * width), backward=True)


def _list_transformed_cases(scale: CaseScale) -> Iterator[Case]:
    model, token_count, width = scale.scale_model(BASE_MODEL), scale.token_count // 4, 2048 // scale.width_divisor
    for case in list_both_passes(
        Case("grouped", f"{BASE_MODEL}-up", model.get_projection_dims("up", token_count), "skewed"),
        make_layer_case(BASE_MODEL, model, token_count, "skewed"),
        Case("bmm", "medium", (4, width, width, width)),
        Case("batch_fc", "few-slots", (26, 256, 16, 64)),
        Case("swiglu", "joined", (4 * token_count, width)),
        Case("gemm", "square", (width, width, width)),
    ):
        yield from (replace(case, mode=mode) for mode in ("eager", "vmap", "shard_map"))


def _list_scaling_cases(scale: CaseScale) -> Iterator[Case]:
    row_count, width = 16 * scale.token_count, 1024 // scale.width_divisor
    for label, m, group_count in (
        ("scaling", row_count, 32),
        ("scaling-rows", 10 * row_count, 32),
        ("scaling-groups", row_count, 320),
    ):
        yield Case("grouped", label, (m, width, width, group_count), "balanced", backward=True)


def _list_mixed_dtype_cases(cases: list[Case], *labels: str) -> list[Case]:
    """Returns the jitted forward cases with one of `labels`, changed to f32 rows and bf16 weights."""
    return [
        replace(case, dtype="float32", weights_dtype="bfloat16")
        for case in cases
        if case.label in labels and case.has_row_results and case.mode == "jit"
    ]


def _list_gpu_cases(seed: int) -> list[Case]:
    """Returns the GPU cases: bf16, except the graph layer, the mixed-dtype cases and f32 `bmm` and `batch_fc`."""
    scale = CaseScale(is_gpu=True, width_divisor=1, token_count=16384)
    cases = [*_list_gpu_expert_cases(scale), *_list_skinny_cases(scale), *_list_dense_cases(scale)]
    f32_cases = [replace(case, dtype="float32") for case in cases if case.op in ("bmm", "batch_fc")]
    cases += _list_mixed_dtype_cases(cases, BASE_MODEL, f"{BASE_MODEL}-decode")
    return [
        *cases,
        *_list_random_cases(scale, seed),
        *_list_transformed_cases(scale),
        *_list_scaling_cases(scale),
        *f32_cases,
    ]


def _list_cpu_cases(seed: int) -> list[Case]:
    """Returns the CPU cases, most in both bf16 and f32. There are few, since the peers are slow."""
    scale = CaseScale(is_gpu=False, width_divisor=8, token_count=256)
    cases = [
        *_list_cpu_expert_cases(scale),
        *_list_fresh_cases(seed),
        *_list_skinny_cases(scale),
        *_list_dense_cases(scale),
    ]
    # A backward case includes the forward pass.
    cases += [case for case in _list_transformed_cases(scale) if case.routing or case.backward]
    # The cases labelled "fresh" replace the random grouped GEMMs.
    f32_only_cases = [case for case in _list_random_cases(scale, seed) if case.op not in GROUPED_OPS]
    f32_only_cases += _list_scaling_cases(scale)
    mixed_dtype_cases = _list_mixed_dtype_cases(cases, "long", "decode", "granite", "granite-decode")
    return cases + [replace(case, dtype="float32") for case in cases + f32_only_cases] + mixed_dtype_cases


def make_tiny_case(case: Case) -> Case:
    """Returns `case` with dimensions that are small enough for the simulator."""
    max_dims = (
        (32, 4, 2, 64, 64) if case.op in LAYER_OPS else (128, 64, 64, 4) if case.routing else (16,) * len(case.dims)
    )
    return replace(case, dims=tuple(map(min, case.dims, max_dims)), tiny=True)


def list_all_cases(is_gpu: bool, seed: int) -> list[Case]:
    """Returns the cases with their ops interleaved round-robin, so that an interrupted run has timed every op."""
    cases_by_op: dict[str, list[Case]] = {}
    for case in dict.fromkeys(_list_gpu_cases(seed) if is_gpu else _list_cpu_cases(seed)):
        cases_by_op.setdefault(case.op, []).append(case)
    return [case for cases in itertools.zip_longest(*cases_by_op.values()) for case in cases if case]
