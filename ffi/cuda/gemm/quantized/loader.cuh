// Loads activations, packed values, scales and zero points from global memory.
#pragma once

#include "cuda/formats.cuh"
#include "cuda/gemm/quantized/stage.cuh"
#include "cuda/gemm/sm80/loader.cuh"

namespace jaxgemm::cuda::quantized {

// Copies the packed values in chunks, without decoding them. Rows and columns here refer to the stored layout. A
// thread's chunks are in one column, at a constant row stride.
template <bool kKMajor, bool kPackedScaling, bool kAsync>
class ValueLoader {
  // Maps threads to chunks. Each warp loads its own columns of a K-major B, so a thread stays within one subtile.
  template <int kBits>
  struct ThreadMap {
    using Layout = ValueLayout<kKMajor, kBits>;
    static constexpr unsigned kChunksInRow = Layout::kRowBytes / kChunkBytes;
    static constexpr int kRowsPerIteration = (kKMajor ? kWarpSize : kThreads) / kChunksInRow;
    static constexpr int kChunkCount = Layout::kRows * kChunksInRow / kThreads;
    static_assert(kRowsPerIteration % Layout::kRowsBetweenPads == 0);

    __device__ static unsigned get_byte_offset() { return threadIdx.x % kChunksInRow * kChunkBytes; }
    __device__ static unsigned get_row() {
      return kKMajor ? get_warp_index() * kWarpTileExtent + get_lane_index() / kChunksInRow
                     : threadIdx.x / kChunksInRow;
    }
  };

 public:
  __device__ ValueLoader(const Plan& plan, const DequantizeParams& params, int first_column, const Segment& segment)
      : params_(params) {
    const bool has_4_bits = kPackedScaling || params.value_bits == 4;
    const int row = has_4_bits ? ThreadMap<4>::get_row() : ThreadMap<8>::get_row();
    const int byte_offset = has_4_bits ? ThreadMap<4>::get_byte_offset() : ThreadMap<8>::get_byte_offset();
    const int column = has_4_bits ? 2 * byte_offset : byte_offset;
    destination_offset_ =
        (has_4_bits ? ThreadMap<4>::Layout::get_row_offset(row) : ThreadMap<8>::Layout::get_row_offset(row)) +
        byte_offset;

    const int mn = kKMajor ? row : column;
    const Range columns = get_stored_column_range(plan, first_column + mn);
    remaining_columns_ = columns.size();
    k_offset_ = kKMajor ? column : row;

    const int k = segment.k.begin + k_offset_;
    const int64_t stacked_row = int64_t{segment.b_matrix} * plan.b.rows + (kKMajor ? columns.begin : k);
    const int first_value = kKMajor ? k : columns.begin;
    const void* data = is_odd_subtile(mn) ? plan.up.b.data : plan.b.data;
    source_ = static_cast<const char*>(data) + stacked_row * params.row_bytes + (first_value >> has_4_bits);
  }

  // Starts loading the next K tile, and zero-fills out-of-bounds chunks. `remaining_k` is relative to that tile's
  // start.
  __device__ __forceinline__ void start_load(PackedPanel& panel, int remaining_k) {
    const int thread_remaining_k = remaining_k - k_offset_;
    const bool is_column_in_bounds = (kKMajor ? thread_remaining_k : remaining_columns_) > 0;
    const int remaining_rows = kKMajor ? remaining_columns_ : thread_remaining_k;
    dispatch_value_bits<kPackedScaling>(params_, [&](auto bits) {
      using Map = ThreadMap<bits.value>;
#pragma unroll
      for (int i = 0; i < Map::kChunkCount; ++i) {
        const char* source = sm80::advance_rows(source_, i * Map::kRowsPerIteration, params_.row_bytes);
        const bool is_in_bounds = is_column_in_bounds && i * Map::kRowsPerIteration < remaining_rows;
        if constexpr (kAsync) {
          Copy::copy(*reinterpret_cast<const uint4*>(source), get_chunk<Map>(panel, i), is_in_bounds);
        } else {
          pending_[i].load_aligned(source, is_in_bounds);
        }
      }
      source_ = kKMajor ? source_ + Map::Layout::kRowBytes : sm80::advance_rows(source_, kBlockK, params_.row_bytes);
    });
  }

