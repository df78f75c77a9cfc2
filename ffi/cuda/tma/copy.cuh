// Copies boxes between global and shared memory. One thread issues each copy.
#pragma once

#include <cute/arch/copy_sm90.hpp>
#include <cute/swizzle.hpp>

#include "cuda/alignment.h"
#include "cuda/tma/tensor_map.h"

namespace jaxgemm::cuda::tma {

constexpr int kChunksInRow = kRowBytes / kChunkBytes;

// Returns the byte offset of a chunk within a box in shared memory, whose rows have kSpanBytes.
template <int kSpanBytes = kRowBytes>
__device__ int get_swizzled_offset(int row, int chunk) {
  constexpr int kChunkIndexBits = cute::log_2(unsigned(kSpanBytes / kChunkBytes));
  return cute::Swizzle<kChunkIndexBits, 4, 3>::apply(row * kSpanBytes + chunk * kChunkBytes);
}

constexpr auto kCacheHint = uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL);

// `barrier` counts the bytes as they arrive, including the out-of-bounds zero fill.
__device__ inline void load(const CUtensorMap* map, const Coordinates& coordinates, void* box, uint64_t* barrier) {
  cute::SM90_TMA_LOAD_5D::copy(map, barrier, kCacheHint, box, coordinates.column, coordinates.row, coordinates.matrix,
                               coordinates.end, coordinates.wrap);
}

// Writes the same box, and signals the same barrier, in both blocks of a cluster.
__device__ inline void load_multicast(const CUtensorMap* map, const Coordinates& coordinates, void* box,
                                      uint64_t* barrier) {
  constexpr uint16_t kBothBlocks = 0b11;
  cute::SM90_TMA_LOAD_MULTICAST_5D::copy(map, barrier, kBothBlocks, kCacheHint, box, coordinates.column,
                                         coordinates.row, coordinates.matrix, coordinates.end, coordinates.wrap);
}

__device__ inline void store(const CUtensorMap* map, const Coordinates& coordinates, const void* box) {
  cute::SM90_TMA_STORE_5D::copy(map, box, coordinates.column, coordinates.row, coordinates.matrix, coordinates.end,
                                coordinates.wrap);
}

}  // namespace jaxgemm::cuda::tma
