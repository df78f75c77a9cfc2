// The sm90 epilogue. Each warp has its own staging buffer, so warps do not synchronize with each other.
#pragma once

#include "cuda/epilogue/bias.cuh"
#include "cuda/epilogue/gate_epilogue.cuh"
#include "cuda/gemm/mma_sync.cuh"
#include "cuda/gemm/sm90/storage.cuh"

namespace jaxgemm::cuda::sm90 {

// The gate's backward epilogue has few loads in flight, so each row's pre-activation is prefetched into L2.
template <class T>
__device__ void prefetch_pre_activation(const GemmProblem& problem, int row, int first_column, int tile_columns) {
  const GateLayout layout = get_pre_activation_layout(problem.epilogue.gate.layout);
  const int width = problem.shape.n;
  const int assignment = __ldg(problem.epilogue.assignment_of_row + row);
  const int column_count = min(tile_columns, width - first_column);
  const T* pre_activation = static_cast<const T*>(problem.epilogue.backward.pre_activation);
  const T* row_start = pre_activation + assignment * get_input_width(layout, int64_t{width});
  if (column_count <= 0 || !is_aligned(row_start)) return;

  // Prefetches two ranges of equal length: one in each half of the row, or adjacent ranges if the row is interleaved.
  // GateLayout::none has only the first range.
  const T* first_range = row_start + get_gate_column(layout, first_column);
  const T* second_range = first_range + (layout == GateLayout::interleaved ? column_count : width);
  const int range_bytes = column_count * int(sizeof(T));
  cute::SM90_BULK_COPY_G2S::PREFETCH::copy(first_range, range_bytes);
  if (layout != GateLayout::none) cute::SM90_BULK_COPY_G2S::PREFETCH::copy(second_range, range_bytes);
}

// The number of result rows of type T that a warp's staging buffer holds.
template <class T>
constexpr int kStagedRows = sizeof(Staging) / (kGateColumns * sizeof(T));

// Returns the byte offset of a chunk within one subtile of a staging buffer.
template <class T>
__device__ int get_staging_offset(int row, int chunk) {
  return tma::get_swizzled_offset(row * (kSubtileColumns * sizeof(T) / kRowBytes), chunk);
}

// Warp-collective. Runs the gate epilogue on the two subtiles in `staging`, at `rows` and `first_column` of the result.
template <class T>
__device__ __forceinline__ void run_gate_epilogue(const Plan& plan, const Staging& staging, Range rows,
                                                  int first_column, bool has_valid_rows) {
  auto read_chunk = [&](int row, int column) {
    const char* buffer = staging[column / kSubtileColumns];
    const int chunk = column % kSubtileColumns / kChunkLength<T>;
    return reinterpret_cast<const Chunk<T>&>(buffer[get_staging_offset<T>(row, chunk)]);
  };
  using GeneralEpilogue = GateEpilogue<T, kStagedRows<T>, kWarpSize, decltype(read_chunk)>;
  using PlainSwigluEpilogue = GateEpilogue<T, kStagedRows<T>, kWarpSize, decltype(read_chunk), true>;
  if (plan.has_plain_swiglu)
    PlainSwigluEpilogue(plan, rows, first_column, get_lane_index(), read_chunk).run(has_valid_rows);
  else GeneralEpilogue(plan, rows, first_column, get_lane_index(), read_chunk).run(has_valid_rows);
}

// Processes a warp's 16 rows of one box of rows, across the tile's columns. The accumulators are a row of 16 x 8
// fragments, each in the layout of get_mma_coord.
template <class T, class Shape>
class WarpEpilogue {
  static constexpr int kSubtileCount = Shape::kColumnBoxes;
  static constexpr int kSubtileFragments = kSubtileColumns / kMmaColumns;
  static constexpr int kSubtileAccumulators = kSubtileFragments * kMmaAccumulators;
  static_assert(kWarpRows == kMmaRows, "kWarpRows must equal the fragment height");
  static_assert(kSubtileColumns == kBoxExtent, "one TMA store writes one subtile");

 public:
  __device__ WarpEpilogue(const Plan& plan, const CUtensorMap& map, Staging& staging, const OutputTile& tile,
                          Range rows)
      : plan_(plan), map_(map), staging_(staging), tile_(tile), rows_(rows) {}

