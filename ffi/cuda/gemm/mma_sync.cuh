// Wrappers for mma.sync, and the register layouts of its operands and accumulators.
#pragma once

#include <cutlass/tfloat32.h>

#include <cute/arch/mma_sm75.hpp>
#include <cute/arch/mma_sm80.hpp>

#include "cuda/chunk.cuh"
#include "cuda/scheduler/work_tile.cuh"

namespace jaxgemm::cuda {

// One instruction updates 16 x 8 accumulators, 4 in each lane. Its K extent is two 16-byte chunks.
constexpr int kMmaRows = 16;
constexpr int kMmaColumns = 8;
constexpr int kMmaAccumulators = kMmaRows * kMmaColumns / kWarpSize;
template <class T>
constexpr int kMmaShapeK = 2 * kChunkLength<T>;

// A quad is four consecutive lanes, which hold one row of a fragment.
__device__ inline int get_quad_index() { return get_lane_index() / 4; }
__device__ inline int get_lane_in_quad() { return get_lane_index() % 4; }

// Returns the coordinates of a lane's i-th accumulator: two adjacent columns in its quad's row, and the same columns 8
// rows below. wgmma has the same layout.
__device__ inline TileCoord get_mma_coord(int i) {
  return {i / 2 * 8 + get_quad_index(), 2 * get_lane_in_quad() + i % 2};
}

// An operand element's coordinates: `mn` is its row of A or column of B.
struct OperandCoord {
  unsigned mn, k;
};

enum class MmaSide { a, b };

// A fragment of 16 rows of A, or columns of B, by kMmaShapeK. Each register holds a submatrix of 8 rows by one chunk.
struct MmaOperand {
  uint32_t registers[4];
};

// Returns the origin of the submatrix in a fragment's register. The register order is MN first for A, and K first for
// B.
template <class T, MmaSide kSide>
__device__ OperandCoord get_register_coord(unsigned register_index) {
  const unsigned mn_half = kSide == MmaSide::a ? register_index % 2 : register_index / 2;
  const unsigned chunk = kSide == MmaSide::a ? register_index / 2 : register_index % 2;
  return {mn_half * 8, chunk * kChunkLength<T>};
}

// Rounds f32 to the nearest TF32. Tensor cores truncate, which would bias every result towards zero.
template <class T>
__device__ __forceinline__ void round_for_mma(MmaOperand& operand) {
  if constexpr (std::is_same_v<T, float>) {
#pragma unroll
    for (uint32_t& bits : operand.registers) {
      bits = cutlass::tfloat32_t::round_half_ulp_truncate(__uint_as_float(bits)).raw();
    }
  }
}

// Updates 16 x 16 accumulators: kMmaAccumulators for the first 8 columns, followed by those for the other 8.
template <class T>
__device__ __forceinline__ void issue_mma_pair(float* accumulators, const MmaOperand& rows, const MmaOperand& columns) {
  using Ampere16BitMma = std::conditional_t<std::is_same_v<T, bf16>, cute::SM80_16x8x16_F32BF16BF16F32_TN,
                                            cute::SM80_16x8x16_F32F16F16F32_TN>;
  using AmpereMma = std::conditional_t<kIs16Bit<T>, Ampere16BitMma, cute::SM80_16x8x8_F32TF32TF32F32_TN>;
  using TuringMma = cute::SM75_16x8x8_F32F16F16F32_TN;  // half the K extent

  const uint32_t* a = rows.registers;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const uint32_t* b = columns.registers + 2 * half;
    float* d = accumulators + half * kMmaAccumulators;
    if constexpr (kArch < 80 && std::is_same_v<T, f16>) {
      TuringMma::fma(d[0], d[1], d[2], d[3], a[0], a[1], b[0], d[0], d[1], d[2], d[3]);
      TuringMma::fma(d[0], d[1], d[2], d[3], a[2], a[3], b[1], d[0], d[1], d[2], d[3]);
    } else {
      AmpereMma::fma(d[0], d[1], d[2], d[3], a[0], a[1], a[2], a[3], b[0], b[1], d[0], d[1], d[2], d[3]);
    }
  }
}

}  // namespace jaxgemm::cuda
