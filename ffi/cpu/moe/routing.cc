// Routing is a counting sort of assignments by expert. Combining is a weighted sum of each token's rows.
#include "cpu/moe/routing.h"

#include <cstring>
#include <numeric>

#include "cpu/instruction_sets.h"
#include "cpu/runtime/memory.h"

namespace jaxgemm::cpu {
namespace {

// Whether the result for `token` is one row with weight 1, which is the usual case in a dispatch.
bool is_row_copy(const CombineProblem& problem, int64_t token) {
  if (problem.top_k != 1 || unsigned(problem.row_of_assignment[token]) >= unsigned(problem.source_row_count)) {
    return false;
  }
  return !problem.weights || read_accumulator(problem.weights, token, select_accumulator_dtype(problem.dtype)) == 1;
}

}  // namespace

void run_route(const RoutingProblem& routing) {
  // The last bucket collects the assignments whose expert index is out of range.
  auto get_bucket = [&](int assignment) {
    return int(std::min(unsigned(routing.expert_of_assignment[assignment]), unsigned(routing.expert_count)));
  };
  const int bucket_count = routing.expert_count + 1;
  int* const bucket_sizes = routing.histograms;
  int* const next_rows = routing.histograms + bucket_count;

  std::fill_n(bucket_sizes, bucket_count, 0);
  for (int assignment = 0; assignment < routing.assignment_count; ++assignment) ++bucket_sizes[get_bucket(assignment)];
  std::copy_n(bucket_sizes, routing.expert_count, routing.sizes);
  std::exclusive_scan(bucket_sizes, bucket_sizes + bucket_count, next_rows, 0);

  for (int assignment = 0; assignment < routing.assignment_count; ++assignment) {
    const int bucket = get_bucket(assignment);
    const int row = next_rows[bucket]++;
    routing.assignment_of_row[row] = assignment;
    routing.token_of_row[row] = assignment / routing.top_k;
    routing.row_of_assignment[assignment] = bucket < routing.expert_count ? row : -1;
  }
}

void run_combine(const CombineProblem& problem, const ThreadPool& pool) {
  const KernelTable& kernels = get_kernel_table();
  const int64_t row_bytes = int64_t{problem.width} * get_dtype_bytes(problem.dtype);
  advise_huge_pages(problem.result, problem.token_count * row_bytes);

  constexpr double kElementCost = 8;
  const double token_cost = kElementCost * problem.width * (problem.top_k + 1);
  parallel_for(pool, problem.token_count, token_cost, [&](int64_t begin, int64_t end) {
    WeightedSum sum{};
    sum.rows.data = static_cast<const char*>(problem.rows);
    sum.rows.dtype = problem.dtype;
    sum.rows.stride = row_bytes;
    sum.source_row_count = problem.source_row_count;
    sum.row_count = problem.top_k;
    sum.width = problem.width;
    sum.result_type = problem.dtype;
    for (int64_t token = begin; token < end; ++token) {
      const int64_t first_assignment = token * problem.top_k;
      sum.rows.gather = problem.row_of_assignment + first_assignment;
      sum.weights = problem.weights ? get_element_address(problem.weights, first_assignment,
                                                          select_accumulator_dtype(problem.dtype))
                                    : nullptr;
      sum.result = get_element_address(problem.result, token * problem.width, problem.dtype);
      if (is_row_copy(problem, token)) {
        std::memcpy(sum.result, sum.rows.data + *sum.rows.gather * row_bytes, row_bytes);
      } else {
        kernels.sum_rows(sum);
      }
    }
  });
}

}  // namespace jaxgemm::cpu
