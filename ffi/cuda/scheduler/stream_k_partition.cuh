// The stream-K partition of a K-grouped GEMM. It gives each cluster equal work, and concurrent clusters the same rows.
//
// An output tile here is one work tile of the result, in every group. All output tiles iterate over the same K tiles,
// concatenated over the groups, so the work is a rectangle: output tiles by positions on that K axis. As in Euclid's
// algorithm, each level assigns part of the rectangle in two ways:
//
// 1. Data-parallel waves. While there is an output tile for every cluster, each cluster takes one, from the level's
// first position to the end of the axis.
//
// 2. CTA groups. The other output tiles are split along K. A CTA group has one cluster for each of them, and takes one
// K range.
//
// The clusters that are too few for a CTA group take the rest of the split tiles, as the next level. With 5 output
// tiles and 12 clusters, two CTA groups take 5/12 of the axis each. The other 2 clusters take its last sixth: four
// tiles in two waves, and then half of the fifth each.
//
// Plain stream-K is equally balanced, but its blocks all read different rows, so they get no L2 reuse.
#pragma once

#include "cuda/scheduler/group_sizes.cuh"
#include "cuda/scheduler/plan.h"

namespace jaxgemm::cuda {

// One K range of one output tile. A tile's ranges are indexed in K order.
struct KRange {
  int range_index;
  Range positions;
};

// The unassigned part of the rectangle: the first output tiles and the first clusters, from a start position to the end
// of the axis.
class StreamKLevel {
 public:
  __device__ explicit StreamKLevel(const Plan& plan)
      : output_tile_count_(plan.matrix_tile_count * plan.batch.parallel.count), cluster_count_(plan.cluster_count) {}

  __device__ int count_waves() const { return output_tile_count_ / cluster_count_; }
  __device__ int count_split_tiles() const { return output_tile_count_ % cluster_count_; }
  __device__ int get_wave_tile(int wave, int cluster) const {
    return count_split_tiles() + wave * cluster_count_ + cluster;
  }

  // These two methods require count_split_tiles() > 0. The CTA groups are the last clusters.
  __device__ int count_cta_groups() const { return cluster_count_ / count_split_tiles(); }
  __device__ int count_remaining_clusters() const { return cluster_count_ % count_split_tiles(); }

  // Returns the length of each CTA group's K range. It is rounded up, so the last ranges may be short or empty.
  __device__ int get_range_length(int remaining_length, int split_overhead) const {
    const int quotient = remaining_length / cluster_count_ * count_split_tiles();
    const int balanced_length =
        quotient + ceil_div(remaining_length % cluster_count_ * count_split_tiles(), cluster_count_);
    const bool should_split = remaining_length - balanced_length > split_overhead;
    return should_split ? balanced_length : remaining_length;
  }

  // Requires count_remaining_clusters() > 0.
  __device__ void advance_level() {
    const int remaining_cluster_count = count_remaining_clusters();
    output_tile_count_ = count_split_tiles();
    cluster_count_ = remaining_cluster_count;
  }

 private:
  int output_tile_count_;
  int cluster_count_;
};

// A cluster's work in one round.
struct StreamKWork {
  int output_tile;  // negative if the cluster has no work in this round
  int range_index;
};

// Returns the work of `cluster` in round `round_index`, which depends only on static shapes. The group sizes only scale
// the K ranges.
__device__ inline StreamKWork get_stream_k_work(const Plan& plan, int cluster, int round_index) {
  constexpr StreamKWork kNoWork = {-1, 0};
  int first_range = 0;
  for (StreamKLevel level(plan);; level.advance_level()) {
    if (round_index < level.count_waves()) return {level.get_wave_tile(round_index, cluster), first_range};
    round_index -= level.count_waves();
    if (level.count_split_tiles() == 0) return kNoWork;
    const int cluster_offset = cluster - level.count_remaining_clusters();
    if (cluster_offset >= 0 && round_index > 0) return kNoWork;
    if (cluster_offset >= 0) {
      return {cluster_offset % level.count_split_tiles(), first_range + cluster_offset / level.count_split_tiles()};
    }
    first_range += level.count_cta_groups();
  }
}

// Returns the number of K range boundaries in all output tiles before `output_tile`, counting one at the end of each
// CTA group's range. The total over all tiles is at most the cluster count.
__device__ inline int count_preceding_boundaries(const Plan& plan, int output_tile) {
  int boundary_count = 0;
  for (StreamKLevel level(plan); level.count_split_tiles() > 0; level.advance_level()) {
    boundary_count += level.count_cta_groups() * min(output_tile, level.count_split_tiles());
    if (level.count_remaining_clusters() == 0) break;
  }
  return boundary_count;
}

// The K ranges of one output tile, on an axis of `length` positions.
class KRangePartition {
 public:
  __device__ KRangePartition(const Plan& plan, int output_tile, int length, int split_overhead)
      : plan_(plan), output_tile_(output_tile), length_(length), split_overhead_(split_overhead) {}

  __device__ Range get_positions(int range_index) const {
    return find_range([&](int first_range, int, int) { return range_index - first_range; }).positions;
  }

  __device__ int find_range_index(int position) const {
    return find_range([&](int, int begin, int range_length) { return (position - begin) / range_length; }).range_index;
  }

 private:
  // get_cta_group(first range index, first position, range length) returns the index of the level's CTA group that has
  // the target range. An index past the last group continues the search at the next level.
  template <class GetCtaGroup>
  __device__ KRange find_range(GetCtaGroup get_cta_group) const {
    int first_range = 0;
    int begin = 0;
    // The CTA groups of a level with no remaining cluster cover the rest of the axis.
    for (StreamKLevel level(plan_); begin < length_ && output_tile_ < level.count_split_tiles();
         level.advance_level()) {
      const int range_length = level.get_range_length(length_ - begin, split_overhead_);
      auto get_begin = [&](int cta_group) {
        return int(min(begin + int64_t{cta_group} * range_length, int64_t{length_}));
      };
      const int cta_group = get_cta_group(first_range, begin, range_length);
      if (cta_group < level.count_cta_groups()) {
        return {first_range + cta_group, {get_begin(cta_group), get_begin(cta_group + 1)}};
      }
      first_range += level.count_cta_groups();
      begin = get_begin(level.count_cta_groups());
    }
    return {first_range, {begin, length_}};
  }

  const Plan& plan_;
  int output_tile_;
  int length_;
  int split_overhead_;
};

}  // namespace jaxgemm::cuda
