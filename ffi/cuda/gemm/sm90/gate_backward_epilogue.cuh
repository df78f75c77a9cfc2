// The backward epilogue of plain SwiGLU, in the accumulators' layout, with its three results stored by TMA.
//
// The pre-activation is in assignment order, and TMA cannot gather rows. So cp.async loads it into shared memory,
// starting before the tile's mainloop, and its gradient overwrites it there.
#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm80.hpp>

#include "cuda/epilogue/gate.cuh"
#include "cuda/gemm/mma_sync.cuh"
#include "cuda/gemm/sm90/storage.cuh"

namespace jaxgemm::cuda::sm90 {

// Processes one warp's 16 rows in each box of rows, across two subtiles. n must be a multiple of kSubtileColumns.
template <class T, class Shape>
class GateBackwardEpilogue {
  static constexpr int kSubtileCount = Shape::kColumnBoxes;
  static constexpr int kBoxCount = Shape::kBoxesPerWarpgroup;
  // A fragment here is the 16 x 16 values of one ldmatrix: two mma accumulator fragments.
  static constexpr int kFragmentsInSubtile = kSubtileColumns / (2 * kMmaColumns);
  static constexpr int kBoxAccumulators = kSubtileCount * kFragmentsInSubtile * kChunkLength<T>;
  static_assert(kSubtileCount == 2 && kBoxCount * kWarpRows == kWarpSize, "a lane has one row, and one chunk of a row");

 public:
  // Starts loading the first box. `buffers` has one Staging for the gate values and one for the up values. `rows`
  // starts at the warp's first row.
  __device__ GateBackwardEpilogue(const Plan& plan, const TensorMaps& maps, Staging* buffers, Range rows,
                                  int first_column)
      : plan_(plan), maps_(maps), buffers_(buffers), rows_(rows), first_column_(first_column) {
    const int row = rows.begin + get_lane_index() / kWarpRows * kBoxExtent + get_lane_index() % kWarpRows;
    if (row < rows.end) {
      lane_assignment_ = __ldg(plan.epilogue.assignment_of_row + row);
      lane_weight_ = __ldg(static_cast<const float*>(plan.epilogue.backward.weights) + lane_assignment_);
    }
    if (has_box(0)) start_load(0);
  }

  __device__ __forceinline__ void run(float (&accumulators)[kBoxCount * kBoxAccumulators]) const {
#pragma unroll 1
    for (int box = 0; box < kBoxCount && has_box(box); ++box) {
      if (box > 0) start_load(box);
      cute::cp_async_wait<0>();
      __syncwarp();

      Chunk<T> scaled_activations[kSubtileCount][kFragmentsInSubtile];
#pragma unroll
      for (int subtile = 0; subtile < kSubtileCount; ++subtile) {
        compute_subtile(box, subtile, accumulators + subtile * kBoxAccumulators / kSubtileCount,
                        scaled_activations[subtile]);
      }
      const int up_offset = plan_.epilogue.gate.layout == GateLayout::separate ? 0 : plan_.shape.n;
      store_buffer(maps_.gate_gradient, buffers_[0], box, 0);
      store_buffer(maps_.up_gradient, buffers_[1], box, up_offset);

      wait_for_stores</*kPendingCount=*/1>();
#pragma unroll
      for (int i = 0; i < kSubtileCount * kFragmentsInSubtile; ++i) {
        const int subtile = i / kFragmentsInSubtile;
        write_fragment(buffers_[0][subtile], i % kFragmentsInSubtile,
                       scaled_activations[subtile][i % kFragmentsInSubtile]);
      }
      store_buffer(maps_.result, buffers_[0], box, 0);

      // The loop is not unrolled, so the next box's accumulators are shifted to index 0.
#pragma unroll
      for (int i = 0; i < kBoxAccumulators; ++i) accumulators[i] = accumulators[kBoxAccumulators + i];
    }
  }

 private:
  static constexpr int kNoAssignment = -1;

  __device__ bool has_box(int box) const { return box * kBoxExtent < rows_.size(); }
  __device__ int get_subtile_column(int subtile) const { return first_column_ + subtile * kSubtileColumns; }

  template <int kPendingCount>
  __device__ static void wait_for_stores() {
    if (get_lane_index() == 0) cute::tma_store_wait<kPendingCount>();
    __syncwarp();
  }

  // Zero-fills elements outside the group or the matrix.
  __device__ __forceinline__ void start_load(int box) const {
    const int half = get_lane_index() / (kSubtileCount * tma::kChunksInRow);
    const int subtile = get_lane_index() / tma::kChunksInRow % kSubtileCount;
    const int chunk = get_lane_index() % tma::kChunksInRow;
    const int column = get_subtile_column(subtile) + chunk * kChunkLength<T>;
    const T* first_row = static_cast<const T*>(plan_.epilogue.backward.pre_activation) + half * plan_.shape.n + column;

    wait_for_stores</*kPendingCount=*/0>();
#pragma unroll 4
    for (int row = 0; row < kWarpRows; ++row) {
      const int assignment = read_lane(lane_assignment_, box * kWarpRows + row);
      const auto* source = reinterpret_cast<const uint4*>(first_row + int64_t{max(assignment, 0)} * 2 * plan_.shape.n);
      auto& destination = reinterpret_cast<uint4&>(buffers_[half][subtile][tma::get_swizzled_offset(row, chunk)]);
      cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<uint4>::copy(*source, destination,
                                                         assignment != kNoAssignment && column < plan_.shape.n);
    }
    cute::cp_async_fence();
  }

