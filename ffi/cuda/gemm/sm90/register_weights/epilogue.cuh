// Transposes the accumulators of a swap-AB tile through shared memory, and stores or gates them.
#pragma once

#include "cuda/gemm/sm90/epilogue.cuh"

namespace jaxgemm::cuda::sm90 {

// All consumer warps run this epilogue collectively. Each lane has two adjacent columns: accumulator 4 * j + 2 * c + r
// holds its column c, in row 8 * j + 2 * get_lane_in_quad() + r.
template <class T, class Shape>
class SwapAbEpilogue {
  static constexpr int kPassRows = Shape::kEpilogueWarps * kStagedRows<T>;
  static constexpr int kPassCount = Shape::kTile.rows / kPassRows;
  static_assert(Shape::kTile.columns == kGateColumns, "a staging buffer is as wide as the tile");

 public:
  static constexpr int kAccumulatorCount = Shape::kTile.rows / 2;
  using Accumulators = float[kAccumulatorCount];

  // `warp` is relative to the first consumer warp, and `column` is the lane's even column within the tile.
  __device__ SwapAbEpilogue(const Plan& plan, const CUtensorMap& map, Storage<Shape>& storage, const OutputTile& tile,
                            int warp, int column)
      : plan_(plan), map_(map), staging_(storage.staging[0]), tile_(tile), warp_(warp), column_(column) {}

  __device__ __forceinline__ void run(Accumulators& accumulators) const {
    if (plan_.bias.data && tile_.has_valid_rows()) add_bias(accumulators);
    const bool is_gated = plan_.epilogue.kind != EpilogueKind::store;
    if (!is_gated && !(kIs16Bit<T> && plan_.result.dtype == kTypeOf<T>)) {
      if constexpr (kIs16Bit<T>) {
        store_from_registers<float>(accumulators);
      } else {
        dispatch_result_type<T>(plan_.result.dtype,
                                [&](auto element) { store_from_registers<decltype(element)>(accumulators); });
      }
      return;
    }

    const cutlass::arch::NamedBarrier consumer_barrier(Shape::kWarpsPerTile * kWarpSize, 0);
    const int pass_count = min(kPassCount, ceil_div(make_warp_uniform(tile_.rows.size()), kPassRows));
#pragma unroll 1
    for (int pass = 0; pass < pass_count; ++pass) {
      if (get_lane_index() == 0) cute::tma_store_wait<0>();
      __syncwarp();
      consumer_barrier.sync();  // the previous pass has been read
      write_staging(accumulators);
      cute::tma_store_fence();
      consumer_barrier.sync();

      const Range rows = {tile_.rows.begin + pass * kPassRows + warp_ * kStagedRows<T>, tile_.rows.end};
      if (warp_ < Shape::kEpilogueWarps && rows.size() > 0) {
        if (is_gated) run_gate_epilogue<T>(plan_, staging_[warp_], rows, tile_.column, tile_.has_valid_rows());
        else if constexpr (kIs16Bit<T>) store_from_staging(rows);
      }

      // Shifting the next pass to index 0 frees this pass's registers for the gate.
#pragma unroll
      for (int i = 0; i < kAccumulatorCount; ++i) {
        const int source_index = i + kPassRows / 2;
        accumulators[i] = source_index < kAccumulatorCount ? accumulators[source_index] : 0;
      }
    }
  }

 private:
  template <class Output>
  __device__ static void write_pair(void* address, float first, float second) {
    if constexpr (kIs16Bit<Output>) *static_cast<uint32_t*>(address) = pack_pair<Output>(first, second);
    else *static_cast<float2*>(address) = {first, second};
  }

  __device__ __forceinline__ void add_bias(Accumulators& accumulators) const {
    const Range columns = get_stored_column_range(plan_, tile_.column + column_);
    const Bias bias = {is_odd_subtile(column_) ? plan_.up.bias.data : plan_.bias.data, plan_.bias.dtype};
    const int64_t index = int64_t{tile_.bias_vector} * plan_.stored_columns + columns.begin;
    const float pair[] = {columns.size() > 0 ? load_bias_element<T>(bias, index) : 0,
                          columns.size() > 1 ? load_bias_element<T>(bias, index + 1) : 0};
#pragma unroll
    for (int i = 0; i < kAccumulatorCount; ++i) accumulators[i] += pair[i / 2 % 2];
  }

  __device__ __forceinline__ void write_staging(const float* pass_accumulators) const {
    const int column_bytes = column_ % kSubtileColumns * sizeof(T);
#pragma unroll
    for (int row_parity = 0; row_parity < 2; ++row_parity) {
      const int lane_offset = get_staging_offset<T>(2 * get_lane_in_quad() + row_parity, column_bytes / kChunkBytes) +
                              column_bytes % kChunkBytes;
#pragma unroll
      for (int row = 0; row < kPassRows; row += kMmaColumns) {
        // The swizzle repeats every 8 rows.
        char* subtile = staging_[row / kStagedRows<T>][column_ / kSubtileColumns];
        const float* pair = pass_accumulators + row / 2 + row_parity;
        write_pair<T>(subtile + get_staging_offset<T>(row % kStagedRows<T>, 0) + lane_offset, pair[0], pair[2]);
      }
    }
  }

  __device__ void store_from_staging(Range rows) const {
    if (get_lane_index() != 0) return;
#pragma unroll
    for (int subtile = 0; subtile < kGateColumns / kSubtileColumns; ++subtile) {
      const auto coordinates =
          tma::Coordinates::make(tile_.result_matrix, rows.begin, rows.end, tile_.column + subtile * kSubtileColumns);
      if (coordinates.column < plan_.shape.n) tma::store(&map_, coordinates, staging_[warp_][subtile]);
    }
    cute::tma_store_arrive();
  }

  // A warp fills whole sectors of an f32 result, so f32 needs no staging.
  template <class Output>
  __device__ __forceinline__ void store_from_registers(const Accumulators& accumulators) const {
    const int column = tile_.column + column_;
    const int first_row = tile_.rows.begin + 2 * get_lane_in_quad();
    const int remaining_rows = column < plan_.shape.n ? tile_.rows.end - first_row : 0;
    Output* destination = static_cast<Output*>(plan_.result.data) +
                          (int64_t{tile_.result_matrix} * plan_.shape.m + first_row) * plan_.shape.n + column;
#pragma unroll
    for (int i = 0; i < kAccumulatorCount / 2; ++i) {
      const int row = i / 2 * kMmaColumns + i % 2;
      const float* pair = accumulators + i / 2 * kMmaAccumulators + i % 2;
      if (row < remaining_rows) write_pair<Output>(destination + int64_t{row} * plan_.shape.n, pair[0], pair[2]);
    }
  }

  const Plan& plan_;
  const CUtensorMap& map_;
  Staging* staging_;
  const OutputTile& tile_;
  int warp_;
  int column_;
};

}  // namespace jaxgemm::cuda::sm90
