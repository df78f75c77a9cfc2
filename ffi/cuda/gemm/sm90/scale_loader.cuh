// Loads the scales and zero points of quantised weights into the pipeline's stages.
#pragma once

#include "cuda/formats.cuh"
#include "cuda/gemm/sm90/storage.cuh"

namespace jaxgemm::cuda::sm90 {

// Weights that are not quantised have no scales.
template <class Shape, bool kIsQuantized = Shape::kWeightPath == WeightPath::dequantized>
class ScaleLoader {
 public:
  __device__ void start_tile(const Plan&, const OutputTile&, const Segment&) {}
  __device__ void fill_stage(const Plan&, StageScales<Shape>&, Barrier&) {}
};

// Each producer thread has one column of the tile, and loads its scales one block ahead. TMA cannot copy them: their
// rows need not be aligned. The tile covers all of K.
template <class Shape>
class ScaleLoader<Shape, true> {
  static constexpr int kSliceCount = StageScales<Shape>::kSliceCount;
  // The prefetch distance, in quantisation blocks along K. A distance of one block does not hide the DRAM latency.
  static constexpr int kPrefetchDistance = 8;
  static_assert(Shape::kTile.columns == kWarpgroupThreads);

 public:
  __device__ __forceinline__ void start_tile(const Plan& plan, const OutputTile& tile, const Segment& segment) {
    const QuantizationParams& quantization = plan.b.quantization;
    const int blocks_in_row = (plan.b.columns - 1) / quantization.block_columns + 1;
    const int blocks_in_column = (plan.b.rows - 1) / quantization.block_rows + 1;
    // An out-of-bounds column affects no stored result, so it reads the first column's scales.
    const Range columns = get_stored_column_range(plan, tile.column + threadIdx.x);
    const int n_block = columns.size() > 0
                            ? columns.begin / (plan.b.k_major ? quantization.block_rows : quantization.block_columns)
                            : 0;
    const int64_t first_block_row = int64_t{segment.b_matrix} * blocks_in_column;
    block_index_ =
        plan.b.k_major ? (first_block_row + n_block) * blocks_in_row : first_block_row * blocks_in_row + n_block;
    block_stride_ = plan.b.k_major ? 1 : blocks_in_row;
    remaining_block_count_ = plan.b.k_major ? blocks_in_row : blocks_in_column;
    k_to_next_block_ = 0;
    remaining_k_ = plan.shape.k;

    start_load(plan);
#pragma unroll 1
    for (int distance = 1; distance < kPrefetchDistance; ++distance) prefetch_block(plan, distance);
  }

  // Writes the scales and zero points of `stage`, which must be empty. The warp arrives at `full_barrier` once its
  // columns are written.
  __device__ __forceinline__ void fill_stage(const Plan& plan, StageScales<Shape>& stage, Barrier& full_barrier) {
    const QuantizationParams& quantization = plan.b.quantization;
#pragma unroll 1
    for (int slice = 0; slice < kSliceCount; ++slice) {
      if (remaining_k_ <= 0) {
        // Past the end of K, a weight must be finite, since it is multiplied by A's zero padding.
        scale_ = 0;
        zero_point_ = 0;
      } else if (k_to_next_block_ == 0) {
        advance_block(plan);
      }
      stage.scales[slice][threadIdx.x] = scale_;
      if (quantization.zero_points.data) stage.zero_points[slice][threadIdx.x] = zero_point_;
      k_to_next_block_ -= kScaleGranularity;
      remaining_k_ -= kScaleGranularity;
    }
    __syncwarp();
    if (get_lane_index() == 0) full_barrier.arrive();
  }

 private:
  __device__ static const QuantizationParams& get_quantization(const Plan& plan) {
    return is_odd_subtile(threadIdx.x) ? plan.up.b.quantization : plan.b.quantization;
  }
  __device__ static const char* get_scales(const Plan& plan) {
    return static_cast<const char*>(get_quantization(plan).scales.data);
  }
  __device__ static const char* get_zero_points(const Plan& plan) {
    return static_cast<const char*>(get_quantization(plan).zero_points.data);
  }

  __device__ void prefetch_block(const Plan& plan, int distance) const {
    if (distance >= remaining_block_count_) return;
    const uint64_t index = block_index_ + int64_t{distance} * block_stride_;
    auto prefetch_element = [&](const char* array, unsigned bits) {
      asm volatile("prefetch.global.L2 [%0];" ::"l"(array + index * bits / 8));
    };
    prefetch_element(get_scales(plan), plan.scale_bits);
    if (plan.zero_point_bits > 0) prefetch_element(get_zero_points(plan), plan.zero_point_bits);
  }

  __device__ __forceinline__ void start_load(const Plan& plan) {
    const int scale_bytes = plan.scale_bits / 8;
    pending_scale_.load_bytes(get_scales(plan) + block_index_ * scale_bytes, scale_bytes);
    if (plan.zero_point_bits > 0) {
      pending_zero_point_.load_code(get_zero_points(plan), plan.zero_point_bits, block_index_);
    }
  }

  // Decodes the pending block, and starts to load the next.
  __device__ __forceinline__ void advance_block(const Plan& plan) {
    const QuantizationParams& quantization = plan.b.quantization;
    scale_ = decode_scale(quantization.scales.dtype, pending_scale_.get_code());
    if (quantization.zero_points.data) {
      zero_point_ = decode_zero_point(quantization.zero_points.dtype, pending_zero_point_.get_code());
    }
    k_to_next_block_ = plan.b.k_major ? quantization.block_columns : quantization.block_rows;
    prefetch_block(plan, kPrefetchDistance);
    block_index_ += block_stride_;
    if (--remaining_block_count_ > 0) start_load(plan);
  }

  // The block whose loads are in flight:
  int64_t block_index_;
  int remaining_block_count_;  // including that block
  CodeLoad pending_scale_;
  CodeLoad pending_zero_point_;

  int block_stride_;
  // K extents, relative to the next slice:
  int k_to_next_block_;
  int remaining_k_;
  // The values of the last decoded block:
  float scale_ = 0;
  float zero_point_ = 0;
};

}  // namespace jaxgemm::cuda::sm90