  __device__ __forceinline__ void finish_load(PackedPanel& panel) const {
    if constexpr (!kAsync) {
      dispatch_value_bits<kPackedScaling>(params_, [&](auto bits) {
        using Map = ThreadMap<bits.value>;
#pragma unroll
        for (int i = 0; i < Map::kChunkCount; ++i) get_chunk<Map>(panel, i) = pending_[i].get_words();
      });
    }
  }

 private:
  using Copy = cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<uint4>;

  template <class Map>
  __device__ uint4& get_chunk(PackedPanel& panel, int i) const {
    return reinterpret_cast<uint4&>(
        panel.values[destination_offset_ + Map::Layout::get_row_offset(i * Map::kRowsPerIteration)]);
  }

  const DequantizeParams& params_;
  // These fields describe the thread's first chunk.
  const char* source_;  // its address in the next K tile
  unsigned destination_offset_;
  int remaining_columns_;  // the number of in-bounds GEMM columns, starting at its column
  int k_offset_;
  sm80::PendingChunk pending_[ThreadMap<8>::kChunkCount];
};

// Each lane loads the scale and zero point of one scale group of its warp's tiles. They are prefetched into registers
// one K tile ahead, and only at the start of a quantisation block.
template <class T, bool kPackedScaling>
class ScaleLoader {
 public:
  __device__ ScaleLoader(const Plan& plan, const DequantizeParams& params, int first_column, const Segment& segment)
      : quantization_(plan.b.quantization), up_quantization_(plan.up.b.quantization), params_(params), k_(segment.k) {
    const int mn = get_warp_index() * kWarpTileExtent + (has_column_scales() ? get_lane_index() : 0);
    const Range columns = get_stored_column_range(plan, first_column + mn);
    // An out-of-bounds column affects no stored result, so it reads block 0.
    const int n_block = columns.size() > 0 ? columns.begin / params.block_columns : 0;
    const int k_block = (k_.begin + (has_column_scales() ? 0 : get_lane_index())) >> params.block_k_log2;
    const int64_t block =
        segment.b_matrix * params.matrix_stride + n_block * params.column_stride + k_block * params.k_stride;

    next_scale_address_ = static_cast<const char*>(select_array(quantization_.scales, up_quantization_.scales)) +
                          block * params.scale_bytes;
    next_zero_point_index_ = block;
    prefetch_k_tile(/*is_first_k_tile=*/true);
  }

  // Writes the scales and offsets of the next K tile, and prefetches those of the following one.
  __device__ __forceinline__ void finish_load(PackedPanel& panel) {
#pragma unroll
    for (int warp_tile = 0; warp_tile < kWarpTileCount; ++warp_tile) {
      if (has_new_block_[warp_tile]) decode_pending_loads(pending_[warp_tile]);
      // Past the end of K, a weight must be finite, since it is multiplied by A's zero padding.
      const bool is_in_bounds = warp_tile == 0 || warp_tile * kWarpTileExtent < k_.size();
      ScaleGroups& scale_groups = panel.scale_groups[warp_tile][get_warp_index()];
      scale_groups.scales[get_lane_index()] = is_in_bounds ? scale_ : 0;
      scale_groups.offsets[get_lane_index()] = is_in_bounds ? offset_ : 0;
    }
    k_.begin += kBlockK;
    prefetch_k_tile(/*is_first_k_tile=*/false);
  }

 private:
  struct PendingLoads {
    CodeLoad scale, zero_point;
  };

  __device__ static const void* select_array(const ScaleTensor& b_tensor, const ScaleTensor& up_tensor) {
    return is_odd_subtile(get_warp_index() * kWarpTileExtent) ? up_tensor.data : b_tensor.data;
  }

  __device__ bool has_column_scales() const { return kPackedScaling || params_.has_column_scales; }
  __device__ bool has_zero_points() const { return params_.zero_point_bits > 0; }
  __device__ int get_zero_point_bits() const { return kPackedScaling ? 4 : params_.zero_point_bits; }

