// The TMA and gather loaders. Each computes its addresses once per segment, so that a K tile takes few instructions.
#pragma once

#include <cute/arch/copy_sm80.hpp>

#include "cuda/gemm/sm90/storage.cuh"

namespace jaxgemm::cuda::sm90 {

// Loads one box of each K tile by TMA.
class BoxLoader {
 public:
  // `box` indexes B's boxes and then A's. The loader is inactive for a larger index, or for a gathered operand.
  template <class Shape>
  __device__ void initialize(const Plan& plan, const TensorMaps& maps, const OutputTile& tile, const Segment& segment,
                             int box) {
    const bool is_operand_a = box >= Shape::kColumnBoxes;

    // The box's rows of A, or its columns of B. They are stored rows if the operand is K-major.
    const Range mn_range = is_operand_a
                               ? Range{tile.rows.begin + (box - Shape::kColumnBoxes) * kBoxExtent, tile.rows.end}
                               : get_stored_column_range(plan, tile.column + box * Shape::kBoxColumns);
    const bool k_major = is_operand_a ? plan.a.k_major : plan.b.k_major;
    const Range rows = k_major ? mn_range : segment.k;
    const bool is_row_weights = !Shape::kTile.has_high_register_pressure &&
                                mn_range.begin == (is_operand_a ? plan.bias_gradient_row : plan.bias_gradient_column);
    const CUtensorMap* weight_map = is_odd_subtile(box * Shape::kBoxColumns) ? &maps.up : &maps.b;
    map_ = is_row_weights ? &maps.row_weights : is_operand_a ? &maps.a : weight_map;
    const int column = k_major ? segment.k.begin : is_row_weights ? 0 : mn_range.begin;
    const int matrix = is_operand_a ? segment.a_matrix : segment.b_matrix;
    // A word of the tensor map holds 2^packing_shift quantised values.
    const bool is_packed = Shape::kWeightPath == WeightPath::dequantized && !is_operand_a;
    const int packing_shift = !is_packed ? 0 : plan.value_bits == 4 ? 2 : 1;
    coordinates_ = tma::Coordinates::make(matrix, rows.begin, rows.end, column >> packing_shift);
    column_increment_ = k_major ? Shape::kTile.block_k >> packing_shift : 0;

    // A fully out-of-bounds box is skipped, to save TMA time. The stage's stale data affects only accumulators that are
    // not stored. Both blocks of a cluster make the same decision for a multicast box.
    const bool is_in_bounds = box < Shape::kRowBoxes + Shape::kColumnBoxes && mn_range.size() > 0;
    const bool is_gathered = is_operand_a ? plan.a.gather : plan.b.gather;
    const int weight_bytes = is_packed ? kBoxBytes >> packing_shift : Shape::kWeightBoxBytes;
    const int box_bytes = is_operand_a ? Shape::kBoxRows * kRowBytes : weight_bytes;
    bytes_ = is_in_bounds && !is_gathered ? box_bytes : 0;

    // Each block of a cluster loads half of the shared boxes, and multicasts them.
    is_multicast_ = plan.cluster_shape == (is_operand_a ? ClusterShape::m1n2 : ClusterShape::m2n1);
    const bool is_loaded_by_peer = is_multicast_ && box % 2 != blockIdx.x % 2;
    is_active_ = bytes_ > 0 && !is_loaded_by_peer;
  }

  // Returns the bytes that arrive in this block for each K tile, whichever block issues the load.
  __device__ int get_bytes() const { return bytes_; }

  __device__ void load_box(char* box, Barrier& full_barrier) const {
    if (is_active_ && is_multicast_) tma::load_multicast(map_, coordinates_, box, get_mbarrier(full_barrier));
    else if (is_active_) tma::load(map_, coordinates_, box, get_mbarrier(full_barrier));
  }

  // Advances by one K tile. K is either the stored columns or the stored rows.
  template <class Shape>
  __device__ void advance() {
    coordinates_.column += column_increment_;
    coordinates_.row += column_increment_ > 0 ? 0 : Shape::kTile.block_k;
  }

 private:
  const CUtensorMap* map_;
  tma::Coordinates coordinates_;
  int column_increment_;
  int bytes_;
  bool is_multicast_;
  bool is_active_;
};

// Gathers kRows rows by index, which TMA cannot do, with cp.async from the whole warpgroup. Each chunk of a box's row
// has one thread.
template <int kRows>
class RowGather {
  static constexpr int kRowsPerIteration = kWarpgroupThreads / tma::kChunksInRow;
  static constexpr int kRowsPerThread = kRows / kRowsPerIteration;
  static constexpr int kNoRow = -1;
  static_assert(kRows % kRowsPerIteration == 0);
  static_assert(kRowsPerIteration * kRowBytes % tma::kSwizzleBytes == 0,
                "a thread's rows must share one swizzle offset");

 public:
  __device__ RowGather(const Operand& operand, Range rows) : operand_(&operand) {
#pragma unroll
    for (int i = 0; i < kRowsPerThread; ++i) {
      const int row = rows.begin + get_thread_row() + i * kRowsPerIteration;
      source_rows_[i] = row < rows.end ? __ldg(operand.gather + row) : kNoRow;
    }
  }

  // Copies one box's width of columns, and zero-fills elements outside the group or the matrix.
  __device__ void load_rows(char* boxes, int first_column) const {
    const int column = first_column + get_thread_chunk() * (kChunkBytes / tma::kElementBytes);
    const uint16_t* column_base = static_cast<const uint16_t*>(operand_->data) + column;
    char* first_chunk = boxes + tma::get_swizzled_offset(get_thread_row(), get_thread_chunk());
#pragma unroll
    for (int i = 0; i < kRowsPerThread; ++i) {
      const uint16_t* source = column_base + int64_t{max(source_rows_[i], 0)} * operand_->columns;
      char* destination = first_chunk + i * kRowsPerIteration * kRowBytes;
      const bool is_in_bounds = source_rows_[i] >= 0 && column < operand_->columns;
      Copy::copy(*reinterpret_cast<const uint4*>(source), *reinterpret_cast<uint4*>(destination), is_in_bounds);
    }
  }

 private:
  using Copy = cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<uint4>;

  // The producer is the block's first warpgroup.
  __device__ static int get_thread_row() { return threadIdx.x / tma::kChunksInRow; }
  __device__ static int get_thread_chunk() { return threadIdx.x % tma::kChunksInRow; }

  const Operand* operand_;
  int source_rows_[kRowsPerThread];
};

}  // namespace jaxgemm::cuda::sm90
