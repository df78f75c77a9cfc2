// Index arithmetic for host and device code.
#pragma once

#include <cstddef>
#include <cstdint>

#ifdef __CUDACC__
#define JAXGEMM_HOST_DEVICE __host__ __device__
#else
#define JAXGEMM_HOST_DEVICE
#endif

namespace jaxgemm {

// The maximum extent of an axis: 2^31 - 2^16, so that an int index one tile past the end does not overflow.
constexpr int kMaxExtent = 0x7fff0000;

template <class Int>
JAXGEMM_HOST_DEVICE constexpr Int ceil_div(Int value, int divisor) {
  return (value + divisor - 1) / divisor;
}

template <class Int>
JAXGEMM_HOST_DEVICE constexpr Int round_up(Int value, int multiple) {
  return ceil_div(value, multiple) * multiple;
}

}  // namespace jaxgemm
