// Resolves a call's config, and selects a kernel table entry for each subproblem.
#pragma once

#include "cpu/kernel_table.h"
#include "problem/kernel_request.h"

namespace jaxgemm::cpu {

// A config is the name of a SelectionPolicy, or of a kernel, which then runs every subproblem.
class KernelSelector {
 public:
  // Throws if request.config names a config that cannot implement `problem`.
  KernelSelector(const GemmProblem& problem, const KernelRequest& request);

  // The highest-priority kernel that is preferred for `shape`. It depends on shapes alone, never on the tiling.
  const KernelEntry& select_kernel(const SubproblemShape& shape) const {
    const KernelEntry* const* kernel = kernels_;
    const KernelEntry* const* last_kernel = kernels_ + kernel_count_ - 1;
    while (kernel != last_kernel && (*kernel)->is_preferred && !(*kernel)->is_preferred(problem_, shape, policy_)) {
      ++kernel;
    }
    return **kernel;
  }

  // The kernel that computes whole batch elements of the problem; null if the problem is tiled.
  const KernelEntry* get_batch_kernel() const { return batch_kernel_; }

  // Returns the alignment, in elements, of the start of each split-K range.
  int get_k_alignment() const { return k_alignment_; }

 private:
  void apply_config(std::string_view config);
  std::vector<std::string_view> list_configs(std::string_view requested_config) const;

  const GemmProblem& problem_;
  SelectionPolicy policy_ = SelectionPolicy::by_shape;
  const KernelEntry* kernels_[kMaxKernelCount];  // the eligible entries, in descending priority
  int kernel_count_ = 0;
  const KernelEntry* batch_kernel_ = nullptr;
  int k_alignment_ = 1;
};

}  // namespace jaxgemm::cpu
