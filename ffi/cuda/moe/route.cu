// A stable counting sort of the assignments into buckets: one for each local expert, and a last one for invalid ids.
//
// A block counts one partition of the assignments, for one window of the buckets, in shared memory. With several
// partitions, count_kernel first publishes each partition's counts. A single partition is sorted in one launch. The few
// assignments of a decoding step are ranked by direct comparison instead, which has a lower latency.
#include <algorithm>

#include "cuda/launch.cuh"
#include "cuda/moe/launch.h"
#include "cuda/scheduler/group_sizes.cuh"
#include "cuda/warp.cuh"

namespace jaxgemm::cuda {
namespace {

constexpr int kWarpCount = 32;
constexpr int kThreads = kWarpCount * kWarpSize;
static_assert(kWarpCount == kWarpSize, "a scan has a lane for the total of each warp");

// A partition is read in batches. Each warp takes consecutive assignments, and has all of their loads in flight
// together.
constexpr int kAssignmentsPerThread = 4;
constexpr int kAssignmentsPerWarp = kAssignmentsPerThread * kWarpSize;
constexpr int kAssignmentsPerBatch = kWarpCount * kAssignmentsPerWarp;
static_assert(kAssignmentsPerBatch <= UINT16_MAX, "a batch is counted in 16 bits");

// The maximum bucket count of a window. It fits in 48 KiB of shared memory, and covers 512 experts and the invalid
// bucket.
constexpr int kMaxWindow = 20 * kWarpSize - 1;
static_assert(kMaxWindow < kThreads, "each of the kMaxWindow + 1 offsets needs a thread");

constexpr int kNoBucket = INT32_MAX;

int count_windows(const RoutingProblem& routing) { return ceil_div(routing.expert_count + 1, kMaxWindow); }

__device__ void write_row(const RoutingProblem& routing, int assignment, int row, bool is_valid) {
  routing.assignment_of_row[row] = assignment;
  routing.token_of_row[row] = assignment / routing.top_k;
  routing.row_of_assignment[assignment] = is_valid ? row : -1;
}

class CountingSort {
 public:
  // The start offset of each bucket in the window, and the end of the last.
  using BucketOffsets = int[kMaxWindow + 1];

  // Bucket indices are relative to the window, so earlier buckets are negative.
  __device__ CountingSort(const RoutingProblem& routing, BucketOffsets& offsets)
      : routing_(routing), offsets_(offsets), partition_(blockIdx.x % routing.partition_count) {
    first_bucket_ = blockIdx.x / routing.partition_count * kMaxWindow;
    bucket_count_ = min(kMaxWindow, routing.expert_count + 1 - first_bucket_);
    const int partition_length = ceil_div(routing.assignment_count, routing.partition_count);
    assignments_.begin = min(int64_t{partition_} * partition_length, int64_t{routing.assignment_count});
    assignments_.end = assignments_.begin + min(partition_length, routing.assignment_count - assignments_.begin);

    if (threadIdx.x <= bucket_count_) offsets_[threadIdx.x] = 0;
    __syncthreads();
  }

  // Sets each offset to the number of the partition's assignments in earlier buckets.
  __device__ void count_buckets() const {
    for (int batch_start = assignments_.begin; batch_start < assignments_.end; batch_start += kAssignmentsPerBatch) {
      int buckets[kAssignmentsPerThread];
      load_buckets(batch_start, buckets);
#pragma unroll
      for (const int bucket : buckets) {
        if (bucket < bucket_count_) atomicAdd(&offsets_[max(bucket + 1, 0)], 1);
      }
    }
    __syncthreads();
    scan_offsets();
  }

  // Writes the partition's inclusive prefix sum over the buckets to global memory.
  __device__ void publish_ends() const {
    if (threadIdx.x < bucket_count_) get_published_ends(partition_)[threadIdx.x] = offsets_[threadIdx.x + 1];
  }

  // Sets each offset to the row of the partition's first assignment in that bucket. That is the sum of the earlier
  // partitions' inclusive prefix sums, and of the other partitions' exclusive ones. A warp adds one partition at a
  // time.
  __device__ void add_published_ends() const {
    constexpr int kLoadCount = (kMaxWindow + 1) / kWarpSize;
    for (int partition = threadIdx.x / kWarpSize; partition < routing_.partition_count; partition += kWarpCount) {
      const int shift = partition < partition_ ? 0 : -1;
      int ends[kLoadCount];
#pragma unroll
      for (int i = 0; i < kLoadCount; ++i) {
        const int start = i * kWarpSize + get_lane_index();
        const int bucket = start + shift;
        const bool is_in_bounds = bucket < bucket_count_ && first_bucket_ + bucket >= 0;
        ends[i] = is_in_bounds ? __ldcg(get_published_ends(partition) + bucket) : 0;
      }
#pragma unroll
      for (int i = 0; i < kLoadCount; ++i) {
        if (ends[i] != 0) atomicAdd(&offsets_[i * kWarpSize + get_lane_index()], ends[i]);
      }
    }
    __syncthreads();
  }

