// The producer warpgroup, which schedules tiles and fills the pipeline's stages.
#pragma once

#include "cuda/gemm/sm90/dynamic_tile_scheduler.cuh"
#include "cuda/gemm/sm90/loaders.cuh"
#include "cuda/gemm/sm90/scale_loader.cuh"
#include "cuda/launch.cuh"

namespace jaxgemm::cuda::sm90 {

// All four warps run the scheduler and divide a stage's boxes, since one thread cannot issue TMA loads fast enough.
template <class Shape>
class Producer {
  using Stage = typename Storage<Shape>::Stage;
  static constexpr int kBoxesPerWarp = ceil_div(Shape::kRowBoxes + Shape::kColumnBoxes, kWarpgroupWarps);
  static constexpr int kBlockK = Shape::kTile.block_k;

  struct Loaders {
    BoxLoader boxes[kBoxesPerWarp];
    ScaleLoader<Shape> scales;
  };

 public:
  __device__ Producer(const Plan& plan, const TensorMaps& maps, Storage<Shape>& storage, int warp)
      : plan_(plan), maps_(maps), storage_(storage), warp_(warp) {}

  __device__ void run() {
    DynamicTileScheduler<Shape> scheduler(plan_, storage_, warp_);
    WorkTile work;
    while (scheduler.get_next_work(work)) {
      if (warp_ == 0) publish_tile(work, work.k_tiles.size());
      load_work_tile(work);
    }
    if (warp_ == 0) {
      for (int i = 0; i < Shape::kConcurrentTiles; ++i) publish_tile({}, kNoMoreTiles);
    }
    // The remaining stages and their epilogue hide the next kernel's launch latency.
    launch_dependent_grids();
    drain_pipeline();
  }

 private:
  __device__ void publish_tile(const OutputTile& tile, int k_tile_count) {
    storage_.tile_info_empty[tile_state_.get_index()].wait(tile_state_.get_empty_phase());
    __syncwarp();
    if (get_lane_index() == 0) {
      storage_.tile_infos[tile_state_.get_index()] = {tile, k_tile_count, stage_};
      storage_.tile_info_full[tile_state_.get_index()].arrive();
    }
    tile_state_.advance();
  }

  // A warp must not exit with copies in flight, nor a block while its peer can still arrive at its barriers.
  __device__ void drain_pipeline() {
#pragma unroll 1
    for (int i = 0; i < Shape::kStages; ++i) {
      wait_until_empty();
      stage_.advance();
    }
  }

  // Returns the index within a stage of this warp's i-th box.
  __device__ int get_warp_box(int i) const { return warp_ + i * kWarpgroupWarps; }

  // With at most one segment, `work` need not stay in registers during the loads.
  __device__ void load_work_tile(const WorkTile& work) {
    if constexpr (Shape::kTile.has_high_register_pressure) {
      if (work.k_tiles.size() > 0) load_segment(work, work.get_segment<kBlockK>(plan_, 0));
    } else {
      const Range segments = work.get_segment_range(plan_);
#pragma unroll 1
      for (int i = segments.begin; i < segments.end; ++i) load_segment(work, work.get_segment<kBlockK>(plan_, i));
    }
  }

  __device__ void load_segment(const OutputTile& tile, const Segment& segment) {
    Loaders loaders;
#pragma unroll
    for (int i = 0; i < kBoxesPerWarp; ++i) {
      loaders.boxes[i].template initialize<Shape>(plan_, maps_, tile, segment, get_warp_box(i));
    }
    loaders.scales.start_tile(plan_, tile, segment);

    if (Shape::kHighRegisterPressure || !plan_.has_gather()) {
      for_each_k_tile(segment.k, [&](Range) { start_stage(loaders); });
    } else if (plan_.a.k_major) {
      load_with_gathered_rows(loaders, tile, segment.k);
    } else if constexpr (!Shape::kSwapAB && !Shape::kTile.has_high_register_pressure) {
      load_with_gathered_reduction(loaders, tile, segment.k);
    }
  }

  // Calls load_k_tile(k) for each K tile, with the remaining K range, and advances the pipeline state.
  template <class LoadKTile>
  __device__ void for_each_k_tile(Range k, LoadKTile load_k_tile) {
#pragma unroll 1
    for (; k.size() > 0; k.begin += kBlockK) {
      load_k_tile(k);
      stage_.advance();
    }
  }

  // Loads a segment with a gather along M: every K tile reads the same rows of A.
  __device__ void load_with_gathered_rows(Loaders& loaders, const OutputTile& tile, Range k_range) {
    const RowGather<Shape::kTile.rows> rows(plan_.a, tile.rows);
    for_each_k_tile(k_range, [&](Range k) {
      Stage& stage = start_stage(loaders);
      rows.load_rows(stage.a[0], k.begin);
      arrive_after_copies();
    });
  }

  // Loads a segment with a gather along K in one operand: every K tile reads new rows.
  __device__ void load_with_gathered_reduction(Loaders& loaders, const OutputTile& tile, Range k_range) {
    const Operand& operand = plan_.a.gather ? plan_.a : plan_.b;
    RowGather<kBoxExtent> next_rows(operand, k_range);
    for_each_k_tile(k_range, [&](Range k) {
      // The indices are loaded one K tile ahead, which hides their latency.
      const RowGather<kBoxExtent> rows = next_rows;
      next_rows = RowGather<kBoxExtent>(operand, {k.begin + kBoxExtent, k.end});
      if (plan_.a.gather) gather_boxes(start_stage(loaders).a, rows, tile.rows.begin);
      else gather_boxes(start_stage(loaders).b, rows, tile.column);
    });
  }

  template <int kBoxCount>
  __device__ void gather_boxes(char (&boxes)[kBoxCount][kBoxBytes], const RowGather<kBoxExtent>& rows,
                               int first_column) const {
#pragma unroll
    for (int box = 0; box < kBoxCount; ++box) rows.load_rows(boxes[box], first_column + box * kBoxExtent);
    arrive_after_copies();
  }

  __device__ void wait_until_empty() const { storage_.stage_empty[stage_.get_index()].wait(stage_.get_empty_phase()); }

  // Waits until the next stage is empty, and issues its TMA loads.
  __device__ Stage& start_stage(Loaders& loaders) {
    int bytes = 0;
#pragma unroll
    for (const BoxLoader& loader : loaders.boxes) bytes += loader.get_bytes();

    Stage& stage = storage_.stages[stage_.get_index()];
    Barrier& full_barrier = storage_.stage_full[stage_.get_index()];
    wait_until_empty();
    __syncwarp();
    if (cute::elect_one_sync()) {
      full_barrier.arrive_and_expect_tx(bytes);
#pragma unroll
      for (int i = 0; i < kBoxesPerWarp; ++i) {
        loaders.boxes[i].load_box(stage.get_box(get_warp_box(i)), full_barrier);
      }
    }
#pragma unroll
    for (BoxLoader& loader : loaders.boxes) loader.advance<Shape>();
    loaders.scales.fill_stage(plan_, storage_.stage_scales[stage_.get_index()], full_barrier);
    return stage;
  }

  __device__ void arrive_after_copies() const {
    cutlass::arch::cpasync_barrier_arrive_noinc(get_mbarrier(storage_.stage_full[stage_.get_index()]));
  }

  const Plan& plan_;
  const TensorMaps& maps_;
  Storage<Shape>& storage_;
  int warp_;
  PipelineState<Shape::kStages> stage_;
  TilePipelineState tile_state_;
};

}  // namespace jaxgemm::cuda::sm90
