// The scales and zero points of a quantized operand.
#pragma once

#include "problem/dtype.h"

namespace jaxgemm {

// One element for each block of an operand: [matrix_count, ceil(rows / block_rows), ceil(columns / block_columns)].
struct ScaleTensor {
  const void* data;  // null if absent
  DType dtype;
};

// A dequantized element is (value - zero_point) * scale. Blocks tile each matrix in its stored orientation, and the
// last block along either axis may be partial. dtype.h lists the dtypes that each array may have.
struct QuantizationParams {
  DType values;        // the dtype of Operand::data
  ScaleTensor scales;  // absent unless the operand is quantized
  ScaleTensor zero_points;
  int block_rows, block_columns;
};

}  // namespace jaxgemm
