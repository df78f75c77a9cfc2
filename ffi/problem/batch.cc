#include "problem/batch.h"

#include "problem/errors.h"

namespace jaxgemm {
namespace {

// Whether outer_stride == inner_stride * inner_extent for every array.
bool is_contiguous(const BatchOffsets& outer_stride, const BatchOffsets& inner_stride, int64_t inner_extent) {
  for (auto array : {&BatchOffsets::a, &BatchOffsets::b, &BatchOffsets::result, &BatchOffsets::bias,
                     &BatchOffsets::sizes, &BatchOffsets::origin}) {
    if (outer_stride.*array != inner_stride.*array * inner_extent) return false;
  }
  return true;
}

}  // namespace

void BatchAxes::append_axis(int axis_extent, const BatchOffsets& axis_stride) {
  count = cast_extent(int64_t{count} * axis_extent, "the number of batch elements");
  has_varying_groups |= axis_stride.sizes != 0 || axis_stride.origin != 0;
  if (rank > 0 && is_contiguous(axis_stride, stride[rank - 1], extent[rank - 1])) {
    extent[rank - 1] *= axis_extent;
    return;
  }
  require(rank < kMaxRank, "at most ", kMaxRank, " nested batch axes can map different operands, got at least ",
          rank + 1);
  extent[rank] = axis_extent;
  stride[rank] = axis_stride;
  ++rank;
}

}  // namespace jaxgemm
