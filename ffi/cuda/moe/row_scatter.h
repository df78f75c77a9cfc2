// Writes the MoE layer's tokens as rows sorted by expert.
#pragma once

#include <cuda_runtime_api.h>

#include "problem/routing.h"

namespace jaxgemm::cuda {

void launch_row_scatter(const RowScatter& scatter, cudaStream_t stream);

}  // namespace jaxgemm::cuda
