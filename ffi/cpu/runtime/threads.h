// Distributes work over a thread pool that the caller owns.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <functional>
#include <limits>

namespace jaxgemm::cpu {

struct ThreadPool {
  int thread_count;
  std::function<void(std::function<void()>)> schedule;
};

// Costs are in multiply-adds, or their equivalent in time. kMinChunkCost takes about 10 microseconds.
constexpr double kMinChunkCost = 5e5;

// One thread's state in guided self-scheduling. Every thread iterates over the same sequence of work items and calls
// try_claim for each, so no task list is stored.
//
// Consecutive items form chunks. All threads compute the same chunk boundaries, and claim chunks in order from an
// atomic counter. Early chunks are large, which keeps threads on different pages; later ones shrink, to balance load.
class WorkClaimer {
 public:
  WorkClaimer(std::atomic<int64_t>& next_chunk, double total_cost, int thread_count)
      : next_chunk_(next_chunk), remaining_cost_(total_cost), thread_count_(thread_count) {}

  bool try_claim(double cost) {
    if (remaining_chunk_cost_ <= 0) start_chunk();
    remaining_chunk_cost_ -= cost;
    remaining_cost_ -= cost;
    return current_chunk_ == claimed_chunk_;
  }

  // The cost above which the next item would become a straggler.
  double get_max_item_cost() const {
    if (thread_count_ == 1) return std::numeric_limits<double>::infinity();
    return std::max(remaining_cost_ / (1.5 * thread_count_), kMinChunkCost);
  }

 private:
  void start_chunk() {
    ++current_chunk_;
    remaining_chunk_cost_ = std::max(remaining_cost_ / (4 * thread_count_), kMinChunkCost);
    if (claimed_chunk_ < current_chunk_) claimed_chunk_ = next_chunk_.fetch_add(1, std::memory_order_relaxed);
  }

  std::atomic<int64_t>& next_chunk_;
  double remaining_cost_;
  int thread_count_;
  double remaining_chunk_cost_ = 0;
  int64_t current_chunk_ = -1;
  int64_t claimed_chunk_ = -1;
};

// Runs `worker` on this thread and on each pool thread that starts before the work ends. It waits only for threads
// that have started, so a busy pool cannot deadlock it, even if the calling thread belongs to the pool.
void run_parallel(const ThreadPool& pool, double total_cost, const std::function<void(WorkClaimer&)>& worker);

// Calls visit(begin, end) on disjoint ranges that cover item_count items of equal cost.
void parallel_for(const ThreadPool& pool, int64_t item_count, double item_cost,
                  const std::function<void(int64_t, int64_t)>& visit);

}  // namespace jaxgemm::cpu
