// One block of the small kernel: it loads its operands into shared memory, multiplies them there and stores the
// results.
#pragma once

#include "cuda/epilogue/bias.cuh"
#include "cuda/gemm/small/micro_tiles.cuh"

namespace jaxgemm::cuda::small {

// Returns `value`, and forces the compiler to keep it in a register. Otherwise it is rematerialised in every loop
// iteration, although register pressure is low here.
__device__ inline int pin_to_register(int value) {
  asm("" : "+r"(value));
  return value;
}

template <class T, class MicroTile>
class BlockGemm {
  using Real = Accumulator<T>;
  static constexpr int kAccumulatorBytes = sizeof(Real);
  static constexpr bool kUsesMma = std::is_same_v<MicroTile, MmaMicroTile<T>>;

 public:
  __device__ BlockGemm(const GemmProblem& problem, const Packing& packing)
      : problem_(problem), packing_(packing), stride_(get_batch_stride(problem)) {
    // A matrix is split along K or along M, never both.
    const int block_in_matrix = blockIdx.x % packing.blocks_per_matrix;
    split_index_ = packing.split_count > 1 ? block_in_matrix : 0;
    first_row_ = (block_in_matrix - split_index_) * packing.rows;
    first_batch_ = blockIdx.x / packing.blocks_per_matrix * packing.batch_count;
    batch_count_ = pin_to_register(min(packing.batch_count, problem.batch.parallel.count - first_batch_));
    row_count_ = min(packing.rows, problem.shape.m - first_row_);

    const int64_t matrix_index = int64_t{split_index_} * problem.batch.parallel.count + first_batch_;
    result_offset_ = (matrix_index * problem.shape.m + first_row_) * problem.shape.n;
    misalignment_ = result_offset_ & (kMaxChunkLength - 1);
  }

  __device__ __forceinline__ void compute_block() const {
    if (kUsesMma && threadIdx.x == 0) dereference<uint4>(get_shared_address(kZerosStart)) = {};
    const int k_begin = split_index_ * packing_.k_per_split;
    const int k_end = k_begin + min(packing_.k_per_split, problem_.shape.k - k_begin);
#pragma unroll 1
    for (int first_k = k_begin; first_k < k_end; first_k += packing_.block_k) {
      accumulate_k_tile({first_k, min(first_k + packing_.block_k, k_end)}, first_k == k_begin);
    }

    const bool is_partial = packing_.split_count > 1;
    void* results = is_partial ? problem_.workspace.data : problem_.result.data;
    const DType dtype = is_partial ? kTypeOf<Real> : problem_.result.dtype;
    dispatch_result_type<T>(dtype, [&](auto element) { store_results(static_cast<decltype(element)*>(results)); });
  }

 private:
  // One K tile of an operand, for all of the block's batch elements.
  struct OperandTile {
    char* start;
    int row_count;  // stored rows, over all batch elements

    __device__ __forceinline__ void realign_rows(const OperandLayout& layout) {
      if (!layout.is_realigned()) return;
      copy_realigned_rows<T>(start, row_count, layout);
      start = get_shared_address(layout.multiplied.start);
    }

    template <bool kKMajor>
    __device__ Matrix<T, kKMajor> get_matrix(const OperandLayout& layout, int batch_index, int mn_extent) const {
      return {start + batch_index * layout.multiplied.batch_pitch, layout.multiplied.row_pitch, mn_extent};
    }
  };

  struct Task {
    int slice;
    int batch_index;
    TileCoord first_micro_tile;
  };

  __device__ __forceinline__ OperandTile start_load(const Operand& operand, const OperandLayout& layout, int stride,
                                                    Range mn_range, Range k) const {
    const Range stored_rows = operand.k_major ? mn_range : k;
    const int64_t first_byte = first_batch_ * layout.batch_stride_bytes + int64_t{stored_rows.begin} * layout.row_bytes;
    const int row_count = (stride != 0 ? batch_count_ : 1) * stored_rows.size();
    return {start_copy<T>(operand.data, first_byte, row_count, layout), row_count};
  }

