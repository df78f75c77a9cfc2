// Iterates over the rows of a quantised, k-major b, kStreamCount rows at a time. As in gemv/gemv_nk.h the rows are far
// apart, so that each is one long sequential stream for the hardware prefetcher.
#pragma once

#include "cpu/gemv/gemv_nk.h"
#include "cpu/quantized/gemv_common.h"

namespace jaxgemm::cpu::JAXGEMM_ISA {

// The current row of each stream.
struct StreamRows {
  const char* values[kStreamCount];
  RowScales<float> row_scales[kStreamCount];

  uintptr_t prefetch_addresses[kStreamCount];  // the addresses of later rows, in the stored format

  float* output;           // the destination of the first stream's dot product with the first row of a
  int output_stride;       // the stride between the outputs of consecutive streams
  bool is_accumulating;    // add to the outputs instead of overwriting them
  int valid_stream_count;  // the remaining streams duplicate the first

  // Issues the prefetches for a k step that reads at most kBytes of each stream, starting at byte_offset.
  template <int kBytes>
  JAXGEMM_INLINE void prefetch(uint64_t byte_offset) const {
    // Two steps within one cache line prefetch half of the streams each.
    constexpr int kPhaseCount = kBytes < kCacheLineBytes ? 2 : 1;
    const uint64_t phase = byte_offset / kBytes % kPhaseCount;
    JAXGEMM_UNROLL
    for (int stream = 0; stream < kStreamCount; stream += kPhaseCount) {
      __builtin_prefetch(reinterpret_cast<const void*>(prefetch_addresses[stream + phase] + byte_offset));
    }
  }

  // Reduces the accumulators of one row of a, and stores them output_offset elements after the first row's.
  JAXGEMM_INLINE void store_dot_products(const F32Vector (&accumulators)[kStreamCount], int output_offset) const {
    const F32Vector sums = sum_lanes_x4<float>(accumulators);
    JAXGEMM_UNROLL
    for (int stream = 0; stream < kStreamCount; ++stream) {
      if (stream == valid_stream_count) break;
      float& destination = output[output_offset + stream * output_stride];
      destination = is_accumulating ? destination + sums[stream] : sums[stream];
    }
  }
};

class RowStreamIterator {
  // A chunk is the rows of each stream whose scales are upcast together, while the next chunk's are prefetched.
  static constexpr int kMaxChunkRows = 16;
  static constexpr int kChunkScaleBytes = 8 << 10;
  static_assert(kQuantizedGemvMaxKc / kMinBlockSize * sizeof(float) <= kChunkScaleBytes);
  static_assert(kStreamCount * kChunkScaleBytes <= sizeof(KernelWorkspace::scales));
  static_assert(kStreamCount * kQuantizedGemvMaxKc <= kMaxUnpackedElements);

  static constexpr int kPrefetchDistanceBytes = 1024;

 public:
  // With unpacks_values, StreamRows::values has the format's unpacked type, and otherwise the stored format.
  RowStreamIterator(const QuantizedView& b, bool unpacks_values, KernelWorkspace& workspace)
      : b_(b),
        unpacks_values_(unpacks_values),
        row_bytes_(b.values.column_count * get_dtype_bits(b.values.dtype) / 8),
        workspace_(workspace) {}

  // Calls multiply(StreamRows) until every row of `region` is covered. The outputs are in workspace.accumulators.
  template <class Multiply>
  JAXGEMM_INLINE void for_each_row(const Region& region, bool is_accumulating, Multiply multiply) {
    const int rows_per_stream = region.row_count / kStreamCount;
    const int scale_row_bytes = round_up(get_scale_region(b_, region).column_count, kQuantizedStep) * sizeof(float);
    const int chunk_rows = min(kMaxChunkRows, kChunkScaleBytes / scale_row_bytes);
    streams_.is_accumulating = is_accumulating;
    streams_.output_stride = rows_per_stream;
    // Full rows of f32 scales are read in place and sequentially, so the hardware prefetches them.
    prefetches_scales_ =
        b_.scales.dtype != DType::f32 || b_.zero_points.data || region.column_count < b_.values.column_count;
    for (int stream_row = 0; stream_row < rows_per_stream + region.row_count % kStreamCount;) {
      // The last row_count % kStreamCount rows are processed one at a time.
      const bool is_remainder = stream_row >= rows_per_stream;
      const int first_row = is_remainder ? (kStreamCount - 1) * rows_per_stream + stream_row : stream_row;
      const int row_count = is_remainder ? 1 : min(chunk_rows, rows_per_stream - stream_row);
      start_chunk({region.first_row + first_row, row_count, region.first_column, region.column_count},
                  is_remainder ? 0 : rows_per_stream);
      streams_.valid_stream_count = is_remainder ? 1 : kStreamCount;
      for (int row = 0; row < row_count; ++row) {
        if (row > 0) advance_row();
        if (!is_in_place_) unpack_current_rows();
        streams_.output = reinterpret_cast<float*>(workspace_.accumulators) + first_row + row;
        multiply(streams_);
      }
      stream_row += row_count;
    }
  }

