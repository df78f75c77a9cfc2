#include "cpu/scheduler/split_k.h"

#include "cpu/instruction_sets.h"
#include "cpu/runtime/memory.h"

namespace jaxgemm::cpu {
namespace {

constexpr int kMaxSmallExtent = 128;

// Without split-K a wide GEMV is parallelised over columns, and each thread reads short runs of an n-major b.
bool is_wide_gemv(int64_t m, int64_t n) { return m <= 3 && n > kMaxSmallExtent && n <= 16384; }

// Returns 0 for a shape that is not split. The accumulators of a shape that is split fit one tile.
int get_min_k_per_split(int64_t m, int64_t n, int64_t k) {
  const bool is_small = m <= kMaxSmallExtent && n <= kMaxSmallExtent;
  const int min_k = is_small ? 2048 : 256;
  return (is_small || is_wide_gemv(m, n)) && k > min_k ? min_k : 0;
}

}  // namespace

// A subproblem is split only if k > k_per_split, so its split count is below 2 * k / k_per_split.
int64_t get_split_k_workspace_bytes(const WorkspaceQuery& query) {
  const int min_k = get_min_k_per_split(query.m, query.n, query.k);
  if (min_k == 0) return 0;
  const double split_count = double(query.matrix_count) * ceil_div(2 * query.k, min_k);
  const double bytes = split_count * query.m * query.n * query.accumulator_bytes;
  return int64_t(std::min<double>(bytes, kMaxSplitKWorkspaceBytes));
}

SplitK::SplitK(const GemmProblem& problem, int k_alignment)
    : problem_(problem),
      bytes_per_split_(int64_t{problem.shape.m} * problem.shape.n * get_dtype_bytes(problem.get_accumulator_dtype())) {
  const auto [m, n, k] = problem.shape;
  const bool has_static_m = problem.groups.is_dense || !problem.is_m_grouped();
  const bool has_store_only_epilogue = problem.epilogue.kind == EpilogueKind::store && !problem.bias.data;
  const bool is_k_major_gemv = problem.b.k_major && is_wide_gemv(m, n);
  const int min_k = get_min_k_per_split(m, n, k);
  if (!has_static_m || !has_store_only_epilogue || problem.batch.reduction.count != 1 || is_k_major_gemv || min_k == 0)
    return;

  const int64_t max_split_count = int64_t(problem.workspace.bytes) / bytes_per_split_ / problem.batch.parallel.count;
  if (max_split_count <= 2) return;
  const int64_t min_k_for_workspace = ceil_div(2 * int64_t{k}, int(max_split_count));
  k_per_split_ = int(round_up(std::max<int64_t>(min_k_for_workspace, min_k), k_alignment));
}

Subproblem SplitK::get_split(const Subproblem& subproblem, int split_index) const {
  Subproblem split = subproblem;
  split.k_range.begin = subproblem.k_range.begin + split_index * k_per_split_;
  split.k_range.end = split.k_range.begin + std::min(k_per_split_, subproblem.k_range.end - split.k_range.begin);
  split.total_k = split.k_range.size();
  return split;
}

char* SplitK::get_partials(int64_t global_split_index) const {
  return static_cast<char*>(problem_.workspace.data) + global_split_index * bytes_per_split_;
}

void SplitK::reduce_partials(const Subproblem& subproblem, int64_t first_split_index) const {
  WeightedSum sum{};
  sum.rows.data = get_partials(first_split_index);
  sum.rows.dtype = problem_.get_accumulator_dtype();
  sum.rows.stride = bytes_per_split_;
  sum.row_count = count_splits(subproblem);
  sum.width = problem_.shape.m * problem_.shape.n;
  sum.result_type = problem_.result.dtype;
  sum.result =
      get_element_address(problem_.result.data, int64_t{subproblem.offsets.result} * sum.width, sum.result_type);
  get_kernel_table().sum_rows(sum);
}

}  // namespace jaxgemm::cpu
