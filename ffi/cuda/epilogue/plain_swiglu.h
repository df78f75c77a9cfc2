// Detects plain SwiGLU, the most common gate, for which the sm90 kernel has a specialised epilogue.
#pragma once

#include <cmath>

#include "cuda/alignment.h"

namespace jaxgemm::cuda {

// True if the epilogue is silu(g) * u or its gradient, the layout is `halves` or `separate`, and all rows are 16-byte
// aligned.
inline bool has_plain_swiglu(const GemmProblem& problem) {
  const Gate& gate = problem.epilogue.gate;
  const bool is_silu = gate.activation == Activation::silu && gate.alpha == 1;
  const bool has_no_limit_or_offset = gate.limit == INFINITY && gate.up_offset == 0;
  const GateLayout layout = get_pre_activation_layout(gate.layout);
  if (layout != GateLayout::halves || !is_silu || !has_no_limit_or_offset) return false;

  const GateForward& forward = problem.epilogue.forward;
  const GateBackward& backward = problem.epilogue.backward;
  const bool is_forward = problem.epilogue.kind == EpilogueKind::gate;
  const int width = is_forward ? get_result_width(layout, problem.shape.n) : problem.shape.n;
  if (width % get_chunk_length(problem.result.dtype) != 0) return false;
  if (is_forward) return is_aligned(forward.activation) && is_aligned(forward.pre_activation);
  return is_aligned(backward.pre_activation) && is_aligned(backward.pre_activation_gradient) &&
         is_aligned(backward.up_gradient) && is_aligned(backward.scaled_activation);
}

}  // namespace jaxgemm::cuda