 private:
  // `chunk` belongs to the first stream. Consecutive streams are stream_distance rows apart.
  __attribute__((noinline)) void start_chunk(const Region& chunk, int stream_distance) {
    current_row_ = {chunk.first_row, 1, chunk.first_column, chunk.column_count};
    stream_distance_ = stream_distance;
    const int bits = get_dtype_bits(b_.values.dtype);
    const int prefetch_rows = ceil_div(8 * kPrefetchDistanceBytes, chunk.column_count * bits);
    const Region all_streams_region{chunk.first_row, (kStreamCount - 1) * stream_distance + chunk.row_count,
                                    chunk.first_column, chunk.column_count};
    const bool needs_conversion = unpacks_values_ && get_format_entry(b_.values.dtype).unpack;
    is_in_place_ = !needs_conversion && is_readable_in_place(b_.values, all_streams_region);

    for (int stream = 0; stream < kStreamCount; ++stream) {
      const Region region{chunk.first_row + stream * stream_distance, chunk.row_count, chunk.first_column,
                          chunk.column_count};
      scales_[stream] = RegionScales<float>(b_, region, workspace_, stream * kChunkScaleBytes);
      if (prefetches_scales_)
        scale_prefetchers_[stream] = ScalePrefetcher(b_, get_next_rows(region), max(chunk.row_count - 1, 1));
      streams_.values[stream] =
          reinterpret_cast<const char*>(get_address(b_.values, region.first_row, region.first_column));
      streams_.row_scales[stream] = scales_[stream].get_row(region.first_row);
      streams_.prefetch_addresses[stream] =
          get_address(b_.values, region.first_row + prefetch_rows, region.first_column);
    }
  }

  JAXGEMM_INLINE void advance_row() {
    ++current_row_.first_row;
    JAXGEMM_UNROLL
    for (int stream = 0; stream < kStreamCount; ++stream) {
      if (is_in_place_) streams_.values[stream] += row_bytes_;
      streams_.prefetch_addresses[stream] += row_bytes_;
      streams_.row_scales[stream] = scales_[stream].get_row(current_row_.first_row + stream * stream_distance_);
    }
    if (!prefetches_scales_) return;
    for (ScalePrefetcher& prefetcher : scale_prefetchers_) prefetcher.prefetch_batch();
  }

  JAXGEMM_INLINE void unpack_current_rows() {
    EncodedMatrix strided_matrix = b_.values;  // row i is the current row of stream i
    strided_matrix.first_index = get_index(b_.values, current_row_.first_row, 0);
    strided_matrix.column_count *= stream_distance_;
    const Region region{0, kStreamCount, current_row_.first_column, current_row_.column_count};
    const StridedRows values = unpacks_values_ ? unpack_region(strided_matrix, region, workspace_)
                                               : get_stored_rows(strided_matrix, region, workspace_);
    for (int stream = 0; stream < kStreamCount; ++stream) streams_.values[stream] = values.get_row(stream);
  }

  const QuantizedView& b_;
  const bool unpacks_values_;
  const int64_t row_bytes_;
  KernelWorkspace& workspace_;
  Region current_row_;  // the current row of the first stream
  int stream_distance_;
  bool prefetches_scales_;
  bool is_in_place_;  // the current chunk's values are read without a copy
  RegionScales<float> scales_[kStreamCount];
  ScalePrefetcher scale_prefetchers_[kStreamCount];
  StreamRows streams_;
};

}  // namespace jaxgemm::cpu::JAXGEMM_ISA
