#include "xla/unpack_moe.h"

namespace jaxgemm {
namespace {

GateUpArrays<void*> unpack_gate_up_arrays(const GateUpBuffers& buffers, const GateInput& input) {
  const GateLayout layout = input.gate.layout;
  const int64_t element_count = input.row_count * get_input_width(layout, input.width);
  void* gate = get_data(buffers.x, input.dtype, element_count, "x");
  if (layout == GateLayout::separate) return {gate, get_data(buffers.y, input.dtype, element_count, "y")};
  require(!is_present(buffers.y), "y must be absent with gate_layout = ", int(layout), ", got ", ShapeOf{buffers.y});
  return {gate, gate};
}

// `output` has the dtype and shape of the activation.
GateInput unpack_gate_input(const ffi::Dictionary& attributes, const GateUpBuffers& buffers, const Buffer& output) {
  GateInput input{};
  input.dtype = unpack_dtype(output, dtype_role::kCompute, "result");
  input.gate = unpack_gate(attributes);

  const int64_t element_count = get_element_count(output);
  const bool has_rows = input.gate.layout == GateLayout::halves && get_rank(output) > 0 && element_count > 0;
  input.width = has_rows ? output.dimensions().back() : element_count;
  input.row_count = has_rows ? element_count / input.width : 1;

  const GateUpArrays<void*> values = unpack_gate_up_arrays(buffers, input);
  input.values = {values.gate, values.up};
  return input;
}

}  // namespace

Swiglu unpack_swiglu(const ffi::Dictionary& attributes, const GateUpBuffers& input, const Buffer& result) {
  return {unpack_gate_input(attributes, input, result), result.untyped_data()};
}

SwigluBackward unpack_swiglu_backward(const ffi::Dictionary& attributes, const GateUpBuffers& input,
                                      const Buffer& cotangent, const GateUpBuffers& gradient) {
  SwigluBackward backward{};
  backward.input = unpack_gate_input(attributes, input, cotangent);
  backward.cotangent = cotangent.untyped_data();
  backward.gradient = unpack_gate_up_arrays(gradient, backward.input);
  return backward;
}

RoutingProblem unpack_routing(const RoutingBuffers& buffers) {
  RoutingProblem routing{};
  routing.assignment_count = cast_extent(get_element_count(buffers.expert_ids), "the number of assignments");
  routing.top_k = get_extent(buffers.expert_ids, 1, "expert_ids");
  routing.expert_count = get_extent(buffers.sizes, 1, "sizes");
  routing.partition_count = get_extent(buffers.histograms, 2, "histograms") - 1;
  require(routing.partition_count > 0, "histograms must have at least 2 rows, got ", ShapeOf{buffers.histograms});

  routing.expert_of_assignment = get_int32_data(buffers.expert_ids, routing.assignment_count, "expert_ids");
  routing.sizes = get_int32_data(buffers.sizes, routing.expert_count, "sizes");
  routing.assignment_of_row = get_int32_data(buffers.assignment_of_row, routing.assignment_count, "assignment_of_row");
  routing.token_of_row = get_int32_data(buffers.token_of_row, routing.assignment_count, "token_of_row");
  routing.row_of_assignment = get_int32_data(buffers.row_of_assignment, routing.assignment_count, "row_of_assignment");
  routing.histograms = get_int32_data(buffers.histograms,
                                      int64_t{routing.partition_count + 1} * (routing.expert_count + 1), "histograms");
  return routing;
}

CombineProblem unpack_combine(const Buffer& rows, const Buffer& row_of_assignment, const Buffer& weights,
                              const Buffer& result) {
  CombineProblem combine{};
  combine.dtype = unpack_dtype(result, dtype_role::kCompute, "result");
  combine.token_count = get_extent(result, 2, "result");
  combine.width = get_extent(result, 1, "result");
  combine.top_k = get_extent(row_of_assignment, 1, "row_of_assignment");

  const int assignment_count = cast_extent(int64_t{combine.token_count} * combine.top_k, "the number of assignments");
  combine.source_row_count = get_extent(rows, 2, "rows");
  combine.rows = get_data(rows, combine.dtype, int64_t{combine.source_row_count} * combine.width, "rows");
  combine.row_of_assignment = get_int32_data(row_of_assignment, assignment_count, "row_of_assignment");
  combine.weights = get_optional_data(weights, select_accumulator_dtype(combine.dtype), assignment_count, "weights");
  combine.result = get_data(result, combine.dtype, int64_t{combine.token_count} * combine.width, "result");
  return combine;
}

RowScatter unpack_row_scatter(const Buffer& tokens, const Buffer& row_of_assignment, const Buffer& row_factors,
                              const Buffer& rows) {
  RowScatter scatter{};
  scatter.dtype = unpack_dtype(tokens, dtype_role::kCompute, "tokens");
  scatter.token_count = get_extent(tokens, 2, "tokens");
  scatter.width = get_extent(tokens, 1, "tokens");
  scatter.top_k = get_extent(row_of_assignment, 1, "row_of_assignment");

  const int row_count = cast_extent(int64_t{scatter.token_count} * scatter.top_k, "the number of rows");
  scatter.tokens = get_data(tokens, scatter.dtype, int64_t{scatter.token_count} * scatter.width, "tokens");
  scatter.row_of_assignment = get_int32_data(row_of_assignment, row_count, "row_of_assignment");
  scatter.row_factors =
      get_optional_data(row_factors, select_accumulator_dtype(scatter.dtype), row_count, "row_factors");
  scatter.rows = get_data(rows, scatter.dtype, int64_t{row_count} * scatter.width, "rows");
  return scatter;
}

}  // namespace jaxgemm
