// Stores one staged pass of accumulators to global memory, at any alignment.
#pragma once

#include "cuda/epilogue/bias.cuh"
#include "cuda/epilogue/gate_epilogue.cuh"
#include "cuda/gemm/sm80/panel.cuh"

namespace jaxgemm::cuda::sm80 {

template <class T>
class BlockEpilogue {
  static_assert(kColumns == kGateColumns, "GateEpilogue must cover the full tile width");

 public:
  __device__ BlockEpilogue(const Plan& plan, const OutputTile& tile, const Staging<T>& staging)
      : plan_(plan), tile_(tile), staging_(staging) {}

  // `rows` is the position of the staged rows in the result.
  __device__ __forceinline__ void run(Range rows) const {
    if (plan_.epilogue.kind != EpilogueKind::store) return run_gate_epilogue(rows);
    dispatch_result_type<T>(plan_.result.dtype, [&](auto element) { store_results<decltype(element)>(rows); });
  }

 private:
  // Returns a chunk of results: the staged accumulators * scale + bias.
  template <class Output>
  __device__ __forceinline__ Chunk<Output> read_chunk(int row, int column, float scale = 1) const {
    AccumulatorChunk<Output> values = reinterpret_cast<const AccumulatorChunk<Output>&>(staging_[row][column]);
#pragma unroll
    for (int i = 0; i < kChunkLength<Output>; ++i) values[i] *= scale;
    if (plan_.bias.data && tile_.has_valid_rows()) {
      const Range columns = get_stored_column_range(plan_, tile_.column + column);
      const Bias bias = {is_odd_subtile(column) ? plan_.up.bias.data : plan_.bias.data, plan_.bias.dtype};
      const int64_t first_bias_index = int64_t{tile_.bias_vector} * plan_.stored_columns + columns.begin;
#pragma unroll
      for (int i = 0; i < kChunkLength<Output>; ++i) {
        if (i < columns.size()) values[i] += load_bias_element<T>(bias, first_bias_index + i);
      }
    }
    return Chunk<Output>::downcast(values);
  }

  __device__ __forceinline__ void run_gate_epilogue(Range rows) const {
    auto reader = [&](int row, int column) { return read_chunk<T>(row, column); };
    using Epilogue = GateEpilogue<T, kPassRows, kThreads, decltype(reader)>;
    // The read is volatile, or the gate's indices would be hoisted and occupy registers throughout the mainloop.
    int thread_index;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread_index));
    Epilogue(plan_, rows, tile_.column, thread_index, reader).run(tile_.has_valid_rows());
  }

  // Each thread stores a fixed chunk of the columns.
  template <class Output>
  __device__ __forceinline__ void store_results(Range rows) const {
    constexpr int kChunksInRow = kColumns / kChunkLength<Output>;
    constexpr int kRowsPerIteration = kThreads / kChunksInRow;
    const int staged_column = threadIdx.x % kChunksInRow * kChunkLength<Output>;
    const int column = tile_.column + staged_column;
    const int width = plan_.shape.n;
    if (column >= width) return;

    const float scale = kIs16Bit<T> && plan_.wgrad.group_scales ? __ldg(plan_.wgrad.group_scales + tile_.group) : 1;
    const int64_t first_stacked_row = int64_t{tile_.result_matrix} * plan_.shape.m + rows.begin;
    Output* column_base = static_cast<Output*>(plan_.result.data) + first_stacked_row * width + column;
#pragma unroll 1
    for (int row = threadIdx.x / kChunksInRow; row < min(kPassRows, rows.size()); row += kRowsPerIteration) {
      read_chunk<Output>(row, staged_column, scale).store(column_base + int64_t{row} * width, width - column);
    }
  }

  const Plan& plan_;
  const OutputTile& tile_;
  const Staging<T>& staging_;
};

}  // namespace jaxgemm::cuda::sm80
