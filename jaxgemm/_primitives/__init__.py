"""The operations behind the public ops: GEMM, gated activation, routing and the MoE layer."""
