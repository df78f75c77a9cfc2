#include "xla/unpack_gemm.h"

namespace jaxgemm {
namespace {

// Sets problem.a and problem.b, and derives problem.shape from them.
void unpack_operands(const ffi::Dictionary& attributes, const GemmBuffers& buffers, GemmProblem& problem) {
  problem.a = unpack_a(attributes, buffers.a);
  problem.b = unpack_b(attributes, buffers.weights, problem.a.dtype);
  require(problem.is_m_grouped() || !problem.b.is_quantized(), "scales must be absent with ragged_reduction = 1, got ",
          ShapeOf{buffers.weights.scales});
  problem.true_f32 = get_attribute<bool>(attributes, "true_f32");
  problem.batch_invariant = get_attribute<bool>(attributes, "batch_invariant");

  int a_row_count = problem.a.rows;
  int b_row_count = problem.b.rows;
  if (is_present(buffers.gather)) {
    const bool gathers_b = get_attribute<bool>(attributes, "gather_b");
    const bool gathers_grouped_axis = is_present(buffers.sizes) && !(gathers_b && problem.is_m_grouped());
    require(gathers_grouped_axis && get_rank(buffers.a) == 2,
            "gather must index the grouped axis of an operand with no batch axes, got gather_b = ", gathers_b,
            ", ragged_reduction = ", !problem.is_m_grouped(), ", sizes = ", ShapeOf{buffers.sizes}, " and ",
            gathers_b ? "b = " : "a = ", ShapeOf{gathers_b ? buffers.weights.b : buffers.a});
    const int gathered_row_count = get_extent(buffers.gather, 1, "gather");
    (gathers_b ? problem.b : problem.a).gather = get_int32_data(buffers.gather, gathered_row_count, "gather");
    (gathers_b ? b_row_count : a_row_count) = gathered_row_count;
  }

  problem.shape.m = problem.a.k_major ? a_row_count : problem.a.columns;
  problem.shape.n = problem.b.k_major ? b_row_count : problem.b.columns;
  problem.shape.k = problem.a.k_major ? problem.a.columns : a_row_count;
  const int b_k = problem.b.k_major ? problem.b.columns : b_row_count;
  require(problem.shape.k == b_k, "a and b must have the same k, got ", problem.shape.k, " and ", b_k);
}

void unpack_groups(const GemmBuffers& buffers, const Buffer& result, GemmProblem& problem) {
  Groups& groups = problem.groups;
  groups.is_dense = !is_present(buffers.sizes);
  groups.count = problem.is_m_grouped() ? get_extent(buffers.weights.b, 3, "b") : get_extent(result, 3, "result");
  if (groups.is_dense) {
    require(problem.is_m_grouped() && !is_present(buffers.origin),
            "sizes is required with ragged_reduction or origin, got ragged_reduction = ", !problem.is_m_grouped(),
            " and origin = ", ShapeOf{buffers.origin});
    require(groups.count == 1, "b must have 1 group if sizes is absent, got ", groups.count);
    return;
  }

  const bool is_grouped_along_rows =
      problem.is_m_grouped() ? problem.a.k_major : !problem.a.k_major && !problem.b.k_major;
  require(is_grouped_along_rows,
          "the grouped axis must be the row axis of each operand that has it, got transpose_a = ", !problem.a.k_major,
          ", transpose_b = ", problem.b.k_major, " and ragged_reduction = ", !problem.is_m_grouped());
  groups.size_count = get_extent(buffers.sizes, 1, "sizes");
  groups.sizes = get_int32_data(buffers.sizes, get_element_count(buffers.sizes), "sizes");
  if (is_present(buffers.origin)) {
    require(get_extent(buffers.origin, 1, "origin") == 2,
            "origin must have a last axis of 2 (first group, first row), got ", ShapeOf{buffers.origin});
    groups.origin = get_int32_data(buffers.origin, get_element_count(buffers.origin), "origin");
  }
}

Layers unpack_layers(const GemmBuffers& buffers, const GemmProblem& problem) {
  if (!is_present(buffers.layer)) return {nullptr, 1};
  require(problem.is_m_grouped() && !problem.groups.is_dense,
          "layer requires sizes and ragged_reduction = 0, got sizes = ", ShapeOf{buffers.sizes},
          " and ragged_reduction = ", !problem.is_m_grouped());
  const int layer_count = get_extent(buffers.weights.b, 4, "b");
  require(layer_count > 0, "b must have at least 1 layer, got ", ShapeOf{buffers.weights.b});
  const Buffer& bias = buffers.weights.bias;
  require(!is_present(bias) || get_extent(bias, 3, "bias") == layer_count, "bias must have ", layer_count,
          " layers, got ", ShapeOf{bias});
  return {get_int32_data(buffers.layer, 1, "layer"), layer_count};
}

Bias unpack_bias(const Buffer& bias, const GemmProblem& problem) {
  if (!is_present(bias)) return {nullptr, problem.get_compute_dtype()};
  require(problem.is_m_grouped(), "bias must be absent with ragged_reduction = 1, got ", ShapeOf{bias});
  const bool has_expected_shape =
      get_extent(bias, 2, "bias") == problem.groups.count && get_extent(bias, 1, "bias") == problem.shape.n;
  require(has_expected_shape, "bias must end in [", problem.groups.count, ", ", problem.shape.n, "], got ",
          ShapeOf{bias});
  const DType dtype = unpack_dtype(bias, dtype_role::kCompute, "bias");
  require(dtype == problem.get_compute_dtype() || dtype == problem.get_accumulator_dtype(), "bias must be ",
          problem.get_compute_dtype(), " or ", problem.get_accumulator_dtype(), ", got ", dtype);
  return {bias.untyped_data(), dtype};
}

// A buffer with leading batch axes. An item is one of its matrices or vectors.
struct BatchedBuffer {
  const char* name;
  const Buffer& buffer;
  size_t core_rank;  // the number of axes after the batch axes
  size_t item_rank;  // 2 for matrices, 1 for vectors
  int BatchOffsets::* field;

