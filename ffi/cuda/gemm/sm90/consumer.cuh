// The two consumer warpgroups, which run the wgmma mainloop and the epilogue.
#pragma once

#include "cuda/gemm/sm90/epilogue.cuh"
#include "cuda/gemm/sm90/gate_backward_epilogue.cuh"
#include "cuda/gemm/sm90/wgmma.cuh"
#include "cuda/scheduler/split_k.cuh"

namespace jaxgemm::cuda::sm90 {

template <class T, class Shape>
class Consumer {
  using Stage = typename Storage<Shape>::Stage;
  using MainloopState = PipelineState<Shape::kStages>;
  // The accumulators per epilogue thread: for one box of rows, and in total.
  static constexpr int kBoxAccumulators = kWarpRows * Shape::kTile.columns / kWarpSize;
  static constexpr int kAccumulatorCount = Shape::kBoxesPerWarpgroup * kBoxAccumulators;
  // The accumulators per thread for one box of a swap-AB tile's columns.
  static constexpr int kSwappedBoxAccumulators = kBoxExtent * Shape::kTile.rows / kWarpgroupThreads;

 public:
  // `warp` is relative to the first consumer warp.
  __device__ Consumer(const Plan& plan, const TensorMaps& maps, Storage<Shape>& storage, int warp)
      : plan_(plan), maps_(maps), storage_(storage), warp_(warp) {}

  // In ping-pong, the warpgroups take alternate work tiles.
  __device__ __forceinline__ void run() {
    const TilePipelineState first_state{Shape::kPingPong ? unsigned(get_warpgroup()) : 0};
    storage_.for_each_work_tile(first_state,
                                [&](const WorkTileInfo<Shape>& tile_info, int k_tile_count, TilePipelineState state) {
                                  compute_tile(tile_info, k_tile_count, state);
                                });
  }

 private:
  __device__ int get_warpgroup() const { return warp_ / kWarpgroupWarps; }
  __device__ int get_first_box() const { return Shape::kPingPong ? 0 : get_warpgroup() * Shape::kBoxesPerWarpgroup; }
  __device__ int get_row_in_box() const { return warp_ % kWarpgroupWarps * kWarpRows; }

  __device__ int get_tile_buffer_index() const { return warp_ / Shape::kWarpsPerTile; }
  __device__ int get_epilogue_warp() const { return warp_ % Shape::kWarpsPerTile; }
  __device__ bool is_epilogue_warp() const { return get_epilogue_warp() < Shape::kEpilogueWarps; }

  __device__ __forceinline__ void compute_tile(const WorkTileInfo<Shape>& tile_info, int k_tile_count,
                                               TilePipelineState state) const {
    if (!Shape::kHighRegisterPressure && plan_.epilogue.kind == EpilogueKind::gate_backward && is_epilogue_warp()) {
      prefetch_gate_inputs(tile_info.tile);
    }
    float accumulators[kAccumulatorCount] = {};
    const MainloopState stage = {make_warp_uniform(tile_info.first_stage.position)};
    const Range warpgroup_rows = {tile_info.tile.rows.begin + get_first_box() * kBoxExtent, tile_info.tile.rows.end};

    const Range warp_rows = {warpgroup_rows.begin + get_row_in_box(), warpgroup_rows.end};
    auto run_mainloop = [&] {
      wait_order_barrier(state);
      if (make_warp_uniform(warpgroup_rows.size()) <= 0 || k_tile_count == 0) skip_mainloop(stage, k_tile_count);
      else if constexpr (Shape::kSwapAB) multiply_swapped(accumulators, stage, k_tile_count);
      else multiply_unswapped(accumulators, stage, k_tile_count);
    };

    if constexpr (Shape::kIsGateBackward) {
      Staging* buffers = &storage_.staging[get_tile_buffer_index()][2 * get_epilogue_warp()];
      const GateBackwardEpilogue<T, Shape> epilogue(plan_, maps_, buffers, warp_rows, tile_info.tile.column);
      run_mainloop();
      epilogue.run(accumulators);
    } else {
      run_mainloop();
      if (is_epilogue_warp()) run_epilogue(accumulators, tile_info.tile, warp_rows);
    }
  }

