#include "cuda/gemm/small/entry.h"

#include "cuda/gemm/small/packing.h"
#include "cuda/scheduler/workspace.h"

namespace jaxgemm::cuda::small {
namespace {

// The maximum extent of an axis that is not tiled.
constexpr int kMaxWidth = 64;

bool has_small_shape(const GemmProblem& problem) {
  const bool is_simple_batch =
      problem.groups.is_dense && problem.batch.parallel.rank <= 1 && problem.batch.reduction.count <= 1;
  if (!is_simple_batch || problem.epilogue.kind != EpilogueKind::store || problem.shape.k == 0) return false;
  const bool supports_m = problem.shape.m <= kMaxWidth || problem.a.k_major;
  const bool supports_k = problem.shape.k <= kMaxWidth || (!problem.a.k_major && !problem.b.k_major);
  return supports_m && supports_k && problem.shape.n <= kMaxWidth;
}

// A narrower, quantised or unaligned operand needs the sm80 kernel.
bool has_supported_operands(const GemmProblem& problem) {
  const bool are_aligned = is_aligned(problem.a.data) && is_aligned(problem.b.data) && is_aligned(problem.result.data);
  return problem.a.dtype == problem.b.dtype && !problem.b.is_quantized() && are_aligned;
}

bool may_use_mma(const GemmProblem& problem, const Device& device) {
  const bool needs_full_precision =
      problem.get_compute_dtype() == DType::f64 || (problem.get_compute_dtype() == DType::f32 && problem.true_f32);
  return device.has_ampere_instructions() && !needs_full_precision;
}

std::vector<KernelConfig> list_configs(const GemmProblem&, const Device&) {
  return {{Arithmetic::fma, LoadMethod::mixed}, {Arithmetic::mma, LoadMethod::mixed}};
}

bool can_implement(const GemmProblem& problem, const KernelConfig& config, const Device& device) {
  // The K slicing, and so the summation order, depends on m and on the batch.
  if (problem.batch_invariant || !has_supported_operands(problem)) return false;
  if (!has_small_shape(problem) || (config.arithmetic == Arithmetic::mma && !may_use_mma(problem, device))) {
    return false;
  }
  return make_packing(problem, config.arithmetic, device).shared_bytes <= kMaxSharedBytes;
}

// The costs are instruction counts from the code, in units of the cost of one K index. That unit is about equal for an
// FMA and an mma micro-tile.
bool has_cheaper_mma(const GemmShape& shape) {
  constexpr int kFmaMicroTileCost = 5;
  constexpr int kMmaMicroTileCost = 45;
  constexpr int kMmaMatrixCost = 90;
  auto estimate_instructions = [&](MicroTileShape micro_tile, int micro_tile_cost) {
    const double micro_tile_count = double(ceil_div(shape.m, micro_tile.extent)) * ceil_div(shape.n, micro_tile.extent);
    return micro_tile_count * (shape.k + micro_tile_cost);
  };
  return kMmaMatrixCost + estimate_instructions(kMmaMicroTile, kMmaMicroTileCost) <
         estimate_instructions(kFmaMicroTile, kFmaMicroTileCost);
}

Priority get_priority(const GemmProblem& problem, const KernelConfig& config, const Device& device) {
  // A small batch with a large K needs split-K over all SMs, which the other kernels have.
  const bool needs_split_k = problem.shape.k / 256 > problem.batch.parallel.count;
  const bool prefers_mma = may_use_mma(problem, device) && has_cheaper_mma(problem.shape);
  const bool is_preferred = config.arithmetic == (prefers_mma ? Arithmetic::mma : Arithmetic::fma);
  return is_preferred && !needs_split_k ? Priority::small_matrices : Priority::on_request;
}

// get_priority leaves at most one config to rank.
Cost estimate_cost(const GemmProblem&, const KernelConfig&, const Device&) { return {}; }

}  // namespace

const KernelEntry kEntry = {
    "small", list_configs, can_implement, get_priority, estimate_cost, get_split_k_workspace_bytes, launch};

}  // namespace jaxgemm::cuda::small
