// The quantized kernel's parameters for indexing and applying scales, derived from the formats and the block shape.
//
// A warp dequantizes one warp tile of B at a time: 32 columns by 32 K indices. A warp tile must consist of 32 scale
// groups, each within one quantisation block. A scale group is either a column, or one index of K across all 32
// columns.
#pragma once

#include <optional>

#include "cuda/formats.h"
#include "problem/gemm_problem.h"

namespace jaxgemm::cuda::quantized {

constexpr int kWarpTileExtent = 32;

struct DequantizeParams {
  DType values;
  int value_bits;
  int scale_bytes;
  int zero_point_bits;               // 0 if there are no zero points
  unsigned row_bytes;                // the stored row stride of the values
  IntegerEncoding integer_encoding;  // used if the values are integers

  bool has_column_scales;
  int block_columns;  // the quantisation block's extent along N
  int block_k_log2;   // log2 of its extent along K
  // Strides in the scale array: between blocks along N, between blocks along K, and between matrices.
  int64_t column_stride, k_stride, matrix_stride;
  int64_t next_block_stride;  // the stride between the successive blocks that one scale group reads

  // A scale group's offset is its zero point + offset_base, so one subtraction also removes the decoder's bias.
  float offset_base;
  bool has_offsets;
  bool removes_bias_first;  // the zero point may be fractional, and adding the decoder's bias would round it

  // 4-bit values with column scales are scaled in pairs in A's type, if that loses no precision. All other values are
  // scaled in f32.
  bool uses_packed_scaling;
  bool splits_scales;  // scales are split into two terms of A's type, since one term would round them
};

// Returns nullopt if the block shape does not divide a warp tile into scale groups, or if scales or zero points are
// f64.
std::optional<DequantizeParams> make_dequantize_params(const GemmProblem& problem);

}  // namespace jaxgemm::cuda::quantized
