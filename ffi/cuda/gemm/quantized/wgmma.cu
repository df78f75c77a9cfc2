// Multiplies dequantized weights with Hopper's wgmma, which reads them from registers. The block is one warpgroup.
#include "cuda/gemm/quantized/kernel.cuh"
#include "cuda/gemm/sm90/wgmma.cuh"

namespace jaxgemm::cuda::quantized {

template <class T, int kRows>
struct WarpTileMma<T, kRows, Arithmetic::wgmma> : SwapAbAccumulators<T, kRows> {
  using Base = SwapAbAccumulators<T, kRows>;
  static_assert(kThreads == sm90::kWarpgroupThreads && kBlockK == tma::kBoxExtent,
                "the A panel must have the layout of a TMA box");
  static_assert(sizeof(Stage<T, kRows>) % tma::kSwizzleBytes == 0, "every panel must be aligned to the swizzle period");

  // Issues the wgmmas asynchronously, so that they overlap the dequantization of the next warp tile.
  __device__ __forceinline__ void multiply_warp_tile(RowPanel<T, kRows>& a, DequantizedTile& b, int warp_tile,
                                                     int /*row_count*/) {
    // The fence must come after the last write to any operand.
    for_each_pair([&](int column, int pair) { cute::warpgroup_fence_operand(b.get_element(column, pair)); });
    if (warp_tile == 0) sm90::fence_accumulators(this->accumulators);
    cute::warpgroup_arrive();
#pragma unroll
    for (int slice = 0; slice < kSliceCount; ++slice) {
      const int k = warp_tile * kWarpTileExtent + slice * sm90::kWgmmaK;
#pragma unroll
      for (int fragment = 0; fragment < kFragmentCount; ++fragment) {
        float* accumulators = this->accumulators + fragment * Base::kFragmentAccumulators;
        sm90::Wgmma<T, kRows, true, true>::issue(b.operands[slice][fragment].registers, a.bytes, k, accumulators);
      }
    }
    cute::warpgroup_commit_batch();
  }

  __device__ __forceinline__ void wait_for_mma() {
    cute::warpgroup_wait<0>();
    sm90::fence_accumulators(this->accumulators);
  }
};

template void launch_variant<Arithmetic::wgmma>(const GemmProblem&, const KernelConfig&, int, cudaStream_t);

}  // namespace jaxgemm::cuda::quantized
