#include "cuda/gemm/sm90/entry.h"

#include <algorithm>

#include "cuda/alignment.h"
#include "cuda/epilogue/plain_swiglu.h"
#include "cuda/formats.h"
#include "cuda/gemm/sm90/shapes.h"
#include "cuda/scheduler/plan.h"
#include "cuda/scheduler/workspace.h"
#include "cuda/tma/tensor_map.h"

namespace jaxgemm::cuda::sm90 {
namespace {

// A tensor map cannot have an empty axis.
bool fits_tensor_map(const Operand& operand) {
  return operand.matrix_count > 0 && operand.rows > 0 && operand.rows <= tma::kMaxRows;
}

// Each wgmma has one scale for each column, and a box of packed values must be 16-byte aligned.
bool can_dequantize(const GemmProblem& problem) {
  const QuantizationParams& quantization = problem.b.quantization;
  const int block_k = problem.b.k_major ? quantization.block_columns : quantization.block_rows;
  const bool has_aligned_slices =
      problem.shape.k % kScaleGranularity == 0 && (block_k % kScaleGranularity == 0 || block_k >= problem.shape.k);
  const bool has_f64 = quantization.scales.dtype == DType::f64 ||
                       (quantization.zero_points.data && quantization.zero_points.dtype == DType::f64);
  const int chunk_values = 8 * kChunkBytes / get_dtype_bits(quantization.values);
  const bool has_aligned_half = !reads_up_half_at_row_offset(problem) ||
                                get_result_width(GateLayout::halves, problem.shape.n) % chunk_values == 0;
  return get_dtype_bytes(problem.a.dtype) == tma::kElementBytes && has_aligned_slices && !has_f64 &&
         problem.b.columns % chunk_values == 0 && has_aligned_half;
}

bool supports_operand_types(const GemmProblem& problem) {
  if (problem.a.dtype != problem.b.dtype) return false;
  switch (get_weight_path(problem)) {
    case WeightPath::shared_memory: return get_dtype_bytes(problem.a.dtype) == tma::kElementBytes;
    case WeightPath::dequantized: return has_packed_decoders(problem.b.quantization) && can_dequantize(problem);
    case WeightPath::tf32: return !problem.true_f32;
  }
  return false;
}

bool supports_problem(const GemmProblem& problem) {
  if (!supports_operand_types(problem) || problem.shape.k == 0) return false;
  const bool can_load = has_aligned_operands(problem) && fits_tensor_map(problem.a) && fits_tensor_map(problem.b);
  const bool has_aligned_bias = is_aligned(problem.bias.data) && is_aligned(problem.up.bias.data);
  const bool has_aligned_result =
      is_aligned(problem.result.data) && problem.shape.n % get_chunk_length(problem.get_compute_dtype()) == 0;
  return can_load && has_aligned_bias && has_aligned_result && problem.shape.m <= tma::kMaxRows;
}

// A cluster shares an operand by TMA multicast, which a gathered operand does not use.
bool supports_multicast(const GemmProblem& problem, ClusterShape cluster_shape) {
  switch (cluster_shape) {
    case ClusterShape::m1n1: return true;
    case ClusterShape::m2n1: return !problem.b.gather;
    case ClusterShape::m1n2: return !problem.a.gather;
  }
  return false;
}

template <class Shape>
bool supports_shape(const GemmProblem& problem, ClusterShape cluster_shape) {
  if (Shape::kWeightPath != WeightPath::shared_memory) {
    const bool has_one_segment = problem.is_m_grouped() && problem.batch.reduction.count == 1;
    // Operand A dominates a 256-row tile's loads, so only the multicast of A is supported.
    const bool supports_cluster_shape =
        cluster_shape == ClusterShape::m1n1 || (cluster_shape == ClusterShape::m1n2 && Shape::kHighRegisterPressure);
    return has_one_segment && problem.a.k_major && supports_cluster_shape &&
           !(Shape::kHighRegisterPressure && problem.has_gather());
  }
  if (Shape::kIsGateBackward) {
    const bool has_full_subtiles = problem.shape.n % kSubtileColumns == 0 && !problem.bias.data;
    return problem.epilogue.kind == EpilogueKind::gate_backward && has_plain_swiglu(problem) && has_full_subtiles &&
           supports_multicast(problem, cluster_shape);
  }
  // A swap-AB tile has fewer rows of A than a full box, which TMA can load only if A is K-major.
  if (Shape::kSwapAB) return problem.a.k_major && cluster_shape == ClusterShape::m1n1;
  if (Shape::kHighRegisterPressure) {
    const bool has_only_tma_loads =
        problem.is_m_grouped() && problem.batch.reduction.count == 1 && !problem.has_gather();
    return has_only_tma_loads && problem.epilogue.kind == EpilogueKind::store;
  }
  return supports_multicast(problem, cluster_shape);
}

// Calls visit(Shape{}) for the shape of a listed config.
template <class Visitor>
void dispatch_shape(const GemmProblem& problem, const KernelConfig& config, Visitor visit) {
  const WeightPath weight_path = get_weight_path(problem);
  for_each_shape([&](auto shape) {
    if (shape.kWeightPath == weight_path && config == shape.get_config(config.cluster_shape)) visit(shape);
  });
}

std::vector<KernelConfig> list_configs(const GemmProblem& problem, const Device& device) {
  std::vector<KernelConfig> configs;
  if (!device.supports_sm90) return configs;
  for_each_shape([&](auto shape) {
    if (shape.kWeightPath != get_weight_path(problem)) return;
    for (const ClusterShape cluster_shape : {ClusterShape::m1n1, ClusterShape::m2n1, ClusterShape::m1n2}) {
      configs.push_back(shape.get_config(cluster_shape));
    }
  });
  return configs;
}

bool can_implement(const GemmProblem& problem, const KernelConfig& config, const Device&) {
  bool is_supported = false;
  dispatch_shape(problem, config,
                 [&](auto shape) { is_supported = supports_shape<decltype(shape)>(problem, config.cluster_shape); });
  return is_supported && supports_problem(problem);
}

// One config must be efficient for any m, so a cluster extends only along N, and only if both blocks have a tile.
KernelConfig get_batch_invariant_config(const GemmProblem& problem) {
  if (get_weight_path(problem) == WeightPath::dequantized) return QuantizedPrefill::get_config(ClusterShape::m1n1);
  if (get_weight_path(problem) == WeightPath::tf32) return Tf32::get_config(ClusterShape::m1n1);
  const bool has_even_column_tiles = ceil_div(problem.shape.n, PingPong::kTile.columns) % 2 == 0;
  const bool uses_cluster = has_even_column_tiles && supports_multicast(problem, ClusterShape::m1n2);
  return PingPong::get_config(uses_cluster ? ClusterShape::m1n2 : ClusterShape::m1n1);
}

Priority get_priority(const GemmProblem& problem, const KernelConfig& config, const Device&) {
  if (problem.batch_invariant) {
    return config == get_batch_invariant_config(problem) ? Priority::tma : Priority::on_request;
  }

  // The cost model has no timings of the decoding tile on groups that need several row tiles.
  const bool is_decoding =
      problem.shape.m <= Decoding::kTile.rows || problem.estimate_group_m() <= Decoding::kTile.rows / 2;
  if (!is_decoding && config == Decoding::get_config(ClusterShape::m1n1)) return Priority::on_request;

  const bool fills_boxes = std::min({problem.shape.m, problem.shape.n, problem.shape.k}) > kBoxExtent / 2;
  return fills_boxes ? Priority::tma : Priority::underfilled_tma;
}

double estimate_config_time(const GemmProblem& problem, const KernelConfig& config, const Device& device,
                            const CostConstants& constants = {}) {
  double microseconds = 0;
  dispatch_shape(problem, config, [&](auto shape) {
    microseconds = estimate_time(problem, config, shape.kTile, device.sm_count, constants);
  });
  return microseconds;
}

Cost estimate_cost(const GemmProblem& problem, const KernelConfig& config, const Device& device) {
  return {estimate_config_time(problem, config, device)};
}

// Returns the bytes of the split-K partials and the work-stealing counters.
int64_t get_workspace_bytes(const WorkspaceQuery& query) {
  return std::min(get_split_k_workspace_bytes(query) + kQueueCounterBytes, get_max_workspace_bytes(query.is_k_grouped));
}

void launch(const GemmProblem& problem, const KernelConfig& config, const Device& device, cudaStream_t stream) {
  dispatch_shape(problem, config, [&](auto shape) {
    if constexpr (JAXGEMM_SM90) launch_shape<decltype(shape)>(problem, config.cluster_shape, device.sm_count, stream);
  });
}

// True if extending the tiles over the bias gradient is faster than a second GEMM, which reads the cotangent again.
bool should_fuse_bias_gradient(const GemmProblem& problem, const KernelConfig& config, const Device& device) {
  // TMA loads the row weights into a stage that a gather would overwrite.
  const Operand& input = problem.wgrad.is_cotangent_a ? problem.b : problem.a;
  if (input.gather || !is_aligned(problem.wgrad.row_weights)) return false;

  GemmProblem without_bias = problem;
  without_bias.wgrad.bias_gradient = nullptr;
  const int cotangent_columns = problem.wgrad.is_cotangent_a ? problem.shape.m : problem.shape.n;
  const double cotangent_bytes = double(problem.shape.k) * cotangent_columns * tma::kElementBytes;
  const double unfused_time =
      estimate_config_time(without_bias, config, device) + estimate_memory_pass_time(cotangent_bytes);
  return estimate_config_time(problem, config, device) < unfused_time;
}

}  // namespace

const KernelEntry kEntry = {"sm90",        list_configs,        can_implement, get_priority,
                            estimate_cost, get_workspace_bytes, launch,        should_fuse_bias_gradient};

std::vector<Estimate> estimate_candidates(const GemmProblem& problem, const Device& device,
                                          const CostConstants& constants) {
  std::vector<Estimate> estimates;
  for (const KernelConfig& config : list_configs(problem, device)) {
    if (can_implement(problem, config, device)) {
      estimates.push_back({config, estimate_config_time(problem, config, device, constants)});
    }
  }
  return estimates;
}

std::optional<double> estimate_default_time(const GemmProblem& problem, const Device& device) {
  std::optional<double> min_time;
  for (const auto& [config, microseconds] : estimate_candidates(problem, device)) {
    if (get_priority(problem, config, device) == Priority::on_request) continue;
    if (!min_time || microseconds < *min_time) min_time = microseconds;
  }
  return min_time;
}

}  // namespace jaxgemm::cuda::sm90
