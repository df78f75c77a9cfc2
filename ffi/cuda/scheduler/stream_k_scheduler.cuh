// The stream-K scheduler for K-grouped GEMMs (wgrad), which balances the load for any skew of the group sizes.
#pragma once

#include "cuda/scheduler/group_window.cuh"
#include "cuda/scheduler/stream_k_partition.cuh"
#include "cuda/scheduler/work_tile.cuh"

namespace jaxgemm::cuda {

// In each round a cluster iterates over one K range of one output tile (stream_k_partition.cuh). A group occupies one
// position for each K tile, and one more for its epilogue. A group that spans several K ranges has a split in each. All
// methods are warp-collective.
template <class Shape>
class StreamKScheduler {
 public:
  __device__ void start(int cluster) {
    cluster_ = cluster;
    round_index_ = 0;
    length_ = kUnknownLength;
    k_range_ = {0, 0};
    next_position_ = 0;
  }

  // Advances to the cluster's next work tile. Returns false if no work tile remains.
  __device__ bool advance(const Plan& plan, GroupWindow& window) {
    while (true) {
      while (next_position_ >= k_range_.end) {
        if (!start_next_round(plan, window)) return false;
      }
      window.seek(plan, get_offsets(plan), next_position_, GetLength{plan});
      const Range positions = window.find_group(next_position_).positions;
      next_position_ = positions.end;
      compute_split(plan, positions);
      if (split_index_ >= 0 && split_index_ < split_count_) return true;
    }
  }

  __device__ void get_work_tile(const Plan& plan, const GroupWindow& window, WorkTile& work) const {
    const GroupRange group_range = window.find_group(next_position_ - 1);
    work.split_index = split_index_;
    work.split_count = split_count_;
    work.first_partial = split_count_ > 1 ? get_first_partial(plan, work_.range_index - split_index_) : 0;
    work.k = group_range.rows;
    work.segment_k_tiles = ceil_div(group_range.rows.size(), Shape::kTile.block_k);
    work.k_tiles.begin = split_index_ == 0 ? 0 : k_range_.begin - group_range.positions.begin;
    work.k_tiles.end = split_index_ + 1 == split_count_ ? group_range.positions.size() - kEpilogueCost
                                                        : k_range_.end - group_range.positions.begin;

    const TileCoord tile_origin = get_tile_origin<Shape>(plan, work_.output_tile % plan.matrix_tile_count,
                                                         count_row_work_tiles<Shape>(plan, plan.shape.m));
    work.column = tile_origin.column;
    work.rows = {tile_origin.row, plan.shape.m};
    work.group = group_range.group;
    work.offsets = get_offsets(plan);
    work.result_matrix = work.offsets.result + group_range.group;
    work.bias_vector = 0;
  }

 private:
  static constexpr int kEpilogueCost = 1;
  static constexpr int kUnknownLength = -1;

  struct GetLength {
    const Plan& plan;

    __device__ int operator()(int size) const {
      return ceil_div(size, Shape::kTile.block_k) * plan.batch.reduction.count + kEpilogueCost;
    }
  };

  __device__ BatchOffsets get_offsets(const Plan& plan) const {
    return advance_offsets({}, plan.batch.parallel, batch_index_);
  }

  __device__ KRangePartition get_partition(const Plan& plan) const {
    const int split_overhead = plan.max_partial_count > 0 ? Shape::kTile.split_cost + kFinalReductionCost : 0;
    return KRangePartition(plan, work_.output_tile, length_, split_overhead);
  }

  // A group with n splits contains n - 1 range boundaries, so it has 2 (n - 1) partials before the next group's first.
  __device__ int get_first_partial(const Plan& plan, int first_range) const {
    return kPartialsPerBoundary * (count_preceding_boundaries(plan, work_.output_tile) + first_range);
  }

  __device__ bool start_next_round(const Plan& plan, GroupWindow& window) {
    work_ = get_stream_k_work(plan, cluster_, round_index_);
    if (work_.output_tile < 0) return false;
    ++round_index_;
    batch_index_ = work_.output_tile / plan.matrix_tile_count;
    if (length_ == kUnknownLength || plan.batch.parallel.has_varying_groups) {
      length_ = window.compute_total_length(plan, get_offsets(plan), GetLength{plan});
    }
    if (window.has_advanced()) window.reset();
    k_range_ = get_partition(plan).get_positions(work_.range_index);
    next_position_ = k_range_.begin;
    return true;
  }

  // Sets split_count_ and split_index_ for the group at `positions`. split_index_ is out of range if this K range has
  // no split of it.
  __device__ void compute_split(const Plan& plan, Range positions) {
    split_index_ = 0;
    split_count_ = 1;
    if (positions.begin >= k_range_.begin && positions.end <= k_range_.end) return;

    // A split of at most this many K tiles is merged into the adjacent one.
    constexpr int kMinSplitLength = Shape::kTile.split_cost / 2;
    const int k_tile_count = positions.size() - kEpilogueCost;
    const int first_k_tile = min(kMinSplitLength, k_tile_count / 2);
    const int last_k_tile = max(k_tile_count - 1 - kMinSplitLength, first_k_tile);
    const int first_range = get_partition(plan).find_range_index(positions.begin + first_k_tile);
    const int last_range = get_partition(plan).find_range_index(positions.begin + last_k_tile);

    const int range_count = last_range - first_range + 1;
    const bool has_partial_capacity = get_first_partial(plan, first_range) + range_count <= plan.max_partial_count;
    split_index_ = work_.range_index - first_range;
    split_count_ = has_partial_capacity ? range_count : 1;
  }

  int cluster_ = 0;
  int round_index_ = 0;          // the next round
  int length_ = kUnknownLength;  // the total number of positions

  // The current round:
  StreamKWork work_{};
  int batch_index_ = 0;  // the index in the parallel batch axes
  Range k_range_{};
  int next_position_ = 0;  // the end of the current group

  // The current group:
  int split_index_ = 0;
  int split_count_ = 1;
};

}  // namespace jaxgemm::cuda
