// The consumer warpgroups of a RegisterWeightShape.
#pragma once

#include "cuda/gemm/sm90/register_weights/epilogue.cuh"
#include "cuda/gemm/sm90/register_weights/fragments.cuh"
#include "cuda/gemm/sm90/wgmma.cuh"

namespace jaxgemm::cuda::sm90 {

template <class T, class Shape>
class RegisterWeightConsumer {
  using Epilogue = SwapAbEpilogue<T, Shape>;
  using Accumulators = typename Epilogue::Accumulators;

 public:
  // `warp` is relative to the first consumer warp.
  __device__ RegisterWeightConsumer(const Plan& plan, const TensorMaps& maps, Storage<Shape>& storage, int warp)
      : plan_(plan), maps_(maps), storage_(storage), reader_(plan, warp), warp_(warp) {}

  __device__ __forceinline__ void run() {
    storage_.for_each_work_tile({}, [&](const WorkTileInfo<Shape>& tile_info, int k_tile_count, TilePipelineState) {
      Accumulators accumulators = {};
      const int row_box_count = make_warp_uniform(ceil_div(tile_info.tile.rows.size(), Shape::kBoxRows));
      if (k_tile_count > 0) {
        run_mainloop(accumulators, {make_warp_uniform(tile_info.first_stage.position)}, k_tile_count, row_box_count);
      }
      Epilogue(plan_, maps_.result, storage_, tile_info.tile, warp_, reader_.get_lane_column()).run(accumulators);
    });
  }

 private:
  // Each stage's weights are converted while the wgmmas of the previous stage run.
  __device__ __forceinline__ void run_mainloop(Accumulators& accumulators, PipelineState<Shape::kStages> stage,
                                               int k_tile_count, int row_box_count) const {
    int converted_stage = -1;  // the stage whose weights have been converted
    // Returns false after the last stage. It waits for its own wgmmas: ptxas does not protect their operand registers
    // across a loop's back edge.
    auto run_k_tile = [&](WeightFragments& weights, WeightFragments& next_weights) {
      fence_accumulators(accumulators);
      if (converted_stage >= 0)
        issue_wgmmas(accumulators, weights, storage_.stages[converted_stage].a[0], row_box_count);
      if (k_tile_count > 0) {
        storage_.stage_full[stage.get_index()].wait(stage.get_full_phase());
        next_weights = reader_.read_fragments(storage_, stage.get_index());
      }
      fence_fragments(next_weights);

      cute::warpgroup_wait<0>();
      fence_accumulators(accumulators);
      if (converted_stage >= 0) storage_.release_stage(plan_, converted_stage);
      converted_stage = stage.get_index();
      stage.advance();
      return --k_tile_count >= 0;
    };
    // Two sets of registers alternate. With a copy between the sets, ptxas would serialise the wgmmas.
    WeightFragments even_weights = {};
    WeightFragments odd_weights = {};
#pragma unroll 1
    while (run_k_tile(odd_weights, even_weights) && run_k_tile(even_weights, odd_weights)) continue;
  }

  // Prevents the compiler from moving the conversion past the next wait or fence.
  __device__ __forceinline__ static void fence_fragments(WeightFragments& weights) {
#pragma unroll
    for (int i = 0; i < 4 * kStageSlices; ++i) cute::warpgroup_fence_operand(weights.slices[i / 4][i % 4]);
  }

  // Selects the narrowest instruction that covers `row_box_count` boxes of rows.
  template <int kBoxCount = Shape::kRowBoxes>
  __device__ __forceinline__ static void issue_wgmmas(Accumulators& accumulators, const WeightFragments& weights,
                                                      const char* row_boxes, int row_box_count) {
    if constexpr (kBoxCount > 1) {
      if (row_box_count < kBoxCount)
        return issue_wgmmas<kBoxCount - 1>(accumulators, weights, row_boxes, row_box_count);
    }
    cute::warpgroup_arrive();
#pragma unroll
    for (int slice = 0; slice < kStageSlices; ++slice) {
      const int k = slice * Shape::kTile.block_k / kStageSlices;
      Wgmma<T, kBoxCount * Shape::kBoxRows, true, true>::issue(weights.slices[slice], row_boxes, k, accumulators);
    }
    cute::warpgroup_commit_batch();
  }

  const Plan& plan_;
  const TensorMaps& maps_;
  Storage<Shape>& storage_;
  FragmentReader<T, Shape> reader_;
  int warp_;
};

}  // namespace jaxgemm::cuda::sm90
