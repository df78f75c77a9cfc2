// Split-K, for a result with too few tiles to occupy the threads. Each split writes partial accumulators to the call's
// workspace, and they are reduced in order. The splits depend on shapes and group sizes, never on the thread count.
#pragma once

#include "cpu/scheduler/subproblems.h"

namespace jaxgemm::cpu {

constexpr int64_t kMaxSplitKWorkspaceBytes = 16 << 20;

int64_t get_split_k_workspace_bytes(const WorkspaceQuery& query);

class SplitK {
 public:
  // Each split begins at a multiple of k_alignment within its subproblem.
  SplitK(const GemmProblem& problem, int k_alignment);

  bool is_enabled() const { return k_per_split_ > 0; }

  // Returns 0 for a subproblem that is not split.
  int count_splits(const Subproblem& subproblem) const {
    const bool is_split = is_enabled() && subproblem.total_k > k_per_split_;
    return is_split ? int(ceil_div(subproblem.total_k, k_per_split_)) : 0;
  }

  Subproblem get_split(const Subproblem& subproblem, int split_index) const;

  // The [m, n] partial accumulators of a split. global_split_index indexes the splits of all subproblems.
  char* get_partials(int64_t global_split_index) const;

  // Writes the result of a subproblem whose splits have all finished.
  void reduce_partials(const Subproblem& subproblem, int64_t first_split_index) const;

 private:
  const GemmProblem& problem_;
  int k_per_split_ = 0;
  int64_t bytes_per_split_;
};

}  // namespace jaxgemm::cpu
