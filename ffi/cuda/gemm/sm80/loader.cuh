// Loads the operands' panels from global memory.
#pragma once

#include <cute/arch/copy_sm80.hpp>

#include "cuda/gemm/sm80/dequantize.cuh"
#include "cuda/gemm/sm80/panel.cuh"
#include "cuda/gemm/sm80/pending_chunk.cuh"
#include "cuda/gemm/sm80/upcast.cuh"
#include "cuda/scheduler/work_tile.cuh"

namespace jaxgemm::cuda::sm80 {

// Returns address + row_count * row_bytes. Without the asm, the compiler keeps each offset in two registers throughout
// the mainloop.
__device__ __forceinline__ const char* advance_rows(const char* address, unsigned row_count, uint64_t row_bytes) {
  uint64_t result;
  asm("mad.wide.u32 %0, %1, %2, %3;" : "=l"(result) : "r"(row_count), "r"(uint32_t(row_bytes)), "l"(address));
  result += uint64_t{row_count * uint32_t(row_bytes >> 32)} << 32;
  return reinterpret_cast<const char*>(result);
}

// Loads one operand. With kAsync, rows must be aligned, and are copied by cp.async. Otherwise they may have any
// alignment, and are buffered in registers from start_load() to finish_load(), while an earlier stage is multiplied.
// Rows and columns here refer to the stored layout. A thread's chunks are all in one column.
template <class T, int kWidth, bool kKMajor, bool kAsync, class PanelType = Panel<T, kWidth>>
class PanelLoader {
  static constexpr int kRows = kKMajor ? kWidth : PanelType::kBlockK;
  static constexpr int kChunksInRow = (kKMajor ? PanelType::kBlockK : kWidth) / kChunkLength<T>;
  static constexpr int kRowsPerIteration = kThreads / kChunksInRow;
  static constexpr int kChunkCount = kRows / kRowsPerIteration;  // per thread
  static_assert(kThreads % kChunksInRow == 0 && kRows % kRowsPerIteration == 0,
                "the chunks must divide evenly among the threads");

 public:
  // get_range(i) returns the stored index of the panel's i-th row of A, or column of B, and its bound. Odd subtiles of
  // the panel are read at an offset of `up_byte_offset`.
  template <class GetRange>
  __device__ PanelLoader(const Operand& operand, intptr_t up_byte_offset, GetRange get_range)
      : operand_(operand), up_byte_offset_(up_byte_offset), stored_size_(operand) {
    if constexpr (kKMajor) {
      compute_source_rows(get_range);
    } else {
      columns_ = get_range(get_loaded_column());
      compute_k_tile_source_rows({});  // initialize() is not called for an empty reduction
    }
    // The gate and up halves each have their own column bounds.
    const int boundary_bits = operand.columns | columns_.begin | columns_.end;
    const bool are_aligned = is_aligned(operand.data) && up_byte_offset % kChunkBytes == 0;
    has_aligned_chunks_ = are_aligned && (boundary_bits & (stored_size_.get_chunk_length() - 1)) == 0;
  }

  // Starts a segment: the range `k` of matrix `matrix`.
  __device__ __forceinline__ void initialize(int matrix, Range k) {
    const int64_t matrix_start = int64_t{matrix} * operand_.rows * operand_.columns;
    const int column = kKMajor ? get_loaded_column() : columns_.begin;
    column_base_ = static_cast<const char*>(operand_.data) + stored_size_.count_bytes(matrix_start + column);
    if constexpr (!kKMajor) {
      if (is_odd_subtile(get_thread_column())) column_base_ += up_byte_offset_;
      compute_k_tile_source_rows(k);
    }
  }

  // Starts loading the first K tile of `k`, which must follow the previous K tile or initialize(). Zero-fills
  // out-of-bounds elements.
  __device__ __forceinline__ void start_load(PanelType& panel, Range k) {
    const int remaining_columns = kKMajor ? k.size() - get_loaded_column() : columns_.size();
    const int valid_count = get_loaded_column() == get_thread_column() ? remaining_columns : 0;
    const char* column_address = column_base_ + (kKMajor ? stored_size_.count_bytes(int64_t{k.begin}) : 0);
    auto get_source = [&](int i) {
      const char* subtile_address =
          kKMajor && is_odd_subtile(i * kRowsPerIteration) ? column_address + up_byte_offset_ : column_address;
      const uint64_t row_bytes = stored_size_.count_bytes(uint64_t{unsigned(operand_.columns)});
      return advance_rows(subtile_address, source_rows_[i], row_bytes);
    };
    auto is_in_bounds = [&](int i) { return source_rows_[i] >= 0 && valid_count > 0; };

    if constexpr (kAsync) {
#pragma unroll
      for (int i = 0; i < kChunkCount; ++i) {
        Copy::copy(*reinterpret_cast<const uint4*>(get_source(i)), get_chunk(panel, i, get_thread_column()),
                   is_in_bounds(i));
      }
    } else if (has_aligned_chunks_) {
#pragma unroll
      for (int i = 0; i < kChunkCount; ++i) pending_[i].load_aligned(get_source(i), is_in_bounds(i));
    } else {
      const int valid_bytes = stored_size_.count_bytes(clamp_valid_count(max(valid_count, 0)));
#pragma unroll
      for (int i = 0; i < kChunkCount; ++i)
        pending_[i].load_unaligned(get_source(i), is_in_bounds(i) ? valid_bytes : 0);
    }
    // The source rows are computed one K tile ahead, so that no chunk's load stalls on a gather index.
    if constexpr (!kKMajor) compute_k_tile_source_rows({k.begin + PanelType::kBlockK, k.end});
  }

