// The quantized kernel: its loaders and dequantizers on the sm80 mainloop.
#pragma once

#include <iterator>

#include "cuda/gemm/quantized/accumulators.cuh"
#include "cuda/gemm/quantized/loader.cuh"
#include "cuda/gemm/sm80/mainloop.cuh"
#include "cuda/launch.cuh"

namespace jaxgemm::cuda::quantized {

// Extends SwapAbAccumulators with multiply_warp_tile(a, weights, warp_tile, row_count), and with wait_for_mma(), after
// which no instruction in flight reads `a`.
template <class T, int kRows, Arithmetic kArithmetic>
struct WarpTileMma;

// Adapts TileMath to the mainloop's interface: each K tile is two warp tiles along K.
template <class TileMath, bool kPackedScaling>
class KTileMultiplier {
  static_assert(kWarpTileCount == 2);

 public:
  struct Operands {};

  __device__ KTileMultiplier(TileMath& math, const DequantizeParams& params, int row_count)
      : math_(math), params_(params), row_count_(row_count) {}

  template <bool, bool kBKMajor, class Rows>
  __device__ __forceinline__ void begin_k_tile(Rows& a, const PackedPanel& b, Operands&) {
    multiply_warp_tile<kBKMajor>(a, b, 0);
  }

  template <bool, bool kBKMajor, class Rows>
  __device__ __forceinline__ void end_k_tile(Rows& a, const PackedPanel& b, Operands&) {
    multiply_warp_tile<kBKMajor>(a, b, 1);
    math_.wait_for_mma();  // the stage is refilled after the next barrier
  }

  __device__ void end_reduction(Operands&) {}

 private:
  template <bool kBKMajor, class Rows>
  __device__ __forceinline__ void multiply_warp_tile(Rows& a, const PackedPanel& b, int warp_tile) {
    using T = typename TileMath::T;
    using Dequantizer = std::conditional_t<kPackedScaling, PackedDequantizer<T, kBKMajor>, F32Dequantizer<T, kBKMajor>>;
    DequantizedTile weights =
        Dequantizer::dequantize(params_, {b, unsigned(warp_tile)}, b.scale_groups[warp_tile][get_warp_index()]);
    math_.multiply_warp_tile(a, weights, warp_tile, row_count_);
  }

  TileMath& math_;
  const DequantizeParams& params_;
  int row_count_;
};

template <class T, int kRows, int kStages>
union Storage {
  Stage<T, kRows> stages[kStages];
  sm80::Staging<T> staging;
};

template <class T, int kRows, Arithmetic kArithmetic, bool kAsync, int kStages>
__device__ __forceinline__ void run_tiles(const Plan& plan, const DequantizeParams& params) {
  using TileMath = WarpTileMma<T, kRows, kArithmetic>;
  constexpr int kSwizzleBytes = 1024;
  extern __shared__ __align__(kSwizzleBytes) char shared[];
  auto& storage = reinterpret_cast<Storage<T, kRows, kStages>&>(*shared);

  Scheduler<TileMath> scheduler(plan);
  WorkTile work;
  // The mainloop's control values are marked warp-uniform. Otherwise ptxas guards each branch against divergence.
  while (make_warp_uniform(sm80::get_next_work(scheduler, work))) {
    Segment segment = work.get_segment<kBlockK>(plan, 0);
    segment.k = {make_warp_uniform(segment.k.begin), make_warp_uniform(segment.k.end)};
    TileMath math;
    auto run_mainloop = [&](auto b_k_major, auto packed_scaling) {
      constexpr bool kBKMajor = b_k_major.value;
      using Loader = KTileLoader<T, kRows, kBKMajor, packed_scaling.value, kAsync, kArithmetic == Arithmetic::wgmma>;
      Loader loader(plan, params, work, segment);
      KTileMultiplier<TileMath, packed_scaling.value> multiplier(math, params, make_warp_uniform(work.rows.size()));
      sm80::accumulate</*kAKMajor=*/true, kBKMajor, kAsync>(loader, storage.stages, multiplier);
    };
    dispatch_booleans(plan.b.k_major, params.uses_packed_scaling, run_mainloop);
    sm80::run_epilogue(plan, work, storage.staging, math);
  }
}

// Decoding is bound by the dequantization instructions, and needs high occupancy to issue them. Before sm_80, shared
// memory limits an SM to two blocks.
template <int kRows, LoadMethod kLoadMethod>
constexpr int kMinBlocksPerSm = kRows == kDecodingRows && kLoadMethod == LoadMethod::cp_async ? 4 : 2;

template <class T, int kRows, Arithmetic kArithmetic, LoadMethod kLoadMethod, int kStages>
__global__ __launch_bounds__(kThreads, kMinBlocksPerSm<kRows, kLoadMethod>) void quantized_kernel(
    const __grid_constant__ Plan plan, const __grid_constant__ DequantizeParams params) {
  constexpr Variant kVariant = {kArithmetic, kLoadMethod, kRows, kStages};
  grid_dependency_sync();
  if constexpr (kVariant.supports_arch(kArch, kTypeOf<T>)) {
    run_tiles<T, kRows, kArithmetic, kLoadMethod == LoadMethod::cp_async, kStages>(plan, params);
  } else {
    __trap();
  }
}

template <class T, size_t kIndex>
void launch_tiles(const GemmProblem& problem, int sm_count, cudaStream_t stream) {
  constexpr Variant kVariant = kVariants[kIndex];
  constexpr auto kKernel =
      quantized_kernel<T, kVariant.rows, kVariant.arithmetic, kVariant.load_method, kVariant.stages>;
  constexpr int kSharedBytes = sizeof(Storage<T, kVariant.rows, kVariant.stages>);
  const int resident_block_count =
      sm_count * get_max_blocks_per_sm(RegisteredKernel<kKernel>::kHandle, kThreads, kSharedBytes);
  const Plan plan =
      make_plan(problem, SwapAbAccumulators<T, kVariant.rows>::kTile, ClusterShape::m1n1, resident_block_count);
  clear_counters(plan, stream);
  launch_kernel<kKernel>({plan.cluster_count, kThreads, kSharedBytes}, stream, plan,
                         make_dequantize_params(problem).value());
}

// Searches kVariants from kIndex on for `config`, and instantiates the kernels of each variant with kArithmetic.
template <Arithmetic kArithmetic, size_t kIndex = 0>
void dispatch_variant(const GemmProblem& problem, const KernelConfig& config, int sm_count, cudaStream_t stream) {
  if constexpr (kVariants[kIndex].arithmetic == kArithmetic) {
    const auto launch_for_type = problem.a.dtype == DType::f16 ? launch_tiles<f16, kIndex> : launch_tiles<bf16, kIndex>;
    if (config == kVariants[kIndex].get_config()) return launch_for_type(problem, sm_count, stream);
  }
  if constexpr (kIndex + 1 < std::size(kVariants)) {
    dispatch_variant<kArithmetic, kIndex + 1>(problem, config, sm_count, stream);
  }
}

template <Arithmetic kArithmetic>
void launch_variant(const GemmProblem& problem, const KernelConfig& config, int sm_count, cudaStream_t stream) {
  dispatch_variant<kArithmetic>(problem, config, sm_count, stream);
}

}  // namespace jaxgemm::cuda::quantized
