// The work tiles that a cluster computes: its own queue, and then tiles stolen from clusters that have not started.
#pragma once

#include "cuda/gemm/sm90/storage.cuh"
#include "cuda/scheduler/scheduler.cuh"

namespace jaxgemm::cuda::sm90 {

// Every producer warp of a cluster has an instance, and all return the same work tiles. The leader warp claims the
// work, and broadcasts each claim through shared memory.
template <class Shape>
class DynamicTileScheduler {
 public:
  __device__ DynamicTileScheduler(const Plan& plan, Storage<Shape>& storage, int warp)
      : plan_(plan), storage_(storage), warp_(warp), scheduler_(plan), owns_queue_(!plan.queue_counters) {}

  // Sets `work` to this block's next tile. Returns false if no tile remains.
  __device__ bool get_next_work(WorkTile& work) {
    while (true) {
      int advance_count = 1;
      if (!owns_queue_) {
        if (!plan_.queue_counters) return false;
        const WorkClaim claim = receive_claim();
        if (claim.queue == WorkClaim::kNoQueue) return false;
        advance_count = seek_claim(claim);
      }

      bool has_work = true;
#pragma unroll 1
      for (; has_work && advance_count > 0; --advance_count) has_work = scheduler_.advance();
      if (has_work) {
        scheduler_.get_work_tile(work);
        return true;
      }
      if (!owns_queue_ && is_leader_warp()) WorkQueues(plan_).close(last_claim_.queue);
      owns_queue_ = false;
    }
  }

 private:
  __device__ bool is_leader_warp() const { return warp_ == 0 && get_cluster_rank(plan_) == 0; }

  // Returns how many work tiles the scheduler must advance to reach `claim`. The claims on one queue are in increasing
  // order.
  __device__ int seek_claim(WorkClaim claim) {
    const bool is_new_queue = claim.queue != last_claim_.queue;
    if (is_new_queue) scheduler_.start(claim.queue);
    const int completed_count = is_new_queue ? 0 : last_claim_.index + 1;
    owns_queue_ = claim.index == WorkClaim::kWholeQueue;
    last_claim_ = claim;
    return owns_queue_ ? 1 : claim.index + 1 - completed_count;
  }

  // An mbarrier orders memory only within its block, so claim_full needs a fence in both the writer and the reader.
  __device__ WorkClaim receive_claim() {
    if (is_leader_warp()) broadcast_claim();
    storage_.claim_full.wait(claim_state_.get_full_phase());
    __threadfence();
    const WorkClaim claim = {make_warp_uniform(storage_.claim.queue), make_warp_uniform(storage_.claim.index)};
    __syncwarp();
    // The final claim is not acknowledged, since the leader block may have exited by then.
    constexpr int kLeaderBlock = 0;
    storage_.claim_empty.arrive(kLeaderBlock, get_lane_index() == 0 && claim.queue != WorkClaim::kNoQueue);
    claim_state_.advance();
    return claim;
  }

  __device__ void broadcast_claim() const {
    const WorkQueues queues(plan_);
    const bool is_first_claim = last_claim_.queue == WorkClaim::kNoQueue;
    WorkClaim claim = {int(get_cluster_index(plan_)), WorkClaim::kWholeQueue};
    if (!is_first_claim || !queues.claim_own_queue()) claim = queues.steal();

    storage_.claim_empty.wait(claim_state_.get_empty_phase());
    const int block_rank = get_lane_index();
    if (block_rank < plan_.cluster_size) {
      const uint32_t address = cute::set_block_rank(cute::cast_smem_ptr_to_uint(&storage_.claim), block_rank);
      asm volatile("st.shared::cluster.v2.u32 [%0], {%1, %2};" ::"r"(address), "r"(claim.queue), "r"(claim.index)
                   : "memory");
      __threadfence();
      storage_.claim_full.arrive(block_rank, true);
    }
    __syncwarp();
  }

  const Plan& plan_;
  Storage<Shape>& storage_;
  int warp_;
  Scheduler<Shape> scheduler_;
  bool owns_queue_;
  WorkClaim last_claim_ = {WorkClaim::kNoQueue, 0};
  PipelineState<1> claim_state_;
};

}  // namespace jaxgemm::cuda::sm90
