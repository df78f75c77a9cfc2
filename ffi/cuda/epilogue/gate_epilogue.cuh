// The MoE layer's fused gate epilogue, forward and backward, which the sm80, sm90 and quantized kernels share.
#pragma once

#include "cuda/epilogue/gate.cuh"
#include "cuda/scheduler/work_tile.cuh"

namespace jaxgemm::cuda {

// The gate epilogue processes two subtiles at a time. They hold the gate and up values of one subtile of activations,
// or with GateLayout::none, the inputs of two subtiles of activations.
constexpr int kGateColumns = 2 * kSubtileColumns;

// Processes kRows x kGateColumns accumulators that are staged in shared memory, with kThreads threads. Each thread has
// a fixed chunk of a subtile's columns. read_chunk(row, column) returns a chunk of results, with the bias added and
// rounded to T. kPlainSwiglu requires has_plain_swiglu(problem).
template <class T, int kRows, int kThreads, class ReadChunk, bool kPlainSwiglu = false>
class GateEpilogue {
  using Real = Accumulator<T>;
  static constexpr int kLength = kChunkLength<T>;
  static constexpr int kSubtileCount = kGateColumns / kSubtileColumns;
  static constexpr int kThreadsInRow = kSubtileColumns / kLength;
  static constexpr int kRowsPerIteration = kThreads / kThreadsInRow;
  static_assert(kThreads % kWarpSize == 0 && kThreadsInRow <= kWarpSize,
                "a subtile row is reduced by shuffles within one warp");
  static_assert(kRows % kRowsPerIteration == 0, "every lane of a warp must reach the same shuffles");

 public:
  // `rows` and `first_column` are the position of the staged accumulators in the GEMM's result.
  __device__ GateEpilogue(const GemmProblem& problem, Range rows, int first_column, int thread_index,
                          ReadChunk read_chunk)
      : problem_(problem),
        rows_(rows),
        first_column_(first_column),
        thread_index_(thread_index),
        read_chunk_(read_chunk) {}

  __device__ void run(bool has_valid_rows) const {
    if (problem_.epilogue.kind != EpilogueKind::gate) return run_backward();
    const int result_subtile_count = get_result_width(get_layout(), kSubtileCount);
#pragma unroll 1
    for (int subtile = 0; subtile < result_subtile_count; ++subtile) {
      run_forward(has_valid_rows, subtile * kSubtileColumns + get_column_in_subtile());
    }
  }

 private:
  // A row's assignment index and routing weight.
  struct RowAssignment {
    int index;
    Real weight;
  };

  // Returns the layout of the pre-activation.
  __device__ GateLayout get_layout() const {
    return kPlainSwiglu ? GateLayout::halves : get_pre_activation_layout(problem_.epilogue.gate.layout);
  }
  __device__ int get_first_row() const { return thread_index_ / kThreadsInRow; }
  __device__ int get_row_count() const { return min(kRows, rows_.size()); }
  __device__ int get_column_in_subtile() const { return thread_index_ % kThreadsInRow * kLength; }
  __device__ int get_assignment(int row) const {
    return __ldg(problem_.epilogue.assignment_of_row + rows_.begin + row);
  }

  // `tile_column` is the activation's column, relative to the staged tile.
  __device__ void run_forward(bool has_valid_rows, int tile_column) const {
    const GateForward& arrays = problem_.epilogue.forward;
    const int width = get_result_width(get_layout(), problem_.shape.n);
    const int column = get_result_width(get_layout(), first_column_) + tile_column;
    const int valid_count = clamp_valid_count(width - column);
    if (valid_count <= 0) return;

    // The staged columns have the layout of a pre-activation row of kGateColumns elements.
    const int first_chunk = get_gate_column(get_layout(), tile_column);
    const bool is_interleaved = get_layout() == GateLayout::interleaved;
    const int second_chunk =
        is_interleaved ? first_chunk + kLength : get_up_column(get_layout(), kSubtileColumns, tile_column);
#pragma unroll 1
    for (int row = get_first_row(); row < get_row_count(); row += kRowsPerIteration) {
      const int assignment = arrays.pre_activation ? get_assignment(row) : 0;
      const GateUp<T> input = {read_chunk_(row, first_chunk), read_chunk_(row, second_chunk)};
      if (has_valid_rows) {
        const AccumulatorChunk<T> activation =
            GateEvaluator<T, kPlainSwiglu>(problem_.epilogue.gate, input).compute_value();
        T* destination = static_cast<T*>(arrays.activation) + int64_t{rows_.begin + row} * width + column;
        store_chunk<kPlainSwiglu>(Chunk<T>::downcast(activation), destination, valid_count);
      }
      if (arrays.pre_activation) {
        GateUpAddress<T, kPlainSwiglu>(arrays.pre_activation, get_layout(), width, assignment, column).store(input);
      }
    }
  }

