// The persistent kernel. `Math` is Mma or Fma.
#pragma once

#include <iterator>

#include "cuda/gemm/sm80/fma.cuh"
#include "cuda/gemm/sm80/loader.cuh"
#include "cuda/gemm/sm80/mainloop.cuh"
#include "cuda/gemm/sm80/mma.cuh"
#include "cuda/launch.cuh"

namespace jaxgemm::cuda::sm80 {

// The shared memory limit of a block without opt-in. Several such blocks fit on an SM.
constexpr int kMaxSharedBytes = 48 * 1024;

template <class Math, bool kAsync>
struct Storage {
  using StageType = Stage<typename Math::T, Math::kTile.rows>;
  // Loads through registers have one K tile in flight, so they need only two stages.
  static constexpr int kStages = kAsync ? kMaxSharedBytes / sizeof(StageType) : 2;

  union {
    StageType stages[kStages];
    Staging<typename Math::T> staging;
  };
};

template <class Math, bool kAsync, bool kDequantizes>
__device__ __forceinline__ void run_tiles(const Plan& plan) {
  __shared__ Storage<Math, kAsync> storage;
  static_assert(sizeof(storage) <= kMaxSharedBytes);
  Scheduler<Math> scheduler(plan);
  WorkTile work;
  while (get_next_work(scheduler, work)) {
    Math math;
    dispatch_layouts(plan, [&](auto a_k_major, auto b_k_major) {
      using T = typename Math::T;
      KTileLoader<T, Math::kTile.rows, a_k_major.value, b_k_major.value, kAsync, kDequantizes> loader(plan, work);
      accumulate<a_k_major.value, b_k_major.value, kAsync>(loader, storage.stages, math);
    });
    run_epilogue(plan, work, storage.staging, math);
  }
}

template <class Math, bool kAsync>
__global__ __launch_bounds__(kThreads, 2) void sm80_kernel(const __grid_constant__ Plan plan) {
  constexpr LoadMethod kLoadMethod = kAsync ? LoadMethod::cp_async : LoadMethod::registers;
  constexpr Variant kVariant = {kTypeOf<typename Math::T>, Math::kArithmetic, kLoadMethod, Math::kTile.rows};
  grid_dependency_sync();
  if constexpr (kVariant.supports_arch(kArch)) run_tiles<Math, kAsync, kVariant.can_dequantize()>(plan);
  else __trap();
}

template <class Math, bool kAsync>
void launch_tiles(const GemmProblem& problem, int sm_count, cudaStream_t stream) {
  const int resident_block_count =
      sm_count * get_max_blocks_per_sm(RegisteredKernel<sm80_kernel<Math, kAsync>>::kHandle, kThreads, 0);
  const Plan plan = make_plan(problem, Math::kTile, ClusterShape::m1n1, resident_block_count);
  clear_counters(plan, stream);
  launch_kernel<sm80_kernel<Math, kAsync>>({plan.cluster_count, kThreads}, stream, plan);
}

// Searches kVariants from kIndex on for `config`, and instantiates the kernel of each variant with kType and
// kArithmetic.
template <DType kType, Arithmetic kArithmetic, size_t kIndex = 0>
void dispatch_variant(const GemmProblem& problem, const KernelConfig& config, int sm_count, cudaStream_t stream) {
  constexpr Variant kVariant = kVariants[kIndex];
  if constexpr (kVariant.dtype == kType && kVariant.arithmetic == kArithmetic) {
    using T = ElementOf<kType>;
    using Math = std::conditional_t<kArithmetic == Arithmetic::mma, Mma<T, kVariant.rows>, Fma<T, kVariant.rows>>;
    constexpr bool kAsync = kVariant.load_method == LoadMethod::cp_async;
    if (config == kVariant.get_config()) return launch_tiles<Math, kAsync>(problem, sm_count, stream);
  }
  if constexpr (kIndex + 1 < std::size(kVariants)) {
    dispatch_variant<kType, kArithmetic, kIndex + 1>(problem, config, sm_count, stream);
  }
}

template <DType kType, Arithmetic kArithmetic>
void launch_variant(const GemmProblem& problem, const KernelConfig& config, int sm_count, cudaStream_t stream) {
  dispatch_variant<kType, kArithmetic>(problem, config, sm_count, stream);
}

}  // namespace jaxgemm::cuda::sm80
