// The per-thread workspace, huge pages and untyped element access.
#pragma once

#include "cpu/kernel_arguments.h"

namespace jaxgemm::cpu {

struct alignas(64) ThreadWorkspace {
  char kernel[kMaxKernelWorkspaceBytes];  // each kernel defines its own layout
  char gate_input[kMaxAccumulatorBytes];  // a tile's GEMM result, before the gate epilogue
};

// Returns the calling thread's workspace, which is allocated on its first GEMM and freed when it exits.
ThreadWorkspace& get_thread_workspace();

// XLA's large result buffers are newly mapped. Faulting them in 4 KiB at a time can take longer than computing them.
void advise_huge_pages(void* data, int64_t bytes);

inline char* get_element_address(void* data, int64_t index, DType dtype) {
  return static_cast<char*>(data) + index * get_dtype_bytes(dtype);
}

inline const char* get_element_address(const void* data, int64_t index, DType dtype) {
  return static_cast<const char*>(data) + index * get_dtype_bytes(dtype);
}

inline double read_accumulator(const void* data, int64_t index, DType dtype) {
  return dtype == DType::f64 ? static_cast<const double*>(data)[index] : static_cast<const float*>(data)[index];
}

inline void write_accumulator(void* data, int64_t index, DType dtype, double value) {
  if (dtype == DType::f64) static_cast<double*>(data)[index] = value;
  else static_cast<float*>(data)[index] = float(value);
}

}  // namespace jaxgemm::cpu
