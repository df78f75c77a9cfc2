// The table of GEMM kernels, and the selection of a kernel and config for a problem.
#pragma once

#include <ostream>
#include <vector>

#include "cuda/kernel_entry.h"

namespace jaxgemm::cuda {

struct Candidate {
  const KernelEntry* kernel;
  KernelConfig config;
};

// Prints the unique name by which a caller requests the candidate, such as sm90-wgmma-tma-128x128-ping_pong.
std::ostream& operator<<(std::ostream& stream, const Candidate& candidate);

// Returns every candidate that can implement `problem`, in table order. A batch-invariant problem has only one.
std::vector<Candidate> list_candidates(const GemmProblem& problem, const Device& device);

// Returns the candidate that is expected to be the fastest.
Candidate select_default_candidate(const GemmProblem& problem, const Device& device);

// Returns the largest workspace that any kernel needs.
int64_t get_workspace_bytes(const WorkspaceQuery& query);

}  // namespace jaxgemm::cuda
