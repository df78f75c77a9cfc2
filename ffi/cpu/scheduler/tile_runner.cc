#include "cpu/scheduler/tile_runner.h"

#include <cstring>
#include <optional>

#include "cpu/instruction_sets.h"
#include "cpu/runtime/memory.h"
#include "cpu/runtime/subnormals.h"

namespace jaxgemm::cpu {
namespace {

MatrixView make_matrix_view(const Operand& operand) {
  if (operand.is_quantized()) return {nullptr, operand.dtype, 0, nullptr, operand.k_major, nullptr};
  const char* data = static_cast<const char*>(operand.data);
  const int64_t stride = int64_t{operand.columns} * get_dtype_bytes(operand.dtype);
  const char* buffer_end = data + stride * operand.rows * operand.matrix_count;
  return {data, operand.dtype, stride, operand.gather, operand.k_major, buffer_end};
}

// Points `view` at the element (mn_index, k_index) of one matrix of `operand`.
void seek_view(MatrixView& view, const Operand& operand, int matrix_index, int mn_index, int k_index) {
  const int row = view.k_major ? mn_index : k_index;
  const int column = view.k_major ? k_index : mn_index;
  view.data =
      get_element_address(operand.data, column, view.dtype) + int64_t{matrix_index} * operand.rows * view.stride;
  if (operand.gather) view.gather = operand.gather + row;
  else view.data += row * view.stride;
}

// The counterpart of seek_view for a quantised operand.
QuantizedView make_quantized_view(const Operand& operand, int matrix_index, int mn_index, int k_index) {
  const QuantizationParams& quantization = operand.quantization;
  const auto make_encoded_matrix = [&](const ScaleTensor& array, int block_rows, int block_columns) {
    const int64_t column_count = ceil_div<int64_t>(operand.columns, block_columns);
    const int64_t elements_per_matrix = ceil_div<int64_t>(operand.rows, block_rows) * column_count;
    const int64_t bytes = ceil_div(elements_per_matrix * operand.matrix_count * get_dtype_bits(array.dtype), 8);
    return EncodedMatrix{static_cast<const char*>(array.data), bytes, array.dtype, elements_per_matrix * matrix_index,
                         column_count};
  };
  QuantizedView view;
  view.values = make_encoded_matrix({operand.data, quantization.values}, 1, 1);
  view.scales = make_encoded_matrix(quantization.scales, quantization.block_rows, quantization.block_columns);
  view.zero_points = make_encoded_matrix(quantization.zero_points, quantization.block_rows, quantization.block_columns);
  view.block_rows = quantization.block_rows;
  view.block_columns = quantization.block_columns;
  view.first_row = operand.k_major ? mn_index : k_index;
  view.first_column = operand.k_major ? k_index : mn_index;
  return view;
}

int count_b_columns(const GemmProblem& problem) {
  const bool has_up_half =
      problem.epilogue.kind == EpilogueKind::gate && problem.epilogue.gate.layout == GateLayout::separate;
  return has_up_half ? problem.shape.n / 2 : problem.shape.n;
}

void fill_zeros(const OutputView& output, const Tile& tile) {
  const int64_t row_bytes = int64_t{tile.columns.size()} * get_dtype_bytes(output.dtype);
  if (row_bytes == output.stride) {
    std::memset(output.data, 0, tile.rows.size() * row_bytes);
    return;
  }
  for (int row = 0; row < tile.rows.size(); ++row) std::memset(output.data + row * output.stride, 0, row_bytes);
}

}  // namespace

TileRunner::TileRunner(const GemmProblem& problem)
    : problem_(problem),
      kernel_table_(get_kernel_table()),
      workspace_(get_thread_workspace()),
      a_(make_matrix_view(problem.a)),
      b_{problem.b, make_matrix_view(problem.b), problem.bias, 0, count_b_columns(problem)},
      up_{problem.up.b, make_matrix_view(problem.up.b), problem.up.bias, b_.column_count, b_.column_count} {}

const TileRunner::Weights& TileRunner::get_weights(const Tile& tile) const {
  return tile.columns.begin < b_.column_count ? b_ : up_;
}

void TileRunner::run_tile(const KernelEntry& kernel, const Subproblem& subproblem, const Tile& tile) const {
  switch (problem_.epilogue.kind) {
    case EpilogueKind::store: return multiply_tile(kernel, subproblem, tile, get_result_view(subproblem, tile));
    case EpilogueKind::gate: return run_gated_tile(kernel, subproblem, tile);
    case EpilogueKind::gate_backward: return run_gate_backward_tile(kernel, subproblem, tile);
  }
}

void TileRunner::run_batch(const KernelEntry& kernel, int first_batch_index, int batch_size) const {
  const BatchOffsets offsets = advance_offsets({}, problem_.batch.parallel, first_batch_index);
  const Tile tile{{0, problem_.shape.m}, {0, problem_.shape.n}};
  const Subproblem subproblem{offsets, tile.rows, {0, problem_.shape.k}, true, problem_.shape.k};
  BatchedGemm batch{make_tile_gemm(subproblem, tile, get_result_view(subproblem, tile)), batch_size,
                    problem_.batch.parallel.stride[0].a == 0};
  seek_view(batch.first_gemm.a, problem_.a, offsets.a, 0, 0);
  seek_view(batch.first_gemm.b, problem_.b, offsets.b, 0, 0);
  batch.first_gemm.k = problem_.shape.k;
  kernel.run_batch(batch, workspace_.kernel);
}

// Returns a TileGemm with k = 0, and with is_first and is_last set. The caller points a and b at the tile.
TileGemm TileRunner::make_tile_gemm(const Subproblem& subproblem, const Tile& tile, const OutputView& output) const {
  const Weights& weights = get_weights(tile);
  TileGemm gemm;
  gemm.m = tile.rows.size();
  gemm.n = tile.columns.size();
  gemm.k = 0;
  gemm.a = a_;
  gemm.b = weights.view;
  gemm.quantized_b = nullptr;
  gemm.is_first = true;
  gemm.is_last = true;
  gemm.subproblem_m = subproblem.rows.size();
  gemm.subproblem_n = weights.column_count;
  gemm.bias = weights.bias;
  if (weights.bias.data) {
    const int64_t bias_index =
        int64_t{subproblem.offsets.bias} * weights.column_count + tile.columns.begin - weights.first_column;
    gemm.bias.data = get_element_address(weights.bias.data, bias_index, weights.bias.dtype);
  }
  gemm.result = output.data;
  gemm.result_type = output.dtype;
  gemm.result_stride = output.stride;
  return gemm;
}

void TileRunner::multiply_tile(const KernelEntry& kernel, const Subproblem& subproblem, const Tile& tile,
                               const OutputView& output) const {
  const bool has_bias = subproblem.is_valid && problem_.bias.data;
  if (subproblem.total_k == 0 && !has_bias) return fill_zeros(output, tile);

  TileGemm gemm = make_tile_gemm(subproblem, tile, output);
  if (subproblem.total_k == 0) return kernel.run_tile(gemm, workspace_.kernel);
  const Weights& weights = get_weights(tile);
  const Operand& b = weights.operand;
  const int first_column = tile.columns.begin - weights.first_column;
  QuantizedView quantized_view;
  if (b.is_quantized()) gemm.quantized_b = &quantized_view;
  std::optional<ScopedSubnormalOperands> subnormal_scope;
  if (b.is_quantized() && b.quantization.scales.dtype == DType::e8m0) subnormal_scope.emplace();

  const int reduction_count = problem_.batch.reduction.count;
  for (int reduction_index = 0; reduction_index < reduction_count; ++reduction_index) {
    const BatchOffsets offsets = advance_offsets(subproblem.offsets, problem_.batch.reduction, reduction_index);
    seek_view(gemm.a, problem_.a, offsets.a, tile.rows.begin, subproblem.k_range.begin);
    if (b.is_quantized()) quantized_view = make_quantized_view(b, offsets.b, first_column, subproblem.k_range.begin);
    else seek_view(gemm.b, b, offsets.b, first_column, subproblem.k_range.begin);
    gemm.k = subproblem.k_range.size();
    gemm.is_first = reduction_index == 0;
    gemm.is_last = reduction_index == reduction_count - 1;
    kernel.run_tile(gemm, workspace_.kernel);
  }
}

OutputView TileRunner::get_result_view(const Subproblem& subproblem, const Tile& tile) const {
  const DType dtype = problem_.result.dtype;
  const int64_t row = int64_t{subproblem.offsets.result} * problem_.shape.m + tile.rows.begin;
  char* data = get_element_address(problem_.result.data, row * problem_.shape.n + tile.columns.begin, dtype);
  return {data, dtype, int64_t{problem_.shape.n} * get_dtype_bytes(dtype)};
}

// A row of workspace_.gate_input has the layout of a pre-activation row, restricted to the tile's columns.
void TileRunner::run_gated_tile(const KernelEntry& kernel, const Subproblem& subproblem, const Tile& tile) const {
  const Epilogue& epilogue = problem_.epilogue;
  const GateLayout layout = get_pre_activation_layout(epilogue.gate.layout);
  const DType dtype = problem_.result.dtype;
  const int width = get_result_width(layout, problem_.shape.n);
  const int column_count = tile.columns.size();
  const int first_gate_column = get_gate_column(layout, tile.columns.begin);
  const int first_up_column = get_up_column(layout, width, tile.columns.begin);
  const int64_t up_offset = int64_t{get_up_column(layout, column_count, 0)} * get_dtype_bytes(dtype);
  const int64_t stride = int64_t{get_input_width(layout, column_count)} * get_dtype_bytes(dtype);

  const bool are_halves_adjacent = column_count == width && epilogue.gate.layout != GateLayout::separate;
  const bool is_contiguous = layout != GateLayout::halves || are_halves_adjacent;
  if (is_contiguous) {
    const Range columns{first_gate_column, first_gate_column + get_input_width(layout, column_count)};
    multiply_tile(kernel, subproblem, {tile.rows, columns}, {workspace_.gate_input, dtype, stride});
  } else {
    multiply_tile(kernel, subproblem, {tile.rows, {first_gate_column, first_gate_column + column_count}},
                  {workspace_.gate_input, dtype, stride});
    multiply_tile(kernel, subproblem, {tile.rows, {first_up_column, first_up_column + column_count}},
                  {workspace_.gate_input + up_offset, dtype, stride});
  }

  for (int row = tile.rows.begin; row < tile.rows.end; ++row) {
    const char* gate_input = workspace_.gate_input + (row - tile.rows.begin) * stride;
    if (subproblem.is_valid) {
      char* activation =
          get_element_address(epilogue.forward.activation, int64_t{row} * width + tile.columns.begin, dtype);
      kernel_table_.run_gate({dtype, epilogue.gate, column_count, gate_input, gate_input + up_offset}, activation);
    }
    if (!epilogue.forward.pre_activation) continue;
    char* pre_activation_row = get_element_address(epilogue.forward.pre_activation,
                                                   int64_t{epilogue.assignment_of_row[row]} * problem_.shape.n, dtype);
    std::memcpy(get_element_address(pre_activation_row, first_gate_column, dtype), gate_input,
                is_contiguous ? stride : up_offset);
    if (!is_contiguous) {
      std::memcpy(get_element_address(pre_activation_row, first_up_column, dtype), gate_input + up_offset, up_offset);
    }
  }
}

// With h the activation, w the routing weight and s = dy @ w_down^T in workspace_.gate_input: dh = w s, dw = h . s,
// and the down-projection's gradient is (w h)^T @ dy.
void TileRunner::run_gate_backward_tile(const KernelEntry& kernel, const Subproblem& subproblem,
                                        const Tile& tile) const {
  const Epilogue& epilogue = problem_.epilogue;
  const GateBackward& backward = epilogue.backward;
  const GateLayout layout = epilogue.gate.layout;
  const DType dtype = problem_.result.dtype;
  const int width = problem_.shape.n;
  const GateLayout pre_activation_layout = get_pre_activation_layout(layout);
  const int64_t pre_activation_columns = get_input_width<int64_t>(pre_activation_layout, width);
  const int64_t gradient_columns = get_input_width<int64_t>(layout, width);
  void* const up_gradient = layout == GateLayout::separate ? backward.up_gradient : backward.pre_activation_gradient;
  const int64_t stride = int64_t{tile.columns.size()} * get_dtype_bytes(dtype);
  multiply_tile(kernel, subproblem, tile, {workspace_.gate_input, dtype, stride});

  for (int row = tile.rows.begin; row < tile.rows.end; ++row) {
    const int64_t assignment = epilogue.assignment_of_row[row];
    const char* gate_input = workspace_.gate_input + (row - tile.rows.begin) * stride;
    const char* input = get_element_address(backward.pre_activation, assignment * pre_activation_columns, dtype);
    const int64_t gradient_row_offset = row * gradient_columns;
    for (int column = tile.columns.begin; column < tile.columns.end; column += kWeightGradientTileColumns) {
      const int64_t gate_index = get_gate_column<int64_t>(layout, column);
      const int64_t up_index = get_up_column<int64_t>(pre_activation_layout, width, column);
      const int column_count = std::min(kWeightGradientTileColumns, tile.columns.end - column);
      const GateSpan span{dtype, epilogue.gate, column_count, get_element_address(input, gate_index, dtype),
                          get_element_address(input, up_index, dtype)};
      GateGradientSpan gradients;
      gradients.cotangent = get_element_address(gate_input, column - tile.columns.begin, dtype);
      gradients.weight = read_accumulator(backward.weights, assignment, problem_.get_accumulator_dtype());
      gradients.gates = get_element_address(backward.pre_activation_gradient, gradient_row_offset + gate_index, dtype);
      gradients.ups =
          get_element_address(up_gradient, gradient_row_offset + get_up_column<int64_t>(layout, width, column), dtype);
      gradients.scaled_activation =
          get_element_address(backward.scaled_activation, int64_t{row} * width + column, dtype);
      const double dot_product = kernel_table_.run_gate_backward(span, gradients);
      write_accumulator(backward.weight_gradient,
                        assignment * backward.subtile_count + column / kWeightGradientTileColumns,
                        problem_.get_accumulator_dtype(), dot_product);
    }
  }
}

}  // namespace jaxgemm::cpu
