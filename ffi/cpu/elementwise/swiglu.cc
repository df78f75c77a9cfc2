// The gated activation as an elementwise operation.
#include "cpu/elementwise/swiglu.h"

#include "cpu/instruction_sets.h"
#include "cpu/runtime/memory.h"

namespace jaxgemm::cpu {
namespace {

constexpr double kElementCost = 32;

// `result` indexes an array with the result's shape; `gate` and `up` index arrays with the inputs' shape.
struct ElementIndices {
  int64_t result, gate, up;
};

// Calls visit(span, indices) on spans that cover the result. Their boundaries do not depend on the thread count.
template <class Visitor>
void for_each_span(const GateInput& input, const ThreadPool& pool, Visitor visit) {
  const GateLayout layout = input.gate.layout;
  parallel_for(pool, input.row_count * input.width, kElementCost, [&](int64_t begin, int64_t end) {
    int64_t row = begin / input.width;
    int64_t column = begin % input.width;
    while (begin < end) {
      const int64_t element_count = std::min(input.width - column, end - begin);
      const int64_t row_start = row * get_input_width(layout, input.width);
      const ElementIndices indices{begin, row_start + get_gate_column(layout, column),
                                   row_start + get_up_column(layout, input.width, column)};
      const void* gates = get_element_address(input.values.gate, indices.gate, input.dtype);
      const void* ups = get_element_address(input.values.up, indices.up, input.dtype);
      visit(GateSpan{input.dtype, input.gate, element_count, gates, ups}, indices);
      begin += element_count;
      column = 0;
      ++row;
    }
  });
}

int64_t get_result_bytes(const GateInput& input) {
  return input.row_count * input.width * get_dtype_bytes(input.dtype);
}

}  // namespace

void run_swiglu(const Swiglu& swiglu, const ThreadPool& pool) {
  const KernelTable& kernels = get_kernel_table();
  advise_huge_pages(swiglu.result, get_result_bytes(swiglu.input));
  for_each_span(swiglu.input, pool, [&](const GateSpan& span, const ElementIndices& indices) {
    kernels.run_gate(span, get_element_address(swiglu.result, indices.result, span.dtype));
  });
}

void run_swiglu_backward(const SwigluBackward& backward, const ThreadPool& pool) {
  const KernelTable& kernels = get_kernel_table();
  const GateLayout layout = backward.input.gate.layout;
  const int64_t gradient_bytes = get_input_width(layout, get_result_bytes(backward.input));
  advise_huge_pages(backward.gradient.gate, gradient_bytes);
  if (layout == GateLayout::separate) advise_huge_pages(backward.gradient.up, gradient_bytes);

  for_each_span(backward.input, pool, [&](const GateSpan& span, const ElementIndices& indices) {
    GateGradientSpan gradients{};
    gradients.cotangent = get_element_address(backward.cotangent, indices.result, span.dtype);
    gradients.weight = 1;
    gradients.gates = get_element_address(backward.gradient.gate, indices.gate, span.dtype);
    gradients.ups = get_element_address(backward.gradient.up, indices.up, span.dtype);
    kernels.run_gate_backward(span, gradients);
  });
}

}  // namespace jaxgemm::cpu
