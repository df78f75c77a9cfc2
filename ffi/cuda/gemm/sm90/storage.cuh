// The shared memory, barriers and tensor maps that the sm90 kernel's producer and consumers share.
#pragma once

#include <cutlass/arch/barrier.h>

#include <cute/arch/cluster_sm90.hpp>

#include "cuda/gemm/sm90/shapes.h"
#include "cuda/scheduler/work_stealing.cuh"
#include "cuda/tma/copy.cuh"

namespace jaxgemm::cuda::sm90 {

constexpr int kWarpgroupThreads = kWarpgroupWarps * kWarpSize;

struct TensorMaps {
  CUtensorMap a, b;
  CUtensorMap up;                          // the weights of Plan::up
  CUtensorMap row_weights;                 // unset unless a bias gradient is fused
  CUtensorMap result;                      // the scaled activation for TmaGateBackward; unset for any other gate
  CUtensorMap gate_gradient, up_gradient;  // set only for TmaGateBackward
};

// wait(phase) returns once the barrier has completed a phase of that parity. On a new barrier, wait(1) returns
// immediately.
using Barrier = cutlass::arch::ClusterTransactionBarrier;

// The copy instructions take a barrier as a pointer to its 64-bit mbarrier word.
__device__ inline uint64_t* get_mbarrier(Barrier& barrier) {
  static_assert(sizeof(Barrier) == sizeof(uint64_t));
  return reinterpret_cast<uint64_t*>(&barrier);
}

// A position in a circular buffer of kSize stages, each with a `full` and an `empty` barrier. It counts modulo 2 *
// kSize, so that one register holds both the stage index and the phase.
template <int kSize>
struct PipelineState {
  static constexpr int kPeriod = 2 * kSize;

  unsigned position = 0;

  __device__ int get_index() const { return position - get_full_phase() * kSize; }
  // The consumer waits for the producer's write in the current phase.
  __device__ int get_full_phase() const { return position >= kSize; }
  // The producer waits for the consumers of the previous phase, so it does not block in the first one.
  __device__ int get_empty_phase() const { return get_full_phase() ^ 1; }
  __device__ void advance() { position = position + 1 == kPeriod ? 0 : position + 1; }
};

// The producer runs the scheduler, and publishes each tile to the consumers as a WorkTileInfo.
template <class Shape>
struct WorkTileInfo {
  OutputTile tile;
  int k_tile_count;  // kNoMoreTiles terminates the consumer
  PipelineState<Shape::kStages> first_stage;
};

constexpr int kNoMoreTiles = -1;
constexpr int kTileInfoStages = 4;  // the maximum number of published tiles that are not yet complete
using TilePipelineState = PipelineState<kTileInfoStages>;

// A consumer warp's epilogue buffer: two subtiles, so that it fills one while TMA stores the other.
using Staging = char[2][kWarpRows * kRowBytes];

// Transposes the accumulators of a swap-AB tile for the epilogue warp. The row padding avoids bank conflicts.
template <class Shape, bool kIsEnabled = Shape::kSwapAB>
struct TransposeBuffer {
  alignas(sizeof(float2)) float accumulators[Shape::kTile.rows][Shape::kTile.columns + 4];
};

template <class Shape>
struct TransposeBuffer<Shape, false> {};

// The scale and the zero point of each column, for each wgmma of a stage.
template <class Shape, bool kIsEnabled = Shape::kWeightPath == WeightPath::dequantized>
struct StageScales {
  static constexpr int kSliceCount = Shape::kTile.block_k / kScaleGranularity;

  alignas(sizeof(float2)) float scales[kSliceCount][Shape::kTile.columns];
  float zero_points[kSliceCount][Shape::kTile.columns];  // unset if the weights have none
};

template <class Shape>
struct StageScales<Shape, false> {};

template <class Shape>
struct Storage {
  // One K tile of both operands. The boxes of A come last, since they may have fewer rows.
  struct Stage {
    char b[Shape::kColumnBoxes][Shape::kWeightBoxBytes];
    char a[Shape::kRowBoxes][Shape::kBoxRows * kRowBytes];

