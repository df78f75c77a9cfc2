// The small kernel's partition of a GEMM among its blocks, and the layout of their shared memory.
#pragma once

#include "cuda/alignment.h"
#include "cuda/device.h"
#include "cuda/kernel_config.h"
#include "problem/gemm_problem.h"

namespace jaxgemm::cuda::small {

constexpr int kThreads = 128;
constexpr int kMaxSharedBytes = 64 * 1024;  // the limit on sm_75

// A micro-tile is the extent x extent results that one worker computes at a time. A worker is a warp for mma.sync, and
// a thread for FMA.
struct MicroTileShape {
  int extent;
  int worker_threads;
};
constexpr MicroTileShape kMmaMicroTile = {16, 32};
constexpr MicroTileShape kFmaMicroTile = {4, 1};

// Every K tile and K slice except the last is a multiple of kKAlignment, which is a multiple of every mma.sync's K.
constexpr int kKAlignment = 16;

// Divides with one multiplication, where an integer division takes about twenty instructions. It is exact if dividend *
// value < 2^31, or < 2^35 if both are multiples of kChunkBytes. That covers a block's task indices and padded segments.
struct FastDivisor {
  int value;
  unsigned reciprocal;  // 2^31 / value, rounded up

  static FastDivisor make(int value) { return {value, unsigned(ceil_div(int64_t{1} << 31, value))}; }
#ifdef __CUDACC__
  __device__ int divide(int dividend) const { return __umulhi(2 * dividend, reciprocal); }
#endif
};

// The shared memory layout of a contiguous range of global memory, in bytes. To avoid bank conflicts, each segment (a
// row or a matrix) may be followed by padding. Then every segment is 16-byte aligned.
struct Layout {
  int start;
  int row_pitch;
  int batch_pitch;  // 0 for an operand that is broadcast over the batch
  FastDivisor segment_bytes;
  int padding;
};

// ldmatrix needs 16-byte aligned rows. Unaligned rows are loaded unchanged into `copied`, and realigned into
// `multiplied`.
struct OperandLayout {
  int64_t batch_stride_bytes;  // the batch stride in global memory
  int64_t aligned_bytes;       // the array's size, rounded down to a multiple of kChunkBytes
  int row_bytes;
  Layout copied;
  Layout multiplied;
  uint32_t last_chunk_mask[kChunkBytes / sizeof(uint32_t)];  // selects the valid bytes of a row's last chunk

  JAXGEMM_HOST_DEVICE bool is_realigned() const { return copied.start != multiplied.start; }
};

// The element count of a chunk of the narrowest type.
constexpr int kMaxChunkLength = get_chunk_length(DType::bf16);

// For mma.sync, shared memory starts with a chunk of zeros for out-of-bounds reads, and a dummy f32 per thread for
// out-of-bounds writes.
constexpr int kZerosStart = 0;
constexpr int kDummyStart = kZerosStart + kChunkBytes;
constexpr int kDummyEnd = kDummyStart + kThreads * sizeof(float);

// A block computes several batch elements, or a row range or a K split of one batch element. Each of these is
// contiguous in A, B and the result, so all global accesses are vectorized for any matrix width.
struct Packing {
  int batch_count, rows, block_k;  // the extents that a block holds at a time
  int split_count, k_per_split;    // split-K; with several splits, the partials are reduced through the workspace

  // Derived fields:
  int blocks_per_matrix;
  int slice_count, slice_k;  // slices of a K tile, computed in parallel if there are few results
  // A task is one column of micro-tiles, or a strided subset of it, for one batch element and one K slice.
  FastDivisor micro_tiles_n, column_tasks, matrices_per_slice;
  int task_count;
  OperandLayout a, b;
  int bias_start;       // one row in the accumulator type for each batch element
  Layout accumulators;  // the layout of the first K slice's accumulators
  int slice_bytes;      // the stride between K slices' accumulators
  int shared_bytes;

  int64_t count_blocks(const GemmProblem& problem) const {
    return int64_t{ceil_div(problem.batch.parallel.count, batch_count)} * blocks_per_matrix;
  }
};

// Returns each array's batch stride in matrices: 0 for a broadcast operand, and otherwise 1.
JAXGEMM_HOST_DEVICE inline BatchOffsets get_batch_stride(const GemmProblem& problem) {
  return problem.batch.parallel.rank > 0 ? problem.batch.parallel.stride[0] : BatchOffsets{};
}

JAXGEMM_HOST_DEVICE inline int64_t count_results(const GemmProblem& problem) {
  return int64_t{problem.batch.parallel.count} * problem.shape.m * problem.shape.n;
}

Packing make_packing(const GemmProblem& problem, Arithmetic arithmetic, const Device& device);

}  // namespace jaxgemm::cuda::small
