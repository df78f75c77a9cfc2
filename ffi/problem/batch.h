// The batch axes of a GEMM, and the matrices that each batch element uses.
#pragma once

#include "problem/common.h"

namespace jaxgemm {

// An offset into each array: in matrices for a, b and result, and in vectors for bias, sizes and origin.
struct BatchOffsets {
  int a, b, result, bias, sizes, origin;
};

struct BatchAxes {
  static constexpr int kMaxRank = 9;  // bmm's batch axis and 8 nested vmaps

  int rank = 0;
  int count = 1;                    // the number of batch elements
  bool has_varying_groups = false;  // sizes or origin differ between batch elements; never along reduction axes
  int extent[kMaxRank] = {};
  BatchOffsets stride[kMaxRank] = {};  // innermost axis first; 0 where an array is broadcast

  // Adds an outermost axis, or merges it with the current outermost axis if every array is contiguous across both.
  void append_axis(int axis_extent, const BatchOffsets& axis_stride);
};

// Each element of `parallel` has its own result, which is summed over the elements of `reduction`.
struct Batch {
  BatchAxes parallel, reduction;
};

// Returns `base` plus the offsets of batch element `index` of `axes`.
JAXGEMM_HOST_DEVICE inline BatchOffsets advance_offsets(BatchOffsets base, const BatchAxes& axes, int index) {
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
  for (int axis = 0; axis < axes.rank; ++axis) {
    // The outermost axis is usually the only one, and needs no division.
    const int outer_index = axis + 1 < axes.rank ? index / axes.extent[axis] : 0;
    const int coordinate = index - outer_index * axes.extent[axis];
    const BatchOffsets& stride = axes.stride[axis];
    base.a += coordinate * stride.a;
    base.b += coordinate * stride.b;
    base.result += coordinate * stride.result;
    base.bias += coordinate * stride.bias;
    base.sizes += coordinate * stride.sizes;
    base.origin += coordinate * stride.origin;
    index = outer_index;
  }
  return base;
}

}  // namespace jaxgemm
