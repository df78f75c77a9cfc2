// The GEMV kernel: find the tile, stream its weights through a cp.async pipeline, and reduce in shared memory.
#pragma once

#include "cuda/gemm/gemv/epilogue.cuh"
#include "cuda/gemm/gemv/scale_loader.cuh"
#include "cuda/gemm/gemv/warp_mma.cuh"
#include "cuda/launch.cuh"

namespace jaxgemm::cuda::gemv {

// kIsRetry divides the activations by kOverflowDivisor. The pipeline's shared memory may still be in use on return.
template <bool kIsRetry, class T, int kBits, bool kKMajor>
__device__ __forceinline__ void run_mainloop(const Params& params, const WorkTile& tile, char* shared,
                                             const TileEpilogue<T>& epilogue, Accumulators& accumulators) {
  const int row_index = ActivationLoader::load_row_index(params, tile);
  int load_offset = params.stage.first_offset;
  WeightLoader<kBits, kKMajor> weight_loader(params, tile);
  weight_loader.load_k_tile(shared + load_offset);  // overlaps the load of a gathered row's index
  std::conditional_t<kBits == 16, NoScaleLoader, ScaleLoader<kKMajor>> scale_loader(params, tile);
  const WarpMma<T, kBits, kKMajor, kIsRetry> mma(params);
  ActivationLoader activation_loader(params, tile, row_index);

  auto get_next_offset = [&](int offset) {
    return offset == params.stage.last_offset ? params.stage.first_offset : offset + params.stage.bytes;
  };
  const int lookahead = params.stage_count - 1;
#pragma unroll 1
  for (int k_tile = 0; k_tile < lookahead; ++k_tile) {
    if (k_tile < params.k_tile_count) {
      if (k_tile > 0) weight_loader.load_k_tile(shared + load_offset);
      activation_loader.load_k_tile(shared + load_offset);
    }
    cute::cp_async_fence();
    load_offset = get_next_offset(load_offset);
  }

  if constexpr (!kIsRetry) epilogue.load_bias();
#pragma unroll 1
  for (int k_tile = 0; k_tile < params.k_tile_count; ++k_tile) {
    scale_loader.template update_tables<T>(shared, k_tile * params.tile_k);
    wait_for_copies(lookahead - 1);
    __syncthreads();
    if (k_tile + lookahead < params.k_tile_count) {
      weight_loader.load_k_tile(shared + load_offset);
      activation_loader.load_k_tile(shared + load_offset);
    }
    cute::cp_async_fence();
    load_offset = get_next_offset(load_offset);  // the oldest stage, which the next iteration overwrites
    mma.multiply_k_tile(shared, shared + load_offset, k_tile * params.tile_k, accumulators);
  }
}

// Calls visit(column, i, tile row) for each of the lane's accumulators[column][i] that is in a valid row.
template <class Visitor>
__device__ __forceinline__ void for_each_accumulator(const WorkTile& tile, Visitor visit) {
#pragma unroll
  for (int i = 0; i < kLaneRows; ++i) {
    const int row = kLaneRows * get_lane_in_quad() + i;
    if (row >= tile.row_count) continue;
#pragma unroll
    for (int column = 0; column < kLaneColumns; ++column) visit(column, i, row);
  }
}

// Writes the warps' accumulators to shared memory, for the epilogue.
template <class T, int kBits, bool kKMajor>
__device__ __forceinline__ void accumulate_tile(const Params& params, const WorkTile& tile, char* shared,
                                                const TileEpilogue<T>& epilogue) {
  Accumulators accumulators = {};
  run_mainloop</*kIsRetry=*/false, T, kBits, kKMajor>(params, tile, shared, epilogue, accumulators);
  if constexpr (kMayOverflow<T, kBits>) {
    bool has_overflow = false;
    for_each_accumulator(tile, [&](int column, int i, int) { has_overflow |= !isfinite(accumulators[column][i]); });
    if (__syncthreads_or(has_overflow)) {
      Accumulators retry_accumulators = {};
      run_mainloop</*kIsRetry=*/true, T, kBits, kKMajor>(params, tile, shared, epilogue, retry_accumulators);
      // Finite accumulators keep the first pass's value, since a small value underflows in the retry.
      for_each_accumulator(tile, [&](int column, int i, int) {
        if (!isfinite(accumulators[column][i]))
          accumulators[column][i] = retry_accumulators[column][i] * kOverflowDivisor;
      });
      __syncthreads();
    }
  } else {
    __syncthreads();
  }
  for_each_accumulator(tile, [&](int column, int i, int row) {
    const unsigned tile_column = WarpMma<T, kBits, kKMajor>::get_column(params, column);
    epilogue.get_accumulator(get_split_index(params), row, tile_column) = accumulators[column][i];
  });
}

template <class T, bool kKMajor>
__device__ __forceinline__ void dispatch_value_bits(const Params& params, const WorkTile& tile, char* shared,
                                                    const TileEpilogue<T>& epilogue) {
  if (params.value_bits == 4) accumulate_tile<T, 4, kKMajor>(params, tile, shared, epilogue);
  else if (params.value_bits == 8) accumulate_tile<T, 8, kKMajor>(params, tile, shared, epilogue);
  else accumulate_tile<T, 16, kKMajor>(params, tile, shared, epilogue);
}

template <class T>
__device__ __forceinline__ void compute_tile(const Params& params, const WorkTile& tile) {
  extern __shared__ __align__(128) char shared[];
  const TileEpilogue<T> epilogue(params, tile, shared);
  if (tile.group != kPaddingGroup) {
    if (params.b.k_major) dispatch_value_bits<T, true>(params, tile, shared, epilogue);
    else dispatch_value_bits<T, false>(params, tile, shared, epilogue);
  }
  epilogue.store_tile();
}

// sm_75 loads through registers, and its shared memory limits occupancy.
constexpr int kMinBlocksPerSm = kHasAsyncCopy ? 2 : 1;

template <class T>
__global__ __launch_bounds__(kMaxThreads, kMinBlocksPerSm) void gemv_kernel(const __grid_constant__ Params params) {
  __shared__ WorkTile tile;
  TileSearch tile_search(params, get_tile_index(params), tile);
  grid_dependency_sync();
  launch_dependent_grids();
  if constexpr (kArch < 80 && std::is_same_v<T, bf16>) {
    __trap();  // sm_75 has no bf16 mma.sync, so can_implement rejects this case
  } else {
    if (threadIdx.x < kWarpSize) tile_search.find_tile();
    __syncthreads();
    if (tile.row_count > 0) compute_tile<T>(params, tile);
  }
}

template <DType kType>
void launch_for_type(const Params& params, cudaStream_t stream) {
  launch_kernel<gemv_kernel<ElementOf<kType>>>(make_grid(params), stream, params);
}

}  // namespace jaxgemm::cuda::gemv
