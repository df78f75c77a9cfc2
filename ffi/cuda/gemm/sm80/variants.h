// The compiled variants of the sm80 kernel. A new tile height needs only a line in kVariants.
#pragma once

#include <cuda_runtime_api.h>

#include "cuda/kernel_config.h"
#include "problem/gemm_problem.h"

namespace jaxgemm::cuda::sm80 {

// The tile width of every variant.
constexpr int kColumns = 128;

struct Variant {
  DType dtype;  // the compute type; an operand of a narrower type is upcast
  Arithmetic arithmetic;
  LoadMethod load_method;
  int rows;

  constexpr KernelConfig get_config() const { return {arithmetic, load_method, rows, kColumns}; }

  // True if the variant supports a quantised B. The 64-row FMA tile has too few free registers.
  JAXGEMM_HOST_DEVICE constexpr bool can_dequantize() const {
    return load_method == LoadMethod::registers && (arithmetic == Arithmetic::mma || rows == 32);
  }

  // True if the variant is compiled for `arch`, such as 75. For any other target its kernel traps.
  JAXGEMM_HOST_DEVICE constexpr bool supports_arch(int arch) const {
    const bool is_ampere = arch >= 80;
    if (load_method == LoadMethod::cp_async && !is_ampere) return false;
    if (arithmetic == Arithmetic::mma) return is_ampere || dtype == DType::f16;
    return dtype != DType::bf16 || !is_ampere;  // from sm_80 on, bf16 always uses tensor cores
  }
};

// Variants that buffer operands in registers can hold only half as many accumulators.
constexpr Variant kVariants[] = {
    // f16 has tensor cores on every GPU.
    {DType::f16, Arithmetic::mma, LoadMethod::cp_async, 128},
    {DType::f16, Arithmetic::mma, LoadMethod::cp_async, 32},
    {DType::f16, Arithmetic::mma, LoadMethod::registers, 64},
    // bf16 has tensor cores from Ampere on.
    {DType::bf16, Arithmetic::mma, LoadMethod::cp_async, 128},
    {DType::bf16, Arithmetic::mma, LoadMethod::cp_async, 32},
    {DType::bf16, Arithmetic::mma, LoadMethod::registers, 64},
    {DType::bf16, Arithmetic::fma, LoadMethod::registers, 64},
    {DType::bf16, Arithmetic::fma, LoadMethod::registers, 32},
    // f32 has tensor cores only as TF32.
    {DType::f32, Arithmetic::mma, LoadMethod::cp_async, 128},
    {DType::f32, Arithmetic::mma, LoadMethod::cp_async, 32},
    {DType::f32, Arithmetic::mma, LoadMethod::registers, 64},
    {DType::f32, Arithmetic::fma, LoadMethod::cp_async, 64},
    {DType::f32, Arithmetic::fma, LoadMethod::cp_async, 32},
    {DType::f32, Arithmetic::fma, LoadMethod::registers, 64},
    {DType::f32, Arithmetic::fma, LoadMethod::registers, 32},
    // f64 accumulators take twice the registers.
    {DType::f64, Arithmetic::fma, LoadMethod::cp_async, 32},
    {DType::f64, Arithmetic::fma, LoadMethod::registers, 32},
};

// Launches the variant with kType and kArithmetic that matches `config`. Each instantiation has its own source file, so
// that they compile in parallel.
template <DType kType, Arithmetic kArithmetic>
void launch_variant(const GemmProblem& problem, const KernelConfig& config, int sm_count, cudaStream_t stream);

}  // namespace jaxgemm::cuda::sm80
