// The kernel for dense batches of tiny or narrow matrices.
#pragma once

#include "cuda/kernel_entry.h"

namespace jaxgemm::cuda::small {

extern const KernelEntry kEntry;

void launch(const GemmProblem& problem, const KernelConfig& config, const Device& device, cudaStream_t stream);

}  // namespace jaxgemm::cuda::small
