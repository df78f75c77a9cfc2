#include "cuda/device.h"
#include "cuda/errors.h"
#include "cuda/launch.cuh"

namespace jaxgemm::cuda {
namespace {

// Compiled for the same targets as the sm80 and small kernels, so its ptxVersion is the target that the driver selects.
__global__ void probe_kernel() {}

}  // namespace

int get_device_ordinal() {
  int ordinal;
  check_cuda(cudaGetDevice(&ordinal));
  return ordinal;
}

int get_device_attribute(cudaDeviceAttr attribute) {
  int value;
  check_cuda(cudaDeviceGetAttribute(&value, attribute, get_device_ordinal()));
  return value;
}

Device get_current_device() {
  cudaFuncAttributes probe_attributes;
  check_cuda(cudaFuncGetAttributes(&probe_attributes, RegisteredKernel<probe_kernel>::kHandle));
  const int major = get_device_attribute(cudaDevAttrComputeCapabilityMajor);
  const int minor = get_device_attribute(cudaDevAttrComputeCapabilityMinor);

  Device device;
  device.sm_count = get_device_attribute(cudaDevAttrMultiProcessorCount);
  device.sm_shared_bytes = get_device_attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  device.code_arch = probe_attributes.ptxVersion;
  device.supports_sm90 = JAXGEMM_SM90 && major == 9 && minor == 0;
  return device;
}

}  // namespace jaxgemm::cuda
