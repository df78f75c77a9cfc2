// Partitions a subproblem into tiles that fit a thread's workspace, and that are small enough to balance the load.
#pragma once

#include "cpu/scheduler/tile_runner.h"

namespace jaxgemm::cpu {

// Returns the cost in multiply-adds. Adding kTrafficCost to an extent models the memory traffic of the matrix that the
// other two extents span.
inline double estimate_gemm_cost(double m, double n, double k) {
  constexpr double kTrafficCost = 6;
  return (m + kTrafficCost) * (n + kTrafficCost) * (k + kTrafficCost);
}

class Tiling {
 public:
  explicit Tiling(const GemmProblem& problem)
      : layout_(problem.epilogue.kind == EpilogueKind::gate ? get_pre_activation_layout(problem.epilogue.gate.layout)
                                                            : GateLayout::none),
        output_columns_(get_result_width(layout_, problem.shape.n)),
        is_gate_backward_(problem.epilogue.kind == EpilogueKind::gate_backward),
        // An n-major b loses bandwidth when less than 1 KiB of each row is read.
        min_memory_bound_columns_(problem.b.k_major ? 0 : 1024 / get_dtype_bytes(problem.b.dtype)),
        max_accumulator_count_(kMaxAccumulatorBytes / get_dtype_bytes(problem.get_accumulator_dtype())) {}

  // column_count is in output columns, as in Tile.
  double estimate_cost(int row_count, int column_count, int64_t k) const {
    return estimate_gemm_cost(row_count, get_input_width(layout_, column_count), double(k));
  }

  double estimate_cost(const Subproblem& subproblem) const {
    return estimate_cost(subproblem.rows.size(), output_columns_, subproblem.total_k);
  }

  // Calls visit(tile, cost). A tile's cost exceeds get_max_cost() only if the tile cannot be split further.
  template <class GetMaxCost, class Visitor>
  void for_each_tile(const Subproblem& subproblem, const BlockSizes& block_sizes, GetMaxCost get_max_cost,
                     Visitor visit) const {
    const int m = subproblem.rows.size();
    const int64_t k = subproblem.total_k;
    const int alignment = is_gate_backward_ ? kWeightGradientTileColumns : kMaxNr - kMaxNr % block_sizes.nr;
    const int max_rows = get_balanced_size(m, block_sizes.mc, block_sizes.mr);
    const int max_columns = get_max_columns(max_rows, alignment);
    const int min_columns = m <= kMaxMemoryBoundRows ? std::max(min_memory_bound_columns_, alignment) : alignment;
    const int max_unsplit_rows = std::max(kMaxUnsplitRows, block_sizes.mr);

    for (int row = subproblem.rows.begin; row < subproblem.rows.end;) {
      // Rows are split only where splitting columns would leave a tile with more rows than columns.
      int row_count = std::min(max_rows, subproblem.rows.end - row);
      const auto get_square_columns = [&] { return std::min(max_columns, std::max(row_count, min_columns)); };
      while (row_count > max_unsplit_rows && estimate_cost(row_count, get_square_columns(), k) > get_max_cost()) {
        row_count = round_up(row_count / 2, block_sizes.mr);
      }
      for (int column = 0; column < output_columns_;) {
        int column_count = std::min(max_columns, output_columns_ - column);
        while (column_count >= 2 * min_columns && estimate_cost(row_count, column_count, k) > get_max_cost()) {
          column_count = round_up(column_count / 2, alignment);
        }
        const Tile tile{{row, row + row_count}, {column, column + column_count}};
        visit(tile, estimate_cost(row_count, column_count, k));
        column += column_count;
      }
      row += row_count;
    }
  }

 private:
  // A subproblem with m <= kMaxMemoryBoundRows is bound by the bandwidth of reading b.
  static constexpr int kMaxMemoryBoundRows = 6;

  static_assert(kMaxAccumulatorBytes / 8 / kMaxTileRows - kAccumulatorPadding >=
                    std::max(kWeightGradientTileColumns, 2 * kMaxNr),
                "an f64 tile of kMaxTileRows rows must fit one aligned range of columns");

  // The size that divides `extent` evenly into the fewest ranges of at most max_size, a multiple of `alignment`.
  static int get_balanced_size(int extent, int max_size, int alignment) {
    if (extent <= max_size) return extent;
    const int64_t range_count = ceil_div<int64_t>(extent, max_size);
    return round_up(int(ceil_div<int64_t>(extent, int(range_count))), alignment);
  }

  int get_max_columns(int row_count, int alignment) const {
    const int64_t padded_columns = get_input_width<int64_t>(layout_, output_columns_) + kAccumulatorPadding;
    if (row_count * padded_columns <= max_accumulator_count_) return output_columns_;
    const int column_capacity = get_result_width(layout_, max_accumulator_count_ / row_count - kAccumulatorPadding);
    return get_balanced_size(output_columns_, column_capacity / alignment * alignment, alignment);
  }

  GateLayout layout_;
  int output_columns_;
  bool is_gate_backward_;
  int min_memory_bound_columns_;
  int max_accumulator_count_;
};

}  // namespace jaxgemm::cpu
