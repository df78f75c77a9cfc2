// Sizes the workspace for split-K and stream-K partials at trace time. The kernels split K only as far as it allows.
#pragma once

#include "problem/gemm_problem.h"

namespace jaxgemm::cuda {

// Stream-K needs two partials for each block, which is up to 2 x 128 KiB for each SM.
constexpr int64_t get_max_workspace_bytes(bool is_k_grouped) { return int64_t{is_k_grouped ? 40 : 20} << 20; }

// Returns an upper bound for the largest tile on the largest GPU, or 0 if splitting K cannot help.
int64_t get_split_k_workspace_bytes(const WorkspaceQuery& query);

}  // namespace jaxgemm::cuda
