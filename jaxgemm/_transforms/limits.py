"""The size limits of 32-bit indexing. An operation that exceeds one raises at trace time."""

import jax

# The kernels' limits on an extent and on the batch rank, from ffi/problem/. They apply even without the kernels.
MAX_COUNT = 2**31 - 2**16
MAX_BATCH_RANK = 9


def require_index_range(op: str, description: str, count: int) -> None:
    if not jax.export.is_symbolic_dim(count) and count > MAX_COUNT:
        raise ValueError(f"{op}: {description} must be at most 2^31 - 2^16, got {count}. Split it over several calls.")
