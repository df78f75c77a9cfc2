// The kernel parameters that map a GEMM onto a grid of persistent blocks.
//
// An output tile is the results that one block computes at a time, and a K tile is one pipeline stage of its reduction.
// Split-K and stream-K divide a reduction into splits, which different blocks compute. A partial is one split's
// accumulators in the workspace. A work tile is a cluster's unit of scheduling: one split of an output tile for each of
// its blocks.
#pragma once

#include <cuda_runtime_api.h>

#include "cuda/kernel_config.h"
#include "problem/gemm_problem.h"

namespace jaxgemm::cuda {

// The workspace is sized for a tile of this shape.
constexpr int kMaxTileRows = 128;
constexpr int kMaxTileColumns = 256;

struct TileShape {
  int rows, columns;
  int block_k;                          // the K extent of one K tile
  int thread_group_count;               // the number of thread groups that store their parts of a tile independently
  int split_cost;                       // the cost of storing and loading one partial, in K tiles
  bool supports_work_stealing = false;  // see work_stealing.cuh
  bool has_high_register_pressure = false;  // no registers remain for a K-grouped GEMM or split-K
};

// The cost of the final reduction of a tile's partials, in K tiles.
constexpr int kFinalReductionCost = 3;

// Split-K gives each cluster at most this many work tiles of an M-grouped GEMM.
constexpr int kMaxSplitRounds = 4;

// Stream-K has at most one K range boundary for each cluster, and each boundary has a partial on both sides.
constexpr int kPartialsPerBoundary = 2;

// The workspace reserves this many bytes for Plan::queue_counters.
constexpr int kQueueCounterBytes = 1024;

// Odd subtiles are read from `up`. Unless has_up_weights is true, `up` aliases B and the bias.
struct Plan : GemmProblem {
  bool interleaves_gate_up;
  int up_start;             // the first up column in `up`, if interleaves_gate_up is set
  int stored_columns;       // the width of B and the bias: n, or n / 2 with separate up weights
  intptr_t up_byte_offset;  // the byte offset of up.b.data from b.data

  // A fused bias gradient extends m or n of `shape`: WgradEpilogue::row_weights follow the operand's last subtile.
  int result_rows, result_columns;
  int bias_gradient_row, bias_gradient_column;  // its first index on each axis, or INT32_MAX

  int value_bits, scale_bits, zero_point_bits;  // for quantised weights; otherwise 0

  ClusterShape cluster_shape;
  int cluster_size;  // 1 or 2 blocks
  int cluster_count;
  int work_tile_rows, work_tile_columns;
  int column_tile_count;    // work tiles along N
  int matrix_tile_count;    // work tiles in one [m, n] matrix with no group boundary
  int max_work_tile_count;  // M-grouped: an upper bound on the work tiles of one batch element, for any sizes
  bool has_plain_swiglu;

  int max_partial_count;  // the workspace's capacity; 0 if K is not split
  void* partials;         // [partial][block in cluster][thread group][accumulator]
  int* counters;          // [partial][block in cluster][thread group]
  int* queue_counters;    // [cluster], directly after `counters`; null if work stealing is disabled
  size_t counter_bytes;   // the size of `counters` and `queue_counters` together
};

// Below this many FLOPs per block, about 0.2 ms at an H100's peak, work stealing saves less time than the memset of its
// counters takes.
constexpr double kMinWorkStealingFlops = 1e9;

// Returns the shape that the tiles cover, including the rows or columns of a fused bias gradient.
GemmShape get_tiled_shape(const GemmProblem& problem);

Plan make_plan(const GemmProblem& problem, TileShape tile, ClusterShape cluster_shape, int resident_block_count);

// Enqueues a memset of the plan's counters. It must precede each launch.
void clear_counters(const Plan& plan, cudaStream_t stream);

}  // namespace jaxgemm::cuda