  // Partition 0's offsets are the buckets' global start rows.
  __device__ void write_sizes() const {
    const int bucket = threadIdx.x;
    if (partition_ > 0 || bucket >= bucket_count_ || !is_expert_bucket(bucket)) return;
    routing_.sizes[first_bucket_ + bucket] = offsets_[bucket + 1] - offsets_[bucket];
  }

  __device__ void scatter_assignments() const {
    __shared__ uint16_t warp_counts[kWarpCount][kMaxWindow + 1];
    uint16_t* warp_histogram = warp_counts[threadIdx.x / kWarpSize];

    for (int batch_start = assignments_.begin; batch_start < assignments_.end; batch_start += kAssignmentsPerBatch) {
      int buckets[kAssignmentsPerThread];
      int ranks[kAssignmentsPerThread];
      load_buckets(batch_start, buckets);
      const int active_warp_count = min(kWarpCount, ceil_div(assignments_.end - batch_start, kAssignmentsPerWarp));
      if (threadIdx.x < active_warp_count * kWarpSize) rank_in_warp(buckets, warp_histogram, ranks);
      __syncthreads();

      // Each warp's count becomes the number of the bucket's assignments in earlier warps.
      int bucket_total = 0;
      if (threadIdx.x < bucket_count_) {
#pragma unroll 8
        for (int warp = 0; warp < active_warp_count; ++warp) {
          const int count = warp_counts[warp][threadIdx.x];
          warp_counts[warp][threadIdx.x] = bucket_total;
          bucket_total += count;
        }
      }
      __syncthreads();

#pragma unroll
      for (int i = 0; i < kAssignmentsPerThread; ++i) {
        const int bucket = buckets[i];
        if (!is_in_window(bucket)) continue;
        write_row(routing_, get_assignment(batch_start, i), offsets_[bucket] + warp_histogram[bucket] + ranks[i],
                  is_expert_bucket(bucket));
      }
      __syncthreads();
      if (threadIdx.x < bucket_count_) offsets_[threadIdx.x] += bucket_total;
    }
  }

 private:
  __device__ bool is_in_window(int bucket) const { return bucket >= 0 && bucket < bucket_count_; }
  __device__ bool is_expert_bucket(int bucket) const { return first_bucket_ + bucket < routing_.expert_count; }
  __device__ int* get_published_ends(int partition) const {
    return routing_.histograms + int64_t{partition} * (routing_.expert_count + 1) + first_bucket_;
  }

  // Returns the index of this thread's i-th assignment in a batch.
  __device__ static int get_assignment(int batch_start, int i) {
    return batch_start + threadIdx.x / kWarpSize * kAssignmentsPerWarp + i * kWarpSize + get_lane_index();
  }

  __device__ __forceinline__ void load_buckets(int batch_start, int (&buckets)[kAssignmentsPerThread]) const {
    unsigned experts[kAssignmentsPerThread];  // a negative id wraps to an invalid one
#pragma unroll
    for (int i = 0; i < kAssignmentsPerThread; ++i) {
      experts[i] = get_assignment(batch_start, i) < assignments_.end
                       ? __ldg(routing_.expert_of_assignment + get_assignment(batch_start, i))
                       : 0;
    }
#pragma unroll
    for (int i = 0; i < kAssignmentsPerThread; ++i) {
      const int bucket = int(min(experts[i], unsigned(routing_.expert_count))) - first_bucket_;
      buckets[i] = get_assignment(batch_start, i) < assignments_.end ? bucket : kNoBucket;
    }
  }

  // An inclusive scan, with one thread for each offset.
  __device__ void scan_offsets() const {
    __shared__ int warp_totals[kWarpCount];
    const int warp = threadIdx.x / kWarpSize;
    const bool is_in_bounds = threadIdx.x <= bucket_count_;
    const int warp_prefix = inclusive_scan(is_in_bounds ? offsets_[threadIdx.x] : 0);
    if (get_lane_index() == kLastLane) warp_totals[warp] = warp_prefix;
    __syncthreads();

    const int block_prefix = reduce_lanes(get_lane_index() < warp ? warp_totals[get_lane_index()] : 0);
    if (is_in_bounds) offsets_[threadIdx.x] = block_prefix + warp_prefix;
    __syncthreads();
  }

