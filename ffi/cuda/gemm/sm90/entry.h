// The TMA and wgmma kernel, for 16-bit, quantised and TF32 operands with aligned rows. It is built only for sm_90a.
#pragma once

#include <optional>
#include <vector>

#include "cuda/gemm/sm90/cost_model.h"
#include "cuda/kernel_entry.h"

namespace jaxgemm::cuda::sm90 {

extern const KernelEntry kEntry;

struct Estimate {
  KernelConfig config;
  double microseconds;
};

// Returns the cost model's time for each config that can implement `problem`.
std::vector<Estimate> estimate_candidates(const GemmProblem& problem, const Device& device,
                                          const CostConstants& constants = {});

// Returns the lowest estimate among the configs that may be the default, or nullopt if there is none.
std::optional<double> estimate_default_time(const GemmProblem& problem, const Device& device);

}  // namespace jaxgemm::cuda::sm90
