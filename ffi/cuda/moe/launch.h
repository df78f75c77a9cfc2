// Launches the MoE layer's kernels other than its GEMMs.
#pragma once

#include <cuda_runtime_api.h>

#include "problem/routing.h"
#include "problem/swiglu.h"

namespace jaxgemm::cuda {

void launch_swiglu(const Swiglu& swiglu, cudaStream_t stream);
void launch_swiglu_backward(const SwigluBackward& backward, cudaStream_t stream);
void launch_route(const RoutingProblem& routing, cudaStream_t stream);
void launch_combine(const CombineProblem& problem, cudaStream_t stream);

// Returns the number of partitions, one for each block, in which to sort `assignment_count` assignments.
int get_routing_partition_count(int64_t assignment_count);
constexpr int kMaxRoutingPartitions = 64;

}  // namespace jaxgemm::cuda
