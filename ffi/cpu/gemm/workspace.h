// The layout of the per-thread workspace that the GEMM, GEMV and quantised kernels share.
#pragma once

#include "cpu/kernel_arguments.h"

namespace jaxgemm::cpu {

struct alignas(64) KernelWorkspace {
  char packed_a[320 << 10];
  char packed_b[320 << 10];
  char accumulators[kMaxAccumulatorBytes];

  // Staging buffers for dequantising one region of a quantised b.
  char unpacked[128 << 10];
  char scales[33 << 10];
  char zero_points[33 << 10];
  char dequantized[40 << 10];
};

}  // namespace jaxgemm::cpu
