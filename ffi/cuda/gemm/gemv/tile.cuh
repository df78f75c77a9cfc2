// Maps a block index to its tile, and a tile's columns to the weight arrays.
#pragma once

#include "cuda/gemm/gemv/params.h"
#include "cuda/scheduler/work_tile.cuh"

namespace jaxgemm::cuda::gemv {

// Consecutive blocks take consecutive column tiles, so concurrent blocks read adjacent weights.
struct TileIndex {
  int batch, row, column;
};

__device__ inline TileIndex get_tile_index(const Params& params) {
  const unsigned row = blockIdx.x / params.column_tile_count;
  const unsigned batch = params.batch.parallel.count > 1 ? row / params.row_tile_count : 0;
  return {int(batch), int(row - batch * params.row_tile_count), int(blockIdx.x - row * params.column_tile_count)};
}

struct alignas(16) WorkTile {
  int first_row;
  int row_count;  // not positive for a block with no work
  int group;      // kPaddingGroup for a tile of padding rows
  int column_tile;
  int a_matrix, b_matrix, bias_vector, result_matrix;
};

// Row tiles are indexed by group, followed by the padding rows before and after the groups.
class TileSearch {
 public:
  __device__ TileSearch(const Params& params, TileIndex index, WorkTile& result)
      : params_(params),
        index_(index),
        offsets_(advance_offsets({}, params.batch.parallel, index.batch)),
        result_(result) {}

  // Warp-collective. One lane writes the result.
  __device__ __forceinline__ void find_tile() {
    prefetch_sizes(params_.groups);
    const GroupSizes sizes(params_, offsets_);
    group_offset_ = params_.groups.origin ? __ldg(params_.groups.origin + 2 * int64_t{offsets_.origin}) : 0;
    const unsigned start_position = sizes.compute_start_position();
    unsigned position = start_position;
    int tile_index = index_.row;  // relative to the groups that are not yet searched
#pragma unroll 1
    for (int first_group = 0; first_group < params_.groups.count; first_group += kWarpSize * kGroupsPerLane) {
      if (search_groups(sizes, first_group + get_lane_index() * kGroupsPerLane, position, tile_index)) return;
    }

    const Range leading_padding = {0, sizes.get_row(start_position)};
    const Range trailing_padding = {sizes.get_row(position), sizes.get_row(sizes.get_end_position())};
    const int leading_tile_count = count_tiles(leading_padding.size());
    if (get_lane_index() > 0) return;
    if (!params_.result.zero_fills_padding_rows) write_result(kPaddingGroup, {0, 0}, 0, 0);
    else if (tile_index < leading_tile_count) write_result(kPaddingGroup, leading_padding, tile_index, 0);
    else
      write_result(kPaddingGroup, trailing_padding,
                   min(tile_index - leading_tile_count, count_tiles(trailing_padding.size())), 0);
  }

 private:
  static constexpr int kGroupsPerLane = 4;

  __device__ static int count_tiles(unsigned row_count) { return ceil_div(row_count, kTileRows); }

  // GroupSizes::get_size clamps inside its branch, which would serialise these loads.
  __device__ __forceinline__ int load_size(int group) const {
    const Groups& groups = params_.groups;
    const unsigned index = unsigned(group_offset_) + group;  // a negative index wraps past size_count
    const bool is_local = group < groups.count;
    const int* sizes = groups.sizes + int64_t{offsets_.sizes} * groups.size_count;
    const int default_size = is_local && groups.is_dense ? INT32_MAX : 0;
    return is_local && !groups.is_dense && index < groups.size_count ? __ldg(sizes + index) : default_size;
  }

  // Searches kGroupsPerLane groups in each lane. If no group contains the tile, advances `position` and `tile_index`
  // past them.
  __device__ __forceinline__ bool search_groups(const GroupSizes& sizes, int first_group, unsigned& position,
                                                int& tile_index) const {
    const SaturatingPlus saturating_add = sizes.get_saturating_plus();
    unsigned ends[kGroupsPerLane];  // relative to the lane's first group
    int raw_sizes[kGroupsPerLane];
#pragma unroll
    for (int i = 0; i < kGroupsPerLane; ++i) raw_sizes[i] = load_size(first_group + i);
    const int layer_offset = params_.layers.get_matrix_offset(params_.groups.count);
#pragma unroll
    for (int i = 0; i < kGroupsPerLane; ++i) ends[i] = saturating_add(i > 0 ? ends[i - 1] : 0, max(raw_sizes[i], 0));
    const unsigned end_position = saturating_add(position, inclusive_scan(ends[kGroupsPerLane - 1], saturating_add));
    const unsigned previous_end = __shfl_up_sync(kAllLanes, end_position, 1);
    const unsigned begin_position = get_lane_index() > 0 ? previous_end : position;

    int rows[kGroupsPerLane + 1] = {sizes.get_row(begin_position)};
    int first_tiles[kGroupsPerLane + 1] = {};
#pragma unroll
    for (int i = 0; i < kGroupsPerLane; ++i) {
      rows[i + 1] = sizes.get_row(saturating_add(begin_position, ends[i]));
      first_tiles[i + 1] = first_tiles[i] + count_tiles(rows[i + 1] - rows[i]);
    }
    const int lane_tile_count = first_tiles[kGroupsPerLane];
    const int end_tile = inclusive_scan(lane_tile_count);
    const int index_in_lane = tile_index - (end_tile - lane_tile_count);
    if (index_in_lane >= 0 && index_in_lane < lane_tile_count) {
      int group = first_group, first_tile = 0;
      Range group_rows = {rows[0], rows[1]};
#pragma unroll
      for (int i = 1; i < kGroupsPerLane; ++i) {
        if (index_in_lane < first_tiles[i]) continue;
        group = first_group + i;
        first_tile = first_tiles[i];
        group_rows = {rows[i], rows[i + 1]};
      }
      write_result(group, group_rows, index_in_lane - first_tile, layer_offset + group);
    }
    position = read_lane(end_position, kLastLane);
    tile_index -= read_lane(end_tile, kLastLane);
    return tile_index < 0;
  }

  __device__ void write_result(int group, Range rows, int tile_in_group, int matrix) const {
    const int first_row = rows.begin + tile_in_group * kTileRows;
    const int row_count = min(rows.end - first_row, kTileRows);
    result_ = {first_row,      row_count, group, index_.column, offsets_.a, offsets_.b + matrix, offsets_.bias + matrix,
               offsets_.result};
  }

  const Params& params_;
  TileIndex index_;
  BatchOffsets offsets_;
  WorkTile& result_;
  int group_offset_;
};

struct StoredColumn {
  const WeightSource& source;
  int index;
};

// An out-of-bounds column maps to the source's first column. Its results are not stored.
__device__ inline StoredColumn locate_column(const Params& params, const WorkTile& tile, int tile_column) {
  const int shift = params.source_tile_columns_log2;
  const WeightSource& source = params.sources[tile_column >> shift];
  const int column = (tile.column_tile << shift) + (tile_column & ((1 << shift) - 1));
  return {source, source.first_column + (column < params.source_columns ? column : 0)};
}

}  // namespace jaxgemm::cuda::gemv
