"""The autotuner, the tuning file and `use_tuning`. benchmarks/ reuses the models, routings, operands and timer."""