  // Returns the row that this lane addresses for ldmatrix and stmatrix.
  __device__ static cute::uint128_t& get_fragment_row(char* subtile, int fragment) {
    return reinterpret_cast<cute::uint128_t&>(
        subtile[tma::get_swizzled_offset(get_lane_index() % kMmaRows, 2 * fragment + get_lane_index() / kMmaRows)]);
  }

  __device__ static Chunk<T> read_fragment(char* subtile, int fragment) {
    Chunk<T> values;
    auto& words = values.words;
    cute::SM75_U32x4_LDSM_N::copy(get_fragment_row(subtile, fragment), words[0], words[1], words[2], words[3]);
    return values;
  }

  __device__ static void write_fragment(char* subtile, int fragment, const Chunk<T>& values) {
    const auto& words = values.words;
    cute::SM90_U32x4_STSM_N::copy(words[0], words[1], words[2], words[3], get_fragment_row(subtile, fragment));
  }

  // Element i of a fragment is in the lane's row i / 2 % 2.
  __device__ __forceinline__ void compute_subtile(int box, int subtile, const float* accumulators,
                                                  Chunk<T> (&scaled_activations)[kFragmentsInSubtile]) const {
    auto get_source_lane = [&](int lane_row) { return box * kWarpRows + get_mma_coord(2 * lane_row).row; };
    const float row_weights[] = {read_lane(lane_weight_, get_source_lane(0)),
                                 read_lane(lane_weight_, get_source_lane(1))};
    float d_weights[2] = {};
#pragma unroll
    for (int fragment = 0; fragment < kFragmentsInSubtile; ++fragment) {
      AccumulatorChunk<T> cotangent;
      AccumulatorChunk<T> weights;
#pragma unroll
      for (int i = 0; i < kChunkLength<T>; ++i) {
        cotangent[i] = accumulators[fragment * kChunkLength<T> + i];
        weights[i] = row_weights[i / 2 % 2];
      }
      const GateUp<T> input = {read_fragment(buffers_[0][subtile], fragment),
                               read_fragment(buffers_[1][subtile], fragment)};
      const auto gradients = compute_gate_gradients<T, /*kPlainSwiglu=*/true>(plan_.epilogue.gate, input,
                                                                              Chunk<T>::downcast(cotangent), weights);
      write_fragment(buffers_[0][subtile], fragment, gradients.pre_activation.first);
      write_fragment(buffers_[1][subtile], fragment, gradients.pre_activation.second);
      scaled_activations[fragment] = gradients.scaled_activation;
#pragma unroll
      for (int i = 0; i < kChunkLength<T>; ++i) d_weights[i / 2 % 2] += gradients.weight_terms[i];
    }

    const GateBackward& arrays = plan_.epilogue.backward;
#pragma unroll
    for (int lane_row = 0; lane_row < 2; ++lane_row) {
      const float d_weight = reduce_lanes<4>(d_weights[lane_row]);
      const int assignment = read_lane(lane_assignment_, get_source_lane(lane_row));
      if (get_lane_in_quad() == 0 && assignment != kNoAssignment && get_subtile_column(subtile) < plan_.shape.n) {
        static_cast<float*>(arrays.weight_gradient)[int64_t{assignment} * arrays.subtile_count +
                                                    get_subtile_column(subtile) / kSubtileColumns] = d_weight;
      }
    }
  }

  __device__ void store_buffer(const CUtensorMap& map, const Staging& buffer, int box, int column_offset) const {
    cute::tma_store_fence();
    __syncwarp();
    if (get_lane_index() != 0) return;
#pragma unroll
    for (int subtile = 0; subtile < kSubtileCount; ++subtile) {
      const auto coordinates = tma::Coordinates::make(0, rows_.begin + box * kBoxExtent, rows_.end,
                                                      column_offset + get_subtile_column(subtile));
      if (get_subtile_column(subtile) < plan_.shape.n) tma::store(&map, coordinates, buffer[subtile]);
    }
    cute::tma_store_arrive();
  }

  const Plan& plan_;
  const TensorMaps& maps_;
  Staging* buffers_;
  Range rows_;
  int first_column_;
  // The assignment and routing weight of row get_lane_index() % 16, in box get_lane_index() / 16.
  int lane_assignment_ = kNoAssignment;
  float lane_weight_ = 0;
};

}  // namespace jaxgemm::cuda::sm90
