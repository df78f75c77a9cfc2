// The GEMV kernel's parameters.
//
// A block computes one tile: up to 8 rows of one group by tile_columns, over all of K. In each K tile, a warp
// multiplies 2 KiB of weights: 32 columns by a K extent of get_warp_k(value_bits). split_k warps share those columns
// and split K.
#pragma once

#include <cuda_runtime_api.h>

#include <optional>

#include "cuda/kernel_config.h"
#include "cuda/launch.h"
#include "problem/gemm_problem.h"

namespace jaxgemm::cuda::gemv {

constexpr int kTileRows = 8;
constexpr int kWarpColumns = 32;
constexpr int kMaxThreads = 256;
constexpr int kChunksPerThread = 4;  // 16-byte chunks of weights that a thread copies in each K tile
constexpr int kFragmentK = 32;       // the K extent that a warp converts at a time
constexpr int kMmaK = 16;
constexpr int kScalesPerThread = 8;
constexpr int kAccumulatorPadding = 4;  // floats after each row of accumulators in shared memory

JAXGEMM_HOST_DEVICE constexpr int get_warp_k(int value_bits) { return kChunksPerThread * 128 / value_bits; }

// How scales and zero points are applied.
enum class Scaling {
  none,                 // 16-bit weights
  symmetric,            // the scale multiplies the f32 sum of each kFragmentK terms
  integer_zero_points,  // as symmetric, after the zero point is subtracted exactly from integer values
  short_blocks,         // as symmetric, for each kMmaK terms: e2m1 values only (NVFP4)
  general,              // as short_blocks, for any values; with zero points or is_per_k, weights are computed in f32
};

// Returns the K extent that is accumulated before a scale is applied.
JAXGEMM_HOST_DEVICE constexpr int get_scaled_k(Scaling scaling) {
  return scaling == Scaling::short_blocks || scaling == Scaling::general ? kMmaK : kFragmentK;
}

// Returns the number of consecutive K elements that a lane holds. The activations are read in the same order as the
// weights.
JAXGEMM_HOST_DEVICE constexpr int get_lane_k(int value_bits, bool k_major, Scaling scaling) {
  if (!k_major) return 2;
  return value_bits == 4 && get_scaled_k(scaling) == kMmaK ? 4 : 32 / value_bits;
}

// The arrays that hold a tile's columns, or one half of them.
struct WeightSource {
  const char* values;
  const char* scales;
  const char* zero_points;
  const char* bias;
  int first_column;
};

// The layout of scales and zero points: their global arrays, and their tables at the start of shared memory. A table
// has kScalesPerThread words for each thread, and covers a window of K that is a multiple of the K tile. It is [block
// along K][tile column], or with is_per_k, [kWarpColumns columns][index in K].
struct ScaleLayout {
  int scale_bits, zero_point_bits;  // 0 if the array is absent
  bool is_per_k;                    // blocks are shorter than kMmaK along K, and span a warp's columns
  unsigned block_columns;
  int block_k_log2, k_block_count;
  unsigned column_stride, k_stride, matrix_stride;  // in scale elements, between blocks or matrices
  int window_k_mask;
  int half_window_blocks;
  int table_pitch, half_window_bytes, table_bytes;  // half_window_bytes is the offset of a window's second half
};

// Byte offsets and pitches in one stage of shared memory. The weights come first.
struct StageLayout {
  int row_chunks_log2;  // log2 of the chunks in a row of weights, in their stored layout
  int activation_offset, activation_pitch;
  int bytes;
  int first_offset, last_offset;  // byte offsets of the first and the last pipeline stage
};

struct Params : GemmProblem {
  int value_bits;
  Scaling scaling;
  int tile_columns_log2, split_k_log2;
  int stage_count;
  int tile_k, k_tile_count;
  int column_tile_count;
  int row_tile_count;  // an upper bound for any group sizes

  // With two sources, the first half of a tile's columns are gate columns, and the second half their up columns.
  WeightSource sources[2];
  int source_tile_columns_log2;
  int source_columns;
  int stored_columns;  // the column count of one weight matrix or bias vector
  int64_t row_bytes, matrix_bytes;

  ScaleLayout scale_layout;
  StageLayout stage;
};

// Returns nullopt if the kernel does not support the block shape or the formats of quantised weights.
std::optional<ScaleLayout> make_scale_layout(const GemmProblem& problem);

Params make_params(const GemmProblem& problem, const KernelConfig& config);
Grid make_grid(const Params& params);

// Instantiated in one source file for each activation type.
template <DType kType>
void launch_for_type(const Params& params, cudaStream_t stream);

}  // namespace jaxgemm::cuda::gemv
