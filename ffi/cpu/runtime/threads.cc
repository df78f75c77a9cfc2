#include "cpu/runtime/threads.h"

#include <cfenv>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>
#include <thread>

namespace jaxgemm::cpu {
namespace {

// A pool task may start long after run_parallel has returned, so each task shares ownership of the job.
class ParallelJob {
 public:
  ParallelJob(const std::function<void(WorkClaimer&)>& worker, double total_cost, int thread_count)
      : worker_(worker), total_cost_(total_cost), thread_count_(thread_count) {
    std::fegetenv(&caller_environment_);
  }

  // Even after an exception, returns only when no pool thread can access the caller's memory.
  void run_on_caller(const std::function<void()>& schedule_pool_tasks) {
    capture_exception(schedule_pool_tasks);
    run_worker();
    wait_for_pool_threads();
    if (exception_) std::rethrow_exception(exception_);
  }

  void run_on_pool_thread() {
    {
      const std::lock_guard lock(mutex_);
      if (is_closed_) return;
      ++active_pool_threads_;
    }
    // Flush-to-zero is per-thread state, and results must not depend on which thread claims an item.
    std::fenv_t saved_environment;
    std::fegetenv(&saved_environment);
    std::fesetenv(&caller_environment_);
    run_worker();
    std::fesetenv(&saved_environment);

    const std::lock_guard lock(mutex_);
    if (--active_pool_threads_ == 0) finished_.notify_one();
  }

 private:
  void run_worker() {
    capture_exception([this] {
      WorkClaimer claimer(next_chunk_, total_cost_, thread_count_);
      worker_(claimer);
    });
  }

  void capture_exception(const std::function<void()>& function) {
    try {
      function();
    } catch (...) {
      const std::lock_guard lock(mutex_);
      exception_ = std::current_exception();
    }
  }

  void wait_for_pool_threads() {
    // Spin first: the last chunks are small, and usually finish within the wake-up latency of a blocked thread.
    const auto spin_deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(500);
    while (active_pool_threads_ > 0 && std::chrono::steady_clock::now() < spin_deadline) std::this_thread::yield();

    std::unique_lock lock(mutex_);
    is_closed_ = true;
    finished_.wait(lock, [this] { return active_pool_threads_ == 0; });
  }

  const std::function<void(WorkClaimer&)>& worker_;  // valid until is_closed_ is set and active_pool_threads_ is 0
  const double total_cost_;
  const int thread_count_;
  std::fenv_t caller_environment_;
  std::atomic<int64_t> next_chunk_{0};

  std::mutex mutex_;
  std::condition_variable finished_;
  std::atomic<int> active_pool_threads_{0};
  bool is_closed_ = false;
  std::exception_ptr exception_;
};

// The number of threads whose wake-up overhead `cost` amortises.
int select_thread_count(const ThreadPool& pool, double cost) {
  constexpr double kMinThreadCost = 2 * kMinChunkCost;
  return int(std::clamp<double>(cost / kMinThreadCost, 1, std::max(pool.thread_count, 1)));
}

}  // namespace

void run_parallel(const ThreadPool& pool, double total_cost, const std::function<void(WorkClaimer&)>& worker) {
  const int thread_count = select_thread_count(pool, total_cost);
  if (thread_count == 1) {
    std::atomic<int64_t> next_chunk{0};
    WorkClaimer claimer(next_chunk, total_cost, thread_count);
    return worker(claimer);
  }
  const auto job = std::make_shared<ParallelJob>(worker, total_cost, thread_count);
  job->run_on_caller([&] {
    for (int thread_index = 1; thread_index < thread_count; ++thread_index) {
      pool.schedule([job] { job->run_on_pool_thread(); });
    }
  });
}

void parallel_for(const ThreadPool& pool, int64_t item_count, double item_cost,
                  const std::function<void(int64_t, int64_t)>& visit) {
  const int64_t range_size = int64_t(std::max(kMinChunkCost / std::max(item_cost, 1.0), 1.0));
  run_parallel(pool, item_count * item_cost, [&](WorkClaimer& claimer) {
    for (int64_t begin = 0; begin < item_count; begin += range_size) {
      if (claimer.try_claim(range_size * item_cost)) visit(begin, std::min(begin + range_size, item_count));
    }
  });
}

}  // namespace jaxgemm::cpu
