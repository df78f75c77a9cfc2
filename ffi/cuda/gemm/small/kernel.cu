// The small kernel, its split-K reduction kernel, and their launch.
#include "cuda/gemm/small/block_gemm.cuh"
#include "cuda/gemm/small/entry.h"
#include "cuda/launch.cuh"

namespace jaxgemm::cuda::small {
namespace {

template <class T, class MicroTile>
__global__ __launch_bounds__(kThreads, 4) void small_kernel(const __grid_constant__ GemmProblem problem,
                                                            const __grid_constant__ Packing packing) {
  grid_dependency_sync();
  constexpr bool kIsUnsupportedArch = kArch < 80 && std::is_same_v<MicroTile, MmaMicroTile<T>>;
  if constexpr (kIsUnsupportedArch) __trap();
  else BlockGemm<T, MicroTile>(problem, packing).compute_block();
}

// Adds the split-K partials in order, with one thread for each result.
template <class Output>
__global__ __launch_bounds__(kThreads, 4) void split_k_reduce_kernel(const Accumulator<Output>* partials,
                                                                     int split_count, int64_t result_count,
                                                                     Output* results) {
  constexpr int kLoadsInFlight = 8;
  grid_dependency_sync();
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index >= result_count) return;

  const Accumulator<Output>* partial = partials + index;
  Accumulator<Output> total = 0;
#pragma unroll 1
  for (int remaining_split_count = split_count; remaining_split_count > 0; remaining_split_count -= kLoadsInFlight) {
    Accumulator<Output> values[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      values[i] = i < remaining_split_count ? __ldcg(partial) : 0;
      partial += result_count;
    }
#pragma unroll
    for (const Accumulator<Output> value : values) total += value;
  }
  results[index] = Output(total);
}

void launch_blocks(const GemmProblem& problem, const Packing& packing, Arithmetic arithmetic, cudaStream_t stream) {
  const Grid grid = {packing.count_blocks(problem), kThreads, packing.shared_bytes};
  dispatch_type(problem.get_compute_dtype(), [&](auto element) {
    using T = decltype(element);
    if constexpr (!std::is_same_v<T, double>) {
      if (arithmetic == Arithmetic::mma) {
        return launch_kernel<small_kernel<T, MmaMicroTile<T>>>(grid, stream, problem, packing);
      }
    }
    launch_kernel<small_kernel<T, FmaMicroTile<T>>>(grid, stream, problem, packing);
  });
}

void launch_split_k_reduce(const GemmProblem& problem, int split_count, cudaStream_t stream) {
  const int64_t result_count = count_results(problem);
  const Grid grid = {ceil_div(result_count, kThreads), kThreads};
  dispatch_type(problem.result.dtype, [&](auto element) {
    using Output = decltype(element);
    const auto* partials = static_cast<const Accumulator<Output>*>(problem.workspace.data);
    launch_kernel<split_k_reduce_kernel<Output>>(grid, stream, partials, split_count, result_count,
                                                 static_cast<Output*>(problem.result.data));
  });
}

}  // namespace

void launch(const GemmProblem& problem, const KernelConfig& config, const Device& device, cudaStream_t stream) {
  const Packing packing = make_packing(problem, config.arithmetic, device);
  launch_blocks(problem, packing, config.arithmetic, stream);
  if (packing.split_count > 1) launch_split_k_reduce(problem, packing.split_count, stream);
}

}  // namespace jaxgemm::cuda::small
