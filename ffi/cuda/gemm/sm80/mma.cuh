// Tensor-core arithmetic for f16, bf16 and TF32.
#pragma once

#include <cute/arch/copy_sm75.hpp>

#include "cuda/gemm/mma_sync.cuh"
#include "cuda/gemm/sm80/panel.cuh"

namespace jaxgemm::cuda::sm80 {

// Loads one fragment from `panel`. `mn` is relative to `warp_start`. `mn` and `k` are known at compile time.
template <class T, bool kKMajor, MmaSide kSide, class PanelType>
__device__ __forceinline__ MmaOperand load_operand(PanelType& panel, unsigned warp_start, unsigned mn, unsigned k) {
  MmaOperand operand;
  uint32_t* destination = operand.registers;
  // For ldmatrix, each lane supplies the address of one of the 8 rows of a submatrix.
  const unsigned lane = get_lane_index();
  const OperandCoord register_coord = get_register_coord<T, kSide>(lane / 8);
  if constexpr (kKMajor) {
    const OperandCoord lane_coord = {warp_start + register_coord.mn + lane % 8, register_coord.k};
    const auto& chunk = panel.template get_element<true, cute::uint128_t>(lane_coord, {mn, k});
    cute::SM75_U32x4_LDSM_N::copy(chunk, destination[0], destination[1], destination[2], destination[3]);
  } else if constexpr (kIs16Bit<T>) {
    const OperandCoord lane_coord = {warp_start + register_coord.mn, register_coord.k + lane % 8};
    const auto& chunk = panel.template get_element<false, cute::uint128_t>(lane_coord, {mn, k});
    cute::SM75_U16x8_LDSM_T::copy(chunk, destination[0], destination[1], destination[2], destination[3]);
  } else {
    // ldmatrix transposes only 16-bit elements.
    const OperandCoord lane_coord = {warp_start + lane / 4, lane % 4};
#pragma unroll
    for (unsigned register_index = 0; register_index < 4; ++register_index) {
      const OperandCoord constant_coord = get_register_coord<T, kSide>(register_index);
      destination[register_index] =
          panel.template get_element<false, uint32_t>(lane_coord, {mn + constant_coord.mn, k + constant_coord.k});
    }
  }
  return operand;
}

// In each pass, a warp's accumulators are a row of 16 x 8 fragments.
template <class Element, int kRows>
struct Mma {
  using T = Element;
  static constexpr Arithmetic kArithmetic = Arithmetic::mma;
  static constexpr int kPassCount = kRows / kPassRows;
  static constexpr int kSplitCost = kPassCount;
  static constexpr TileShape kTile = {kRows, kColumns, Panel<T, kRows>::kBlockK, 1, kSplitCost};
  static_assert(kRows % kPassRows == 0 && kWarpRows == kMmaRows);

  // A K tile is a sequence of fragments: all of the warp's rows by 16 of its columns by kMmaShapeK. Each is loaded
  // while the previous one is multiplied. This double buffering continues across the barrier between K tiles, so the
  // tensor cores have work immediately after it. Operands is the current fragment, and is zero before the first K tile.
  struct Operands {
    MmaOperand rows[kPassCount];
    MmaOperand columns;
  };

  float accumulators[kPassCount * kPassAccumulators] = {};

  template <bool kAKMajor, bool kBKMajor>
  __device__ __forceinline__ void begin_k_tile(Panel<T, kRows>& a, Panel<T, kColumns>& b, Operands& current_operands) {
    advance_to_fragment<kAKMajor, kBKMajor>(0, a, b, current_operands);
  }

  template <bool kAKMajor, bool kBKMajor>
  __device__ __forceinline__ void end_k_tile(Panel<T, kRows>& a, Panel<T, kColumns>& b, Operands& current_operands) {
#pragma unroll
    for (int fragment = 1; fragment < kFragmentCount; ++fragment) {
      advance_to_fragment<kAKMajor, kBKMajor>(fragment, a, b, current_operands);
    }
  }

  __device__ __forceinline__ void end_reduction(Operands& current_operands) {
    multiply_fragment(kFragmentCount - 1, current_operands);
  }

  // Returns the tile coordinates of accumulators[i].
  __device__ static TileCoord get_coord(const GemmProblem&, int i) {
    const int pass = i / kPassAccumulators;
    const int fragment = i % kPassAccumulators / kMmaAccumulators;
    const TileCoord fragment_coord = get_mma_coord(i % kMmaAccumulators);
    const int row = pass * kPassRows + get_warp_row() + fragment_coord.row;
    const int column = get_warp_column() + fragment * kMmaColumns + fragment_coord.column;
    return {row, column};
  }

  __device__ __forceinline__ void write_staging(const GemmProblem& problem, int pass, Staging<T>& staging) const {
    const float* pass_accumulators = accumulators + pass * kPassAccumulators;
#pragma unroll
    for (int i = 0; i < kPassAccumulators; i += 2) {
      const TileCoord coord = get_coord(problem, i);
      reinterpret_cast<float2&>(staging[coord.row][coord.column]) = {pass_accumulators[i], pass_accumulators[i + 1]};
    }
  }

 private:
  static constexpr int kFragmentColumns = 2 * kMmaColumns;
  static constexpr int kFragmentsAlongN = kWarpColumns / kFragmentColumns;
  static constexpr int kFragmentCount = kTile.block_k / kMmaShapeK<T> * kFragmentsAlongN;

  template <bool kAKMajor, bool kBKMajor>
  __device__ __forceinline__ void advance_to_fragment(int fragment, Panel<T, kRows>& a, Panel<T, kColumns>& b,
                                                      Operands& current_operands) {
    const int n_index = fragment % kFragmentsAlongN;
    const int k = fragment / kFragmentsAlongN * kMmaShapeK<T>;
    const Operands previous_operands = current_operands;
    if (n_index == 0) {
#pragma unroll
      for (int pass = 0; pass < kPassCount; ++pass) {
        current_operands.rows[pass] = load_operand<T, kAKMajor, MmaSide::a>(a, get_warp_row(), pass * kPassRows, k);
      }
    }
    current_operands.columns =
        load_operand<T, kBKMajor, MmaSide::b>(b, get_warp_column(), n_index * kFragmentColumns, k);

    multiply_fragment((fragment + kFragmentCount - 1) % kFragmentCount, previous_operands);

    // Rounding comes last, since it stalls on the loads.
    if (n_index == 0) {
#pragma unroll
      for (MmaOperand& rows : current_operands.rows) round_for_mma<T>(rows);
    }
    round_for_mma<T>(current_operands.columns);
  }

  __device__ __forceinline__ void multiply_fragment(int fragment, const Operands& operands) {
    float* fragment_accumulators = accumulators + fragment % kFragmentsAlongN * 2 * kMmaAccumulators;
#pragma unroll
    for (int pass = 0; pass < kPassCount; ++pass) {
      issue_mma_pair<T>(fragment_accumulators + pass * kPassAccumulators, operands.rows[pass], operands.columns);
    }
  }
};

}  // namespace jaxgemm::cuda::sm80
