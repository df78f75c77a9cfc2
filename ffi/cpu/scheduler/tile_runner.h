// Computes one tile of a subproblem on one thread, including the GEMM's epilogue.
#pragma once

#include "cpu/kernel_table.h"
#include "cpu/runtime/memory.h"
#include "cpu/scheduler/subproblems.h"

namespace jaxgemm::cpu {

// The number of columns that are reduced into one element of GateBackward::weight_gradient.
constexpr int kWeightGradientTileColumns = 128;

// With the forward gate epilogue, `columns` indexes the activation rather than the pre-activation.
struct Tile {
  Range rows, columns;
};

// The destination of a tile's result. `data` points to the tile's first element.
struct OutputView {
  char* data;
  DType dtype;
  int64_t stride;  // in bytes
};

class TileRunner {
 public:
  explicit TileRunner(const GemmProblem& problem);

  SubproblemShape get_shape(const Subproblem& subproblem) const {
    return {subproblem.rows.size(), b_.column_count, subproblem.k_range.size(), subproblem.k_range.begin};
  }

  void run_tile(const KernelEntry& kernel, const Subproblem& subproblem, const Tile& tile) const;

  // Computes batch_size consecutive batch elements with kernel.run_batch.
  void run_batch(const KernelEntry& kernel, int first_batch_index, int batch_size) const;

  // Writes a @ b + bias to `output`, with no gate epilogue. tile.columns indexes the GEMM's n columns, and must not
  // span both the gate and the up weights if those are separate arrays.
  void multiply_tile(const KernelEntry& kernel, const Subproblem& subproblem, const Tile& tile,
                     const OutputView& output) const;

 private:
  // Operand b with its bias, or the separate up weights with theirs.
  struct Weights {
    const Operand& operand;
    MatrixView view;  // a view of all of the operand's matrices
    Bias bias;
    int first_column, column_count;  // the operand's range within the GEMM's n columns
  };

  const Weights& get_weights(const Tile& tile) const;
  OutputView get_result_view(const Subproblem& subproblem, const Tile& tile) const;
  TileGemm make_tile_gemm(const Subproblem& subproblem, const Tile& tile, const OutputView& output) const;
  void run_gated_tile(const KernelEntry& kernel, const Subproblem& subproblem, const Tile& tile) const;
  void run_gate_backward_tile(const KernelEntry& kernel, const Subproblem& subproblem, const Tile& tile) const;

  const GemmProblem& problem_;
  const KernelTable& kernel_table_;
  ThreadWorkspace& workspace_;
  const MatrixView a_;  // a view of all matrices of a
  const Weights b_, up_;
};

}  // namespace jaxgemm::cpu
