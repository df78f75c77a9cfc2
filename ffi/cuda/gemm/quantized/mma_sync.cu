// Multiplies dequantized weights with mma.sync.
#include "cuda/gemm/quantized/kernel.cuh"
#include "cuda/gemm/sm80/mma.cuh"

namespace jaxgemm::cuda::quantized {

template <class T, int kRows>
struct WarpTileMma<T, kRows, Arithmetic::mma> : SwapAbAccumulators<T, kRows> {
  using Base = SwapAbAccumulators<T, kRows>;

  // `row_count` is the tile's in-bounds row count.
  __device__ __forceinline__ void multiply_warp_tile(RowPanel<T, kRows>& a, const DequantizedTile& b, int warp_tile,
                                                     int row_count) {
    constexpr int kRowsPerBoundsCheck = std::min(kRows, 64);
#pragma unroll
    for (int first_row = 0; first_row < kRows; first_row += kRowsPerBoundsCheck) {
      if (first_row > 0 && first_row >= row_count) break;
#pragma unroll
      for (int slice = 0; slice < kSliceCount; ++slice) {
#pragma unroll
        for (int row = first_row; row < first_row + kRowsPerBoundsCheck; row += 2 * kMmaColumns) {
          multiply_16_rows(a, b.operands[slice], row, warp_tile * kWarpTileExtent + slice * kMmaShapeK<T>);
        }
      }
    }
  }

  __device__ void wait_for_mma() {}

 private:
  __device__ __forceinline__ void multiply_16_rows(RowPanel<T, kRows>& a, const MmaOperand (&weights)[kFragmentCount],
                                                   int row, int k) {
    const MmaOperand activations = sm80::load_operand<T, /*kKMajor=*/true, MmaSide::b>(a, 0, row, k);
#pragma unroll
    for (int fragment = 0; fragment < kFragmentCount; ++fragment) {
      float* accumulators =
          this->accumulators + fragment * Base::kFragmentAccumulators + row / kMmaColumns * kMmaAccumulators;
      issue_mma_pair<T>(accumulators, weights[fragment], activations);
    }
  }
};

template void launch_variant<Arithmetic::mma>(const GemmProblem&, const KernelConfig&, int, cudaStream_t);

}  // namespace jaxgemm::cuda::quantized
