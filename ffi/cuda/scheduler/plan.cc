#include "cuda/scheduler/plan.h"

#include <algorithm>

#include "cuda/epilogue/plain_swiglu.h"
#include "cuda/errors.h"

namespace jaxgemm::cuda {
namespace {

// With fewer K tiles, a split's workspace traffic costs more than it saves.
constexpr int kMinSplitKTiles = 8;

// Returns the K tile count of a reduction if one group has all of K.
int get_max_k_tile_count(const Plan& plan, TileShape tile) {
  return cast_extent(int64_t{ceil_div(plan.shape.k, tile.block_k)} * plan.batch.reduction.count,
                     "the number of K tiles in a reduction");
}

// M-grouped work tiles have equal length, so split-K helps only if there are fewer tiles than clusters. It needs a
// memset of its counters, so this assumes even routing and not the worst case.
bool may_underfill_gpu(const Plan& plan, int resident_cluster_count) {
  const int64_t expected_row_count = int64_t{plan.shape.m} * plan.groups.count / std::max(plan.groups.size_count, 1);
  const int64_t expected_group_count = std::min<int64_t>(plan.groups.count, expected_row_count);
  const int64_t expected_tile_count =
      std::max<int64_t>(plan.matrix_tile_count, expected_group_count * plan.column_tile_count) *
      plan.batch.parallel.count;

  // With at most kMaxMemoryBoundRows rows per group, the GEMM is memory-bound, and half of the blocks saturate the
  // bandwidth.
  constexpr int kMaxMemoryBoundRows = 16;
  const int min_tile_count =
      plan.estimate_group_m() <= kMaxMemoryBoundRows ? resident_cluster_count / 2 : resident_cluster_count;
  return expected_tile_count < min_tile_count;
}

// Returns the maximum number of partials that the schedulers can use.
int get_required_partial_count(const Plan& plan, TileShape tile, int resident_cluster_count) {
  if (plan.batch_invariant || tile.has_high_register_pressure || get_max_k_tile_count(plan, tile) < kMinSplitKTiles) {
    return 0;
  }
  if (!plan.is_m_grouped()) return kPartialsPerBoundary * resident_cluster_count;
  return may_underfill_gpu(plan, resident_cluster_count) ? kMaxSplitRounds * resident_cluster_count : 0;
}

void set_gate_up_layout(Plan& plan) {
  const int half_width = get_result_width(GateLayout::halves, plan.shape.n);
  plan.interleaves_gate_up = interleaves_gate_up(plan);
  if (has_up_weights(plan)) {
    plan.up_start = 0;
    plan.stored_columns = half_width;
  } else {
    plan.up = {plan.b, plan.bias};
    plan.up_start = half_width;
    plan.stored_columns = plan.shape.n;
  }
  plan.up_byte_offset = intptr_t(plan.up.b.data) - intptr_t(plan.b.data);
}

void plan_bias_gradient(Plan& plan) {
  plan.result_rows = plan.shape.m;
  plan.result_columns = plan.shape.n;
  plan.shape = get_tiled_shape(plan);
  plan.bias_gradient_row = plan.shape.m > plan.result_rows ? plan.shape.m - kRowWeightColumns : INT32_MAX;
  plan.bias_gradient_column = plan.shape.n > plan.result_columns ? plan.shape.n - kRowWeightColumns : INT32_MAX;
}

void set_format_bits(Plan& plan) {
  if (!plan.b.is_quantized()) return;
  const QuantizationParams& quantization = plan.b.quantization;
  plan.value_bits = get_dtype_bits(quantization.values);
  plan.scale_bits = get_dtype_bits(quantization.scales.dtype);
  plan.zero_point_bits = quantization.zero_points.data ? get_dtype_bits(quantization.zero_points.dtype) : 0;
}

bool should_enable_work_stealing(const Plan& plan, TileShape tile, int resident_cluster_count) {
  const double batch_count = double(plan.batch.parallel.count) * plan.batch.reduction.count;
  const double flops = 2.0 * plan.shape.m * plan.shape.n * plan.shape.k * batch_count;
  const bool exceeds_min_flops = flops >= kMinWorkStealingFlops * resident_cluster_count * plan.cluster_size;
  const bool has_counter_space =
      plan.workspace.bytes >= kQueueCounterBytes && resident_cluster_count * sizeof(int) <= kQueueCounterBytes;
  return tile.supports_work_stealing && exceeds_min_flops && has_counter_space;
}

// Partitions the workspace into the partials, their counters and the work-stealing counters.
void partition_workspace(Plan& plan, TileShape tile, int resident_cluster_count) {
  const size_t queue_counter_bytes =
      should_enable_work_stealing(plan, tile, resident_cluster_count) ? kQueueCounterBytes : 0;
  const size_t partial_bytes =
      size_t(plan.cluster_size) * tile.rows * tile.columns * get_dtype_bytes(plan.get_accumulator_dtype());
  const size_t counter_bytes = size_t(plan.cluster_size) * tile.thread_group_count * sizeof(int);
  const size_t usable_bytes = std::min<size_t>(plan.workspace.bytes, kMaxExtent);  // the kernels index it with an int
  const size_t capacity = (usable_bytes - queue_counter_bytes) / (partial_bytes + counter_bytes);
  plan.max_partial_count = std::min<size_t>(get_required_partial_count(plan, tile, resident_cluster_count), capacity);

  plan.partials = plan.workspace.data;
  plan.counters =
      reinterpret_cast<int*>(static_cast<char*>(plan.workspace.data) + plan.max_partial_count * partial_bytes);
  plan.queue_counters = queue_counter_bytes > 0
                            ? plan.counters + plan.max_partial_count * plan.cluster_size * tile.thread_group_count
                            : nullptr;
  plan.counter_bytes = plan.max_partial_count * counter_bytes + queue_counter_bytes;
}

void plan_m_grouped(Plan& plan, int resident_cluster_count) {
  // Each boundary between groups, or between a group and padding rows, can add a row of work tiles.
  const int64_t boundary_count = plan.groups.is_dense ? 0 : std::min(plan.groups.count + 1, plan.shape.m);
  const int64_t unsplit_tile_count = plan.matrix_tile_count + boundary_count * plan.column_tile_count;
  plan.max_work_tile_count =
      cast_extent(unsplit_tile_count + plan.max_partial_count / plan.batch.parallel.count, "the number of tiles");
  plan.cluster_count =
      std::min<int64_t>(resident_cluster_count, int64_t{plan.max_work_tile_count} * plan.batch.parallel.count);
}

void plan_k_grouped(Plan& plan, TileShape tile, int resident_cluster_count) {
  // Each group adds one stream-K position for its epilogue, and if it is not empty, may add a K tile to each segment.
  const int64_t added_k_tiles = int64_t{std::min(plan.groups.count, plan.shape.k)} * plan.batch.reduction.count;
  cast_extent(get_max_k_tile_count(plan, tile) + added_k_tiles + plan.groups.count,
              "the number of K tiles in all groups");
  const int64_t output_tile_count =
      cast_extent(int64_t{plan.matrix_tile_count} * plan.batch.parallel.count, "the number of tiles");

  const int min_split_length = 2 + tile.split_cost;
  const int max_split_count = plan.max_partial_count > 0 ? get_max_k_tile_count(plan, tile) / min_split_length : 0;
  plan.cluster_count =
      std::min<int64_t>(resident_cluster_count, output_tile_count * std::max(plan.groups.count, max_split_count));
}

}  // namespace

GemmShape get_tiled_shape(const GemmProblem& problem) {
  GemmShape shape = problem.shape;
  int& extent = problem.wgrad.is_cotangent_a ? shape.n : shape.m;
  if (problem.wgrad.bias_gradient) extent = round_up(extent, kSubtileColumns) + kRowWeightColumns;
  return shape;
}

Plan make_plan(const GemmProblem& problem, TileShape tile, ClusterShape cluster_shape, int resident_block_count) {
  Plan plan{};
  static_cast<GemmProblem&>(plan) = problem;
  plan_bias_gradient(plan);
  set_format_bits(plan);
  plan.cluster_shape = cluster_shape;
  plan.cluster_size = cluster_shape == ClusterShape::m1n1 ? 1 : 2;
  plan.work_tile_rows = cluster_shape == ClusterShape::m2n1 ? 2 * tile.rows : tile.rows;
  plan.work_tile_columns = cluster_shape == ClusterShape::m1n2 ? 2 * tile.columns : tile.columns;
  plan.column_tile_count = ceil_div(plan.shape.n, plan.work_tile_columns);
  plan.matrix_tile_count =
      cast_extent(int64_t{ceil_div(plan.shape.m, plan.work_tile_rows)} * plan.column_tile_count, "the number of tiles");
  plan.has_plain_swiglu = has_plain_swiglu(problem);
  set_gate_up_layout(plan);

  const int resident_cluster_count = std::max(1, resident_block_count / plan.cluster_size);
  partition_workspace(plan, tile, resident_cluster_count);
  if (plan.is_m_grouped()) plan_m_grouped(plan, resident_cluster_count);
  else plan_k_grouped(plan, tile, resident_cluster_count);
  return plan;
}

void clear_counters(const Plan& plan, cudaStream_t stream) {
  if (plan.counter_bytes > 0) check_cuda(cudaMemsetAsync(plan.counters, 0, plan.counter_bytes, stream));
}

}  // namespace jaxgemm::cuda