  // Counts the warp's assignments in each bucket. An assignment's rank is the number of earlier ones in its bucket and
  // warp.
  __device__ __forceinline__ void rank_in_warp(const int (&buckets)[kAssignmentsPerThread], uint16_t* counts,
                                               int (&ranks)[kAssignmentsPerThread]) const {
    for (int bucket = get_lane_index(); bucket < bucket_count_; bucket += kWarpSize) counts[bucket] = 0;
    const unsigned earlier_lanes = (1u << get_lane_index()) - 1;
#pragma unroll
    for (int i = 0; i < kAssignmentsPerThread; ++i) {
      const bool is_counted = is_in_window(buckets[i]);
      const unsigned matching_lanes = __match_any_sync(kAllLanes, buckets[i]);
      const int earlier_match_count = __popc(matching_lanes & earlier_lanes);
      __syncwarp();
      const int previous_count = is_counted ? counts[buckets[i]] : 0;
      __syncwarp();  // every lane reads its count before the bucket's first lane writes it
      if (is_counted && earlier_match_count == 0) counts[buckets[i]] = previous_count + __popc(matching_lanes);
      ranks[i] = previous_count + earlier_match_count;
    }
  }

  const RoutingProblem& routing_;
  BucketOffsets& offsets_;
  int partition_;
  Range assignments_;
  int first_bucket_;
  int bucket_count_;  // the number of buckets in the window
};

__global__ __launch_bounds__(kThreads, 1) void count_kernel(const RoutingProblem routing) {
  __shared__ CountingSort::BucketOffsets offsets;
  const CountingSort sorter(routing, offsets);
  grid_dependency_sync();
  launch_dependent_grids();
  sorter.count_buckets();
  sorter.publish_ends();
}

__global__ __launch_bounds__(kThreads, 1) void route_kernel(const RoutingProblem routing) {
  __shared__ CountingSort::BucketOffsets offsets;
  const CountingSort sorter(routing, offsets);
  grid_dependency_sync();
  launch_dependent_grids();
  if (routing.partition_count == 1) sorter.count_buckets();
  else sorter.add_published_ends();
  sorter.write_sizes();
  sorter.scatter_assignments();
}

constexpr int kMaxRankedAssignments = 128;

// Thread i ranks assignment i, and counts the assignments of expert i. A key orders by bucket, and then by index.
__global__ __launch_bounds__(kThreads, 1) void rank_kernel(const RoutingProblem routing) {
  __shared__ __align__(sizeof(int4)) int keys[kMaxRankedAssignments];
  grid_dependency_sync();
  launch_dependent_grids();
  const int index = threadIdx.x;
  const int bucket = index < routing.assignment_count
                         ? min(unsigned(__ldg(routing.expert_of_assignment + index)), unsigned(routing.expert_count))
                         : routing.expert_count;
  const int key = bucket * kMaxRankedAssignments + index;
  if (index < kMaxRankedAssignments) keys[index] = key;
  __syncthreads();

  int row = 0, group_size = 0;
#pragma unroll 2
  for (int first_assignment = 0; first_assignment < routing.assignment_count; first_assignment += 4) {
    const int4 other_keys = reinterpret_cast<const int4&>(keys[first_assignment]);
#pragma unroll
    for (const unsigned other_key : {other_keys.x, other_keys.y, other_keys.z, other_keys.w}) {
      row += other_key < key;
      group_size += other_key / kMaxRankedAssignments == index;
    }
  }
  if (index < routing.expert_count) routing.sizes[index] = group_size;
  if (index < routing.assignment_count) write_row(routing, index, row, bucket < routing.expert_count);
}

}  // namespace

int get_routing_partition_count(int64_t assignment_count) {
  // Sorting a second batch in one block is faster than launching count_kernel.
  if (assignment_count <= 2 * kAssignmentsPerBatch) return 1;
  return int(std::min<int64_t>(ceil_div(assignment_count, kAssignmentsPerBatch), kMaxRoutingPartitions));
}

void launch_route(const RoutingProblem& routing, cudaStream_t stream) {
  if (routing.assignment_count <= kMaxRankedAssignments && routing.expert_count <= kThreads) {
    return launch_kernel<rank_kernel>({1, round_up(std::max(routing.expert_count, kMaxRankedAssignments), kWarpSize)},
                                      stream, routing);
  }
  const Grid grid = {int64_t{routing.partition_count} * count_windows(routing), kThreads};
  if (routing.partition_count > 1) launch_kernel<count_kernel>(grid, stream, routing);
  launch_kernel<route_kernel>(grid, stream, routing);
}

}  // namespace jaxgemm::cuda
