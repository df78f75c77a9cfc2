#include "cpu/kernel_selector.h"

#include <algorithm>

#include "cpu/instruction_sets.h"

namespace jaxgemm::cpu {
namespace {

constexpr std::string_view kByShape = "by_shape";
constexpr std::string_view kInPlace = "in_place";
constexpr std::string_view kPanels = "panels";

}  // namespace

KernelSelector::KernelSelector(const GemmProblem& problem, const KernelRequest& request) : problem_(problem) {
  const KernelTable& table = get_kernel_table();
  for (int index = 0; index < table.gemm_kernel_count; ++index) {
    const KernelEntry& kernel = table.gemm_kernels[index];
    if (problem.batch_invariant && !kernel.is_batch_invariant) continue;
    if (kernel.can_implement(problem)) kernels_[kernel_count_++] = &kernel;
  }
  const std::string_view default_config = problem.batch_invariant ? kPanels : kByShape;
  apply_config(resolve_config(request, default_config, [&] { return list_configs(request.config); }));
}

std::vector<std::string_view> KernelSelector::list_configs(std::string_view requested_config) const {
  std::vector<std::string_view> configs{kByShape, kInPlace, kPanels};
  if (problem_.batch_invariant) configs = {kPanels};
  else if (!problem_.a.k_major) configs = {kByShape};  // no GEMV kernel applies, so the policies are equivalent

  // The tuner times every listed config. If is_tunable is false, a kernel is listed only if requested_config names it.
  const bool is_tunable = kernel_count_ > 1 && !problem_.batch_invariant;
  for (int index = 0; index < kernel_count_; ++index) {
    if (is_tunable || kernels_[index]->name == requested_config) configs.push_back(kernels_[index]->name);
  }
  return configs;
}

void KernelSelector::apply_config(std::string_view config) {
  const auto remove_kernels = [&](auto predicate) {
    kernel_count_ = int(std::remove_if(kernels_, kernels_ + kernel_count_, predicate) - kernels_);
  };
  if (config == kInPlace) {
    policy_ = SelectionPolicy::in_place;
  } else if (config == kPanels) {
    policy_ = SelectionPolicy::panels;
    remove_kernels([](const KernelEntry* kernel) { return !kernel->is_batch_invariant; });
  } else if (config != kByShape) {
    remove_kernels([&](const KernelEntry* kernel) { return kernel->name != config; });
    k_alignment_ = kernels_[0]->block_sizes.kr;
  }

  // A batch kernel applies to the whole problem, so it takes priority over every per-subproblem selection.
  const SubproblemShape shape{problem_.shape.m, problem_.shape.n, problem_.shape.k, 0};
  for (int index = 0; index < kernel_count_ && !batch_kernel_; ++index) {
    const KernelEntry* kernel = kernels_[index];
    if (!kernel->run_batch) continue;
    if (kernel_count_ == 1 || !kernel->is_preferred || kernel->is_preferred(problem_, shape, policy_)) {
      batch_kernel_ = kernel;
    }
  }
  remove_kernels([](const KernelEntry* kernel) { return kernel->run_batch != nullptr; });
}

}  // namespace jaxgemm::cpu
