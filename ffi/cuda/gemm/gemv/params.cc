#include "cuda/gemm/gemv/params.h"

#include <algorithm>

#include "cuda/alignment.h"

namespace jaxgemm::cuda::gemv {
namespace {

constexpr int kBankRowBytes = 128;

int floor_log2(int value) { return 31 - __builtin_clz(value); }

int get_value_bits(const Operand& b) { return b.is_quantized() ? get_dtype_bits(b.quantization.values) : 16; }

int get_stored_columns(const Operand& b) { return b.k_major ? b.rows : b.columns; }

bool blocks_span_warp_columns(const GemmProblem& problem, int block_columns) {
  if (block_columns >= get_stored_columns(problem.b)) return true;
  const bool has_unaligned_half =
      interleaves_gate_up(problem) && !has_up_weights(problem) && problem.shape.n / 2 % kWarpColumns != 0;
  return block_columns % kWarpColumns == 0 && !has_unaligned_half;
}

Scaling select_scaling(const Operand& b, const ScaleLayout& layout) {
  const QuantizationParams& quantization = b.quantization;
  if (!b.is_quantized()) return Scaling::none;
  if (layout.block_k_log2 < floor_log2(kFragmentK)) {
    const bool is_nvfp4 = quantization.values == DType::e2m1 && !quantization.zero_points.data && !layout.is_per_k;
    return is_nvfp4 ? Scaling::short_blocks : Scaling::general;
  }
  if (!quantization.zero_points.data) return Scaling::symmetric;
  return is_integer_value_dtype(quantization.values) && is_integer_value_dtype(quantization.zero_points.dtype)
             ? Scaling::integer_zero_points
             : Scaling::general;
}

WeightSource make_source(const Operand& b, const Bias& bias, int first_column) {
  auto cast_to_bytes = [](const void* data) { return static_cast<const char*>(data); };
  const QuantizationParams& quantization = b.quantization;
  return {cast_to_bytes(b.data), cast_to_bytes(quantization.scales.data), cast_to_bytes(quantization.zero_points.data),
          cast_to_bytes(bias.data), first_column};
}

void set_sources(Params& params) {
  const bool has_two_sources = interleaves_gate_up(params);
  params.source_tile_columns_log2 = params.tile_columns_log2 - has_two_sources;
  params.source_columns = params.shape.n >> has_two_sources;
  params.stored_columns = get_stored_columns(params.b);
  params.sources[0] = make_source(params.b, params.bias, 0);
  params.sources[1] = has_up_weights(params) ? make_source(params.up.b, params.up.bias, 0)
                                             : make_source(params.b, params.bias, params.source_columns);
  params.row_bytes = int64_t{params.b.columns} * params.value_bits / 8;
  params.matrix_bytes = params.row_bytes * params.b.rows;
}

// The padding of each row avoids bank conflicts, here and in make_stage_layout.
void set_table_layout(Params& params) {
  ScaleLayout& layout = params.scale_layout;
  const int window_entry_count = (layout.is_per_k ? kWarpColumns : 1) * kScalesPerThread << params.split_k_log2;
  const int64_t window_k = int64_t{window_entry_count} << (layout.is_per_k ? 0 : layout.block_k_log2);
  layout.window_k_mask = std::min<int64_t>(window_k - 1, INT32_MAX);
  layout.half_window_blocks = window_k / 2 >> layout.block_k_log2;
  if (layout.is_per_k) {
    layout.table_pitch = window_entry_count * sizeof(float);
    layout.half_window_bytes = layout.table_pitch / 2;
    layout.table_bytes = (layout.table_pitch << params.tile_columns_log2) / kWarpColumns;
  } else {
    layout.table_pitch = (sizeof(float) << params.tile_columns_log2) + (params.split_k_log2 == 0 ? 2 : 1) * kChunkBytes;
    layout.half_window_bytes = window_entry_count / 2 * layout.table_pitch;
    layout.table_bytes = round_up(2 * layout.half_window_bytes, kBankRowBytes);
  }
}

StageLayout make_stage_layout(const Params& params) {
  const int tile_columns = 1 << params.tile_columns_log2;
  StageLayout stage{};
  stage.row_chunks_log2 =
      floor_log2((params.b.k_major ? params.tile_k : tile_columns) * params.value_bits / 8 / kChunkBytes);
  stage.activation_offset = tile_columns * params.tile_k * params.value_bits / 8;
  const int quad_bytes =
      4 * get_lane_k(params.value_bits, params.b.k_major, params.scaling) * get_dtype_bytes(params.a.dtype);
  stage.activation_pitch = params.tile_k * get_dtype_bytes(params.a.dtype) + quad_bytes;
  stage.bytes = round_up(stage.activation_offset + kTileRows * stage.activation_pitch, kBankRowBytes);
  stage.first_offset = (params.scale_layout.zero_point_bits ? 2 : 1) * params.scale_layout.table_bytes;
  stage.last_offset = stage.first_offset + (params.stage_count - 1) * stage.bytes;
  return stage;
}

// Each non-empty row range leaves at most kTileRows - 1 rows of a tile unused. The padding rows are two more ranges.
int get_max_row_tiles(const GemmProblem& problem) {
  const int64_t range_count =
      problem.groups.is_dense ? 1 : int64_t{problem.groups.count} + (problem.result.zero_fills_padding_rows ? 2 : 0);
  return (problem.shape.m + std::min<int64_t>(range_count, problem.shape.m) * (kTileRows - 1)) / kTileRows;
}

}  // namespace

std::optional<ScaleLayout> make_scale_layout(const GemmProblem& problem) {
  if (!problem.b.is_quantized()) return ScaleLayout{};
  const QuantizationParams& quantization = problem.b.quantization;
  ScaleLayout layout{};
  layout.scale_bits = get_dtype_bits(quantization.scales.dtype);
  layout.zero_point_bits = quantization.zero_points.data ? get_dtype_bits(quantization.zero_points.dtype) : 0;
  if (std::max(layout.scale_bits, layout.zero_point_bits) > 32) return std::nullopt;

  const int block_k = problem.b.k_major ? quantization.block_columns : quantization.block_rows;
  const bool spans_k = block_k >= problem.shape.k;
  layout.block_k_log2 = spans_k ? 31 : floor_log2(block_k);
  if (!spans_k && block_k != 1 << layout.block_k_log2) return std::nullopt;
  layout.k_block_count = ceil_div<int64_t>(problem.shape.k, block_k);
  layout.block_columns = problem.b.k_major ? quantization.block_rows : quantization.block_columns;
  layout.is_per_k = !spans_k && block_k < kMmaK;
  if (layout.is_per_k && !blocks_span_warp_columns(problem, layout.block_columns)) return std::nullopt;

  // The kernel addresses scales by a 32-bit index.
  const int64_t scales_per_row = ceil_div<int64_t>(problem.b.columns, quantization.block_columns);
  const int64_t scales_per_matrix = ceil_div<int64_t>(problem.b.rows, quantization.block_rows) * scales_per_row;
  if (scales_per_matrix > UINT32_MAX / problem.b.matrix_count) return std::nullopt;
  layout.matrix_stride = scales_per_matrix;
  layout.column_stride = problem.b.k_major ? scales_per_row : 1;
  layout.k_stride = problem.b.k_major ? 1 : scales_per_row;
  return layout;
}

Params make_params(const GemmProblem& problem, const KernelConfig& config) {
  Params params{};
  static_cast<GemmProblem&>(params) = problem;
  params.value_bits = get_value_bits(params.b);
  params.scale_layout = make_scale_layout(problem).value();
  params.scaling = select_scaling(params.b, params.scale_layout);
  params.tile_columns_log2 = floor_log2(config.tile_columns);
  params.split_k_log2 = floor_log2(config.split_k);
  params.tile_k = config.split_k * get_warp_k(params.value_bits);
  params.k_tile_count = ceil_div(params.shape.k, params.tile_k);
  params.stage_count = config.stage_count;
  params.column_tile_count = ceil_div(params.shape.n, config.tile_columns);
  params.row_tile_count = get_max_row_tiles(params);
  set_sources(params);
  if (params.b.is_quantized()) set_table_layout(params);
  params.stage = make_stage_layout(params);
  return params;
}

Grid make_grid(const Params& params) {
  const int pipeline_bytes =
      params.stage.first_offset + std::min(params.stage_count, params.k_tile_count) * params.stage.bytes;
  const int accumulator_rows = kTileRows << params.split_k_log2;
  const int epilogue_bytes = accumulator_rows * ((1 << params.tile_columns_log2) + kAccumulatorPadding) * sizeof(float);
  const int64_t block_count = int64_t{params.row_tile_count} * params.column_tile_count * params.batch.parallel.count;
  return {block_count, 1 << (params.tile_columns_log2 + params.split_k_log2), std::max(pipeline_bytes, epilogue_bytes)};
}

}  // namespace jaxgemm::cuda::gemv
