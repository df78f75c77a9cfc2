// A block's work tile, and the mapping from tile coordinates to its operands.
#pragma once

#include <type_traits>

#include "cuda/epilogue/subtiles.h"
#include "cuda/scheduler/group_sizes.cuh"
#include "cuda/scheduler/plan.h"

namespace jaxgemm::cuda {

constexpr int kPaddingGroup = -1;

// A cluster has 1 or 2 blocks, so these need no division.
__device__ inline int get_cluster_rank(const Plan& plan) { return blockIdx.x & (plan.cluster_size - 1); }
__device__ inline unsigned get_cluster_index(const Plan& plan) { return blockIdx.x >> (plan.cluster_size - 1); }

// A row and a column within a tile.
struct TileCoord {
  int row, column;
};

// The fields that the epilogue needs.
struct OutputTile {
  Range rows;  // from the tile's first row to the end of its group
  int column;  // the first column, before get_stored_column_range maps it
  int group;   // kPaddingGroup for a tile of padding rows
  int result_matrix;
  int bias_vector;
  int split_index, split_count;
  int first_partial;  // the partial of split 0; the other splits follow it

  __device__ bool has_valid_rows() const { return group != kPaddingGroup; }
};

// A K range within one matrix of each operand.
struct Segment {
  int a_matrix, b_matrix;
  Range k;
};

// Adds the fields that the loaders need. A tile reduces over one segment for each reduction batch element, and its K
// tiles are indexed across all of them.
struct WorkTile : OutputTile {
  BatchOffsets offsets;  // for the parallel batch element and the layer
  Range k;               // the full K range of each segment
  int segment_k_tiles;   // the K tile count of one segment
  Range k_tiles;         // this split's K tiles

  // Returns the reduction batch elements that this split overlaps.
  __device__ Range get_segment_range(const GemmProblem& problem) const {
    if (k_tiles.size() == 0) return {0, 0};
    if (split_count == 1) return {0, problem.batch.reduction.count};
    return {k_tiles.begin / segment_k_tiles, (k_tiles.end - 1) / segment_k_tiles + 1};
  }

  // Returns this split's part of segment `index`, in multiples of kBlockK.
  template <int kBlockK>
  __device__ Segment get_segment(const GemmProblem& problem, int index) const {
    const int earlier_k_tiles = index * segment_k_tiles;
    const int begin_k_tile = max(k_tiles.begin - earlier_k_tiles, 0);
    const int end_k_tile = min(k_tiles.end - earlier_k_tiles, segment_k_tiles);
    const Range range = {k.begin + begin_k_tile * kBlockK, min(k.begin + end_k_tile * kBlockK, k.end)};

    const BatchOffsets segment_offsets = advance_offsets(offsets, problem.batch.reduction, index);
    const int b_matrix = segment_offsets.b + (problem.is_m_grouped() ? group : 0);
    return {segment_offsets.a, b_matrix, range};
  }
};

// Returns the origin of this block's tile, for work tile `index` of a matrix with `row_tile_count` rows of work tiles.
// The rasterisation is column-major within stripes of rows, so that concurrent tiles share their operands in L2.
template <class Shape>
__device__ TileCoord get_tile_origin(const Plan& plan, int index, int row_tile_count) {
  constexpr int kStripeRows = 2048;
  static_assert(kStripeRows >= 2 * Shape::kTile.rows, "a stripe must hold at least one row of work tiles");
  const int full_height = kStripeRows / plan.work_tile_rows;
  const int stripe_start = index / plan.column_tile_count / full_height * full_height;
  const int height = min(full_height, row_tile_count - stripe_start);
  const int index_in_stripe = index - stripe_start * plan.column_tile_count;

  TileCoord tile_origin;
  tile_origin.row = (stripe_start + index_in_stripe % height) * plan.work_tile_rows;
  tile_origin.column = index_in_stripe / height * plan.work_tile_columns;
  if (plan.cluster_shape == ClusterShape::m2n1) tile_origin.row += get_cluster_rank(plan) * Shape::kTile.rows;
  if (plan.cluster_shape == ClusterShape::m1n2) tile_origin.column += get_cluster_rank(plan) * Shape::kTile.columns;
  return tile_origin;
}

// Returns the number of work tiles along M that cover `row_count` rows. Two divisions by constants cost less than one
// by work_tile_rows.
template <class Shape>
__device__ int count_row_work_tiles(const Plan& plan, int row_count) {
  const int row_tile_count = ceil_div(row_count, Shape::kTile.rows);
  return plan.cluster_shape == ClusterShape::m2n1 ? ceil_div(row_tile_count, 2) : row_tile_count;
}

// True if a tile's `column` is read from Plan::up.
__device__ inline bool is_odd_subtile(unsigned column) { return column / kSubtileColumns % 2 == 1; }

// Maps a tile's `column` to its index in the weights and bias. The range ends with the row, or with its gate or up
// half.
__device__ inline Range get_stored_column_range(const Plan& plan, int column) {
  if (!plan.interleaves_gate_up) return {column, plan.shape.n};
  const int width = get_result_width(GateLayout::halves, plan.shape.n);
  const int subtile = column / kSubtileColumns;
  const int half_start = subtile % 2 * plan.up_start;
  const int column_in_half = subtile / 2 * kSubtileColumns + column % kSubtileColumns;
  return {half_start + column_in_half, half_start + width};
}

// Calls visit(first, second) with both booleans as compile-time constants, so that one kernel has a loop for each
// combination.
template <class Visitor>
__device__ __forceinline__ void dispatch_booleans(bool first, bool second, Visitor visit) {
  constexpr std::true_type kTrue;
  constexpr std::false_type kFalse;
  if (first) {
    if (second) visit(kTrue, kTrue);
    else visit(kTrue, kFalse);
  } else {
    if (second) visit(kFalse, kTrue);
    else visit(kFalse, kFalse);
  }
}

template <class Visitor>
__device__ __forceinline__ void dispatch_layouts(const GemmProblem& problem, Visitor visit) {
  dispatch_booleans(problem.a.k_major, problem.b.k_major, visit);
}

}  // namespace jaxgemm::cuda