  __device__ bool should_add_bias() const { return problem_.bias.data && split_index_ == 0; }
  __device__ Real* get_bias() const { return &dereference<Real>(get_shared_address(packing_.bias_start)); }

  __device__ __forceinline__ void load_bias() const {
    const int bias_count = ((batch_count_ - 1) * stride_.bias + 1) * problem_.shape.n;
    const int64_t first_bias_index = int64_t{first_batch_ * stride_.bias} * problem_.shape.n;
#pragma unroll 1
    for (int i = threadIdx.x; i < bias_count; i += kThreads)
      get_bias()[i] = load_bias_element<T>(problem_.bias, first_bias_index + i);
  }

  __device__ __forceinline__ void accumulate_k_tile(Range k, bool is_first_k_tile) const {
    OperandTile a = start_load(problem_.a, packing_.a, stride_.a, {first_row_, first_row_ + row_count_}, k);
    OperandTile b = start_load(problem_.b, packing_.b, stride_.b, {0, problem_.shape.n}, k);
    if (is_first_k_tile && should_add_bias()) load_bias();
    cute::cp_async_wait<0>();
    __syncthreads();

    if constexpr (kUsesMma) {
      a.realign_rows(packing_.a);
      b.realign_rows(packing_.b);
      __syncthreads();
    }

    const int block_k = pin_to_register(k.size());
    constexpr int kWorkerThreads = MicroTile::kShape.worker_threads;
#pragma unroll 1
    for (int index = threadIdx.x / kWorkerThreads; index < packing_.task_count; index += kThreads / kWorkerThreads) {
      const Task task = get_task(index);
      if (task.batch_index >= batch_count_) continue;
      dispatch_layouts(problem_, [&](auto a_k_major, auto b_k_major) {
        const auto a_matrix = a.template get_matrix<a_k_major.value>(packing_.a, task.batch_index, row_count_);
        const auto b_matrix = b.template get_matrix<b_k_major.value>(packing_.b, task.batch_index, problem_.shape.n);
        // K spans several tiles only if neither A nor B is K-major.
        const bool has_previous_accumulators = !a_k_major.value && !b_k_major.value && !is_first_k_tile;
        compute_task(a_matrix, b_matrix, task, block_k, has_previous_accumulators);
      });
    }
    __syncthreads();
  }

  // Task indices are those of a block with the full batch_count.
  __device__ Task get_task(int index) const {
    const int task_row = packing_.micro_tiles_n.divide(index);
    const int task_matrix = packing_.column_tasks.divide(task_row);
    Task task;
    task.slice = pin_to_register(packing_.matrices_per_slice.divide(task_matrix));
    task.batch_index = task_matrix - task.slice * packing_.matrices_per_slice.value;
    task.first_micro_tile.row = task_row - task_matrix * packing_.column_tasks.value;
    task.first_micro_tile.column = index - task_row * packing_.micro_tiles_n.value;
    return task;
  }

