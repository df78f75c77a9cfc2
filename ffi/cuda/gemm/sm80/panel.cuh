// The layout of the sm80 kernel's threads and shared memory.
#pragma once

#include <cute/swizzle.hpp>

#include "cuda/chunk.cuh"
#include "cuda/gemm/mma_sync.cuh"
#include "cuda/gemm/sm80/variants.h"
#include "cuda/warp.cuh"

namespace jaxgemm::cuda::sm80 {

constexpr int kThreads = 4 * kWarpSize;
constexpr int kDefaultBlockKBytes = 64;  // the K extent of a K tile, in bytes

// The epilogue stages a tile in passes of kPassRows rows. The warps partition each pass as a 2 x 2 grid.
constexpr int kPassRows = 32;
constexpr int kWarpRows = kPassRows / 2;
constexpr int kWarpColumns = kColumns / 2;
constexpr int kPassAccumulators = kPassRows * kColumns / kThreads;  // per thread

__device__ inline int get_warp_row() { return threadIdx.x / kWarpSize % 2 * kWarpRows; }
__device__ inline int get_warp_column() { return threadIdx.x / (2 * kWarpSize) * kWarpColumns; }

// A panel holds kWidth rows of A, or columns of B, for one K tile. It keeps the operand's global memory layout.
template <class T, int kWidth, int kBlockKBytes = kDefaultBlockKBytes>
struct Panel {
  static constexpr int kBlockK = kBlockKBytes / sizeof(T);

  alignas(128) char bytes[kWidth * kBlockKBytes];

  // Returns the value at thread_coord + constant_coord, which must have no bits in common. A swizzle is linear over
  // XOR, so the thread's offset is computed once, and the compile-time offset becomes an immediate.
  template <bool kKMajor, class Value>
  __device__ Value& get_element(OperandCoord thread_coord, OperandCoord constant_coord) {
    constexpr unsigned kSwizzledBits = 0x70;  // the chunk index within 128 bytes
    const unsigned constant_offset = get_offset<kKMajor>(constant_coord);
    const unsigned register_offset = get_offset<kKMajor>(thread_coord) ^ (constant_offset & kSwizzledBits);
    const unsigned immediate_offset = constant_offset & ~kSwizzledBits;
    return *reinterpret_cast<Value*>(bytes + register_offset + immediate_offset);
  }

 private:
  // The swizzles avoid bank conflicts between the rows that one ldmatrix, or one load of a TF32 fragment, reads.
  template <bool kKMajor>
  __device__ static unsigned get_offset(OperandCoord coord) {
    constexpr unsigned kBytes = sizeof(T);
    if constexpr (kKMajor) {
      static_assert(kBlockKBytes == 64 || kBlockKBytes == 128, "this swizzle permutes the 4 or 8 chunks of a row");
      return cute::Swizzle < kBlockKBytes == 64 ? 2 : 3, 4, 3 > ::apply(coord.mn * kBlockKBytes + coord.k * kBytes);
    } else {
      // log2 of the bytes in all banks, in a row, and in the contiguous part of a row that one such load reads.
      constexpr int kBankBits = 7;
      constexpr int kRowBits = cute::log_2(kWidth * kBytes);
      constexpr int kAccessBits = kIs16Bit<T> ? 4 : 5;
      constexpr int kPermutedBits = cute::min(kRowBits, kBankBits) - kAccessBits;
      constexpr int kShift = cute::max(kRowBits, kBankBits) - kAccessBits;
      return cute::Swizzle<kPermutedBits, kAccessBits, kShift>::apply((coord.k * kWidth + coord.mn) * kBytes);
    }
  }
};

// The epilogue's buffer for one pass of accumulators. The padding avoids bank conflicts between a warp's rows.
template <class T>
using Staging = Accumulator<T>[kPassRows][kColumns + 8];

}  // namespace jaxgemm::cuda::sm80
