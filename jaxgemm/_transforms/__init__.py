"""The rules that all operations share: abstract evaluation, autodiff, batching, sharding and lowering."""
