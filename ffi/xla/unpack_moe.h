// Validates the buffers of the gated activation, routing and combine calls, and converts them to problems.
#pragma once

#include "problem/routing.h"
#include "problem/swiglu.h"
#include "xla/buffers.h"

namespace jaxgemm {

// `y` is present only with the layout `separate`.
struct GateUpBuffers {
  Buffer x, y;
};

Swiglu unpack_swiglu(const ffi::Dictionary& attributes, const GateUpBuffers& input, const Buffer& result);

SwigluBackward unpack_swiglu_backward(const ffi::Dictionary& attributes, const GateUpBuffers& input,
                                      const Buffer& cotangent, const GateUpBuffers& gradient);

// RoutingProblem in problem/routing.h documents the shapes of these buffers.
struct RoutingBuffers {
  Buffer expert_ids;  // [token_count, top_k]
  Buffer sizes;
  Buffer assignment_of_row;
  Buffer token_of_row;
  Buffer row_of_assignment;
  Buffer histograms;
};

RoutingProblem unpack_routing(const RoutingBuffers& buffers);

// `row_of_assignment` is [token_count, top_k], and `weights` is optional.
CombineProblem unpack_combine(const Buffer& rows, const Buffer& row_of_assignment, const Buffer& weights,
                              const Buffer& result);

RowScatter unpack_row_scatter(const Buffer& tokens, const Buffer& row_of_assignment, const Buffer& row_factors,
                              const Buffer& rows);

}  // namespace jaxgemm
