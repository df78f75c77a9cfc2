// Converts buffers to the operands of a GEMM.
#pragma once

#include "problem/gemm_problem.h"
#include "xla/buffers.h"

namespace jaxgemm {

// unpack_gemm.h describes the leading axes.
struct WeightBuffers {
  Buffer b;            // [..., G, K, N], or [..., G, N, K] with transpose_b; no G axis in a K-grouped GEMM
  Buffer bias;         // [..., G, N], optional
  Buffer scales;       // present if b is quantized: b's shape, with the last two axes counted in blocks
  Buffer zero_points;  // the shape of `scales`, optional
};

// The number of matrices in `buffer`, whose last two axes are rows and columns.
int count_matrices(const Buffer& buffer, const char* name);

// Throws if `a` has a quantized dtype, since no kernel implements scales on a.
Operand unpack_a(const ffi::Dictionary& attributes, const Buffer& a);

// A quantized b is dequantized to `a_dtype`.
Operand unpack_b(const ffi::Dictionary& attributes, const WeightBuffers& buffers, DType a_dtype);

// Throws unless each buffer of `up` has the dtype and shape of the same buffer of `gate`.
void validate_up_weights(const WeightBuffers& gate, const WeightBuffers& up);

}  // namespace jaxgemm
