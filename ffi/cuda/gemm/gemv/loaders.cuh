// Copies each K tile's weights and activations to a shared memory stage, and zero-fills past K.
#pragma once

#include <cute/arch/copy_sm80.hpp>

#include "cuda/gemm/gemv/tile.cuh"
#include "cuda/gemm/mma_sync.cuh"

namespace jaxgemm::cuda::gemv {

constexpr bool kHasAsyncCopy = kArch >= 80;

__device__ __forceinline__ void copy_chunk(char* destination, const char* source, bool is_valid) {
  const uint4* source_chunk = reinterpret_cast<const uint4*>(source);
  uint4& destination_chunk = *reinterpret_cast<uint4*>(destination);
  if constexpr (kHasAsyncCopy) {
    cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<uint4>::copy(*source_chunk, destination_chunk, is_valid);
  } else {
    destination_chunk = is_valid ? __ldg(source_chunk) : uint4{};
  }
}

// Waits until at most `pending_count` of this thread's cp.async groups are in flight.
__device__ __forceinline__ void wait_for_copies(int pending_count) {
  if constexpr (kHasAsyncCopy) {
    if (pending_count >= 2) asm volatile("cp.async.wait_group 2;" ::: "memory");
    else if (pending_count == 1) asm volatile("cp.async.wait_group 1;" ::: "memory");
    else asm volatile("cp.async.wait_group 0;" ::: "memory");
  }
}

// Returns the byte offset of a chunk of weights. The XOR swizzle puts a chunk of 8 consecutive rows in different banks.
__device__ inline unsigned get_chunk_offset(const StageLayout& stage, unsigned row, unsigned chunk) {
  const int shift = stage.row_chunks_log2;
  const unsigned swizzle = row % 8 >> max(3 - shift, 0);
  return ((row << shift) + (chunk ^ swizzle)) * kChunkBytes;
}

template <int kBits, bool kKMajor>
class WeightLoader {
 public:
  __device__ __forceinline__ WeightLoader(const Params& params, const WorkTile& tile) : params_(params) {
    constexpr int kChunkElements = 8 * kChunkBytes / kBits;
    const unsigned first_row = threadIdx.x >> params.stage.row_chunks_log2;
    const unsigned chunk = threadIdx.x - (first_row << params.stage.row_chunks_log2);
    offset_ = get_chunk_offset(params.stage, first_row, chunk);
    remaining_k_ = params.shape.k - (kKMajor ? chunk * kChunkElements : first_row);
#pragma unroll
    for (int i = 0; i < kChunksPerThread; ++i) {
      const unsigned row = first_row + i * get_row_stride();
      // ldmatrix gives a lane rows r, r + 8, r + 16 and r + 24, which this permutation maps to consecutive columns.
      const unsigned permuted_row = row / 32 * 32 + row % 8 * 4 + row % 32 / 8;
      const StoredColumn column = locate_column(params, tile, kKMajor ? permuted_row : chunk * kChunkElements);
      const int64_t byte_offset = kKMajor ? column.index * params.row_bytes + chunk * kChunkBytes
                                          : row * params.row_bytes + uint64_t(column.index) * kBits / 8;
      sources_[i] = column.source.values + tile.b_matrix * params.matrix_bytes + byte_offset;
    }
  }

  __device__ __forceinline__ void load_k_tile(char* stage) {
    const int64_t k_tile_bytes =
        kKMajor ? unsigned(kChunkBytes << params_.stage.row_chunks_log2) : params_.tile_k * params_.row_bytes;
    const int row_stride = kKMajor ? 0 : get_row_stride();
#pragma unroll
    for (int i = 0; i < kChunksPerThread; ++i) {
      copy_chunk(stage + offset_ + i * blockDim.x * kChunkBytes, sources_[i], i * row_stride < remaining_k_);
      sources_[i] += k_tile_bytes;
    }
    remaining_k_ -= params_.tile_k;
  }

 private:
  // The stride is a multiple of 8, so a thread's chunks share one swizzle.
  __device__ int get_row_stride() const { return blockDim.x >> params_.stage.row_chunks_log2; }

  const Params& params_;
  const char* sources_[kChunksPerThread];
  unsigned offset_;
  int remaining_k_;
};

// blockDim.x / kTileRows threads copy each row. Out-of-bounds rows are not written: their results are never stored.
class ActivationLoader {
 public:
  // Returns the row of A that this thread copies.
  __device__ static int load_row_index(const Params& params, const WorkTile& tile) {
    const int row = tile.first_row + get_tile_row(params);
    return params.a.gather && get_tile_row(params) < tile.row_count ? __ldg(params.a.gather + row) : row;
  }

  __device__ __forceinline__ ActivationLoader(const Params& params, const WorkTile& tile, int row_index)
      : params_(params) {
    const int first_k = (threadIdx.x & (blockDim.x / kTileRows - 1)) * kChunkElements;
    const int64_t row = int64_t{tile.a_matrix} * params.a.rows + row_index;
    source_ = static_cast<const char*>(params.a.data) + (row * params.a.columns + first_k) * kElementBytes;
    offset_ =
        params.stage.activation_offset + get_tile_row(params) * params.stage.activation_pitch + first_k * kElementBytes;
    tile_k_ = get_tile_row(params) < tile.row_count ? params.tile_k - first_k : 0;
    remaining_k_ = params.shape.k - first_k;
  }

  __device__ __forceinline__ void load_k_tile(char* stage) {
#pragma unroll 1
    for (int k = 0; k < tile_k_; k += blockDim.x / kTileRows * kChunkElements) {
      const unsigned byte_offset = k * kElementBytes;
      copy_chunk(stage + offset_ + byte_offset, source_ + byte_offset, k < remaining_k_);
    }
    source_ += unsigned(params_.tile_k * kElementBytes);
    remaining_k_ -= params_.tile_k;
  }

 private:
  static constexpr int kElementBytes = 2;
  static constexpr int kChunkElements = kChunkBytes / kElementBytes;

  __device__ static int get_tile_row(const Params& params) {
    return threadIdx.x * kTileRows >> (params.tile_columns_log2 + params.split_k_log2);
  }

  const Params& params_;
  const char* source_;
  unsigned offset_;
  int tile_k_, remaining_k_;  // both relative to the thread's first chunk
};

}  // namespace jaxgemm::cuda::gemv