  __device__ __forceinline__ void multiply_unswapped(float (&accumulators)[kAccumulatorCount], MainloopState stage,
                                                     int k_tile_count) const {
    dispatch_layouts(plan_, [&](auto a_k_major, auto b_k_major) {
      using Instruction = Wgmma<T, Shape::kTile.columns, a_k_major.value, b_k_major.value>;
      run_k_tiles(accumulators, stage, k_tile_count, [&](const Stage& operands, int k) {
#pragma unroll
        for (int box = 0; box < Shape::kBoxesPerWarpgroup; ++box) {
          Instruction::issue(operands.a[get_first_box() + box], operands.b[0], k,
                             accumulators + box * kBoxAccumulators);
        }
      });
    });
  }

  // Computes the tile's transpose (swap-AB), and transposes it into the epilogue warp's usual accumulator layout.
  __device__ __forceinline__ void multiply_swapped(float (&accumulators)[kAccumulatorCount], MainloopState stage,
                                                   int k_tile_count) const {
    float transposed[Shape::kColumnBoxes * kSwappedBoxAccumulators] = {};
    auto multiply_layout = [&](auto b_k_major) {
      using Instruction = Wgmma<T, Shape::kTile.rows, b_k_major.value, /*kBKMajor=*/true>;
      run_k_tiles(transposed, stage, k_tile_count, [&](const Stage& operands, int k) {
#pragma unroll
        for (int box = 0; box < Shape::kColumnBoxes; ++box) {
          Instruction::issue(operands.b[box], operands.a[0], k, transposed + box * kSwappedBoxAccumulators);
        }
      });
    };
    if (plan_.b.k_major) multiply_layout(std::true_type{});
    else multiply_layout(std::false_type{});
    transpose_accumulators(transposed, accumulators);
  }

  __device__ __forceinline__ void transpose_accumulators(const float* transposed,
                                                         float (&accumulators)[kAccumulatorCount]) const {
    auto& tile = storage_.transpose_buffers[get_tile_buffer_index()].accumulators;
    const cutlass::arch::NamedBarrier warpgroup_barrier(kWarpgroupThreads, get_warpgroup());
    warpgroup_barrier.sync();  // the previous tile has been read
#pragma unroll
    for (int i = 0; i < Shape::kColumnBoxes * kSwappedBoxAccumulators; ++i) {
      const TileCoord coord = get_mma_coord(i % kMmaAccumulators);
      const int row = i % kSwappedBoxAccumulators / kMmaAccumulators * kMmaColumns + coord.column;
      const int column = i / kSwappedBoxAccumulators * kBoxExtent + get_row_in_box() + coord.row;
      tile[row][column] = transposed[i];
    }
    warpgroup_barrier.sync();
    if (!is_epilogue_warp()) return;
#pragma unroll
    for (int i = 0; i < kAccumulatorCount; ++i) {
      const TileCoord coord = get_mma_coord(i % kMmaAccumulators);
      accumulators[i] = tile[coord.row][i / kMmaAccumulators * kMmaColumns + coord.column];
    }
  }

  // Work tile n waits until tile n - 1 has issued its mainloop. Each warpgroup's barrier completes for every second
  // tile, so tile n waits for phase floor((n - 1) / 2). For n = 0 the phase is -1, which a new barrier treats as
  // complete.
  __device__ void wait_order_barrier(TilePipelineState state) const {
    if constexpr (Shape::kPingPong) {
      constexpr int kParityPeriod = 2 * kConsumerWarpgroups;  // in work tiles
      static_assert(TilePipelineState::kPeriod % kParityPeriod == 0,
                    "the pipeline state's period must preserve the phase parity");
      const unsigned previous_position = state.position + kParityPeriod - 1;
      storage_.order_barriers[get_warpgroup()].wait(previous_position / kConsumerWarpgroups % 2);
    }
  }