  // The stride of batch axis `axis`, in items.
  int get_stride(size_t axis) const {
    int item_count = 1;
    for (size_t inner_axis = axis + 1; inner_axis + item_rank < get_rank(buffer); ++inner_axis) {
      item_count = cast_extent(item_count * buffer.dimensions()[inner_axis], "the number of matrices");
    }
    return item_count;
  }
};

Batch unpack_batch(const GemmBuffers& buffers, const Buffer& result, bool is_m_grouped) {
  const size_t batch_rank = get_rank(buffers.a) - 2;
  const size_t layer_rank = is_present(buffers.layer) ? 1 : 0;
  const BatchedBuffer batched_buffers[] = {
      {"a", buffers.a, 2, 2, &BatchOffsets::a},
      {"b", buffers.weights.b, layer_rank + (is_m_grouped ? 3 : 2), 2, &BatchOffsets::b},
      {"result", result, is_m_grouped ? 2u : 3u, 2, &BatchOffsets::result},
      {"bias", buffers.weights.bias, layer_rank + 2, 1, &BatchOffsets::bias},
      {"sizes", buffers.sizes, 1, 1, &BatchOffsets::sizes},
      {"origin", buffers.origin, 1, 1, &BatchOffsets::origin},
  };
  for (const BatchedBuffer& batched_buffer : batched_buffers) {
    require(
        !is_present(batched_buffer.buffer) || get_rank(batched_buffer.buffer) == batch_rank + batched_buffer.core_rank,
        batched_buffer.name, " must have a's ", batch_rank, " batch axes, got ", ShapeOf{batched_buffer.buffer});
  }

  Batch batch;
  for (size_t axis = batch_rank; axis-- > 0;) {
    int axis_extent = 1;
    BatchOffsets stride{};
    for (const BatchedBuffer& batched_buffer : batched_buffers) {
      if (!is_present(batched_buffer.buffer)) continue;
      const int buffer_extent = cast_extent(batched_buffer.buffer.dimensions()[axis], "the extent of a batch axis");
      if (buffer_extent == 1) continue;
      require(axis_extent == 1 || axis_extent == buffer_extent, "batch axis ", axis, " has extent ", axis_extent,
              ", but ", batched_buffer.name, " is ", ShapeOf{batched_buffer.buffer});
      axis_extent = buffer_extent;
      stride.*batched_buffer.field = batched_buffer.get_stride(axis);
    }
    if (axis_extent == 1) continue;

    const bool is_reduction = result.dimensions()[axis] == 1;
    require(!is_reduction || stride.bias == 0, "bias must be broadcast along reduction batch axis ", axis, ", got ",
            ShapeOf{buffers.weights.bias});
    (is_reduction ? batch.reduction : batch.parallel).append_axis(axis_extent, stride);
  }
  require(!batch.reduction.has_varying_groups,
          "sizes and origin must be broadcast along reduction batch axes, got sizes = ", ShapeOf{buffers.sizes},
          " and origin = ", ShapeOf{buffers.origin});
  return batch;
}

// Unpacks everything but the epilogue and result.data. `output` has the result's dtype, and its shape except for the
// last axis.
GemmProblem unpack_mainloop(const ffi::Dictionary& attributes, const GemmBuffers& buffers, const Buffer& output) {
  GemmProblem problem{};
  problem.groups.axis = get_attribute<bool>(attributes, "ragged_reduction") ? GroupedAxis::k : GroupedAxis::m;
  unpack_operands(attributes, buffers, problem);
  unpack_groups(buffers, output, problem);
  problem.bias = unpack_bias(buffers.weights.bias, problem);
  problem.layers = unpack_layers(buffers, problem);
  problem.batch = unpack_batch(buffers, output, problem.is_m_grouped());
  problem.workspace = {buffers.workspace.untyped_data(), buffers.workspace.size_bytes()};

  const DType dtype = unpack_dtype(output, dtype_role::kCompute, "result");
  const bool downcasts_f32 = problem.get_compute_dtype() == DType::f32 && get_dtype_bytes(dtype) == 2;
  require(dtype == problem.get_compute_dtype() || dtype == problem.get_accumulator_dtype() || downcasts_f32,
          "result cannot be ", dtype, " with a of ", problem.a.dtype, " and b of ", problem.b.dtype);
  require(get_extent(output, 2, "result") == problem.shape.m, "result must have ", problem.shape.m, " rows, got ",
          ShapeOf{output});
  problem.result.dtype = dtype;
  problem.result.matrix_count = count_matrices(output, "result");
  problem.result.zero_fills_padding_rows = get_attribute<bool>(attributes, "fill_unowned");
  return problem;
}

// Unpacks the fields that the forward and backward gate epilogues share.
Epilogue unpack_gate_epilogue(EpilogueKind kind, const ffi::Dictionary& attributes, const Buffer& assignment_of_row,
                              const GemmProblem& problem) {
  const int batch_rank = problem.batch.parallel.rank + problem.batch.reduction.rank;
  require(problem.is_m_grouped() && batch_rank == 0,
          "a gated GEMM must be M-grouped with no batch axes, got ragged_reduction = ", !problem.is_m_grouped(),
          " and batch rank ", batch_rank);
  require(problem.result.dtype == problem.get_compute_dtype(),
          "the results of a gated GEMM must have its compute dtype, ", problem.get_compute_dtype(), ", got ",
          problem.result.dtype);
  Epilogue epilogue{};
  epilogue.kind = kind;
  epilogue.gate = unpack_gate(attributes);
  epilogue.assignment_of_row = get_int32_data(assignment_of_row, problem.shape.m, "assignment_of_row");
  return epilogue;
}

// Appends the columns of the up weights to those of the gate weights, which doubles n.
void unpack_up_projection(const ffi::Dictionary& attributes, const WeightBuffers& gate, const WeightBuffers& up,
                          GemmProblem& problem) {
  validate_up_weights(gate, up);
  problem.up.b = unpack_b(attributes, up, problem.a.dtype);
  problem.up.bias = unpack_bias(up.bias, problem);
  problem.shape.n = cast_extent(2 * int64_t{problem.shape.n}, "the number of gate and up columns");
}

}  // namespace

KernelRequest unpack_kernel_request(const ffi::Dictionary& attributes) {
  return {get_attribute<std::string_view>(attributes, "config"), get_attribute<std::string_view>(attributes, "label")};
}

GemmProblem unpack_gemm(const ffi::Dictionary& attributes, const GemmBuffers& buffers, const Buffer& result) {
  GemmProblem problem = unpack_mainloop(attributes, buffers, result);
  require(get_extent(result, 1, "result") == problem.shape.n, "result must have ", problem.shape.n, " columns, got ",
          ShapeOf{result});
  problem.result.data = result.untyped_data();
  problem.epilogue.kind = EpilogueKind::store;
  problem.epilogue.gate.layout = GateLayout::none;
  return problem;
}

GemmProblem unpack_wgrad(const ffi::Dictionary& attributes, const GemmBuffers& buffers, const Buffer& result,
                         const WgradBuffers& wgrad_buffers) {
  GemmProblem problem = unpack_gemm(attributes, buffers, result);
  require(!problem.is_m_grouped() && get_rank(buffers.a) == 2 && get_dtype_bytes(problem.get_compute_dtype()) == 2,
          "wgrad requires ragged_reduction and 16-bit operands with no batch axes, got a = ", ShapeOf{buffers.a},
          " and b = ", ShapeOf{buffers.weights.b});
  WgradEpilogue& wgrad = problem.wgrad;
  wgrad.group_scales = static_cast<float*>(
      get_optional_data(wgrad_buffers.group_scales, DType::f32, problem.groups.count, "group_scales"));
  if (!is_present(wgrad_buffers.bias_gradient)) return problem;

  wgrad.is_cotangent_a = get_attribute<bool>(attributes, "is_cotangent_a");
  const int64_t bias_element_count =
      int64_t{problem.groups.count} * (wgrad.is_cotangent_a ? problem.shape.m : problem.shape.n);
  wgrad.row_weights = get_data(wgrad_buffers.row_weights, problem.get_compute_dtype(),
                               int64_t{problem.shape.k} * kRowWeightColumns, "row_weights");
  wgrad.bias_gradient = static_cast<float*>(
      get_data(wgrad_buffers.bias_gradient, DType::f32, bias_element_count * kRowWeightColumns, "bias_gradient"));
  return problem;
}

GemmProblem unpack_gated_gemm(const ffi::Dictionary& attributes, const GemmBuffers& buffers,
                              const GateForwardBuffers& gate) {
  GemmProblem problem = unpack_mainloop(attributes, buffers, gate.activation);
  problem.epilogue = unpack_gate_epilogue(EpilogueKind::gate, attributes, gate.assignment_of_row, problem);

  if (problem.epilogue.gate.layout == GateLayout::separate)
    unpack_up_projection(attributes, buffers.weights, gate.up, problem);

  const GateLayout layout = get_pre_activation_layout(problem.epilogue.gate.layout);
  const int64_t row_count = problem.shape.m;
  const int width = get_result_width(layout, problem.shape.n);
  require(get_input_width(layout, width) == problem.shape.n,
          "b must have an even number of gate and up columns, got n = ", problem.shape.n);

  GateForward& forward = problem.epilogue.forward;
  forward.activation = get_data(gate.activation, problem.result.dtype, row_count * width, "activation");
  forward.pre_activation =
      get_optional_data(gate.pre_activation, problem.result.dtype, row_count * problem.shape.n, "pre_activation");
  return problem;
}

GemmProblem unpack_gated_gemm_backward(const ffi::Dictionary& attributes, const GemmBuffers& buffers,
                                       const GateBackwardBuffers& gate, int subtile_columns) {
  GemmProblem problem = unpack_mainloop(attributes, buffers, gate.pre_activation_gradient);
  problem.epilogue = unpack_gate_epilogue(EpilogueKind::gate_backward, attributes, gate.assignment_of_row, problem);

  const DType dtype = problem.result.dtype;
  const int64_t row_count = problem.shape.m;
  const int64_t width = problem.shape.n;
  const GateLayout layout = problem.epilogue.gate.layout;
  const int64_t saved_element_count = row_count * get_input_width(get_pre_activation_layout(layout), width);
  const int64_t input_element_count = row_count * get_input_width(layout, width);

  GateBackward& backward = problem.epilogue.backward;
  backward.subtile_count = int(ceil_div(width, subtile_columns));
  backward.pre_activation = get_data(gate.pre_activation, dtype, saved_element_count, "pre_activation");
  backward.weights = get_data(gate.weights, problem.get_accumulator_dtype(), row_count, "weights");
  backward.pre_activation_gradient =
      get_data(gate.pre_activation_gradient, dtype, input_element_count, "pre_activation_gradient");
  if (layout == GateLayout::separate)
    backward.up_gradient = get_data(gate.up_gradient, dtype, input_element_count, "up_gradient");
  backward.scaled_activation = get_data(gate.scaled_activation, dtype, row_count * width, "scaled_activation");
  backward.weight_gradient = get_data(gate.weight_gradient, problem.get_accumulator_dtype(),
                                      row_count * backward.subtile_count, "weight_gradient");
  return problem;
}

}  // namespace jaxgemm
