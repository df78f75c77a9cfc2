// The static persistent tile scheduler, which reads the group sizes on the device.
#pragma once

#include "cuda/scheduler/m_grouped_scheduler.cuh"
#include "cuda/scheduler/stream_k_scheduler.cuh"

namespace jaxgemm::cuda {

// Iterates over one cluster's queue of work tiles. The queues depend only on the plan and the sizes, so a work tile's
// result does not depend on which cluster computes it. All methods are warp-collective.
template <class Shape>
class Scheduler {
  static_assert(Shape::kTile.has_high_register_pressure ||
                    (Shape::kTile.rows <= kMaxTileRows && Shape::kTile.columns <= kMaxTileColumns),
                "a split-K tile must fit in kMaxTileRows x kMaxTileColumns");

 public:
  __device__ explicit Scheduler(const Plan& plan) : plan_(plan) { start(get_cluster_index(plan)); }

  // Resets to before the first work tile in the queue of `cluster`.
  __device__ void start(int cluster) {
    m_grouped_.start(plan_, cluster);
    stream_k_.start(cluster);
  }

  // Advances to the next work tile. Returns false if no work tile remains.
  __device__ bool advance() {
    return is_m_grouped() ? m_grouped_.advance(plan_, window_) : stream_k_.advance(plan_, window_);
  }

  // Sets `work` to this block's part of the current work tile.
  __device__ void get_work_tile(WorkTile& work) const {
    if (is_m_grouped()) m_grouped_.get_work_tile(plan_, window_, work);
    else stream_k_.get_work_tile(plan_, window_, work);
  }

  __device__ bool get_next_work(WorkTile& work) {
    const bool has_work = advance();
    if (has_work) get_work_tile(work);
    return has_work;
  }

 private:
  __device__ bool is_m_grouped() const { return Shape::kTile.has_high_register_pressure || plan_.is_m_grouped(); }

  const Plan& plan_;
  GroupWindow window_;
  MGroupedScheduler<Shape> m_grouped_;
  StreamKScheduler<Shape> stream_k_;
};

}  // namespace jaxgemm::cuda
