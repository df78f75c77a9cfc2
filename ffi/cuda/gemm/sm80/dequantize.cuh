// The general dequantizing loader: any format, block shape, alignment and activation type, one weight at a time. The
// gemv, quantized and sm90 kernels are faster for the common cases.
#pragma once

#include "cuda/formats.cuh"
#include "cuda/gemm/sm80/panel.cuh"

namespace jaxgemm::cuda::sm80 {

// Reads and dequantizes one stored row of a weight matrix.
template <class T>
class QuantizedRow {
  using Real = Accumulator<T>;
  static constexpr int kLength = kChunkLength<T>;

 public:
  __device__ QuantizedRow(const Operand& b, int matrix, int row) : b_(b), quantization_(b.quantization) {
    const int64_t block_rows_in_matrix = ceil_div<int64_t>(b.rows, quantization_.block_rows);
    const int64_t blocks_in_row = ceil_div<int64_t>(b.columns, quantization_.block_columns);
    first_value_ = (int64_t{matrix} * b.rows + row) * b.columns;
    first_block_ = (matrix * block_rows_in_matrix + row / quantization_.block_rows) * blocks_in_row;
  }

  // Writes up to one chunk of weights, starting at columns.begin. `columns` must not be empty.
  __device__ __forceinline__ void read_chunk(Range columns, T* destination) const {
    const int value_count = min(columns.size(), kLength);
    uint64_t codes = load_codes(columns.begin, value_count);
    int64_t block = first_block_ + columns.begin / quantization_.block_columns;
    int remaining_in_block = quantization_.block_columns - columns.begin % quantization_.block_columns;
#pragma unroll 1
    for (int i = 0; i < value_count; ++block) {
      const Real scale = load_block_parameter<decode_scale>(quantization_.scales, block);
      const Real zero_point =
          quantization_.zero_points.data
              ? load_block_parameter<decode_any_format<decode_zero_point>>(quantization_.zero_points, block)
              : 0;
#pragma unroll 1
      for (; i < value_count && remaining_in_block > 0; ++i, --remaining_in_block) {
        destination[i] = T((decode_any_format<decode_value>(quantization_.values, codes) - zero_point) * scale);
        codes >>= 8;
      }
      remaining_in_block = quantization_.block_columns;
    }
  }

 private:
  // Returns one code in each byte. All loads are in flight together.
  __device__ __forceinline__ uint64_t load_codes(int first_column, int value_count) const {
    const int bits = get_dtype_bits(quantization_.values);
    uint64_t codes = 0;
#pragma unroll
    for (int i = 0; i < kLength; ++i) {
      const int64_t first_bit = (first_value_ + first_column + min(i, value_count - 1)) * bits;
      const uint8_t byte = __ldg(static_cast<const uint8_t*>(b_.data) + (first_bit >> 3));
      codes |= uint64_t{byte} >> (first_bit & 7) << 8 * i;
    }
    return codes;
  }

  template <float (*kDecode)(DType, uint32_t)>
  __device__ __forceinline__ static Real load_block_parameter(const ScaleTensor& tensor, int64_t block) {
    if (tensor.dtype == DType::f64) return __ldg(static_cast<const double*>(tensor.data) + block);
    if (tensor.dtype == DType::int32) return __ldg(static_cast<const int32_t*>(tensor.data) + block);
    CodeLoad pending_load;
    pending_load.load_code(tensor.data, get_dtype_bits(tensor.dtype), block);
    return kDecode(tensor.dtype, pending_load.get_code());
  }

  const Operand& b_;
  const QuantizationParams& quantization_;
  int64_t first_value_;
  int64_t first_block_;
};

// Block-collective. Fills B's panel for the first K tile of `k`, and zero-fills out-of-bounds elements. It is not
// inlined, so that unquantised GEMMs use no registers for it.
template <class T>
__device__ __noinline__ void dequantize_panel(const Plan& plan, int first_column, int matrix, Range k,
                                              Panel<T, kColumns>& panel) {
  constexpr int kBlockK = Panel<T, kColumns>::kBlockK;
  const bool k_major = plan.b.k_major;
  const unsigned row_length = k_major ? kBlockK : kColumns;
#pragma unroll 1
  for (unsigned i = threadIdx.x * kChunkLength<T>; i < kColumns * kBlockK; i += kThreads * kChunkLength<T>) {
    const OperandCoord coord =
        k_major ? OperandCoord{i / row_length, i % row_length} : OperandCoord{i % row_length, i / row_length};
    uint4& chunk = k_major ? panel.template get_element<true, uint4>(coord, {})
                           : panel.template get_element<false, uint4>(coord, {});
    chunk = {};

    const Range mn = get_stored_column_range(plan, first_column + coord.mn);
    const Range k_range = {k.begin + int(coord.k), k.end};
    if (mn.size() <= 0 || k_range.size() <= 0) continue;
    const Operand& b = is_odd_subtile(coord.mn) ? plan.up.b : plan.b;
    const QuantizedRow<T> row(b, matrix, k_major ? mn.begin : k_range.begin);
    row.read_chunk(k_major ? k_range : mn, reinterpret_cast<T*>(&chunk));
  }
}

}  // namespace jaxgemm::cuda::sm80
