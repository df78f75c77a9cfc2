// Fills the tables of scales and zero points in shared memory, one window of K at a time.
#pragma once

#include "cuda/formats.cuh"
#include "cuda/gemm/gemv/tile.cuh"

namespace jaxgemm::cuda::gemv {

// A thread fills 4 adjacent entries in each half of a window. The next window's scales are prefetched into its
// registers, so their loads overlap the current window's arithmetic. There are too few registers to prefetch zero
// points.
template <bool kKMajor>
class ScaleLoader {
 public:
  __device__ __forceinline__ ScaleLoader(const Params& params, const WorkTile& tile)
      : params_(params), layout_(params.scale_layout) {
    if (layout_.is_per_k) assign_k_entries(tile);
    else assign_column_entries(tile);
    load_codes(source_->scales, layout_.scale_bits, scale_codes_);
  }

  // Every thread calls this at the start of each K tile, and then synchronizes before it reads the tables. Scales
  // become f32. Zero points become f32, or negated pairs of T for Scaling::integer_zero_points.
  template <class T>
  __device__ __forceinline__ void update_tables(char* shared, int k_tile_begin) {
    if (k_tile_begin & layout_.window_k_mask) return;
    Codes zero_points;
    if (layout_.zero_point_bits) load_codes(source_->zero_points, layout_.zero_point_bits, zero_points);
    if (k_tile_begin > 0) __syncthreads();  // other warps may still read the previous window

    const QuantizationParams& quantization = params_.b.quantization;
    auto store_scales = [&](DType format) {
      store_table(shared, scale_codes_, [&](uint32_t code, unsigned) { return decode_scale(format, code); });
    };
    // A compile-time format eliminates the branches in decode_scale.
    if (quantization.scales.dtype == DType::f32) store_scales(DType::f32);
    else if (quantization.scales.dtype == DType::bf16) store_scales(DType::bf16);
    else if (quantization.scales.dtype == DType::f16) store_scales(DType::f16);
    else if (quantization.scales.dtype == DType::e8m0) store_scales(DType::e8m0);
    else if (quantization.scales.dtype == DType::e4m3) store_scales(DType::e4m3);
    else store_scales(quantization.scales.dtype);
    if (layout_.zero_point_bits) store_zero_points<T>(shared + layout_.table_bytes, zero_points);

    k_block_ = get_k_block(kHalfCount);
    load_codes(source_->scales, layout_.scale_bits, scale_codes_);
  }

 private:
  static constexpr int kHalfCount = 2;
  static constexpr int kEntriesPerHalf = kScalesPerThread / kHalfCount;
  using Codes = CodeLoad[kHalfCount][kEntriesPerHalf];

  // Consecutive threads take consecutive entries along the scale array's contiguous axis.
  __device__ __forceinline__ void assign_column_entries(const WorkTile& tile) {
    const int minor_log2 = kKMajor ? params_.split_k_log2 + 2 : params_.tile_columns_log2 - 2;
    const int major_index = threadIdx.x >> minor_log2, minor_index = threadIdx.x - (major_index << minor_log2);
    const int tile_column = kEntriesPerHalf * (kKMajor ? major_index : minor_index);
    k_block_ = kKMajor ? minor_index : major_index;
    table_offset_ = k_block_ * layout_.table_pitch + tile_column * sizeof(float);

    const int column = select_source(tile, tile_column);
#pragma unroll
    for (int i = 0; i < kEntriesPerHalf; ++i) indices_[i] = min(column + i, params_.stored_columns - 1);
    if (layout_.block_columns > 1) {
#pragma unroll
      for (unsigned& index : indices_) index /= layout_.block_columns;
    }
#pragma unroll
    for (unsigned& index : indices_) index = get_first_index(tile, index);
  }

