"""The MoE layers that the autotuner and benchmarks/ time."""

from typing import NamedTuple

from .._gate import Gate


class Model(NamedTuple):
    """The configuration of a model's MoE layer."""

    expert_count: int
    top_k: int
    width: int  # D
    hidden_width: int  # F
    has_bias: bool = False
    gate: Gate = Gate()

    def get_layer_dims(self, token_count: int) -> tuple[int, ...]:
        """Returns (token_count, expert_count, top_k, width, hidden_width)."""
        return token_count, self.expert_count, self.top_k, self.width, self.hidden_width

    def get_projection_dims(self, projection: str, token_count: int) -> tuple[int, ...]:
        """Returns M, K, N and the group count of the grouped GEMM of `projection`, which is "up" or "down"."""
        k, n = {"up": (self.width, 2 * self.hidden_width), "down": (self.hidden_width, self.width)}[projection]
        return token_count * self.top_k, k, n, self.expert_count


# The values of `tune --model`.
MODELS = {
    "gpt-oss-20b": Model(32, 4, 2880, 2880, True, Gate(alpha=1.702, limit=7.0, up_offset=1.0, interleaved=True)),
    "granite-1b-a400m": Model(32, 8, 1024, 512),
    "mixtral-8x7b": Model(8, 2, 4096, 14336),
    "olmoe-1b-7b": Model(64, 8, 2048, 1024),
    "qwen3-30b-a3b": Model(128, 8, 2048, 768),
    "qwen3-next-80b-a3b": Model(512, 10, 2048, 512),
}

_FINE_GRAINED_MODEL = Model(128, 8, 1536, 256)

# Keyed by the label in the names of benchmark cases, and in benchmarks/timings.
MODELS_BY_LABEL = {
    "gpt-oss": MODELS["gpt-oss-20b"],
    "granite": MODELS["granite-1b-a400m"],
    "mixtral": MODELS["mixtral-8x7b"],
    "olmoe": MODELS["olmoe-1b-7b"],
    "qwen3-30b": MODELS["qwen3-30b-a3b"],
    "qwen3-next": MODELS["qwen3-next-80b-a3b"],
    "deepseek-shard": Model(32, 1, 7168, 2048),  # 32 of 256 experts get 1 of a token's 8 assignments, on average
    "fine-grained": _FINE_GRAINED_MODEL,
    # The layers that SonicMoE reports.
    "sonic-7b": _FINE_GRAINED_MODEL,
    "sonic-512": Model(128, 8, 4096, 512),
    "sonic-2048": Model(64, 4, 4096, 2048),
}
