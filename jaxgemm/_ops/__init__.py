"""The public ops. Each validates its arguments, then applies one differentiable operation under jit."""
