// Loads and launches kernels. Every kernel is launched through launch_kernel, in launch.cuh.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace jaxgemm::cuda {

struct Grid {
  int64_t block_count;
  int thread_count;      // per block
  int shared_bytes = 0;  // dynamic shared memory per block
  int cluster_size = 1;
};

// Adds `kernel` to those that load_kernels loads, during static initialisation. Returns `kernel`.
const void* register_kernel(const void* kernel);

// Loads the registered kernels onto the current GPU, once. A lazy load at the first launch waits for all running
// kernels, and deadlocks if one of them is a collective that waits for this GPU.
void load_kernels();

// Returns the number of blocks of a registered kernel that fit on one SM, with `shared_bytes` of dynamic shared memory
// each.
int get_max_blocks_per_sm(const void* kernel, int thread_count, int shared_bytes);

void launch_registered_kernel(const void* kernel, const Grid& grid, cudaStream_t stream, void** arguments);

}  // namespace jaxgemm::cuda