  __device__ __forceinline__ void assign_k_entries(const WorkTile& tile) {
    const int row = threadIdx.x / kWarpSize >> params_.split_k_log2;
    const int k = kEntriesPerHalf * (threadIdx.x - (row * kWarpSize << params_.split_k_log2));
    k_block_ = k >> layout_.block_k_log2;
    table_offset_ = row * layout_.table_pitch + k * sizeof(float);
    const unsigned first_index = get_first_index(tile, select_source(tile, row * kWarpColumns) / layout_.block_columns);
#pragma unroll
    for (int i = 0; i < kEntriesPerHalf; ++i)
      indices_[i] = first_index + (i >> layout_.block_k_log2) * layout_.k_stride;
  }

  // Sets source_ to the source of `tile_column`, and returns the column's index in that source.
  __device__ __forceinline__ int select_source(const WorkTile& tile, int tile_column) {
    const StoredColumn column = locate_column(params_, tile, tile_column);
    source_ = &column.source;
    return column.index;
  }

  __device__ unsigned get_first_index(const WorkTile& tile, unsigned column_block) const {
    return tile.b_matrix * layout_.matrix_stride + column_block * layout_.column_stride;
  }
  __device__ int get_k_block(int half) const { return k_block_ + half * layout_.half_window_blocks; }
  __device__ unsigned get_index(int half, int entry) const {
    return indices_[entry] + get_k_block(half) * (kKMajor ? 1 : layout_.k_stride);
  }

  __device__ __forceinline__ void load_codes(const char* array, int bits, Codes& codes) const {
    auto load_entries = [&](int bytes, int index_shift) {
#pragma unroll
      for (int half = 0; half < kHalfCount; ++half) {
#pragma unroll
        for (CodeLoad& code : codes[half]) code = {};  // a block past K needs a finite scale
        if (get_k_block(half) >= layout_.k_block_count) continue;
#pragma unroll
        for (int entry = 0; entry < kEntriesPerHalf; ++entry) {
          codes[half][entry].load_bytes(array + uint64_t{get_index(half, entry) >> index_shift} * bytes, bytes);
        }
      }
    };
    if (bits == 32) load_entries(4, 0);
    else if (bits == 16) load_entries(2, 0);
    else load_entries(1, bits == 4);
  }

  template <class T>
  __device__ __forceinline__ void store_zero_points(char* table, const Codes& codes) const {
    const DType format = params_.b.quantization.zero_points.dtype;
    const int odd_index_shift = layout_.zero_point_bits == 4 ? 4 : 0;
    auto extract_code = [&](uint32_t code, unsigned index) { return code >> index % 2 * odd_index_shift; };
    if (params_.scaling == Scaling::integer_zero_points) {
      const IntegerDecoder decoder{IntegerEncoding::from_format(format)};
      store_table(table, codes, [&](uint32_t code, unsigned index) {
        return __uint_as_float(Pair<T>::make(-decode_single_code(decoder, extract_code(code, index))).bits);
      });
    } else {
      store_table(table, codes,
                  [&](uint32_t code, unsigned index) { return decode_zero_point(format, extract_code(code, index)); });
    }
  }

  // convert(code, array index) returns a table entry.
  template <class Convert>
  __device__ __forceinline__ void store_table(char* table, const Codes& codes, Convert convert) const {
#pragma unroll
    for (int half = 0; half < kHalfCount; ++half) {
      auto get_entry = [&](int entry) { return convert(codes[half][entry].get_code(), get_index(half, entry)); };
      char* address = table + table_offset_ + half * layout_.half_window_bytes;
      *reinterpret_cast<float4*>(address) = {get_entry(0), get_entry(1), get_entry(2), get_entry(3)};
    }
  }

  const Params& params_;
  const ScaleLayout& layout_;
  const WeightSource* source_;
  unsigned indices_[kEntriesPerHalf];  // the array index of each entry's scale, for k_block_ = 0
  int k_block_;                        // the thread's first K block in the window that is being loaded
  unsigned table_offset_;
  Codes scale_codes_;
};

// The no-op loader for 16-bit weights, which have no scales.
struct NoScaleLoader {
  __device__ NoScaleLoader(const Params&, const WorkTile&) {}

  template <class T>
  __device__ void update_tables(char*, int) {}
};

}  // namespace jaxgemm::cuda::gemv
