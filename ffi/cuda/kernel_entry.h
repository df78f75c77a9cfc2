// The interface between a GEMM kernel and the kernel table.
//
// To add a kernel, define its KernelEntry in a directory of gemm/, declare it in an entry.h there, and list it in
// kernel_table.cc. It must be launched by launch_kernel, and call grid_dependency_sync first (launch.cuh).
#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <vector>

#include "cuda/device.h"
#include "cuda/kernel_config.h"
#include "problem/gemm_problem.h"

namespace jaxgemm::cuda {

// No cost model covers all kernels, so they are ranked by priority, from the first enumerator to the last. The default
// config is the one with the lowest cost, among those of the first priority that can implement the problem.
enum class Priority {
  quantized_decoding,  // streams quantised weights for a few rows in each group
  tma,                 // TMA loads whose boxes are mostly in bounds
  packed_weights,      // dequantizes in registers, without TMA
  small_matrices,      // packs several matrices into a block
  underfilled_tma,     // TMA loads whose boxes are mostly out of bounds
  fallback,
  on_request,  // never the default: runs only if the caller names the config
};

// Compared lexicographically, and lower is faster. It is {microseconds} for a kernel with a cost model, and otherwise
// the kernel's heuristic criteria, most important first. Kernels that share a priority must use the same units.
using Cost = std::array<double, 4>;

// Every function but `launch` depends only on static shapes, types and alignment.
struct KernelEntry {
  const char* name;  // the prefix of its configs' names

  // Returns the configs that are compiled for the problem's operand types and for `device`. If costs are equal, the
  // earlier config is selected.
  std::vector<KernelConfig> (*list_configs)(const GemmProblem& problem, const Device& device);

  // `config` is one that list_configs returned for the same operand types and device.
  bool (*can_implement)(const GemmProblem& problem, const KernelConfig& config, const Device& device);

  // Called before can_implement, for every listed config, so it must be fast and accept any problem. If
  // problem.batch_invariant is set, it must be `on_request` for a config whose summation order depends on m.
  Priority (*get_priority)(const GemmProblem& problem, const KernelConfig& config, const Device& device);

  // Returns the Cost of `config`. Requires can_implement.
  Cost (*estimate_cost)(const GemmProblem& problem, const KernelConfig& config, const Device& device);

  // Called at trace time, when the device and the config are unknown, so it returns an upper bound over both. The
  // result must not exceed get_max_workspace_bytes. Null if the kernel uses no workspace.
  int64_t (*get_workspace_bytes)(const WorkspaceQuery& query);

  // Requires can_implement: any other config may trap or access memory out of bounds.
  void (*launch)(const GemmProblem& problem, const KernelConfig& config, const Device& device, cudaStream_t stream);

  // True if `config` should compute problem.wgrad.bias_gradient in the same launch. Null if the kernel cannot.
  bool (*should_fuse_bias_gradient)(const GemmProblem& problem, const KernelConfig& config,
                                    const Device& device) = nullptr;
};

}  // namespace jaxgemm::cuda
