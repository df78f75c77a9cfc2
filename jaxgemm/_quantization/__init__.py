"""Quantised weights: `Quantized`, `quantize`, block arithmetic and the table of formats."""
