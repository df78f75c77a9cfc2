// Each thread reads one chunk of a token once, and writes it to that token's rows. Padding rows are not written.
#include "cuda/chunk.cuh"
#include "cuda/launch.cuh"
#include "cuda/moe/row_scatter.h"

namespace jaxgemm::cuda {
namespace {

constexpr int kThreads = 256;

template <class T>
__global__ __launch_bounds__(kThreads) void row_scatter_kernel(const RowScatter scatter) {
  grid_dependency_sync();
  const uint64_t chunk_index = uint64_t{blockIdx.x} * kThreads + threadIdx.x;
  const uint64_t chunks_in_row = ceil_div(scatter.width, kChunkLength<T>);
  const int64_t token = chunk_index / chunks_in_row;
  if (token >= scatter.token_count) return;
  const int column = (chunk_index - token * chunks_in_row) * kChunkLength<T>;
  const int valid_count = scatter.width - column;
  const Chunk<T> values =
      Chunk<T>::load(static_cast<const T*>(scatter.tokens) + token * scatter.width + column, valid_count);

  for (int top_k_index = 0; top_k_index < scatter.top_k; ++top_k_index) {
    const int row = __ldg(scatter.row_of_assignment + token * scatter.top_k + top_k_index);
    if (unsigned(row) >= unsigned(scatter.token_count * scatter.top_k)) continue;
    Chunk<T> result = values;
    if (scatter.row_factors) {
      const auto factor = __ldg(static_cast<const Accumulator<T>*>(scatter.row_factors) + row);
      AccumulatorChunk<T> scaled = values.upcast();
#pragma unroll
      for (auto& value : scaled.values) value *= factor;
      result = Chunk<T>::downcast(scaled);
    }
    result.store(static_cast<T*>(scatter.rows) + int64_t{row} * scatter.width + column, valid_count);
  }
}

}  // namespace

void launch_row_scatter(const RowScatter& scatter, cudaStream_t stream) {
  const int64_t chunk_count = int64_t{scatter.token_count} * ceil_div(scatter.width, get_chunk_length(scatter.dtype));
  if (chunk_count == 0) return;
  dispatch_type(scatter.dtype, [&](auto element) {
    launch_kernel<row_scatter_kernel<decltype(element)>>({ceil_div(chunk_count, kThreads), kThreads}, stream, scatter);
  });
}

}  // namespace jaxgemm::cuda
