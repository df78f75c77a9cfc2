// The entry points of every GEMM on a GPU.
#pragma once

#include <cuda_runtime_api.h>

#include "problem/gemm_problem.h"
#include "problem/kernel_request.h"

namespace jaxgemm::cuda {

// Launches the config that `request` names, or the default one if it names none.
void launch_gemm(const GemmProblem& problem, const KernelRequest& request, cudaStream_t stream);

// Launches a K-grouped GEMM (wgrad) that has a WgradEpilogue. The bias gradient is fused if the selected kernel's
// should_fuse_bias_gradient is true, and is otherwise a second GEMM.
void launch_wgrad(const GemmProblem& problem, const KernelRequest& request, cudaStream_t stream);

}  // namespace jaxgemm::cuda