  __device__ void arrive_order_barrier() const {
    if (Shape::kPingPong && get_lane_index() == 0) storage_.order_barriers[1 - get_warpgroup()].arrive();
  }

  __device__ void release_stage(int stage) const { storage_.release_stage(plan_, stage); }

  // A warpgroup with no in-bounds rows only releases the stages, and issues no wgmma.
  __device__ void skip_mainloop(MainloopState stage, int k_tile_count) const {
    for (; k_tile_count > 0; --k_tile_count) {
      storage_.stage_full[stage.get_index()].wait(stage.get_full_phase());
      __syncwarp();
      release_stage(stage.get_index());
      stage.advance();
    }
    __syncwarp();
    arrive_order_barrier();
  }

  // One K tile's wgmmas stay in flight while the next one's are issued, so a stage is released one iteration late.
  // issue(operands, k) issues the wgmmas at index `k` of the stage.
  template <int kCount, class Issue>
  __device__ __forceinline__ void run_k_tiles(float (&accumulators)[kCount], MainloopState stage, int k_tile_count,
                                              Issue issue) const {
    int previous_stage = -1;
    fence_accumulators(accumulators);
#pragma unroll 1
    do {
      const auto& operands = storage_.stages[stage.get_index()];
      storage_.stage_full[stage.get_index()].wait(stage.get_full_phase());
      cute::warpgroup_arrive();
#pragma unroll
      for (int k = 0; k < kBoxExtent; k += kWgmmaK) issue(operands, k);
      cute::warpgroup_commit_batch();

      cute::warpgroup_wait<1>();
      if (previous_stage >= 0) release_stage(previous_stage);
      previous_stage = stage.get_index();
      stage.advance();
    } while (--k_tile_count > 0);

    arrive_order_barrier();
    cute::warpgroup_wait<0>();
    fence_accumulators(accumulators);
    release_stage(previous_stage);
  }

  __device__ void prefetch_gate_inputs(const OutputTile& tile) const {
    static_assert(Shape::kBoxesPerWarpgroup * kWarpRows <= kWarpSize, "there is a lane for each of the warp's rows");
    const int box = get_lane_index() / kWarpRows;
    const int row =
        tile.rows.begin + (get_first_box() + box) * kBoxExtent + get_row_in_box() + get_lane_index() % kWarpRows;
    if (box < Shape::kBoxesPerWarpgroup && row < tile.rows.end) {
      prefetch_pre_activation<T>(plan_, row, tile.column, Shape::kTile.columns);
    }
    __syncwarp();
  }

  // `rows` starts at this warp's first row.
  __device__ __forceinline__ void run_epilogue(float (&accumulators)[kAccumulatorCount], const OutputTile& tile,
                                               Range rows) const {
    if (rows.size() <= 0) return;
    if (!Shape::kHighRegisterPressure && tile.split_count > 1) {
      // Called only for a subtile's first accumulator. It returns the quad's first column, so that the quad's lanes
      // agree.
      auto get_coord = [&](int i) {
        const int row = rows.begin - tile.rows.begin + i / kBoxAccumulators * kBoxExtent + get_quad_index();
        return TileCoord{row, i % kBoxAccumulators / kMmaAccumulators * kMmaColumns};
      };
      if (!reduce_splits<Shape>(plan_, tile, get_epilogue_warp(), accumulators, get_coord)) return;
    }
#pragma unroll
    for (int box = 0; box < Shape::kBoxesPerWarpgroup; ++box) {
      const Range box_rows = {rows.begin + box * kBoxExtent, rows.end};
      if (box_rows.size() <= 0) continue;
      Staging& staging = storage_.staging[get_tile_buffer_index()][get_epilogue_warp()];
      const WarpEpilogue<T, Shape> epilogue(plan_, maps_.result, staging, tile, box_rows);
      epilogue.run(accumulators + box * kBoxAccumulators);
    }
  }

  const Plan& plan_;
  const TensorMaps& maps_;
  Storage<Shape>& storage_;
  int warp_;
};

}  // namespace jaxgemm::cuda::sm90
