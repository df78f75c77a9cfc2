// A thread's accumulators of a swap-AB tile. The layout is the same for mma.sync and wgmma.
#pragma once

#include "cuda/gemm/quantized/dequantize.cuh"

namespace jaxgemm::cuda::quantized {

// Each fragment of the warp's columns has kMmaAccumulators accumulators for every 8 rows.
template <class Element, int kRows>
struct SwapAbAccumulators {
  using T = Element;
  static constexpr int kPassCount = ceil_div(kRows, sm80::kPassRows);
  static constexpr int kSplitCost = kPassCount;
  static constexpr TileShape kTile = {kRows, kColumns, kBlockK, 1, kSplitCost};
  static constexpr int kFragmentAccumulators = kRows / kMmaColumns * kMmaAccumulators;

  float accumulators[kFragmentCount * kFragmentAccumulators] = {};

  // Returns the tile coordinates of accumulators[i].
  __device__ static TileCoord get_coord(const GemmProblem&, int i) {
    const int fragment = i / kFragmentAccumulators;
    const int row =
        i % kFragmentAccumulators / kMmaAccumulators * kMmaColumns + get_mma_coord(i % kMmaAccumulators).column;
    const int lane_column = 2 * fragment + i % kMmaAccumulators / 2;
    return {row, int(get_warp_index() * kWarpTileExtent + get_lane_column()) + lane_column};
  }

  __device__ __forceinline__ void write_staging(const GemmProblem& problem, int pass, sm80::Staging<T>& staging) const {
    constexpr int kAccumulatorsPerPass = kFragmentAccumulators / kPassCount;
#pragma unroll
    for (int i = 0; i < kAccumulatorsPerPass; ++i) {
      // The iteration for the lane's first column stores all four of its columns.
      if (i % kMmaAccumulators >= 2) continue;
      const TileCoord coord = get_coord(problem, i);
      const float* first_fragment = accumulators + pass * kAccumulatorsPerPass + i;
      const float* second_fragment = first_fragment + kFragmentAccumulators;
      reinterpret_cast<float4&>(staging[coord.row][coord.column]) = {first_fragment[0], first_fragment[2],
                                                                     second_fragment[0], second_fragment[2]};
    }
  }
};

}  // namespace jaxgemm::cuda::quantized
