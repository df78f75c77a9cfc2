#include "cuda/kernel_table.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "cuda/gemm/gemv/entry.h"
#include "cuda/gemm/quantized/entry.h"
#include "cuda/gemm/sm80/entry.h"
#include "cuda/gemm/sm90/entry.h"
#include "cuda/gemm/small/entry.h"
#include "problem/errors.h"

namespace jaxgemm::cuda {
namespace {

constexpr const KernelEntry* kKernelTable[] = {
    &small::kEntry,      // dense batches of tiny or narrow matrices
    &sm80::kEntry,       // every GPU, type and alignment
    &sm90::kEntry,       // Hopper's TMA and wgmma
    &quantized::kEntry,  // 16-bit activations by quantised weights in the common block shapes
    &gemv::kEntry,       // a few 16-bit rows in each group, by quantised or 16-bit weights
};

// The sm80 kernel can implement every problem.
constexpr const KernelEntry* kFallbackKernels[] = {&sm80::kEntry};

// Returns the lowest-cost candidate of the first priority that has one. can_implement and estimate_cost run at every
// launch, so they are not called for later priorities.
template <size_t kKernelCount>
Candidate select_fastest_candidate(const KernelEntry* const (&kernels)[kKernelCount], const GemmProblem& problem,
                                   const Device& device) {
  std::vector<std::pair<Priority, Candidate>> ranked_candidates;
  for (const KernelEntry* kernel : kernels) {
    for (const KernelConfig& config : kernel->list_configs(problem, device)) {
      const Priority priority = kernel->get_priority(problem, config, device);
      if (priority != Priority::on_request) ranked_candidates.push_back({priority, {kernel, config}});
    }
  }
  std::stable_sort(ranked_candidates.begin(), ranked_candidates.end(),
                   [](const auto& x, const auto& y) { return x.first < y.first; });

  std::optional<Candidate> best_candidate;
  Priority best_priority{};
  Cost best_cost{};
  for (const auto& [priority, candidate] : ranked_candidates) {
    if (best_candidate && priority != best_priority) break;
    if (!candidate.kernel->can_implement(problem, candidate.config, device)) continue;
    const Cost cost = candidate.kernel->estimate_cost(problem, candidate.config, device);
    if (!best_candidate || cost < best_cost) {
      best_candidate = candidate;
      best_priority = priority;
      best_cost = cost;
    }
  }
  require(best_candidate.has_value(), "no CUDA kernel can implement a GEMM with m = ", problem.shape.m,
          ", n = ", problem.shape.n, " and k = ", problem.shape.k, " in ", problem.get_compute_dtype());
  return *best_candidate;
}

// Returns `problem` with a fixed m, one group and no batch axes.
GemmProblem make_canonical_problem(GemmProblem problem) {
  constexpr int kCanonicalRowCount = 4096;
  problem.shape.m = kCanonicalRowCount;
  (problem.a.k_major ? problem.a.rows : problem.a.columns) = kCanonicalRowCount;
  problem.a.matrix_count = 1;
  problem.b.matrix_count = 1;
  problem.result.matrix_count = 1;
  problem.groups.count = 1;
  problem.groups.size_count = 1;
  problem.batch = {};
  return problem;
}

// The selection is independent of m, the groups and the batch, and make_plan disables split-K.
Candidate select_batch_invariant_candidate(const GemmProblem& problem, const Device& device) {
  // If A or B is empty, every kernel writes the same zeros.
  if (problem.a.rows == 0 || problem.b.matrix_count == 0)
    return select_fastest_candidate(kFallbackKernels, problem, device);

  const Candidate candidate = select_fastest_candidate(kKernelTable, make_canonical_problem(problem), device);
  require(candidate.kernel->can_implement(problem, candidate.config, device), "batch_invariant needs the kernel ",
          candidate, ", which cannot implement a GEMM with m = ", problem.shape.m, ": pass fewer rows in each call");
  return candidate;
}

}  // namespace

std::ostream& operator<<(std::ostream& stream, const Candidate& candidate) {
  return stream << candidate.kernel->name << "-" << candidate.config;
}

std::vector<Candidate> list_candidates(const GemmProblem& problem, const Device& device) {
  if (problem.batch_invariant) return {select_batch_invariant_candidate(problem, device)};
  std::vector<Candidate> candidates;
  for (const KernelEntry* kernel : kKernelTable) {
    for (const KernelConfig& config : kernel->list_configs(problem, device)) {
      if (kernel->can_implement(problem, config, device)) candidates.push_back({kernel, config});
    }
  }
  return candidates;
}

Candidate select_default_candidate(const GemmProblem& problem, const Device& device) {
  return problem.batch_invariant ? select_batch_invariant_candidate(problem, device)
                                 : select_fastest_candidate(kKernelTable, problem, device);
}

int64_t get_workspace_bytes(const WorkspaceQuery& query) {
  int64_t bytes = 0;
  for (const KernelEntry* kernel : kKernelTable) {
    if (kernel->get_workspace_bytes) bytes = std::max(bytes, kernel->get_workspace_bytes(query));
  }
  return bytes;
}

}  // namespace jaxgemm::cuda
