// A batch of GEMMs so small that one kernel call per GEMM would cost more than the arithmetic.
//
// Several matrices at a time are packed as one stacked matrix. One microkernel call then computes one panel per matrix.
#pragma once

#include "cpu/gemm/epilogue.h"
#include "cpu/gemm/microkernel.h"
#include "cpu/gemm/pack.h"
#include "cpu/gemm/workspace.h"
#include "cpu/kernel_table.h"

namespace jaxgemm::cpu::JAXGEMM_ISA {

template <class Tile>
class SmallBatchGemm {
  using Math = typename Tile::Math;
  using Accumulator = typename Tile::Accumulator;
  static constexpr int kMr = Tile::kMr;
  static constexpr int kNr = Tile::kNr;
  static constexpr int kLanes = kLaneCount<Accumulator>;

 public:
  static constexpr int kMaxExtent = 64;  // the upper bound on m, n and k

  static bool can_implement(const GemmProblem& problem) {
    if (!problem.groups.is_dense || problem.b.is_quantized()) return false;
    const auto [m, n, k] = problem.shape;
    const bool has_one_batch_axis = problem.batch.parallel.rank == 1 && problem.batch.reduction.rank == 0;
    const BatchOffsets& stride = problem.batch.parallel.stride[0];
    const bool is_consecutive = stride.b == 1 && (!problem.bias.data || stride.bias == 1);
    const bool is_small = k > 0 && max(max(m, n), k) <= kMaxExtent;
    // With an odd k, a bf16 pair of the stacked matrix would span two matrices.
    return has_one_batch_axis && is_consecutive && is_small && matches_operand_types<Math>(problem, k % 2 == 0);
  }

  SmallBatchGemm(const BatchedGemm& batch, KernelWorkspace& workspace)
      : batch_(batch),
        gemm_(batch.first_gemm),
        workspace_(workspace),
        k_step_count_(gemm_.k / Tile::kKr),
        // pack_panels_transposed writes whole square blocks.
        padded_k_step_count_(gemm_.b.k_major ? round_up(k_step_count_, 2 * kLanes) : k_step_count_),
        accumulator_stride_(round_up(gemm_.n, kLanes)) {}

  void run() {
    // The working set of one chunk of the batch should fit L1.
    constexpr int kChunkWords = (16 << 10) / sizeof(Accumulator);
    const int a_words = round_up(gemm_.m, kMr) * round_up(k_step_count_, kLanes);
    const int b_words = padded_k_step_count_ * round_up(gemm_.n, kNr);
    const int chunk_size = max(kChunkWords / (a_words + b_words + gemm_.m * accumulator_stride_), 1);
    for (int index = 0; index < batch_.batch_size; index += chunk_size) {
      multiply_chunk(min(chunk_size, batch_.batch_size - index));
    }
  }

 private:
  // Computes the next gemm_count GEMMs, and advances gemm_ past them.
  void multiply_chunk(int gemm_count) {
    MicrokernelParams<Accumulator> params{};
    params.k_step_count = k_step_count_;
    params.panel_count = gemm_count;
    const int64_t a_micro_panel_stride = set_a_params(gemm_count, params);
    const int stacked_panel_stride = gemm_count * padded_k_step_count_ * kNr + kLanes;
    pack_b(gemm_count, stacked_panel_stride);
    params.packed_b_stride = padded_k_step_count_ * kNr;

    const int a_bytes = batch_.is_a_broadcast ? 0 : gemm_count * gemm_.m * gemm_.k * get_dtype_bytes(gemm_.a.dtype);
    const int b_bytes = gemm_count * gemm_.k * gemm_.n * get_dtype_bytes(gemm_.b.dtype);
    gemm_.a.data += a_bytes;
    gemm_.b.data += b_bytes;
    const int step_count = ceil_div(gemm_.m, kMr) * ceil_div(gemm_.n, kNr) * gemm_count * k_step_count_;
    Prefetcher prefetcher(uintptr_t(gemm_.b.data), 1, b_bytes, 0, step_count);

    const bool stores_directly =
        !gemm_.bias.data && get_dtype_bytes(gemm_.result_type) == sizeof(Accumulator) && accumulator_stride_ == gemm_.n;
    char* const output = stores_directly ? gemm_.result : workspace_.accumulators;
    params.output_row_stride = accumulator_stride_ * sizeof(Accumulator);
    params.output_panel_stride = gemm_.m * params.output_row_stride;
    for (int row = 0; row < gemm_.m; row += kMr) {
      const int row_count = min(kMr, gemm_.m - row);
      for (int column = 0; column < gemm_.n; column += kNr) {
        params.packed_b = reinterpret_cast<Accumulator*>(workspace_.packed_b) + column / kNr * stacked_panel_stride;
        params.output = output + row * params.output_row_stride + column * sizeof(Accumulator);
        multiply_packed<Tile>(params, row_count, ceil_div(gemm_.n - column, kLanes), prefetcher);
      }
      params.a += a_micro_panel_stride;
    }
    if (!stores_directly) run_epilogues(gemm_count);
    gemm_.result += gemm_count * gemm_.m * gemm_.result_stride;
  }

