// The device properties that kernel selection depends on.
#pragma once

#include <cuda_runtime_api.h>

namespace jaxgemm::cuda {

struct Device {
  int sm_count;
  int sm_shared_bytes;
  int code_arch;       // the compilation target in use, such as 80: at most the GPU's compute capability
  bool supports_sm90;  // the compute capability is 9.0, and the sm90 kernels were built

  // True if cp.async and the bf16 and TF32 forms of mma.sync are available.
  bool has_ampere_instructions() const { return code_arch >= 80; }
};

// Queries the device at each launch, so that no state is shared between GPUs.
Device get_current_device();

// These two functions query the current CUDA device.
int get_device_ordinal();
int get_device_attribute(cudaDeviceAttr attribute);

}  // namespace jaxgemm::cuda
