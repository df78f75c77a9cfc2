// Validates the buffers of a GEMM call, and converts them to a GemmProblem.
#pragma once

#include "problem/gemm_problem.h"
#include "problem/kernel_request.h"
#include "xla/buffers.h"
#include "xla/unpack_operands.h"

namespace jaxgemm {

// All buffers but `layer`, `gather` and `workspace` start with the same number of batch axes, *B. An extent of 1
// broadcasts an operand along an axis, and sums the result over it. With `layer`, the weights have a layer axis after
// *B.
struct GemmBuffers {
  Buffer a;  // [*B, M, K], or [*B, K, M] with transpose_a
  WeightBuffers weights;
  Buffer layer;   // [], optional
  Buffer sizes;   // [*B, S]; absent for a dense GEMM, where G is 1
  Buffer origin;  // [*B, 2], optional
  Buffer gather;  // [grouped extent], optional: row indices of b with gather_b, else of a
  Buffer workspace;
};

// GateForward and GateBackward in problem/gemm_problem.h document the shapes of the gate buffers.
struct GateForwardBuffers {
  Buffer assignment_of_row;
  WeightBuffers up;  // present only with the layout `separate`
  Buffer activation;
  Buffer pre_activation;  // optional
};

struct GateBackwardBuffers {
  Buffer assignment_of_row;
  Buffer pre_activation;
  Buffer weights;
  Buffer pre_activation_gradient;
  Buffer up_gradient;  // present only with the layout `separate`
  Buffer scaled_activation;
  Buffer weight_gradient;
};

// Every buffer is optional. WgradEpilogue documents the shapes.
struct WgradBuffers {
  Buffer group_scales;
  Buffer row_weights;
  Buffer bias_gradient;
};

KernelRequest unpack_kernel_request(const ffi::Dictionary& attributes);

// `result` is [*B, M, N], or [*B, G, M, N] if the GEMM is K-grouped. It has the compute dtype or the accumulator dtype.
// If the compute dtype is f32, it may also be f16 or bf16.
GemmProblem unpack_gemm(const ffi::Dictionary& attributes, const GemmBuffers& buffers, const Buffer& result);

GemmProblem unpack_wgrad(const ffi::Dictionary& attributes, const GemmBuffers& buffers, const Buffer& result,
                         const WgradBuffers& wgrad_buffers);

GemmProblem unpack_gated_gemm(const ffi::Dictionary& attributes, const GemmBuffers& buffers,
                              const GateForwardBuffers& gate);

GemmProblem unpack_gated_gemm_backward(const ffi::Dictionary& attributes, const GemmBuffers& buffers,
                                       const GateBackwardBuffers& gate, int subtile_columns);

}  // namespace jaxgemm
