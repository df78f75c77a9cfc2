// One pipeline stage of the quantized kernel in shared memory.
#pragma once

#include <algorithm>

#include "cuda/gemm/quantized/dequantize_params.h"
#include "cuda/gemm/quantized/variants.h"
#include "cuda/gemm/sm80/panel.cuh"

namespace jaxgemm::cuda::quantized {

using sm80::kThreads;

// Each warp computes kWarpTileExtent columns of the output tile, and all of its rows.
constexpr int kWarpCount = kThreads / kWarpSize;
constexpr int kWarpTileCount = 2;  // warp tiles along K in one K tile
constexpr int kBlockK = kWarpTileCount * kWarpTileExtent;
static_assert(kWarpCount * kWarpTileExtent == kColumns && kWarpTileExtent == kWarpSize);

__device__ inline unsigned get_warp_index() { return threadIdx.x / kWarpSize; }

// The packed values of one K tile, in their stored layout. Padding avoids bank conflicts between the rows that a warp
// reads together: every fourth row if B is K-major, and otherwise consecutive rows. Unlike a swizzle, it keeps a lane's
// addresses at constant offsets.
template <bool kKMajor, int kBits>
struct ValueLayout {
  static constexpr int kRows = kKMajor ? kColumns : kBlockK;
  static constexpr int kRowBytes = (kKMajor ? kBlockK : kColumns) * kBits / 8;
  static constexpr int kRowsBetweenPads = kKMajor ? 4 : 128 / kRowBytes;  // N-major: the rows that span all banks

  // Returns a byte offset. It is additive over terms of `row`, if all but one are multiples of kRowsBetweenPads.
  __device__ static constexpr unsigned get_row_offset(unsigned row) {
    return row * kRowBytes + row / kRowsBetweenPads * kChunkBytes;
  }
  static constexpr int kBytes = kRows * kRowBytes + kRows / kRowsBetweenPads * kChunkBytes;
};

// Calls visit(bits) with value_bits as a compile-time constant. kPackedScaling implies 4 bits.
template <bool kPackedScaling, class Visitor>
__device__ __forceinline__ void dispatch_value_bits(const DequantizeParams& params, Visitor visit) {
  if (kPackedScaling || params.value_bits == 4) visit(std::integral_constant<int, 4>{});
  else visit(std::integral_constant<int, 8>{});
}

// A scale and an offset for each scale group of a warp tile. They are f32 unless uses_packed_scaling is set. Then a
// scale has its high term in the low half and its low term in the high half, and an offset is negated, in both halves.
struct alignas(kChunkBytes) ScaleGroups {
  uint32_t scales[kWarpTileExtent];
  uint32_t offsets[kWarpTileExtent];
};

struct PackedPanel {
  alignas(kChunkBytes) char values[std::max(ValueLayout<true, 8>::kBytes, ValueLayout<false, 8>::kBytes)];
  ScaleGroups scale_groups[kWarpTileCount][kWarpCount];
};

template <class T, int kRows>
using RowPanel = sm80::Panel<T, kRows, kBlockK * sizeof(T)>;

template <class T, int kRows>
struct Stage {
  RowPanel<T, kRows> a;
  PackedPanel b;
};

}  // namespace jaxgemm::cuda::quantized