    // `index` counts B's boxes and then A's.
    __device__ char* get_box(int index) {
      const int a_index = Shape::kWeightBoxBytes == kBoxBytes ? 0 : max(index - Shape::kColumnBoxes, 0);
      return b[0] + (index - a_index) * Shape::kWeightBoxBytes + a_index * kBoxBytes;
    }
  };
  static_assert(sizeof(Stage) % tma::kSwizzleBytes == 0 && sizeof(Staging) / 2 % tma::kSwizzleBytes == 0,
                "every box and subtile must be aligned to the swizzle period");

  alignas(tma::kSwizzleBytes) Stage stages[Shape::kStages];
  Staging staging[Shape::kConcurrentTiles][Shape::kEpilogueWarps * (Shape::kIsGateBackward ? 2 : 1)];
  TransposeBuffer<Shape> transpose_buffers[Shape::kConcurrentTiles];
  StageScales<Shape> stage_scales[Shape::kStages];
  WorkTileInfo<Shape> tile_infos[kTileInfoStages];
  WorkClaim claim;  // the cluster's latest work claim

  Barrier stage_full[Shape::kStages];
  Barrier stage_empty[Shape::kStages];
  Barrier tile_info_full[kTileInfoStages];
  Barrier tile_info_empty[kTileInfoStages];
  Barrier order_barriers[kConsumerWarpgroups];  // order the ping-pong warpgroups' mainloops
  Barrier claim_full;
  Barrier claim_empty;  // used only in the cluster's leader block

  __device__ void initialize(const Plan& plan) {
    // Each producer warp arrives with its expected TMA bytes, and each gathering thread arrives after its copies. A
    // warp arrives again after it has written its scales.
    constexpr int kWarpArrivals = Shape::kWeightPath == WeightPath::dequantized ? 2 : 1;
    const int stage_writer_count = kWarpArrivals * kWarpgroupWarps + (plan.has_gather() ? kWarpgroupThreads : 0);
    // A multicast writes a stage in both blocks of a cluster, so both must have released it.
    const int stage_reader_count = Shape::kWarpsPerTile * plan.cluster_size;
    for (Barrier& barrier : stage_full) barrier.init(stage_writer_count);
    for (Barrier& barrier : stage_empty) barrier.init(stage_reader_count);
    for (Barrier& barrier : tile_info_full) barrier.init(1);
    for (Barrier& barrier : tile_info_empty) barrier.init(Shape::kWarpsPerTile);
    for (Barrier& barrier : order_barriers) barrier.init(kWarpgroupWarps);
    claim_full.init(1);
    claim_empty.init(kWarpgroupWarps * plan.cluster_size);
    cutlass::arch::fence_barrier_init();
  }

  // Each consumer warp calls this. Both blocks of a cluster write to the stage, so lane i arrives at block i's barrier.
  __device__ void release_stage(const Plan& plan, int stage) {
    const int block_rank = get_lane_index();
    stage_empty[stage].arrive(block_rank, block_rank < plan.cluster_size);
  }

  // A consumer warp's loop: calls compute_tile(tile_info, k_tile_count, state) for each of its tiles, starting at
  // `state`.
  template <class ComputeTile>
  __device__ __forceinline__ void for_each_work_tile(TilePipelineState state, ComputeTile compute_tile) {
    while (true) {
      tile_info_full[state.get_index()].wait(state.get_full_phase());
      // tile_info is a reference, since a copy would occupy registers.
      const WorkTileInfo<Shape>& tile_info = tile_infos[state.get_index()];
      const int k_tile_count = make_warp_uniform(tile_info.k_tile_count);
      if (k_tile_count < 0) break;

      compute_tile(tile_info, k_tile_count, state);

      __syncwarp();
      if (get_lane_index() == 0) tile_info_empty[state.get_index()].arrive();
      for (int i = 0; i < Shape::kConcurrentTiles; ++i) state.advance();
    }
    // The last TMA stores may still be reading shared memory.
    if (get_lane_index() == 0) cute::tma_store_wait<0>();
  }
};

}  // namespace jaxgemm::cuda::sm90
