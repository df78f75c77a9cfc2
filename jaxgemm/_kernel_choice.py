"""Forces kernel configs, for tests and tuning.

A GEMM is identified by its signature: a string with its handler, shapes and dtypes. Ops read the `KernelChoice` at
trace time, and it is part of JAX's cache keys.
"""

import dataclasses
from collections.abc import Callable, Mapping

import jax


@dataclasses.dataclass(frozen=True)
class KernelChoice:
    # (signature, config name) pairs. JAX hashes a KernelChoice at every call, and a frozenset caches its hash.
    forced_configs: frozenset[tuple[str, str]] = frozenset()
    logs_launches: bool = False
    # Called with the signature and backend of each dense GEMM that is lowered with `implementation=None`.
    on_dense_gemm: Callable[[str, str], None] | None = None

    def get_forced_config(self, signature: str) -> str:
        """The config forced for `signature`, or "" if the library selects one."""
        return dict(self.forced_configs).get(signature, "")

    def force_configs(self, configs: Mapping[str, str]) -> "KernelChoice":
        """A copy in which `configs`, keyed by signature, override the forced configs."""
        merged_configs = {**dict(self.forced_configs), **configs}
        return dataclasses.replace(self, forced_configs=frozenset(merged_configs.items()))


def qualify_config(implementation: str, config: str) -> str:
    """A config name that other implementations ignore, since a program may be lowered for several platforms."""
    return f"{implementation}/{config}"


def resolve_config(implementation: str, config: str) -> str:
    """The inverse of `qualify_config`. Returns "" if `config` belongs to another implementation."""
    prefix, _, name = config.rpartition("/")
    return name if prefix in ("", implementation) else ""


# `kernel_choice.value` is the current KernelChoice, and `with kernel_choice(value):` sets it.
kernel_choice = jax.make_user_context(KernelChoice())
