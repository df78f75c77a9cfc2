// The kernel for every GPU, type and alignment: an Ampere-style multistage mainloop, with mma.sync or FMA arithmetic.
#pragma once

#include "cuda/kernel_entry.h"

namespace jaxgemm::cuda::sm80 {

extern const KernelEntry kEntry;

}  // namespace jaxgemm::cuda::sm80