  __device__ __forceinline__ void run(float* accumulators) const {
    if (plan_.bias.data && tile_.has_valid_rows()) add_bias(accumulators);
    const bool has_accumulator_type = plan_.result.dtype != kTypeOf<T>;
    if constexpr (!Shape::kHighRegisterPressure) {
      if (plan_.epilogue.kind != EpilogueKind::store) return apply_gate(accumulators);
      if (plan_.wgrad.group_scales) apply_group_scale(accumulators);
      if (plan_.wgrad.bias_gradient) store_bias_gradient(accumulators);
      if (rows_.begin >= plan_.result_rows) return;
    }
    if (has_accumulator_type) {
      store_f32(accumulators, static_cast<float*>(plan_.result.data), plan_.result_rows, {rows_.begin, get_end_row()});
    } else {
      store_16_bit(accumulators);
    }
  }

 private:
  __device__ int get_subtile_column(int subtile) const { return tile_.column + subtile * kSubtileColumns; }

  // Each lane loads one column pair of each subtile, so that all loads are in flight together, and shuffles then
  // distribute them. n is even, so a pair never straddles the bound.
  template <class Stored>
  __device__ __forceinline__ void load_bias(float2 (&pairs)[kSubtileCount]) const {
    static_assert(kSubtileColumns == 2 * kWarpSize);
    decltype(load_bias_pair<Stored>(plan_.bias, 0)) stored_pairs[kSubtileCount] = {};
    const int64_t vector_start = int64_t{tile_.bias_vector} * plan_.stored_columns;
#pragma unroll
    for (int subtile = 0; subtile < kSubtileCount; ++subtile) {
      const Range columns = get_stored_column_range(plan_, get_subtile_column(subtile) + 2 * get_lane_index());
      const Bias& bias = is_odd_subtile(subtile * kSubtileColumns) ? plan_.up.bias : plan_.bias;
      if (columns.size() > 0) stored_pairs[subtile] = load_bias_pair<Stored>(bias, vector_start + columns.begin);
    }
#pragma unroll
    for (int subtile = 0; subtile < kSubtileCount; ++subtile) {
      if constexpr (kIs16Bit<Stored>) pairs[subtile] = unpack_pair<Stored>(stored_pairs[subtile]);
      else pairs[subtile] = stored_pairs[subtile];
    }
  }

  __device__ __forceinline__ void add_bias(float* accumulators) const {
    float2 pairs[kSubtileCount];
    if (plan_.bias.dtype == kTypeOf<T>) load_bias<T>(pairs);
    else load_bias<float>(pairs);
#pragma unroll
    for (int subtile = 0; subtile < kSubtileCount; ++subtile) {
#pragma unroll
      for (int fragment = 0; fragment < kSubtileFragments; ++fragment) {
        const int source_lane = (fragment * kMmaColumns + get_mma_coord(0).column) / 2;
        const float pair[] = {read_lane(pairs[subtile].x, source_lane), read_lane(pairs[subtile].y, source_lane)};
        float* fragment_accumulators = accumulators + subtile * kSubtileAccumulators + fragment * kMmaAccumulators;
#pragma unroll
        for (int i = 0; i < kMmaAccumulators; ++i) fragment_accumulators[i] += pair[i % 2];
      }
    }
  }

  __device__ __forceinline__ void apply_group_scale(float* accumulators) const {
    const float scale = __ldg(plan_.wgrad.group_scales + tile_.group);
#pragma unroll
    for (int i = 0; i < kSubtileCount * kSubtileAccumulators; ++i) accumulators[i] *= scale;
  }

  // The bias gradient is in the first rows of a box, or in the first fragment of a subtile.
  __device__ __forceinline__ void store_bias_gradient(const float* accumulators) const {
    static_assert(kRowWeightColumns == kMmaColumns);
    if (rows_.begin == plan_.bias_gradient_row) {
      store_f32(accumulators, plan_.wgrad.bias_gradient, kRowWeightColumns, {0, kRowWeightColumns});
    }
#pragma unroll
    for (int subtile = 0; subtile < kSubtileCount; ++subtile) {
      if (get_subtile_column(subtile) != plan_.bias_gradient_column) continue;
#pragma unroll
      for (int i = 0; i < kMmaAccumulators; i += 2) {
        const int row = rows_.begin + get_mma_coord(i).row;
        const int64_t index =
            (int64_t{tile_.result_matrix} * plan_.result_rows + row) * kRowWeightColumns + get_mma_coord(i).column;
        const float* pair = accumulators + subtile * kSubtileAccumulators + i;
        if (row < rows_.end) reinterpret_cast<float2&>(plan_.wgrad.bias_gradient[index]) = {pair[0], pair[1]};
      }
    }
  }

