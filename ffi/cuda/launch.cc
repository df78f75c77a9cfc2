#include "cuda/launch.h"

#include <mutex>
#include <set>
#include <vector>

#include "cuda/device.h"
#include "cuda/errors.h"

namespace jaxgemm::cuda {
namespace {

// The list is a function-local static, since other files' static initialisers register kernels in any order.
std::vector<const void*>& get_registered_kernels() {
  static std::vector<const void*> kernels;
  return kernels;
}

void load_kernel(const void* kernel) {
  cudaFuncAttributes attributes;
  const cudaError_t status = cudaFuncGetAttributes(&attributes, kernel);
  // A kernel that was built only for other architectures is never selected on this GPU.
  const bool has_no_code = status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction;
  if (has_no_code) cudaGetLastError();
  else check_cuda(status);
}

// Sets the limit to the device's maximum, so that concurrent launches from other threads cannot lower it.
void raise_shared_memory_limit(const void* kernel, const cudaFuncAttributes& attributes, int dynamic_bytes) {
  constexpr int kBytesWithoutOptIn = 48 * 1024;
  const int static_bytes = attributes.sharedSizeBytes;
  if (static_bytes + dynamic_bytes <= kBytesWithoutOptIn) return;
  const int max_block_bytes = get_device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, max_block_bytes - static_bytes));
}

// Only code that was compiled for sm_90 or later executes griddepcontrol.wait, on any GPU. CUDA graphs support
// programmatic dependent launch from driver 12.3 on.
bool supports_programmatic_launch(const cudaFuncAttributes& attributes) {
  constexpr int kMinDriverVersion = 12030;
  int driver_version;
  check_cuda(cudaDriverGetVersion(&driver_version));
  return attributes.ptxVersion >= 90 && driver_version >= kMinDriverVersion;
}

}  // namespace

const void* register_kernel(const void* kernel) {
  get_registered_kernels().push_back(kernel);
  return kernel;
}

void load_kernels() {
  static std::mutex mutex;
  static std::set<int> loaded_devices;
  const int ordinal = get_device_ordinal();
  {
    const std::lock_guard lock(mutex);
    if (loaded_devices.count(ordinal) > 0) return;
  }
  // Kernels are loaded without the lock: a load may wait for a collective, which needs the other GPUs' threads to pass
  // this point.
  for (const void* kernel : get_registered_kernels()) load_kernel(kernel);
  const std::lock_guard lock(mutex);
  loaded_devices.insert(ordinal);
}

int get_max_blocks_per_sm(const void* kernel, int thread_count, int shared_bytes) {
  if (shared_bytes > 0) {
    cudaFuncAttributes attributes;
    check_cuda(cudaFuncGetAttributes(&attributes, kernel));
    raise_shared_memory_limit(kernel, attributes, shared_bytes);
  }
  int block_count;
  check_cuda(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&block_count, kernel, thread_count, shared_bytes));
  return block_count;
}

void launch_registered_kernel(const void* kernel, const Grid& grid, cudaStream_t stream, void** arguments) {
  cudaFuncAttributes attributes;
  check_cuda(cudaFuncGetAttributes(&attributes, kernel));
  raise_shared_memory_limit(kernel, attributes, grid.shared_bytes);

  cudaLaunchAttribute options[2] = {};
  int option_count = 0;
  if (grid.cluster_size > 1) {
    cudaLaunchAttribute& cluster = options[option_count++];
    cluster.id = cudaLaunchAttributeClusterDimension;
    cluster.val.clusterDim = {unsigned(grid.cluster_size), 1, 1};
  }
  if (supports_programmatic_launch(attributes)) {
    cudaLaunchAttribute& programmatic_launch = options[option_count++];
    programmatic_launch.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    programmatic_launch.val.programmaticStreamSerializationAllowed = 1;
  }

  cudaLaunchConfig_t config{};
  config.gridDim = dim3(cast_extent(grid.block_count, "the number of blocks"));
  config.blockDim = dim3(grid.thread_count);
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = stream;
  config.attrs = options;
  config.numAttrs = option_count;
  check_cuda(cudaLaunchKernelExC(&config, kernel, arguments));
}

}  // namespace jaxgemm::cuda
