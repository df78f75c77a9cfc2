// Loads the bias, whose type is either the operand type T or the accumulator type.
#pragma once

#include "cuda/elements.cuh"
#include "problem/gemm_problem.h"

namespace jaxgemm::cuda {

template <class T>
__device__ Accumulator<T> load_bias_element(const Bias& bias, int64_t index) {
  const bool has_accumulator_type = bias.dtype != kTypeOf<T>;
  if (has_accumulator_type) return __ldg(static_cast<const Accumulator<T>*>(bias.data) + index);
  return Accumulator<T>(static_cast<const T*>(bias.data)[index]);
}

// Loads bias[index] and bias[index + 1] with one instruction. `index` must be even and the array aligned. Stored is the
// bias's element type.
template <class Stored>
__device__ auto load_bias_pair(const Bias& bias, int64_t index) {
  using Pair = std::conditional_t<kIs16Bit<Stored>, uint32_t, float2>;
  return __ldg(reinterpret_cast<const Pair*>(static_cast<const Stored*>(bias.data) + index));
}

}  // namespace jaxgemm::cuda
