"""Runs an operation shard by shard, on any mesh."""