  // Completes the thread's chunks of the panel. With kAsync, its copies must have completed.
  __device__ __forceinline__ void finish_load(PanelType& panel) const {
    if constexpr (!kAsync) {
      if (has_aligned_chunks_ || stored_size_.count_bytes(1) > 2) {
#pragma unroll
        for (int i = 0; i < kChunkCount; ++i) get_chunk(panel, i, get_thread_column()) = pending_[i].get_words();
      } else {
#pragma unroll
        for (int i = 0; i < kChunkCount; ++i)
          get_chunk(panel, i, get_thread_column()) = pending_[i].get_realigned_words();
      }
    }
    auto get_panel_chunk = [&](unsigned i, unsigned column) -> uint4& { return get_chunk(panel, i, column); };
    upcast_in_place<T, kChunkCount>(operand_, get_thread_column(), get_panel_chunk);
  }

 private:
  using Copy = cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<uint4>;

  __device__ static int get_thread_row() { return threadIdx.x / kChunksInRow; }
  __device__ static int get_thread_column() { return threadIdx.x % kChunksInRow * kChunkLength<T>; }

  // Returns the first column of the stored chunk that contains the thread's column. Only the thread at that column
  // loads it.
  __device__ int get_loaded_column() const { return get_thread_column() & -stored_size_.get_chunk_length(); }

  __device__ static OperandCoord make_coord(unsigned row, unsigned column) {
    return kKMajor ? OperandCoord{row, column} : OperandCoord{column, row};
  }

  // Returns the chunk at `column` in the row of the thread's i-th chunk.
  __device__ static uint4& get_chunk(PanelType& panel, unsigned i, unsigned column) {
    return panel.template get_element<kKMajor, uint4>(make_coord(get_thread_row(), column),
                                                      make_coord(i * kRowsPerIteration, 0));
  }

  template <class GetRange>
  __device__ __forceinline__ void compute_source_rows(GetRange get_range) {
#pragma unroll
    for (int i = 0; i < kChunkCount; ++i) {
      const Range rows = get_range(get_thread_row() + i * kRowsPerIteration);
      source_rows_[i] = rows.begin < rows.end ? rows.begin : -1;
      if (operand_.gather && rows.begin < rows.end) source_rows_[i] = __ldg(operand_.gather + rows.begin);
    }
  }

  __device__ __forceinline__ void compute_k_tile_source_rows(Range k) {
    compute_source_rows([&](int i) { return Range{k.begin + i, k.end}; });
  }

  const Operand& operand_;
  intptr_t up_byte_offset_;
  StoredSize<T> stored_size_;
  bool has_aligned_chunks_;  // every chunk is aligned, and either fully in bounds or fully out of bounds
  // If uninitialised, these would occupy registers for the whole kernel.
  const char* column_base_{};
  int source_rows_[kChunkCount]{};  // the stored row of each chunk; negative if out of bounds
  Range columns_{};                 // MN-major only: the range from the loaded column to the column bound
  PendingChunk pending_[kChunkCount];
};

// One K tile of both operands.
template <class T, int kRows>
struct Stage {
  Panel<T, kRows> a;
  Panel<T, kColumns> b;
};

// Loads an output tile's K tiles in order, across all of its segments.
template <class T, int kRows, bool kAKMajor, bool kBKMajor, bool kAsync, bool kDequantizes>
class KTileLoader {
  static_assert(!kAsync || !kDequantizes, "dequantization supports only one K tile in flight");
  static constexpr int kBlockK = Panel<T, kRows>::kBlockK;

 public:
  __device__ KTileLoader(const Plan& plan, const WorkTile& work)
      : plan_(plan),
        work_(work),
        a_(plan.a, /*up_byte_offset=*/0, [&](int row) { return Range{work.rows.begin + row, work.rows.end}; }),
        b_(plan.b, plan.up_byte_offset,
           [&](int column) { return is_quantized() ? Range{} : get_stored_column_range(plan, work.column + column); }),
        segments_(work.get_segment_range(plan)) {}

  // Starts loading the next K tile. If there is none, it loads zeros and returns false: with no branch around the
  // loads, the compiler can interleave them with the following multiplications.
  __device__ __forceinline__ bool start_load(Stage<T, kRows>& stage) {
    while (k_.size() <= 0 && segments_.size() > 0) enter_next_segment();
    const bool has_k_tile = k_.size() > 0;
    a_.start_load(stage.a, k_);
    b_.start_load(stage.b, k_);
    k_.begin += kBlockK;
    if constexpr (kAsync) cute::cp_async_fence();
    return has_k_tile;
  }

  // Completes the oldest K tile in flight.
  __device__ __forceinline__ void finish_load(Stage<T, kRows>& stage) const {
    a_.finish_load(stage.a);
    if (is_quantized()) dequantize_panel<T>(plan_, work_.column, b_matrix_, {k_.begin - kBlockK, k_.end}, stage.b);
    else b_.finish_load(stage.b);
  }

 private:
  // If true, b_ has an empty column range, and finish_load() reads the weights.
  __device__ bool is_quantized() const { return kDequantizes && plan_.b.is_quantized(); }

  __device__ __forceinline__ void enter_next_segment() {
    const Segment segment = work_.get_segment<kBlockK>(plan_, segments_.begin);
    ++segments_.begin;
    a_.initialize(segment.a_matrix, segment.k);
    b_.initialize(segment.b_matrix, segment.k);
    k_ = segment.k;
    b_matrix_ = segment.b_matrix;
  }

  const Plan& plan_;
  const WorkTile& work_;
  PanelLoader<T, kRows, kAKMajor, kAsync> a_;
  PanelLoader<T, kColumns, kBKMajor, kAsync> b_;
  Range segments_;  // the segments that have not started
  Range k_{};       // the remaining K range of the current segment
  int b_matrix_ = 0;
};

}  // namespace jaxgemm::cuda::sm80
