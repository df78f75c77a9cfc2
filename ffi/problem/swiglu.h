// The gated activation as a standalone elementwise kernel.
#pragma once

#include "problem/dtype.h"
#include "problem/gate.h"

namespace jaxgemm {

// Two [row_count, get_input_width(layout, width)] arrays. The pointers are equal unless the layout is `separate`.
template <class Pointer>
struct GateUpArrays {
  Pointer gate, up;
};

// With any layout but `halves`, the arrays are flattened and `row_count` is 1.
struct GateInput {
  DType dtype;  // the dtype of every array
  Gate gate;
  int64_t row_count, width;  // the shape of the result
  GateUpArrays<const void*> values;
};

struct Swiglu {
  GateInput input;
  void* result;  // [row_count, width]
};

struct SwigluBackward {
  GateInput input;
  const void* cotangent;  // [row_count, width]
  GateUpArrays<void*> gradient;
};

}  // namespace jaxgemm
