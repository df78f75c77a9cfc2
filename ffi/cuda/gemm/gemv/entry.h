// The grouped GEMV kernel for decoding: a few 16-bit rows in each group, by quantised or 16-bit weights.
#pragma once

#include "cuda/kernel_entry.h"

namespace jaxgemm::cuda::gemv {

extern const KernelEntry kEntry;

}  // namespace jaxgemm::cuda::gemv