  // Packs a if necessary, and sets params.a and its strides. Returns the stride between micro-panels of a.
  int64_t set_a_params(int gemm_count, MicrokernelParams<Accumulator>& params) {
    const MatrixView& a = gemm_.a;
    const int matrix_count = batch_.is_a_broadcast ? 1 : gemm_count;
    const OperandBlock stacked_block = a.k_major ? OperandBlock{0, matrix_count * gemm_.m, 0, gemm_.k}
                                                 : OperandBlock{0, gemm_.m, 0, matrix_count * gemm_.k};
    const PanelsOfA<Accumulator> panels =
        prepare_a<Math, kMr>(a, stacked_block, true, reinterpret_cast<Accumulator*>(workspace_.packed_a));
    params.a = panels.data;
    params.a_row_stride = panels.row_stride;
    params.a_k_stride = panels.k_stride;
    if (!batch_.is_a_broadcast)
      params.a_panel_stride = a.k_major ? gemm_.m * panels.row_stride : k_step_count_ * panels.k_stride;
    return panels.panel_stride;
  }

  void pack_b(int gemm_count, int panel_stride) {
    Accumulator* const packed = reinterpret_cast<Accumulator*>(workspace_.packed_b);
    if (!gemm_.b.k_major) {
      return pack_panels<Math, kNr>(gemm_.b, {0, gemm_.n, 0, gemm_count * gemm_.k}, packed, panel_stride);
    }
    for (int index = 0; index < gemm_count; ++index) {
      const OperandBlock block{index * gemm_.n, gemm_.n, 0, gemm_.k};
      pack_panels_transposed<Math, kNr>(gemm_.b, block, packed + index * padded_k_step_count_ * kNr, panel_stride);
    }
  }

  void run_epilogues(int gemm_count) {
    Accumulator* const accumulators = reinterpret_cast<Accumulator*>(workspace_.accumulators);
    if (!gemm_.bias.data) {
      return run_epilogue(gemm_, {0, gemm_count * gemm_.m, 0, gemm_.n}, accumulators, accumulator_stride_);
    }
    for (int row = 0; row < gemm_count * gemm_.m; row += gemm_.m) {
      run_epilogue(gemm_, {row, gemm_.m, 0, gemm_.n}, accumulators + row * accumulator_stride_, accumulator_stride_);
      gemm_.bias.data = static_cast<const char*>(gemm_.bias.data) + gemm_.n * get_dtype_bytes(gemm_.bias.dtype);
    }
  }

  const BatchedGemm& batch_;
  TileGemm gemm_;  // the next GEMM of the batch
  KernelWorkspace& workspace_;
  const int k_step_count_;
  const int padded_k_step_count_;  // the k step count of one packed matrix of b
  const int accumulator_stride_;
};

template <class Tile>
constexpr KernelEntry make_small_batch_entry(const char* name) {
  KernelEntry entry{};
  entry.name = name;
  entry.block_sizes = {Tile::kMr, Tile::kNr, Tile::kKr, round_up(SmallBatchGemm<Tile>::kMaxExtent, Tile::kMr)};
  entry.workspace_bytes = sizeof(KernelWorkspace);
  entry.is_batch_invariant = true;
  entry.can_implement = SmallBatchGemm<Tile>::can_implement;
  entry.run_batch = [](const BatchedGemm& batch, void* workspace) {
    SmallBatchGemm<Tile>(batch, *static_cast<KernelWorkspace*>(workspace)).run();
  };
  return entry;
}

}  // namespace jaxgemm::cpu::JAXGEMM_ISA
