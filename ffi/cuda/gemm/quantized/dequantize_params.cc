#include "cuda/gemm/quantized/dequantize_params.h"

namespace jaxgemm::cuda::quantized {
namespace {

// The kernel finds a block along K by a shift, so `block_k` must be a power of two, or at least `k`.
std::optional<int> get_block_k_log2(int block_k, int k) {
  constexpr int kMaxShift = 31;
  if (block_k >= k) return kMaxShift;
  for (int shift = 0; shift < kMaxShift; ++shift) {
    if (block_k == 1 << shift) return shift;
  }
  return std::nullopt;
}

bool set_block_layout(const GemmProblem& problem, DequantizeParams& params) {
  const QuantizationParams& quantization = problem.b.quantization;
  const int blocks_in_row = ceil_div<int64_t>(problem.b.columns, quantization.block_columns);
  params.matrix_stride = ceil_div<int64_t>(problem.b.rows, quantization.block_rows) * blocks_in_row;
  params.column_stride = problem.b.k_major ? blocks_in_row : 1;
  params.k_stride = problem.b.k_major ? 1 : blocks_in_row;
  params.block_columns = problem.b.k_major ? quantization.block_rows : quantization.block_columns;

  const std::optional<int> shift =
      get_block_k_log2(problem.b.k_major ? quantization.block_columns : quantization.block_rows, problem.shape.k);
  if (!shift) return false;
  params.block_k_log2 = *shift;
  params.has_column_scales = int64_t{1} << *shift >= kWarpTileExtent;
  params.next_block_stride = (params.has_column_scales ? 1 : kWarpTileExtent >> *shift) * params.k_stride;

  const int stored_columns = problem.b.k_major ? problem.b.rows : problem.b.columns;
  const bool spans_warp_tile = params.block_columns % kWarpTileExtent == 0 || params.block_columns >= stored_columns;
  return params.has_column_scales || spans_warp_tile;
}

// value - zero point must be exact in `activation_dtype`, and so must the scale or its two terms. bf16 has the exponent
// range of every scale format, but f16 does not.
bool supports_packed_scaling(const QuantizationParams& quantization, DType activation_dtype) {
  const DType zero_point_dtype = quantization.zero_points.dtype;
  const bool has_small_zero_points =
      !quantization.zero_points.data || zero_point_dtype == DType::int4 || zero_point_dtype == DType::uint4;
  const bool has_exact_scales = activation_dtype == DType::bf16 || quantization.scales.dtype == DType::f16 ||
                                is_float8(quantization.scales.dtype);
  return get_dtype_bits(quantization.values) == 4 && has_small_zero_points && has_exact_scales;
}

void select_scaling(const QuantizationParams& quantization, DType activation_dtype, DequantizeParams& params) {
  params.uses_packed_scaling = params.has_column_scales && supports_packed_scaling(quantization, activation_dtype);
  params.splits_scales = activation_dtype == DType::bf16 &&
                         (quantization.scales.dtype == DType::f32 || quantization.scales.dtype == DType::f16);

  const bool has_decoder_bias = is_integer_value_dtype(quantization.values);
  params.has_offsets = has_decoder_bias || quantization.zero_points.data;
  params.removes_bias_first =
      has_decoder_bias && quantization.zero_points.data && !is_integer_value_dtype(quantization.zero_points.dtype);
  if (has_decoder_bias && !params.removes_bias_first) {
    const float packed_magic = activation_dtype == DType::bf16 ? kIntegerMagic<DType::bf16> : kIntegerMagic<DType::f16>;
    params.offset_base =
        (params.uses_packed_scaling ? packed_magic : kIntegerMagic<DType::f32>)+params.integer_encoding.sign;
  }
}

}  // namespace

std::optional<DequantizeParams> make_dequantize_params(const GemmProblem& problem) {
  const QuantizationParams& quantization = problem.b.quantization;
  DequantizeParams params{};
  params.values = quantization.values;
  params.value_bits = get_dtype_bits(quantization.values);
  params.scale_bytes = get_dtype_bits(quantization.scales.dtype) / 8;
  params.zero_point_bits = quantization.zero_points.data ? get_dtype_bits(quantization.zero_points.dtype) : 0;
  params.row_bytes = int64_t{problem.b.columns} * params.value_bits / 8;
  params.integer_encoding = IntegerEncoding::from_format(quantization.values);
  const bool has_f64 = quantization.scales.dtype == DType::f64 || params.zero_point_bits == get_dtype_bits(DType::f64);
  if (has_f64 || !set_block_layout(problem, params)) return std::nullopt;
  select_scaling(quantization, problem.a.dtype, params);
  return params;
}

}  // namespace jaxgemm::cuda::quantized