  __device__ void run_backward() const {
    static_assert(kRows <= kWarpSize, "each lane loads and broadcasts one row's assignment");
    RowAssignment lane_assignment{};
    if (get_lane_index() < get_row_count()) {
      lane_assignment.index = get_assignment(get_lane_index());
      lane_assignment.weight =
          __ldg(static_cast<const Real*>(problem_.epilogue.backward.weights) + lane_assignment.index);
    }

    // A load's latency equals the compute time of several chunks. The general gate's code is too long to unroll.
    constexpr int kChunksInFlight = kPlainSwiglu ? 4 : 1;
    static_assert(kRows / kRowsPerIteration * kSubtileCount % kChunksInFlight == 0);
    GateUp<T> pending_inputs[kChunksInFlight];
#pragma unroll
    for (int i = 0; i < kChunksInFlight; ++i) pending_inputs[i] = load_pre_activation(lane_assignment, i);

    // The trip count is warp-uniform, as the shuffles require.
    const int chunk_count = ceil_div(get_row_count(), kRowsPerIteration) * kSubtileCount;
#pragma unroll 1
    for (int first_chunk = 0; first_chunk < chunk_count; first_chunk += kChunksInFlight) {
#pragma unroll
      for (int i = 0; i < kChunksInFlight; ++i) {
        const GateUp<T> input = pending_inputs[i];
        pending_inputs[i] = load_pre_activation(lane_assignment, first_chunk + i + kChunksInFlight);
        compute_backward_chunk(input, lane_assignment, first_chunk + i);
      }
    }
  }

  // In the backward pass, a thread's chunks are indexed by row and then by subtile.
  __device__ TileCoord get_staged_coord(unsigned chunk) const {
    return {get_first_row() + int(chunk / kSubtileCount * kRowsPerIteration),
            int(chunk % kSubtileCount * kSubtileColumns) + get_column_in_subtile()};
  }

  __device__ __forceinline__ void compute_backward_chunk(const GateUp<T>& input, RowAssignment lane_assignment,
                                                         int chunk) const {
    const GateBackward& arrays = problem_.epilogue.backward;
    const auto [row, staged_column] = get_staged_coord(chunk);
    const int assignment = read_lane(lane_assignment.index, row);
    const Real weight = read_lane(lane_assignment.weight, row);
    const int column = first_column_ + staged_column;
    const int valid_count = count_valid_elements(row, column);
    Real d_weight = valid_count ? store_gradients(input, weight, row, staged_column, valid_count) : 0;
    d_weight = reduce_lanes<kThreadsInRow>(d_weight);
    if (valid_count && get_column_in_subtile() == 0) {
      const int64_t index = int64_t{assignment} * arrays.subtile_count + unsigned(column) / kSubtileColumns;
      static_cast<Real*>(arrays.weight_gradient)[index] = d_weight;
    }
  }

  // Returns the number of in-bounds elements of the backward pass's chunk at (row, column).
  __device__ int count_valid_elements(int row, int column) const {
    if constexpr (kPlainSwiglu) return row < get_row_count() && column < problem_.shape.n ? kLength : 0;
    else return row < get_row_count() ? max(clamp_valid_count(problem_.shape.n - column), 0) : 0;
  }

  __device__ __forceinline__ GateUp<T> load_pre_activation(RowAssignment lane_assignment, int chunk) const {
    const auto [row, staged_column] = get_staged_coord(chunk);
    const int assignment = read_lane(lane_assignment.index, row % kWarpSize);
    const int column = first_column_ + staged_column;
    if (!count_valid_elements(row, column)) return {};
    return GateUpAddress<const T, kPlainSwiglu>(problem_.epilogue.backward.pre_activation, get_layout(),
                                                problem_.shape.n, assignment, column)
        .load();
  }

  __device__ GateUpAddress<T, kPlainSwiglu> get_gradient_address(int64_t row, int column) const {
    const GateBackward& arrays = problem_.epilogue.backward;
    const bool is_separate = problem_.epilogue.gate.layout == GateLayout::separate;
    void* gates = arrays.pre_activation_gradient;
    void* ups = is_separate ? arrays.up_gradient : gates;
    return {gates, ups, is_separate ? GateLayout::separate : get_layout(), problem_.shape.n, row, column};
  }

  // Stores one chunk of the pre-activation's gradient and of w h. Returns that chunk's partial sum of dw.
  __device__ Real store_gradients(const GateUp<T>& input, Real weight, int row, int staged_column,
                                  int valid_count) const {
    AccumulatorChunk<T> weights;
#pragma unroll
    for (Real& element : weights.values) element = weight;
    const auto gradients = compute_gate_gradients<T, kPlainSwiglu>(problem_.epilogue.gate, input,
                                                                   read_chunk_(row, staged_column), weights);
    Real d_weight = 0;
#pragma unroll
    for (int i = 0; i < kLength; ++i) {
      if (kPlainSwiglu || i < valid_count) d_weight += gradients.weight_terms[i];
    }

    const GateBackward& arrays = problem_.epilogue.backward;
    const int width = problem_.shape.n;
    const int64_t result_row = rows_.begin + row;
    const int column = first_column_ + staged_column;
    get_gradient_address(result_row, column).store(gradients.pre_activation);
    T* scaled_activation = static_cast<T*>(arrays.scaled_activation) + result_row * width + column;
    store_chunk<kPlainSwiglu>(gradients.scaled_activation, scaled_activation, valid_count);
    return d_weight;
  }

  const GemmProblem& problem_;
  Range rows_;
  int first_column_;
  int thread_index_;
  ReadChunk read_chunk_;
};

}  // namespace jaxgemm::cuda
