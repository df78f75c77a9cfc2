#include "xla/unpack_operands.h"

namespace jaxgemm {
namespace {

Operand unpack_matrices(const Buffer& buffer, DType dtype, bool k_major, const char* name) {
  Operand operand{};
  operand.data = buffer.untyped_data();
  operand.dtype = dtype;
  operand.matrix_count = count_matrices(buffer, name);
  operand.rows = get_extent(buffer, 2, name);
  operand.columns = get_extent(buffer, 1, name);
  operand.k_major = k_major;
  return operand;
}

int get_block_size(const ffi::Dictionary& attributes, const char* name) {
  const int block_size = get_attribute<int32_t>(attributes, name);
  require(block_size > 0, "attribute ", name, " must be positive, got ", block_size);
  return block_size;
}

ScaleTensor unpack_scale_tensor(const Buffer& buffer, const Operand& operand, unsigned role, const char* name) {
  const int64_t row_count = ceil_div(int64_t{operand.rows}, operand.quantization.block_rows);
  const int64_t column_count = ceil_div(int64_t{operand.columns}, operand.quantization.block_columns);
  const bool has_block_shape = get_extent(buffer, 2, name) == row_count && get_extent(buffer, 1, name) == column_count;
  require(has_block_shape && count_matrices(buffer, name) == operand.matrix_count, name, " must be ",
          operand.matrix_count, " matrices of [", row_count, ", ", column_count, "], got ", ShapeOf{buffer});
  return {buffer.untyped_data(), unpack_dtype(buffer, role, name)};
}

// Sets `operand.quantization`, for a or b.
void unpack_quantization(const ffi::Dictionary& attributes, const Buffer& values, const Buffer& scales,
                         const Buffer& zero_points, Operand& operand) {
  QuantizationParams& quantization = operand.quantization;
  quantization.values = unpack_dtype(values, dtype_role::kValue, "the values of an operand with scales");
  quantization.block_rows = get_block_size(attributes, "block_rows");
  quantization.block_columns = get_block_size(attributes, "block_columns");
  quantization.scales = unpack_scale_tensor(scales, operand, dtype_role::kScale, "scales");
  if (is_present(zero_points)) {
    quantization.zero_points = unpack_scale_tensor(zero_points, operand, dtype_role::kZeroPoint, "zero_points");
  }
}

void validate_up_buffer(const Buffer& gate, const Buffer& up, const char* name) {
  require(gate.element_type() == up.element_type() && gate.dimensions() == up.dimensions(), "up_", name,
          " must have the dtype and shape of ", name, " = ", ShapeOf{gate}, ", got ", ShapeOf{up});
}

}  // namespace

int count_matrices(const Buffer& buffer, const char* name) {
  int matrix_count = 1;
  for (size_t axis_from_end = 3; axis_from_end <= get_rank(buffer); ++axis_from_end) {
    matrix_count =
        cast_extent(int64_t{matrix_count} * get_extent(buffer, axis_from_end, name), "the number of matrices");
  }
  return matrix_count;
}

Operand unpack_a(const ffi::Dictionary& attributes, const Buffer& a) {
  const std::optional<DType> dtype = find_dtype(a);
  require(!dtype || !is_value_dtype(*dtype), "a must not be quantized, since kernels implement scales only on b, got ",
          ShapeOf{a});
  return unpack_matrices(a, unpack_dtype(a, dtype_role::kCompute, "a"), !get_attribute<bool>(attributes, "transpose_a"),
                         "a");
}

Operand unpack_b(const ffi::Dictionary& attributes, const WeightBuffers& buffers, DType a_dtype) {
  const bool is_quantized = is_present(buffers.scales);
  const DType dtype = is_quantized ? a_dtype : unpack_dtype(buffers.b, dtype_role::kCompute, "b");
  Operand b = unpack_matrices(buffers.b, dtype, get_attribute<bool>(attributes, "transpose_b"), "b");
  // An empty b has no elements to dequantize, so the kernels treat it as unquantized.
  if (is_quantized && get_element_count(buffers.b) > 0) {
    unpack_quantization(attributes, buffers.b, buffers.scales, buffers.zero_points, b);
  }
  return b;
}

void validate_up_weights(const WeightBuffers& gate, const WeightBuffers& up) {
  validate_up_buffer(gate.b, up.b, "b");
  validate_up_buffer(gate.bias, up.bias, "bias");
  validate_up_buffer(gate.scales, up.scales, "scales");
  validate_up_buffer(gate.zero_points, up.zero_points, "zero_points");
}

}  // namespace jaxgemm
