// Finds groups by prefix sums over their sizes.
#pragma once

#include "cuda/scheduler/group_sizes.cuh"

namespace jaxgemm::cuda {

// A scheduler maps each group's size to a length, and concatenates the groups on one axis of positions.
struct GroupRange {
  int group;
  Range rows;
  Range positions;  // the group's range on the concatenated axis
};

// A forward-only sliding window on 32 consecutive groups, one for each lane. All methods are warp-collective.
class GroupWindow {
 public:
  // Resets to before the first group.
  __device__ void reset() {
    first_group_ = -kWarpSize;
    positions_ = {0, 0};
  }

  __device__ bool has_advanced() const { return first_group_ > 0; }

  // These return the end of the window's last group, as a position and as a row.
  __device__ int get_window_end() const { return read_lane(positions_.end, kLastLane); }
  __device__ int get_end_row() const { return read_lane(rows_.end, kLastLane); }

  // Advances to the group that contains `position`, in the batch element at `offsets`. Returns false, with the window
  // on the last groups, if `position` is past the end. get_length(size) returns a group's length.
  template <class GetLength>
  __device__ bool seek(const GemmProblem& problem, const BatchOffsets& offsets, int position, GetLength get_length) {
    while (position >= get_window_end()) {
      if (first_group_ >= 0 && first_group_ + kWarpSize >= problem.groups.count) return false;
      advance_window(problem, offsets, get_length);
    }
    return true;
  }

  // Returns the sum of all groups' lengths, and leaves the window on the last groups.
  template <class GetLength>
  __device__ int compute_total_length(const GemmProblem& problem, const BatchOffsets& offsets, GetLength get_length) {
    reset();
    seek(problem, offsets, INT32_MAX, get_length);
    return get_window_end();
  }

  // Returns the group at `position`, which the window must contain.
  __device__ GroupRange find_group(int position) const {
    const int lane = __popc(__ballot_sync(kAllLanes, positions_.end <= position));
    GroupRange group_range;
    group_range.group = first_group_ + lane;
    group_range.rows = {read_lane(rows_.begin, lane), read_lane(rows_.end, lane)};
    group_range.positions = {read_lane(positions_.begin, lane), read_lane(positions_.end, lane)};
    return group_range;
  }

 private:
  template <class GetLength>
  __device__ void advance_window(const GemmProblem& problem, const BatchOffsets& offsets, GetLength get_length) {
    first_group_ += kWarpSize;
    const int group = first_group_ + get_lane_index();
    const bool is_in_bounds = group < problem.groups.count;

    const GroupSizes sizes(problem, offsets);
    const unsigned size = is_in_bounds ? sizes.get_size(group) : 0;
    const unsigned window_start =
        first_group_ == 0 ? sizes.compute_start_position() : read_lane(end_position_, kLastLane);
    end_position_ = sizes.get_saturating_plus()(window_start, inclusive_scan(size, sizes.get_saturating_plus()));
    const unsigned previous_end = __shfl_up_sync(kAllLanes, end_position_, 1);
    const unsigned start = get_lane_index() == 0 ? window_start : previous_end;
    rows_ = {sizes.get_row(start), sizes.get_row(end_position_)};

    const int length = is_in_bounds ? get_length(rows_.size()) : 0;
    const int end = get_window_end() + inclusive_scan(length);
    positions_ = {end - length, end};
  }

  int first_group_ = -kWarpSize;

  // This lane's group:
  Range rows_{};
  Range positions_{};
  unsigned end_position_ = 0;
};

}  // namespace jaxgemm::cuda
