"""Backends compute one shard, on the compiled kernels or the jnp reference. `protocol.py` is their interface."""
