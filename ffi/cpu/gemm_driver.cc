// The entry point of every CPU GEMM: selects kernels, and distributes tiles over threads.
#include "cpu/gemm_driver.h"

#include <limits>

#include "cpu/kernel_selector.h"
#include "cpu/runtime/memory.h"
#include "cpu/scheduler/split_k.h"
#include "cpu/scheduler/tiling.h"

namespace jaxgemm::cpu {
namespace {

// With n = 1 a kernel would use one lane of each vector, so swap a and b: the transposed result has the same memory
// layout. A single row of a is also the same in either layout, and the GEMV kernels require it to be k-major.
GemmProblem canonicalize_gemv(GemmProblem problem) {
  if (!problem.groups.is_dense) return problem;
  if (problem.shape.n == 1 && !problem.bias.data && !problem.b.is_quantized()) {
    std::swap(problem.a, problem.b);
    std::swap(problem.shape.m, problem.shape.n);
    for (BatchAxes* axes : {&problem.batch.parallel, &problem.batch.reduction}) {
      for (BatchOffsets& stride : axes->stride) std::swap(stride.a, stride.b);
    }
  }
  if (problem.shape.m == 1) {
    problem.a.k_major = true;
    problem.a.rows = 1;
    problem.a.columns = problem.shape.k;
  }
  return problem;
}

void advise_huge_output_pages(const GemmProblem& problem) {
  const int64_t bytes =
      int64_t{problem.result.matrix_count} * problem.shape.m * problem.shape.n * get_dtype_bytes(problem.result.dtype);
  const Epilogue& epilogue = problem.epilogue;
  const GateLayout layout = epilogue.gate.layout;
  switch (epilogue.kind) {
    case EpilogueKind::store: return advise_huge_pages(problem.result.data, bytes);
    case EpilogueKind::gate:
      if (epilogue.forward.pre_activation) advise_huge_pages(epilogue.forward.pre_activation, bytes);
      return advise_huge_pages(epilogue.forward.activation, get_result_width(get_pre_activation_layout(layout), bytes));
    case EpilogueKind::gate_backward:
      advise_huge_pages(epilogue.backward.pre_activation_gradient, get_input_width(layout, bytes));
      if (layout == GateLayout::separate) advise_huge_pages(epilogue.backward.up_gradient, bytes);
      return advise_huge_pages(epilogue.backward.scaled_activation, bytes);
  }
}

double estimate_total_cost(const GemmProblem& problem, const Tiling& tiling) {
  const BatchAxes& batch_axes = problem.batch.parallel;
  const int distinct_grouping_count = batch_axes.has_varying_groups ? batch_axes.count : 1;
  double cost = 0;
  for (int batch_index = 0; batch_index < distinct_grouping_count; ++batch_index) {
    for_each_subproblem(problem, batch_index,
                        [&](const Subproblem& subproblem) { cost += tiling.estimate_cost(subproblem); });
  }
  return cost * batch_axes.count / distinct_grouping_count;
}

// Assigns whole batch elements to threads, so that no thread enumerates the subproblems of another.
void parallelize_over_batch(const GemmProblem& problem, const KernelSelector& selector, const Tiling& tiling,
                            double batch_element_cost, const ThreadPool& pool) {
  parallel_for(pool, problem.batch.parallel.count, batch_element_cost, [&](int64_t begin, int64_t end) {
    const TileRunner runner(problem);
    if (const KernelEntry* kernel = selector.get_batch_kernel()) {
      return runner.run_batch(*kernel, int(begin), int(end - begin));
    }
    const auto get_max_cost = [] { return std::numeric_limits<double>::infinity(); };
    for (int batch_index = int(begin); batch_index < end; ++batch_index) {
      for_each_subproblem(problem, batch_index, [&](const Subproblem& subproblem) {
        const KernelEntry& kernel = selector.select_kernel(runner.get_shape(subproblem));
        tiling.for_each_tile(subproblem, kernel.block_sizes, get_max_cost,
                             [&](const Tile& tile, double) { runner.run_tile(kernel, subproblem, tile); });
      });
    }
  });
}

// Calls visit(subproblem, the global index of its first split) for every batch element.
template <class Visitor>
void for_each_subproblem_in_batch(const GemmProblem& problem, const SplitK& split_k, Visitor visit) {
  int64_t first_split_index = 0;
  for (int batch_index = 0; batch_index < problem.batch.parallel.count; ++batch_index) {
    for_each_subproblem(problem, batch_index, [&](const Subproblem& subproblem) {
      visit(subproblem, first_split_index);
      first_split_index += split_k.count_splits(subproblem);
    });
  }
}

// Computes the partial accumulators of `split` as one work item, in tiles of all n columns and at most mc rows.
void compute_partials(const GemmProblem& problem, const KernelEntry& kernel, const TileRunner& runner,
                      const Subproblem& split, char* partials) {
  const int64_t stride = int64_t{problem.shape.n} * get_dtype_bytes(problem.get_accumulator_dtype());
  const int mc = kernel.block_sizes.mc;
  for (int row = split.rows.begin; row < split.rows.end; row += mc) {
    const Tile tile{{row, std::min(row + mc, split.rows.end)}, {0, problem.shape.n}};
    runner.multiply_tile(kernel, split, tile,
                         {partials + (row - split.rows.begin) * stride, problem.get_accumulator_dtype(), stride});
  }
}

void parallelize_over_tiles(const GemmProblem& problem, const KernelSelector& selector, const Tiling& tiling,
                            const SplitK& split_k, double total_cost, const ThreadPool& pool) {
  run_parallel(pool, total_cost, [&](WorkClaimer& claimer) {
    const TileRunner runner(problem);
    const auto get_max_cost = [&] { return claimer.get_max_item_cost(); };
    for_each_subproblem_in_batch(problem, split_k, [&](const Subproblem& subproblem, int64_t first_split_index) {
      const int split_count = split_k.count_splits(subproblem);
      if (split_count == 0) {
        const KernelEntry& kernel = selector.select_kernel(runner.get_shape(subproblem));
        return tiling.for_each_tile(subproblem, kernel.block_sizes, get_max_cost, [&](const Tile& tile, double cost) {
          if (claimer.try_claim(cost)) runner.run_tile(kernel, subproblem, tile);
        });
      }
      for (int split_index = 0; split_index < split_count; ++split_index) {
        const Subproblem split = split_k.get_split(subproblem, split_index);
        if (!claimer.try_claim(tiling.estimate_cost(split))) continue;
        const KernelEntry& kernel = selector.select_kernel(runner.get_shape(split));
        compute_partials(problem, kernel, runner, split, split_k.get_partials(first_split_index + split_index));
      }
    });
  });

  if (!split_k.is_enabled()) return;
  for_each_subproblem_in_batch(problem, split_k, [&](const Subproblem& subproblem, int64_t first_split_index) {
    if (split_k.count_splits(subproblem) > 0) split_k.reduce_partials(subproblem, first_split_index);
  });
}

}  // namespace

void run_gemm(const GemmProblem& original_problem, const KernelRequest& request, const ThreadPool& pool) {
  const GemmProblem problem = canonicalize_gemv(fold_batch_axes(original_problem));
  if (problem.is_empty()) return;
  const KernelSelector selector(problem, request);
  advise_huge_output_pages(problem);

  const Tiling tiling(problem);
  const SplitK split_k(problem, selector.get_k_alignment());
  const double total_cost = estimate_total_cost(problem, tiling);
  const double batch_element_cost = total_cost / problem.batch.parallel.count;
  if (selector.get_batch_kernel() || (batch_element_cost < kMinChunkCost && !split_k.is_enabled())) {
    parallelize_over_batch(problem, selector, tiling, batch_element_cost, pool);
  } else {
    parallelize_over_tiles(problem, selector, tiling, split_k, total_cost, pool);
  }
}

}  // namespace jaxgemm::cpu
