// Adds the warps' accumulators in a fixed order, then the bias, and stores the results or their gated activation.
#pragma once

#include "cuda/epilogue/bias.cuh"
#include "cuda/epilogue/gate.cuh"
#include "cuda/gemm/gemv/tile.cuh"

namespace jaxgemm::cuda::gemv {

// The pipeline's shared memory is reused for kTileRows rows of f32 accumulators from each split of K.
template <class T>
class TileEpilogue {
 public:
  __device__ TileEpilogue(const Params& params, const WorkTile& tile, char* shared)
      : params_(params), tile_(tile), shared_(reinterpret_cast<float*>(shared)) {}

  // Requires a tile of valid rows. It is called while the first weights are in flight, so that the two latencies
  // overlap.
  __device__ __forceinline__ void load_bias() const {
    if (!params_.bias.data || threadIdx.x >= get_tile_columns()) return;
    const StoredColumn column = locate_column(params_, tile_, threadIdx.x);
    const int64_t index = int64_t{tile_.bias_vector} * params_.stored_columns + column.index;
    get_bias(threadIdx.x) = load_bias_element<T>({column.source.bias, params_.bias.dtype}, index);
  }

  __device__ float& get_accumulator(int split, int row, int column) const {
    return shared_[(split * kTileRows + row) * (get_tile_columns() + kAccumulatorPadding) + column];
  }

  // Every thread calls this after it has written its accumulators. A tile of padding rows has no accumulators.
  __device__ __forceinline__ void store_tile() const {
    __syncthreads();
    if (params_.epilogue.kind == EpilogueKind::gate) store_gated();
    else dispatch_result_type<T>(params_.result.dtype, [&](auto element) { store_results<decltype(element)>(); });
  }

 private:
  __device__ bool has_valid_rows() const { return tile_.group != kPaddingGroup; }
  __device__ int get_tile_columns() const { return 1 << params_.tile_columns_log2; }

  __device__ static float& get_bias(int column) {
    __shared__ __align__(kChunkBytes) float bias[kMaxThreads];
    return bias[column];
  }

  template <class Output>
  __device__ __forceinline__ Chunk<Output> reduce_chunk(int row, int column) const {
    AccumulatorChunk<Output> sum{};
    auto add_chunk = [&](const float& first_element) {
      const auto addend = reinterpret_cast<const AccumulatorChunk<Output>&>(first_element);
#pragma unroll
      for (int i = 0; i < kChunkLength<Output>; ++i) sum[i] += addend[i];
    };
    if (has_valid_rows()) {
#pragma unroll 2
      for (int split = 0; split < 1 << params_.split_k_log2; ++split) add_chunk(get_accumulator(split, row, column));
      if (params_.bias.data) add_chunk(get_bias(column));
    }
    return Chunk<Output>::downcast(sum);
  }

  // Calls visit(row, tile_column, column) for each in-bounds chunk of a result with `width` columns.
  template <class Output, class Visitor>
  __device__ __forceinline__ void for_each_chunk(int tile_width_log2, int width, Visitor visit) const {
#pragma unroll 1
    for (int i = threadIdx.x * kChunkLength<Output>; i < tile_.row_count << tile_width_log2;
         i += blockDim.x * kChunkLength<Output>) {
      const int row = i >> tile_width_log2, tile_column = i - (row << tile_width_log2);
      const int column = (tile_.column_tile << tile_width_log2) + tile_column;
      if (column < width) visit(row, tile_column, column);
    }
  }

  template <class Output>
  __device__ __forceinline__ void store_results() const {
    const int width = params_.shape.n;
    const int64_t first_row = int64_t{tile_.result_matrix} * params_.shape.m + tile_.first_row;
    for_each_chunk<Output>(params_.tile_columns_log2, width, [&](int row, int tile_column, int column) {
      Output* destination = static_cast<Output*>(params_.result.data) + (first_row + row) * width + column;
      reduce_chunk<Output>(row, tile_column).store(destination, width - column);
    });
  }

  // The tile's columns have the layout of a pre-activation row.
  __device__ __forceinline__ void store_gated() const {
    const GateForward& arrays = params_.epilogue.forward;
    const GateLayout layout = get_pre_activation_layout(params_.epilogue.gate.layout);
    const int width = get_result_width(layout, params_.shape.n);
    const int tile_width_log2 = params_.tile_columns_log2 - has_gate_and_up_columns(layout);
    for_each_chunk<T>(tile_width_log2, width, [&](int row, int tile_column, int column) {
      const int64_t result_row = tile_.first_row + row;
      const int first_chunk_column = get_gate_column(layout, tile_column);
      const int second_chunk_column = layout == GateLayout::interleaved
                                          ? first_chunk_column + kChunkLength<T>
                                          : get_up_column(layout, 1 << tile_width_log2, tile_column);
      const GateUp<T> input = {reduce_chunk<T>(row, first_chunk_column), reduce_chunk<T>(row, second_chunk_column)};
      if (has_valid_rows()) {
        T* destination = static_cast<T*>(arrays.activation) + result_row * width + column;
        Chunk<T>::downcast(GateEvaluator<T>(params_.epilogue.gate, input).compute_value())
            .store(destination, width - column);
      }
      if (arrays.pre_activation) {
        const int assignment = __ldg(params_.epilogue.assignment_of_row + result_row);
        GateUpAddress<T>(arrays.pre_activation, layout, width, assignment, column).store(input);
      }
    });
  }

  const Params& params_;
  const WorkTile& tile_;
  float* shared_;
};

}  // namespace jaxgemm::cuda::gemv
