// Reads group sizes on the device, and clamps them so that every row range is in bounds for any values.
#pragma once

#include "cuda/warp.cuh"
#include "problem/gemm_problem.h"

namespace jaxgemm::cuda {

// The half-open range [begin, end). size() is negative if begin > end.
struct Range {
  int begin, end;

  __device__ int size() const { return end - begin; }
};

// Adds two values of at most `limit`, which is below 2^31, so the sum cannot overflow.
struct SaturatingPlus {
  unsigned limit;

  __device__ unsigned operator()(unsigned x, unsigned y) const { return min(x + y, limit); }
};

// Warp-collective. Prefetches the first 32 cache lines of sizes, which a scheduler would otherwise load serially.
__device__ inline void prefetch_sizes(const Groups& groups) {
  constexpr int kSizesPerCacheLine = 128 / sizeof(int);
  const int index = get_lane_index() * kSizesPerCacheLine;
  if (index < groups.size_count) asm volatile("prefetch.global.L1 [%0];" ::"l"(groups.sizes + index));
}

// One batch element's group sizes. A position is a row index in the unsharded operand. Sizes and their sums saturate at
// the end of the local rows. Group indices are relative to the first local group.
class GroupSizes {
 public:
  __device__ GroupSizes(const GemmProblem& problem, const BatchOffsets& offsets)
      : groups_(problem.groups), sizes_(problem.groups.sizes + int64_t{offsets.sizes} * problem.groups.size_count) {
    const int* origin = problem.groups.origin + 2 * int64_t{offsets.origin};
    first_group_ = problem.groups.origin ? __ldg(origin) : 0;
    first_position_ = problem.groups.origin ? max(__ldg(origin + 1), 0) : 0;
    end_position_ = min(unsigned(first_position_) + problem.get_grouped_extent(), unsigned(INT32_MAX));
  }

  __device__ unsigned get_end_position() const { return end_position_; }
  __device__ SaturatingPlus get_saturating_plus() const { return {end_position_}; }

  // Returns the local row at `position`, or 0 if it precedes this shard.
  __device__ int get_row(unsigned position) const { return max(int(position) - first_position_, 0); }

  __device__ unsigned get_size(int group) const {
    if (groups_.is_dense) return end_position_;
    const int64_t index = int64_t{first_group_} + group;
    return index >= 0 && index < groups_.size_count ? load_size(index) : 0;
  }

  // Warp-collective. Returns the position of the first local group.
  __device__ unsigned compute_start_position() const {
    const int preceding_group_count = min(max(first_group_, 0), groups_.size_count);
    if (preceding_group_count == 0) return 0;

    unsigned sum = 0;
#pragma unroll 1
    for (int group = get_lane_index(); group < preceding_group_count; group += kWarpSize) {
      sum = get_saturating_plus()(sum, load_size(group));
    }
    return reduce_lanes(sum, get_saturating_plus());
  }

 private:
  __device__ unsigned load_size(int index) const {
    const unsigned size = max(__ldg(sizes_ + index), 0);
    return min(size, end_position_);
  }

  const Groups& groups_;
  const int* sizes_;
  int first_group_;
  int first_position_;
  unsigned end_position_;
};

}  // namespace jaxgemm::cuda
