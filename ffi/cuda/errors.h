// Converts CUDA runtime errors to exceptions.
#pragma once

#include <cuda_runtime_api.h>

#include "problem/errors.h"

namespace jaxgemm::cuda {

inline void check_cuda(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // clears the error, which the next launch would otherwise report again
  throw std::runtime_error(concatenate("CUDA error: ", cudaGetErrorString(status)));
}

}  // namespace jaxgemm::cuda
