// The kernel for 16-bit activations by quantised weights in the common block shapes. It runs the sm80 mainloop and
// epilogue, but keeps the weights packed in shared memory, and dequantizes them in registers.
#pragma once

#include "cuda/kernel_entry.h"

namespace jaxgemm::cuda::quantized {

extern const KernelEntry kEntry;

}  // namespace jaxgemm::cuda::quantized
