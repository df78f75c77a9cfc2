// The tile scheduler for M-grouped and dense GEMMs, whose tiles all have the same K extent.
#pragma once

#include "cuda/scheduler/group_window.cuh"
#include "cuda/scheduler/work_tile.cuh"

namespace jaxgemm::cuda {

// Work tiles are indexed by batch element, then group, then split, and assigned to the clusters round-robin. A batch
// element's padding rows follow its groups, as tiles with an empty K range. Every batch element has the same number of
// indices, and those past its last tile are skipped. All methods are warp-collective.
template <class Shape>
class MGroupedScheduler {
 public:
  __device__ void start(const Plan& plan, int cluster) {
    batch_index_ = 0;
    tile_index_ = cluster - plan.cluster_count;  // advance() adds cluster_count first
    split_count_ = kNotCounted;
  }

  // Advances to the cluster's next work tile. Returns false if no work tile remains.
  __device__ bool advance(const Plan& plan, GroupWindow& window) {
    tile_index_ += plan.cluster_count;
    while (batch_index_ < plan.batch.parallel.count) {
      if (split_count_ == kNotCounted) compute_tile_counts(plan, window);
      if (tile_index_ >= tiles_per_batch_) {
        advance_batch(plan, window);
        continue;
      }
      auto get_length = [&](int size) { return count_work_tiles(plan, size) * split_count_; };
      if (window.seek(plan, get_offsets(plan), tile_index_, get_length)) return true;
      if (int(tile_index_) < window.get_window_end() + get_padding_rows(plan, window).count_tiles(plan)) return true;
      if (batch_index_ + 1 == plan.batch.parallel.count) break;  // past the last tile of the last batch element
      tile_index_ += plan.cluster_count;
    }
    return false;
  }

  __device__ void get_work_tile(const Plan& plan, const GroupWindow& window, WorkTile& work) const {
    const bool has_valid_rows = int(tile_index_) < window.get_window_end();
    const GroupRange group_range = has_valid_rows ? window.find_group(tile_index_) : find_padding_range(plan, window);
    const int row_tile_count = count_row_work_tiles<Shape>(plan, group_range.rows.size());
    const int unsplit_tile_count = row_tile_count * plan.column_tile_count;
    const int index_in_group = int(tile_index_) - group_range.positions.begin;

    work.split_count = has_valid_rows && may_split(plan) ? split_count_ : 1;
    work.split_index = work.split_count > 1 ? index_in_group / unsplit_tile_count : 0;
    const int index = index_in_group - work.split_index * unsplit_tile_count;
    work.first_partial = 0;
    work.k = {0, plan.shape.k};
    work.segment_k_tiles = get_segment_k_tiles(plan);
    work.k_tiles = {0, has_valid_rows ? get_k_tile_count(plan) : 0};
    if (work.split_count > 1) {
      work.first_partial =
          batch_index_ * get_partials_per_batch(plan) + group_range.positions.begin + index * split_count_;
      work.k_tiles = get_balanced_range(get_k_tile_count(plan), work.split_index, split_count_);
    }

    const TileCoord tile_origin = get_tile_origin<Shape>(plan, index, row_tile_count);
    work.column = tile_origin.column;
    work.rows = {group_range.rows.begin + tile_origin.row, group_range.rows.end};
    work.group = group_range.group;
    work.offsets = get_offsets(plan);
    const int layer_offset = plan.layers.get_matrix_offset(plan.groups.count);
    work.offsets.b += layer_offset;
    work.offsets.bias += layer_offset;
    work.result_matrix = work.offsets.result;
    work.bias_vector = work.offsets.bias + group_range.group;
  }

 private:
  static constexpr int kNotCounted = 0;

  struct PaddingRows {
    Range leading, trailing;  // the rows before and after the local groups

    __device__ int count_tiles(const Plan& plan) const {
      return count_work_tiles(plan, leading.size()) + count_work_tiles(plan, trailing.size());
    }
  };

  __device__ static bool may_split(const Plan& plan) {
    return !Shape::kTile.has_high_register_pressure && plan.max_partial_count > 0;
  }
  __device__ static int count_work_tiles(const Plan& plan, int rows) {
    return count_row_work_tiles<Shape>(plan, rows) * plan.column_tile_count;
  }
  __device__ static int get_segment_k_tiles(const Plan& plan) { return ceil_div(plan.shape.k, Shape::kTile.block_k); }
  __device__ static int get_k_tile_count(const Plan& plan) {
    return get_segment_k_tiles(plan) * plan.batch.reduction.count;
  }
  __device__ static int get_partials_per_batch(const Plan& plan) {
    return plan.max_partial_count / plan.batch.parallel.count;
  }

