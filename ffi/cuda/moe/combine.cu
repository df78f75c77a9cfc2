// The MoE combine: a weighted sum of each token's rows. One thread gathers each chunk of the result, so there are no
// atomics.
#include "cuda/epilogue/gate_up.cuh"
#include "cuda/launch.cuh"
#include "cuda/moe/launch.h"

namespace jaxgemm::cuda {
namespace {

// Without this bound, ptxas targets full occupancy and may spill. The number of loads in flight matters more.
constexpr int kMinBlocksPerSm = 4;

// Decoding is latency-bound. Small blocks use more SMs, top_k <= 8 takes one round of loads, and requiring aligned rows
// keeps the code short.
template <bool kLowLatency>
constexpr int kThreads = kLowLatency ? 64 : 256;
constexpr int kMaxLowLatencyChunks = 1 << 15;

template <class T, bool kLowLatency>
__global__ __launch_bounds__(kThreads<kLowLatency>, kMinBlocksPerSm) void combine_kernel(const CombineProblem problem) {
  constexpr int kRowsInFlight = kLowLatency ? 8 : 4;
  using Real = Accumulator<T>;
  const uint64_t chunk_index = uint64_t{blockIdx.x} * kThreads<kLowLatency> + threadIdx.x;
  const uint64_t chunks_in_row = ceil_div(problem.width, kChunkLength<T>);
  const int64_t token = chunk_index / chunks_in_row;
  grid_dependency_sync();
  if (token >= problem.token_count) return;
  const int column = (chunk_index - token * chunks_in_row) * kChunkLength<T>;
  const int valid_count = problem.width - column;
  const int begin_assignment = token * problem.top_k;
  const int end_assignment = begin_assignment + problem.top_k;

  AccumulatorChunk<T> sum{};
  for (int first_assignment = begin_assignment; first_assignment < end_assignment; first_assignment += kRowsInFlight) {
    // All indices are loaded first, so that no row's load stalls behind another row's index.
    int rows[kRowsInFlight];
#pragma unroll
    for (int j = 0; j < kRowsInFlight; ++j) {
      rows[j] = first_assignment + j < end_assignment ? __ldg(problem.row_of_assignment + first_assignment + j) : -1;
    }

    // An invalid or out-of-range assignment adds 1 * 0, since its weight may be NaN.
    Chunk<T> values[kRowsInFlight];
    Real weights[kRowsInFlight];
#pragma unroll
    for (int j = 0; j < kRowsInFlight; ++j) {
      const bool is_valid = unsigned(rows[j]) < unsigned(problem.source_row_count);
      const T* source = static_cast<const T*>(problem.rows) + int64_t{rows[j]} * problem.width + column;
      values[j] = kLowLatency && !is_valid ? Chunk<T>{} : load_chunk<kLowLatency>(source, is_valid ? valid_count : 0);
      weights[j] =
          is_valid && problem.weights ? __ldg(static_cast<const Real*>(problem.weights) + first_assignment + j) : 1;
    }
#pragma unroll
    for (int j = 0; j < kRowsInFlight; ++j) {
      const AccumulatorChunk<T> accumulator_values = values[j].upcast();
#pragma unroll
      for (int i = 0; i < kChunkLength<T>; ++i) sum[i] += weights[j] * accumulator_values[i];
    }
  }
  store_chunk<kLowLatency>(Chunk<T>::downcast(sum), static_cast<T*>(problem.result) + token * problem.width + column,
                           valid_count);
}

template <class T, bool kLowLatency>
void launch_chunks(const CombineProblem& problem, int64_t chunk_count, cudaStream_t stream) {
  const Grid grid = {ceil_div(chunk_count, kThreads<kLowLatency>), kThreads<kLowLatency>};
  launch_kernel<combine_kernel<T, kLowLatency>>(grid, stream, problem);
}

}  // namespace

void launch_combine(const CombineProblem& problem, cudaStream_t stream) {
  const int64_t chunk_count = int64_t{problem.token_count} * ceil_div(problem.width, get_chunk_length(problem.dtype));
  if (chunk_count == 0) return;
  const bool has_aligned_rows =
      is_aligned(problem.rows) && is_aligned(problem.result) && problem.width % get_chunk_length(problem.dtype) == 0;
  dispatch_type(problem.dtype, [&](auto element) {
    using T = decltype(element);
    if (has_aligned_rows && chunk_count <= kMaxLowLatencyChunks) {
      launch_chunks<T, true>(problem, chunk_count, stream);
    } else {
      launch_chunks<T, false>(problem, chunk_count, stream);
    }
  });
}

}  // namespace jaxgemm::cuda