  __device__ __forceinline__ void prefetch_k_tile(bool is_first_k_tile) {
#pragma unroll
    for (int warp_tile = 0; warp_tile < kWarpTileCount; ++warp_tile) {
      const int k = k_.begin + warp_tile * kWarpTileExtent;
      const bool starts_block = k >> params_.block_k_log2 << params_.block_k_log2 == k;
      has_new_block_[warp_tile] = k < k_.end && (starts_block || (is_first_k_tile && warp_tile == 0));
      if (!has_new_block_[warp_tile]) continue;

      pending_[warp_tile].scale.load_bytes(next_scale_address_, params_.scale_bytes);
      next_scale_address_ += params_.next_block_stride * params_.scale_bytes;
      if (has_zero_points()) {
        pending_[warp_tile].zero_point.load_code(select_array(quantization_.zero_points, up_quantization_.zero_points),
                                                 get_zero_point_bits(), next_zero_point_index_);
        next_zero_point_index_ += params_.next_block_stride;
      }
    }
  }

  __device__ __forceinline__ void decode_pending_loads(const PendingLoads& pending) {
    const float scale = decode_scale(quantization_.scales.dtype, pending.scale.get_code());
    float offset = params_.offset_base;
    if (has_zero_points()) offset += convert_zero_point(pending.zero_point.get_code());
    scale_ = kPackedScaling ? split_scale(scale) : __float_as_uint(scale);
    offset_ = kPackedScaling ? Pair<T>::make(-offset).bits : __float_as_uint(offset);
  }

  __device__ float convert_zero_point(uint32_t code) const {
    const DType format = quantization_.zero_points.dtype;
    if (!kPackedScaling) return decode_zero_point(format, code);
    return decode_single_code(
        IntegerDecoder{IntegerEncoding::from_format(format == DType::int4 ? DType::int4 : DType::uint4)}, code);
  }

  // Splits a scale into a high and a low term of type T. Truncation, unlike rounding, cannot overflow. The comparison
  // avoids Inf - Inf for an infinite scale.
  __device__ static uint32_t split_scale(float scale) {
    if constexpr (std::is_same_v<T, f16>) return pack_pair<T>(scale, 0);
    const float high_term = unpack_pair<bf16>(__float_as_uint(scale)).y;
    return pack_pair<T>(high_term, scale == high_term ? 0 : scale - high_term);
  }

  const QuantizationParams& quantization_;
  const QuantizationParams& up_quantization_;
  const DequantizeParams& params_;
  Range k_;  // the K range that remains, including the pending K tile
  // The address and index for the lane's scale group, in the next block to load.
  const char* next_scale_address_;
  uint64_t next_zero_point_index_;
  PendingLoads pending_[kWarpTileCount];
  bool has_new_block_[kWarpTileCount];
  // The last decoded block's values, encoded as in ScaleGroups.
  uint32_t scale_ = 0;
  uint32_t offset_ = 0;
};

// Loads an output tile's K tiles in order, like sm80::KTileLoader. It supports only one segment.
template <class T, int kRows, bool kBKMajor, bool kPackedScaling, bool kAsync, bool kUsesWgmma>
class KTileLoader {
 public:
  __device__ KTileLoader(const Plan& plan, const DequantizeParams& params, const OutputTile& tile,
                         const Segment& segment)
      : a_(plan.a, /*up_byte_offset=*/0, [&](int row) { return Range{tile.rows.begin + row, tile.rows.end}; }),
        values_(plan, params, tile.column, segment),
        scales_(plan, params, tile.column, segment),
        k_(segment.k) {
    a_.initialize(segment.a_matrix, segment.k);
  }

  __device__ __forceinline__ bool start_load(Stage<T, kRows>& stage) {
    const bool has_k_tile = k_.size() > 0;
    a_.start_load(stage.a, k_);
    values_.start_load(stage.b, k_.size());
    k_.begin += kBlockK;
    if constexpr (kAsync) cute::cp_async_fence();
    return has_k_tile;
  }

  __device__ __forceinline__ void finish_load(Stage<T, kRows>& stage) {
    // wgmma reads A through the async proxy. The fence comes first, so that it waits for no newly issued scale load.
    if constexpr (kUsesWgmma) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    a_.finish_load(stage.a);
    values_.finish_load(stage.b);
    scales_.finish_load(stage.b);
  }

 private:
  sm80::PanelLoader<T, kRows, /*kKMajor=*/true, kAsync, RowPanel<T, kRows>> a_;
  ValueLoader<kBKMajor, kPackedScaling, kAsync> values_;
  ScaleLoader<T, kPackedScaling> scales_;
  Range k_;  // the K range whose loads have not started
};

}  // namespace jaxgemm::cuda::quantized
