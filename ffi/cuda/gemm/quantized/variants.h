// The compiled variants of the quantized kernel.
#pragma once

#include <cuda_runtime_api.h>

#include "cuda/gemm/sm80/variants.h"
#include "cuda/kernel_config.h"
#include "problem/gemm_problem.h"

namespace jaxgemm::cuda::quantized {

using sm80::kColumns;

constexpr int kDecodingRows = 16;

struct Variant {
  Arithmetic arithmetic;
  LoadMethod load_method;
  int rows;
  int stages;

  constexpr KernelConfig get_config() const { return {arithmetic, load_method, rows, kColumns}; }

  // True if the variant is compiled for `arch`, such as 75. For any other target its kernel traps.
  JAXGEMM_HOST_DEVICE constexpr bool supports_arch(int arch, DType dtype) const {
    if (arithmetic == Arithmetic::wgmma) return arch == 90;
    if (load_method == LoadMethod::cp_async) return arch >= 80 && (arch != 90 || rows == kDecodingRows);
    return arch < 80 && dtype == DType::f16;
  }
};

// The stage counts allow four 16-row blocks or two 128-row blocks on an H100's SM, and three 16-row blocks or two
// 128-row blocks on an A100's.
constexpr Variant kVariants[] = {
    {Arithmetic::mma, LoadMethod::cp_async, kDecodingRows, 4},  {Arithmetic::mma, LoadMethod::cp_async, 128, 3},
    {Arithmetic::mma, LoadMethod::registers, kDecodingRows, 2}, {Arithmetic::mma, LoadMethod::registers, 64, 2},
    {Arithmetic::wgmma, LoadMethod::cp_async, 128, 4},
};

// Launches the variant with kArithmetic that matches `config`. Each arithmetic has its own source file, since wgmma is
// built only for sm_90a.
template <Arithmetic kArithmetic>
void launch_variant(const GemmProblem& problem, const KernelConfig& config, int sm_count, cudaStream_t stream);

}  // namespace jaxgemm::cuda::quantized