  // Returns the row bound of the result, which excludes a fused bias gradient's rows.
  __device__ int get_end_row() const {
    return Shape::kHighRegisterPressure ? rows_.end : min(rows_.end, plan_.result_rows);
  }

  // Rounds a subtile to T and writes it to a staging buffer. One stmatrix writes two fragments, each one chunk wide,
  // and each lane supplies the address of one row.
  __device__ __forceinline__ void write_staging(const float* subtile_accumulators, char* buffer) const {
    static_assert(kMmaColumns == kChunkLength<T>);
#pragma unroll
    for (int fragment = 0; fragment < kSubtileFragments; fragment += 2) {
      const float* fragment_accumulators = subtile_accumulators + fragment * kMmaAccumulators;
      uint32_t pairs[kMmaAccumulators];
#pragma unroll
      for (int i = 0; i < kMmaAccumulators; ++i) {
        pairs[i] = pack_pair<T>(fragment_accumulators[2 * i], fragment_accumulators[2 * i + 1]);
      }
      const int offset = tma::get_swizzled_offset(get_lane_index() % kMmaRows, fragment + get_lane_index() / kMmaRows);
      auto& chunk = reinterpret_cast<cute::uint128_t&>(buffer[offset]);
      cute::SM90_U32x4_STSM_N::copy(pairs[0], pairs[1], pairs[2], pairs[3], chunk);
    }
  }

  __device__ __forceinline__ void store_16_bit(const float* accumulators) const {
#pragma unroll
    for (int subtile = 0; subtile < kSubtileCount; ++subtile) {
      char* buffer = staging_[subtile % 2];
      if (get_lane_index() == 0) cute::tma_store_wait<1>();  // the second to last store read this buffer
      __syncwarp();
      write_staging(accumulators + subtile * kSubtileAccumulators, buffer);
      cute::tma_store_fence();
      __syncwarp();
      if (get_lane_index() == 0) {
        const auto coordinates =
            tma::Coordinates::make(tile_.result_matrix, rows_.begin, get_end_row(), get_subtile_column(subtile));
        if (coordinates.column < plan_.result_columns) tma::store(&map_, coordinates, buffer);
        cute::tma_store_arrive();  // commits even an empty group, so that the buffers keep alternating
      }
    }
    // The next box of rows starts in buffer 0, so an odd subtile count needs one more commit.
    if (kSubtileCount % 2 == 1 && get_lane_index() == 0) cute::tma_store_arrive();
  }

  // A quad fills a 32-byte sector, so f32 needs no staging. Each of `matrices` has `matrix_rows` rows.
  __device__ __forceinline__ void store_f32(const float* accumulators, float* matrices, int matrix_rows,
                                            Range rows) const {
    const int column = tile_.column + get_mma_coord(0).column;
#pragma unroll
    for (int i = 0; i < kMmaAccumulators; i += 2) {
      const int row = rows.begin + get_mma_coord(i).row;
      if (row >= rows.end) continue;
      const int64_t stacked_row = int64_t{tile_.result_matrix} * matrix_rows + row;
      float* destination = matrices + stacked_row * plan_.result_columns + column;
#pragma unroll
      for (int fragment = 0; fragment < kSubtileCount * kSubtileFragments; ++fragment) {
        const int offset = fragment * kMmaColumns;
        const float* pair = accumulators + fragment * kMmaAccumulators + i;
        if (column + offset < plan_.result_columns) reinterpret_cast<float2&>(destination[offset]) = {pair[0], pair[1]};
      }
    }
  }

  __device__ __forceinline__ void apply_gate(const float* accumulators) const {
    static_assert(kSubtileCount % 2 == 0, "the gate epilogue processes subtiles in pairs");
#pragma unroll
    for (int subtile = 0; subtile < kSubtileCount; subtile += 2) {
      __syncwarp();
      write_staging(accumulators + subtile * kSubtileAccumulators, staging_[0]);
      write_staging(accumulators + (subtile + 1) * kSubtileAccumulators, staging_[1]);
      __syncwarp();
      run_gate_epilogue<T>(plan_, staging_, rows_, get_subtile_column(subtile), tile_.has_valid_rows());
    }
  }

  const Plan& plan_;
  const CUtensorMap& map_;
  Staging& staging_;
  const OutputTile& tile_;
  Range rows_;
};

}  // namespace jaxgemm::cuda::sm90
