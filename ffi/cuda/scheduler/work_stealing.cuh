// Work stealing: running clusters take work tiles from the queues of clusters that have not started.
//
// A block that needs a full SM cannot start while another kernel, such as a collective, occupies it. With static
// scheduling it would start only after another block had finished, which doubles the kernel's time. A cluster that
// starts before any steal claims its whole queue with one atomic, so the static load balance is preserved.
#pragma once

#include "cuda/scheduler/work_tile.cuh"

namespace jaxgemm::cuda {

// A claim on work tile `index` of a cluster's queue, or on the whole queue.
struct alignas(8) WorkClaim {
  static constexpr int kNoQueue = -1;
  static constexpr int kWholeQueue = -1;

  int queue;
  int index;
};

// Each queue has a counter of the claims on it, which is negative once the queue is closed. The counters publish no
// other data, so they need no fence. All methods are warp-collective, in one warp of a cluster.
class WorkQueues {
 public:
  __device__ explicit WorkQueues(const Plan& plan) : plan_(plan) {}

  // Returns false if another cluster has already stolen from this cluster's queue.
  __device__ bool claim_own_queue() const {
    int previous_value = 0;
    if (get_lane_index() == 0) previous_value = atomicCAS(plan_.queue_counters + get_cluster_index(plan_), 0, kClosed);
    return make_warp_uniform(previous_value) == 0;
  }

  // Claims the next index of an open queue, which may be past its end. A cluster steals from one queue until that is
  // closed.
  __device__ WorkClaim steal() const {
    while (true) {
      const int queue = select_victim_queue();
      if (queue == WorkClaim::kNoQueue) return {WorkClaim::kNoQueue, 0};
      int index = 0;
      if (get_lane_index() == 0) index = atomicAdd(plan_.queue_counters + queue, 1);
      index = make_warp_uniform(index);
      if (index >= 0) return {queue, index};
    }
  }

  // Call this after a claim past the end of `queue`: all of its work tiles have then been claimed.
  __device__ void close(int queue) const {
    if (get_lane_index() == 0) atomicExch(plan_.queue_counters + queue, kClosed);
    __syncwarp();
  }

 private:
  static constexpr int kClosed = INT32_MIN;  // stays negative after late increments by all clusters
  static constexpr int kMaxQueues = kQueueCounterBytes / sizeof(int);

  // Each cluster ranks the queues by its own hash, which distributes the clusters over them.
  __device__ int select_victim_queue() const {
    constexpr unsigned kGoldenRatio = 0x9e3779b1;
    const volatile int* counters = plan_.queue_counters;
    int best_key = -1;  // a rank, with the queue index in its low bits
    for (int queue = get_lane_index(); queue < plan_.cluster_count; queue += kWarpSize) {
      const int rank = ((queue + 1) * (get_cluster_index(plan_) + 1) * kGoldenRatio) >> 16;
      if (counters[queue] >= 0) best_key = max(best_key, rank * kMaxQueues + queue);
    }
    best_key = reduce_lanes(best_key, Max{});
    return best_key < 0 ? WorkClaim::kNoQueue : best_key % kMaxQueues;
  }

  const Plan& plan_;
};

}  // namespace jaxgemm::cuda