  template <class A, class B>
  __device__ __forceinline__ void compute_task(const A& a, const B& b, const Task& task, int block_k,
                                               bool has_previous_accumulators) const {
    const int first_k = task.slice * packing_.slice_k;
    const Range k = {first_k, min(first_k + packing_.slice_k, block_k)};
    const int pitch = pin_to_register(packing_.accumulators.row_pitch);
    const int slice_offset =
        packing_.accumulators.start + misalignment_ * kAccumulatorBytes + task.slice * packing_.slice_bytes;
    const int accumulator_offset = slice_offset + task.batch_index * packing_.accumulators.batch_pitch;

    TileCoord micro_tile = task.first_micro_tile;
    auto get_column = [&](int j) { return MicroTile::get_column(micro_tile.column, j, b.mn_extent); };
    Real thread_bias[MicroTile::kColumns] = {};
    if (should_add_bias() && task.slice == 0) {
#pragma unroll
      for (int j = 0; j < MicroTile::kColumns; ++j) {
        thread_bias[j] = get_bias()[task.batch_index * stride_.bias * b.mn_extent + get_column(j)];
      }
    }

    // An out-of-bounds column maps to the thread's dummy word, which avoids a bounds check for each accumulator.
    char* column_bases[MicroTile::kColumns];
    int column_pitches[MicroTile::kColumns];
#pragma unroll
    for (int j = 0; j < MicroTile::kColumns; ++j) {
      const bool is_in_bounds = MicroTile::is_in_bounds(get_column(j), b.mn_extent);
      column_bases[j] = get_shared_address(is_in_bounds ? accumulator_offset + get_column(j) * kAccumulatorBytes
                                                        : kDummyStart + threadIdx.x * kAccumulatorBytes);
      column_pitches[j] = is_in_bounds ? pitch : 0;
    }

    // Calls visit(i, j, shared_sum) for each of the thread's results in the micro-tile.
    auto for_each_result = [&](auto visit) {
#pragma unroll
      for (int i = 0; i < MicroTile::kRows; ++i) {
        const int row = MicroTile::get_row(micro_tile.row, i, a.mn_extent);
        if (!MicroTile::is_in_bounds(row, a.mn_extent)) break;
#pragma unroll
        for (int j = 0; j < MicroTile::kColumns; ++j) {
          visit(i, j, dereference<Real>(column_bases[j] + row * column_pitches[j]));
        }
      }
    };

    const int micro_tiles_m = ceil_div(unsigned(a.mn_extent), MicroTile::kShape.extent);
#pragma unroll 1
    for (; micro_tile.row < micro_tiles_m; micro_tile.row += packing_.column_tasks.value) {
      Real accumulators[MicroTile::kRows][MicroTile::kColumns];
#pragma unroll
      for (int i = 0; i < MicroTile::kRows; ++i) {
#pragma unroll
        for (int j = 0; j < MicroTile::kColumns; ++j) accumulators[i][j] = thread_bias[j];
      }
      if (has_previous_accumulators)
        for_each_result([&](int i, int j, Real shared_sum) { accumulators[i][j] = shared_sum; });
      MicroTile::accumulate(a, b, micro_tile, k, accumulators);
      for_each_result([&](int i, int j, Real& shared_sum) { shared_sum = accumulators[i][j]; });
    }
  }

  // Reduces the K slices in order. The first and last chunks are shared with other blocks, and are stored partially.
  template <class Output>
  __device__ __forceinline__ void store_results(Output* results) const {
    constexpr int kLength = kChunkLength<Output>;
    const int end = misalignment_ + batch_count_ * row_count_ * problem_.shape.n;
    Output* destination = results + (result_offset_ - misalignment_) + threadIdx.x * kLength;
#pragma unroll 1
    for (int first_index = threadIdx.x * kLength; first_index < end; first_index += kThreads * kLength) {
      char* address = get_padded_address(packing_.accumulators, first_index * kAccumulatorBytes);
      AccumulatorChunk<Output> slice_sum = dereference<AccumulatorChunk<Output>>(address);
#pragma unroll 1
      for (int slice = 1; slice < packing_.slice_count; ++slice) {
        address += packing_.slice_bytes;
        const AccumulatorChunk<Output> values = dereference<AccumulatorChunk<Output>>(address);
#pragma unroll
        for (int i = 0; i < kLength; ++i) slice_sum[i] += values[i];
      }

      const Chunk<Output> chunk = Chunk<Output>::downcast(slice_sum);
      const bool is_full_chunk = first_index >= misalignment_ && first_index <= end - kLength;
      if (is_full_chunk) __stwb(reinterpret_cast<uint4*>(destination), reinterpret_cast<const uint4&>(chunk));
      else chunk.store(destination, end - first_index, misalignment_ - first_index);
      destination += kThreads * kLength;
    }
  }

  const GemmProblem& problem_;
  const Packing& packing_;
  BatchOffsets stride_;
  int first_batch_;
  int first_row_;
  int split_index_;
  int batch_count_;
  int row_count_;
  int64_t result_offset_;  // in the result, or in the workspace, which holds one result for each split
  // result_offset_ modulo kMaxChunkLength. The accumulators in shared memory start at the same element offset.
  int misalignment_;
};

}  // namespace jaxgemm::cuda::small
