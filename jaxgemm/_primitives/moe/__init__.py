"""The mixture-of-experts (MoE) layer: the fused operation, and its local and expert-parallel passes."""
