"""The GEMM primitive: its operands, its shard computation and its transformation rules."""
