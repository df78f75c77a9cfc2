// The variants of a gated activation, and the memory layout of its gate and up values.
#pragma once

#include "problem/common.h"

namespace jaxgemm {

// The `activation` attribute: in the order of ACTIVATIONS in jaxgemm/_gate.py.
enum class Activation { silu, gelu, gelu_tanh, relu, relu2 };

// The `gate_layout` attribute.
enum class GateLayout {
  none,         // there are no up values, and the result is the activation of the gate values
  halves,       // a row has its gate values and then its up values
  interleaved,  // a row has gate values in its even columns and up values in its odd ones
  separate,     // the up values are in a second array
};

// jaxgemm.Gate: act(min(g, limit)) * (clip(u, -limit, limit) + up_offset).
struct Gate {
  Activation activation;
  GateLayout layout;
  double alpha;  // the slope of silu's sigmoid
  double limit;  // infinite for no limit
  double up_offset;
  bool limit_after_activation;  // the first factor is min(act(g), limit) instead
};

// Whether one row of the input holds both the gate and the up values.
JAXGEMM_HOST_DEVICE constexpr bool has_gate_and_up_columns(GateLayout layout) {
  return layout == GateLayout::halves || layout == GateLayout::interleaved;
}

// The number of input columns for `width` result columns.
template <class Int>
JAXGEMM_HOST_DEVICE constexpr Int get_input_width(GateLayout layout, Int width) {
  return has_gate_and_up_columns(layout) ? 2 * width : width;
}

// The number of result columns for `columns` input columns.
template <class Int>
JAXGEMM_HOST_DEVICE constexpr Int get_result_width(GateLayout layout, Int columns) {
  return has_gate_and_up_columns(layout) ? columns / 2 : columns;
}

// The MoE layer's pre-activation is one array, even if the gate and up weights are separate.
JAXGEMM_HOST_DEVICE constexpr GateLayout get_pre_activation_layout(GateLayout layout) {
  return layout == GateLayout::separate ? GateLayout::halves : layout;
}

// The input column with the gate value of result `column`.
template <class Int>
JAXGEMM_HOST_DEVICE constexpr Int get_gate_column(GateLayout layout, Int column) {
  return layout == GateLayout::interleaved ? 2 * column : column;
}

// The input column with the up value of result `column`, in a row of `width` results.
template <class Int>
JAXGEMM_HOST_DEVICE constexpr Int get_up_column(GateLayout layout, Int width, Int column) {
  switch (layout) {
    case GateLayout::halves: return width + column;
    case GateLayout::interleaved: return 2 * column + 1;
    case GateLayout::none:
    case GateLayout::separate: break;
  }
  return column;
}

}  // namespace jaxgemm
