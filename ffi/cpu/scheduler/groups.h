// Converts group sizes to row ranges. For any size values, every range lies inside the operands.
#pragma once

#include <algorithm>

#include "problem/gemm_problem.h"

namespace jaxgemm::cpu {

struct Range {
  int begin, end;

  int size() const { return end - begin; }
};

// Iterates over the local groups of one batch element. A global row is a row of the unsharded operand.
class GroupCursor {
 public:
  // Starts before the first group: get_rows() is then empty, and begins at that group's first row.
  GroupCursor(const GemmProblem& problem, const BatchOffsets& offsets) : extent_(problem.get_grouped_extent()) {
    if (problem.groups.is_dense) return;
    sizes_ = problem.groups.sizes + int64_t{offsets.sizes} * problem.groups.size_count;
    size_count_ = problem.groups.size_count;
    if (problem.groups.origin) {
      const int* origin = problem.groups.origin + 2 * int64_t{offsets.origin};
      next_group_ = origin[0];
      first_row_ = std::max(origin[1], 0);
    }
    const int64_t preceding_group_count = std::min<int64_t>(next_group_, size_count_);
    for (int64_t group = 0; group < preceding_group_count; ++group) end_ += get_group_size(group);
    begin_ = end_;
    is_dense_ = false;
  }

  void advance() {
    begin_ = end_;
    end_ += is_dense_ ? extent_ : get_group_size(next_group_++);
  }

  Range get_rows() const { return {to_local_row(begin_), to_local_row(end_)}; }

 private:
  int get_group_size(int64_t group) const {
    const bool exists = group >= 0 && group < size_count_;
    return exists ? std::max(sizes_[group], 0) : 0;
  }

  int to_local_row(int64_t global_row) const { return int(std::clamp<int64_t>(global_row - first_row_, 0, extent_)); }

  bool is_dense_ = true;
  int extent_;
  const int* sizes_ = nullptr;
  int size_count_ = 0;
  int first_row_ = 0;
  int64_t next_group_ = 0;
  int64_t begin_ = 0, end_ = 0;  // global rows: fewer than 2^31 sizes, each below 2^31, cannot overflow int64
};

}  // namespace jaxgemm::cpu
