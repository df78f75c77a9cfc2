// Reduces split-K and stream-K partials in a fixed order, so that the result is deterministic.
#pragma once

#include "cuda/chunk.cuh"
#include "cuda/scheduler/work_tile.cuh"

namespace jaxgemm::cuda {

// One thread group's partials of one tile. A thread group is the threads that store part of a tile together: an
// epilogue warp, or the whole block. Each thread has kAccumulatorCount accumulators, and get_coord(i) returns the tile
// coordinates of accumulators[i].
template <class Shape, class Real, int kAccumulatorCount>
class SplitKPartials {
  static constexpr int kThreadGroupCount = Shape::kTile.thread_group_count;
  static constexpr int kThreadGroupSize =
      Shape::kTile.rows * Shape::kTile.columns / kThreadGroupCount / kAccumulatorCount;
  static_assert(kThreadGroupCount == 1 || kThreadGroupSize == kWarpSize, "a thread group must be a block or a warp");

  static constexpr int kLength = kChunkLength<Real>;
  static constexpr int kChunkCount = kAccumulatorCount / kLength;
  // One bounds check covers this many accumulators, the first of which has their lowest row and column.
  static constexpr int kAccumulatorsPerBoundsCheck = kAccumulatorCount < 32 ? kAccumulatorCount : 32;
  static constexpr int kBoundsCheckCount = kAccumulatorCount / kAccumulatorsPerBoundsCheck;
  static constexpr int kChunksPerBoundsCheck = kAccumulatorsPerBoundsCheck / kLength;
  static_assert(kAccumulatorCount % kAccumulatorsPerBoundsCheck == 0 && kAccumulatorsPerBoundsCheck % kLength == 0);

 public:
  // Out-of-bounds accumulators are neither stored nor loaded, which saves most of the traffic for a tile with few rows.
  template <class GetCoord>
  __device__ __forceinline__ SplitKPartials(const Plan& plan, const OutputTile& tile, int thread_group,
                                            GetCoord get_coord)
      : plan_(plan), tile_(tile), thread_group_(thread_group) {
#pragma unroll
    for (int check_index = 0; check_index < kBoundsCheckCount; ++check_index) {
      const TileCoord coord = get_coord(check_index * kAccumulatorsPerBoundsCheck);
      is_in_bounds_[check_index] =
          coord.row < tile.rows.size() && get_stored_column_range(plan, tile.column + coord.column).size() > 0;
    }
  }

  __device__ __forceinline__ void store_partial(int split_index, const Real (&accumulators)[kAccumulatorCount]) const {
    uint4* chunks = get_chunks(split_index);
#pragma unroll
    for (int chunk = 0; chunk < kChunkCount; ++chunk) {
      AccumulatorChunk<Real> values;
#pragma unroll
      for (int i = 0; i < kLength; ++i) values[i] = accumulators[chunk * kLength + i];
      if (is_in_bounds_[chunk / kChunksPerBoundsCheck]) {
        __stcg(chunks + kThreadGroupSize * chunk, reinterpret_cast<const uint4&>(values));
      }
    }
  }

  // The loads under one bounds check have no branch between them, so they are in flight together.
  __device__ __forceinline__ void add_partial(int split_index, Real (&accumulators)[kAccumulatorCount]) const {
    const uint4* chunks = get_chunks(split_index);
#pragma unroll
    for (int check_index = 0; check_index < kBoundsCheckCount; ++check_index) {
      if (!is_in_bounds_[check_index]) continue;
      uint4 bits[kChunksPerBoundsCheck];
#pragma unroll
      for (int i = 0; i < kChunksPerBoundsCheck; ++i) {
        bits[i] = __ldcg(chunks + kThreadGroupSize * (check_index * kChunksPerBoundsCheck + i));
      }
#pragma unroll
      for (int i = 0; i < kAccumulatorsPerBoundsCheck; ++i) {
        const auto& values = reinterpret_cast<const AccumulatorChunk<Real>&>(bits[i / kLength]);
        accumulators[check_index * kAccumulatorsPerBoundsCheck + i] += values[i % kLength];
      }
    }
  }

  // Increments the counter of `split_index`. Returns true in the last of `expected_arrivals` thread groups to arrive,
  // which may then read all of their partials.
  __device__ __forceinline__ bool arrive(int split_index, int expected_arrivals) const {
    __threadfence();
    sync_any(false);  // every thread's stores precede the increment
    const bool is_last = get_thread_rank() == 0 &&
                         atomicAdd(plan_.counters + get_partial_index(split_index), 1) + 1 == expected_arrivals;
    if (!sync_any(is_last)) return false;
    __threadfence();
    return true;
  }

 private:
  __device__ static int get_thread_rank() { return threadIdx.x % kThreadGroupSize; }

  // Returns the OR of `predicate` over the thread group, and is a barrier for it.
  __device__ static bool sync_any(bool predicate) {
    if constexpr (kThreadGroupSize > kWarpSize) {
      return __syncthreads_or(predicate);
    } else {
      __syncwarp();
      return __any_sync(kAllLanes, predicate);
    }
  }

  __device__ int get_partial_index(int split_index) const {
    const int block = (tile_.first_partial + split_index) * plan_.cluster_size + get_cluster_rank(plan_);
    return block * kThreadGroupCount + thread_group_;
  }

  // Returns this thread's first chunk. The threads' chunks are interleaved, so that a warp's accesses coalesce.
  __device__ uint4* get_chunks(int split_index) const {
    return static_cast<uint4*>(plan_.partials) + get_partial_index(split_index) * kThreadGroupSize * kChunkCount +
           get_thread_rank();
  }

  const Plan& plan_;
  const OutputTile& tile_;
  int thread_group_;
  bool is_in_bounds_[kBoundsCheckCount];
};

// A tree reduction whose leaves are the splits. Each thread group writes its accumulators to the workspace, and the
// last to arrive at a node reduces its children and continues, so no group waits. Returns true in the group whose
// `accumulators` then hold the total.
template <class Shape, class Real, int kAccumulatorCount, class GetCoord>
__device__ __forceinline__ bool reduce_splits(const Plan& plan, const OutputTile& tile, int thread_group,
                                              Real (&accumulators)[kAccumulatorCount], GetCoord get_coord) {
  constexpr int kMaxChildren = 8;
  const SplitKPartials<Shape, Real, kAccumulatorCount> partials(plan, tile, thread_group, get_coord);

  // A node's partial overwrites that of its first leaf. Its children are `stride` leaves apart.
  int node = tile.split_index;
  for (int stride = 1; stride < tile.split_count; stride *= kMaxChildren) {
    const int parent = node - node % (stride * kMaxChildren);
    const int child_count = min(kMaxChildren, ceil_div(tile.split_count - parent, stride));
    if (child_count > 1) {
      partials.store_partial(node, accumulators);
      // A node uses the counter of its second child, which is unique to that node.
      if (!partials.arrive(parent + stride, child_count)) return false;
#pragma unroll
      for (Real& accumulator : accumulators) accumulator = 0;
#pragma unroll 1
      for (int child = 0; child < child_count; ++child) partials.add_partial(parent + child * stride, accumulators);
    }
    node = parent;
  }
  return true;
}

}  // namespace jaxgemm::cuda
