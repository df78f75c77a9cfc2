// Kernel registration and launch, and the device side of programmatic dependent launch: from sm_90 on, a kernel may
// start while its predecessor in the stream is still running.
#pragma once

#include <type_traits>

#include "cuda/launch.h"

namespace jaxgemm::cuda {

// Every thread must call this before it accesses global memory. ptxas may hoist an __ldg above it, so
// tools/check_sass checks the order in the SASS.
__device__ inline void grid_dependency_sync() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Once every block has called this or exited, the next kernel may run up to its grid_dependency_sync. Its blocks occupy
// any free SM resources, so call this only if those are evenly distributed. Call it after grid_dependency_sync, so that
// at most two kernels are resident.
__device__ inline void launch_dependent_grids() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Any use of kHandle registers the kernel during static initialisation, so every kernel that is launched is registered.
template <auto kKernel, class Signature = std::decay_t<decltype(kKernel)>>
struct RegisteredKernel;

template <auto kKernel, class... Parameters>
struct RegisteredKernel<kKernel, void (*)(Parameters...)> {
  static inline const void* const kHandle = register_kernel(reinterpret_cast<const void*>(kKernel));

  static void launch(const Grid& grid, cudaStream_t stream, const Parameters&... arguments) {
    const void* addresses[] = {&arguments...};
    launch_registered_kernel(kHandle, grid, stream, const_cast<void**>(addresses));
  }
};

template <auto kKernel, class... Arguments>
void launch_kernel(const Grid& grid, cudaStream_t stream, const Arguments&... arguments) {
  RegisteredKernel<kKernel>::launch(grid, stream, arguments...);
}

}  // namespace jaxgemm::cuda