  // Returns the index-th of `range_count` subranges of [0, total_size), whose sizes differ by at most 1.
  __device__ static Range get_balanced_range(int total_size, int index, int range_count) {
    const int base_size = total_size / range_count;
    const int remainder = total_size - base_size * range_count;
    auto get_begin = [&](int range_index) { return range_index * base_size + min(range_index, remainder); };
    return {get_begin(index), get_begin(index + 1)};
  }

  // Returns the split count with the lowest estimated time, among those that fill 1 to kMaxSplitRounds waves.
  __device__ static int select_split_count(const Plan& plan, int tile_count) {
    constexpr int kMinKTilesPerSplit = 2;
    const int cluster_count = max(plan.cluster_count / plan.batch.parallel.count, 1);
    int best_split_count = 1;
    float best_cost = float(ceil_div(tile_count, cluster_count)) * get_k_tile_count(plan);
#pragma unroll 1
    for (int round_count = 1; round_count <= kMaxSplitRounds; ++round_count) {
      const int capacity = min(round_count * cluster_count, get_partials_per_batch(plan));
      const int split_count = max(min(capacity / tile_count, get_k_tile_count(plan) / kMinKTilesPerSplit), 1);
      const int cost_per_split = ceil_div(get_k_tile_count(plan), split_count) + Shape::kTile.split_cost;
      const float cost =
          float(ceil_div(tile_count * split_count, cluster_count)) * cost_per_split + kFinalReductionCost;
      if (cost < best_cost) {
        best_split_count = split_count;
        best_cost = cost;
      }
    }
    return best_split_count;
  }

  __device__ BatchOffsets get_offsets(const Plan& plan) const {
    return advance_offsets({}, plan.batch.parallel, batch_index_);
  }

  // Returns the padding rows that must be zero-filled. `window` must be on the last groups.
  __device__ PaddingRows get_padding_rows(const Plan& plan, const GroupWindow& window) const {
    if (!plan.result.zero_fills_padding_rows) return {};
    const GroupSizes sizes(plan, get_offsets(plan));
    return {{0, sizes.get_row(sizes.compute_start_position())},
            {window.get_end_row(), sizes.get_row(sizes.get_end_position())}};
  }

  __device__ GroupRange find_padding_range(const Plan& plan, const GroupWindow& window) const {
    const PaddingRows padding = get_padding_rows(plan, window);
    const int begin = window.get_window_end();
    const int trailing_begin = begin + count_work_tiles(plan, padding.leading.size());
    if (int(tile_index_) < trailing_begin) return {kPaddingGroup, padding.leading, {begin, trailing_begin}};
    return {kPaddingGroup, padding.trailing, {trailing_begin, begin + padding.count_tiles(plan)}};
  }

  // Computes split_count_ and tiles_per_batch_ from the group sizes.
  __device__ void compute_tile_counts(const Plan& plan, GroupWindow& window) {
    split_count_ = 1;
    tiles_per_batch_ = plan.max_work_tile_count;
    // If the batch elements share their sizes, one pass over the groups gives an exact count, so no index is skipped.
    const bool uses_exact_count = plan.batch.parallel.count > 1 && !plan.batch.parallel.has_varying_groups;
    if (uses_exact_count || may_split(plan)) {
      const int tile_count =
          window.compute_total_length(plan, get_offsets(plan), [&](int size) { return count_work_tiles(plan, size); });
      if (may_split(plan) && tile_count > 0) split_count_ = select_split_count(plan, tile_count);
      if (uses_exact_count) {
        tiles_per_batch_ = max(tile_count * split_count_ + get_padding_rows(plan, window).count_tiles(plan), 1);
      }
    }
    window.reset();
  }

  __device__ void advance_batch(const Plan& plan, GroupWindow& window) {
    const unsigned skipped_batch_count = tile_index_ / tiles_per_batch_;
    batch_index_ += skipped_batch_count;
    tile_index_ -= skipped_batch_count * tiles_per_batch_;
    if (plan.batch.parallel.has_varying_groups) split_count_ = kNotCounted;
    if (window.has_advanced()) window.reset();
  }

  int batch_index_ = 0;      // the index in the parallel batch axes
  unsigned tile_index_ = 0;  // relative to that batch element

  // Set by compute_tile_counts():
  int split_count_ = kNotCounted;
  unsigned tiles_per_batch_ = 0;
};

}  // namespace jaxgemm::cuda
