#include "cuda/gemm/sm90/cost_model.h"

#include <algorithm>
#include <cmath>

#include "cuda/epilogue/plain_swiglu.h"
#include "cuda/gemm/sm90/shapes.h"

namespace jaxgemm::cuda::sm90 {
namespace {

constexpr double kL2Bytes = 50e6;
constexpr double kLaunchTime = 3;

// These constants come from the kernels' times within a layer, in benchmarks/timings. A gather cost is the time per
// byte relative to a TMA load. A K-grouped GEMM gathers new rows in each K tile.
constexpr double kRowGatherCost = 1.2;
constexpr double kKGatherCost = 2.1;
constexpr double kGateTime = 2;

// These constants are estimates, and are not fitted to timings.
constexpr double kClusterLaunchTime = 1;
constexpr double kGateBackwardTime = 9;
constexpr double kTmaGateBackwardTime = 6;
constexpr double kGeneralGateCost = 1.7;  // relative to plain SwiGLU
constexpr double kDequantizeTime = 0.28;  // the time to dequantize one K tile's weights

// Returns a smooth maximum of the times of two overlapping operations. It exceeds the maximum most when x == y.
double estimate_overlapped_time(double x, double y) { return std::sqrt(std::hypot(x * x, y * y)); }

// Returns the expected number of tiles that cover one of `group_count` groups. Their sizes are unknown, so on average a
// group's last tile is half full.
double count_tiles_in_group(int extent, double group_count, int tile_extent) {
  if (group_count <= 1 || extent <= tile_extent) return ceil_div(std::max(extent, 1), tile_extent);
  return std::max(1.0, extent / group_count / tile_extent + 0.5);
}

class CostModel {
 public:
  CostModel(const GemmProblem& problem, const KernelConfig& config, TileShape tile, const CostConstants& constants)
      : problem_(problem), shape_(get_tiled_shape(problem)), config_(config), tile_(tile), constants_(constants) {
    // Rows are routed to all groups, local or not.
    const double group_count = std::max(problem_.groups.size_count, 1);
    const double nonempty_fraction =
        problem_.groups.is_dense ? 1 : -std::expm1(-problem_.get_grouped_extent() / group_count);
    nonempty_group_count_ = group_count * nonempty_fraction;
    local_fraction_ = problem_.groups.count / group_count;

    const double row_group_count = problem_.is_m_grouped() ? nonempty_group_count_ : 1;
    const double k_group_count = problem_.is_m_grouped() ? 1 : group_count;
    row_tile_count_ =
        count_tiles_in_group(shape_.m, row_group_count, tile_.rows * get_cluster_rows()) * get_cluster_rows();
    column_tile_count_ = ceil_div(shape_.n, tile_.columns * get_cluster_columns()) * get_cluster_columns();
    k_tile_count_ = count_tiles_in_group(shape_.k, k_group_count, tile_.block_k) * problem_.batch.reduction.count;
    total_tile_count_ = row_tile_count_ * column_tile_count_ * row_group_count * k_group_count * local_fraction_ *
                        problem_.batch.parallel.count;
    mean_tile_rows_ = std::min<double>(
        tile_.rows, count_tiles_in_group(shape_.m, row_group_count, kBoxExtent) * kBoxExtent / row_tile_count_);
  }

  double estimate_time(int sm_count) const {
    const double bytes_per_microsecond = constants_.dram_terabytes_per_second * 1e6;
    const double dram_time = (count_weight_bytes() + count_non_weight_bytes()) / bytes_per_microsecond;
    const double stall_time = get_stall_fraction() * count_weight_bytes() / bytes_per_microsecond;
    const double launch_time = kLaunchTime + (config_.cluster_shape == ClusterShape::m1n1 ? 0 : kClusterLaunchTime);
    return launch_time + estimate_overlapped_time(estimate_sm_time(sm_count), dram_time) + stall_time;
  }

 private:
  int get_cluster_rows() const { return config_.cluster_shape == ClusterShape::m2n1 ? 2 : 1; }
  int get_cluster_columns() const { return config_.cluster_shape == ClusterShape::m1n2 ? 2 : 1; }
  double get_matrix_bytes() const { return double(shape_.k) * shape_.n * get_weight_bits(problem_.b) / 8; }
  static double get_relative_area(double rows, double columns) {
    return rows * columns / (kMaxTileRows * kMaxTileColumns);
  }

  // Returns the bytes of the weights that an M-grouped GEMM reads, or of the gradients that a K-grouped one writes.
  double count_weight_bytes() const {
    if (!problem_.is_m_grouped()) {
      return double(shape_.m) * shape_.n * get_dtype_bytes(problem_.result.dtype) * problem_.result.matrix_count;
    }
    return get_matrix_bytes() *
           std::min<double>(problem_.b.matrix_count, nonempty_group_count_ * local_fraction_ * count_batch_elements());
  }

  // Returns the fraction of the weights' DRAM time that stalls the mainloop. This term is empirical: with shorter
  // groups, clusters are slower, and ping-pong is faster on an M-grouped GEMM and slower on a K-grouped one.
  double get_stall_fraction() const {
    const double schedule_fraction =
        config_.ping_pong != problem_.is_m_grouped() ? constants_.schedule_stall_fraction : 0;
    if (config_.cluster_shape == ClusterShape::m1n1) return schedule_fraction;
    // A cluster along N stalls less on narrow gradients.
    constexpr double kWideRowLength = 4096;
    const bool is_cluster_along_n = !problem_.is_m_grouped() && config_.cluster_shape == ClusterShape::m1n2;
    return schedule_fraction +
           constants_.cluster_stall_fraction * (is_cluster_along_n ? std::min(shape_.n / kWideRowLength, 1.0) : 1);
  }

  double count_non_weight_bytes() const {
    const double m = shape_.m, n = shape_.n, k = shape_.k;
    const double operand_bytes =
        (m * k + (problem_.is_m_grouped() ? 0 : k * n)) * get_dtype_bytes(problem_.a.dtype) * local_fraction_;
    // The gate's backward pass reads two arrays of the result's size, and writes three.
    const double result_array_count = problem_.epilogue.kind == EpilogueKind::gate_backward ? 5 : 1;
    const double result_bytes =
        result_array_count * m * n * get_dtype_bytes(problem_.result.dtype) * problem_.result.matrix_count;
    return operand_bytes * count_batch_elements() + (problem_.is_m_grouped() ? result_bytes : 0);
  }

  double count_batch_elements() const { return double(problem_.batch.parallel.count) * problem_.batch.reduction.count; }

  double estimate_mma_time() const {
    if (get_weight_path(problem_) == WeightPath::shared_memory) {
      return constants_.mma_time * get_relative_area(tile_.rows, tile_.columns) +
             (config_.ping_pong ? constants_.ping_pong_mma_time : 0);
    }
    // With weights in registers, a group's last tile uses a narrower wgmma.
    const double mma_time = constants_.mma_time * get_relative_area(mean_tile_rows_, tile_.columns);
    return estimate_overlapped_time(mma_time, problem_.b.is_quantized() ? kDequantizeTime : 0);
  }

  // Blocks become desynchronised, so they get no L2 reuse from each other on a weight matrix that exceeds L2.
  double estimate_load_time() const {
    const double miss_fraction = problem_.is_m_grouped() ? std::min(get_matrix_bytes() / (2 * kL2Bytes), 1.0) : 0;
    const double gather_cost = problem_.is_m_grouped() ? kRowGatherCost : kKGatherCost;
    const double a_cost = problem_.a.gather ? gather_cost : 1;
    const double b_cost = (problem_.b.gather ? gather_cost : 1) + constants_.l2_miss_cost * miss_fraction;
    const double a_rows = mean_tile_rows_ / get_cluster_columns();
    const double b_rows = shape_.n / column_tile_count_ / get_cluster_rows() * get_weight_bits(problem_.b) /
                          (8 * get_dtype_bytes(problem_.a.dtype));
    const double weighted_rows = a_rows * a_cost + b_rows * b_cost;
    return constants_.load_time * weighted_rows / (kMaxTileRows + kMaxTileColumns);
  }

  // Returns the epilogue time of one tile if both consumer warpgroups share it.
  double estimate_epilogue_time() const {
    const double relative_area = get_relative_area(mean_tile_rows_, tile_.columns);
    if (problem_.epilogue.kind == EpilogueKind::store) {
      return relative_area * constants_.store_time * get_dtype_bytes(problem_.result.dtype) / 2;
    }
    if (config_.has_tma_gate) return relative_area * kTmaGateBackwardTime;
    const double plain_swiglu_time = problem_.epilogue.kind == EpilogueKind::gate ? kGateTime : kGateBackwardTime;
    return relative_area * plain_swiglu_time * (has_plain_swiglu(problem_) ? 1 : kGeneralGateCost);
  }

  double estimate_sm_time(int sm_count) const {
    const double k_tile_time = estimate_overlapped_time(estimate_mma_time(), estimate_load_time());
    const double mainloop_time = k_tile_count_ * k_tile_time;
    const double epilogue_time = estimate_epilogue_time();
    // In ping-pong, one warpgroup takes twice as long for its epilogue, which overlaps the other warpgroup's mainloop.
    const double tile_time =
        config_.ping_pong ? std::max(mainloop_time, mainloop_time / 2 + epilogue_time) : mainloop_time + epilogue_time;

    const double wave_count = total_tile_count_ / sm_count;
    const bool is_tile_count_known = problem_.groups.size_count <= 1 || !problem_.is_m_grouped();
    const double rounded_wave_count = is_tile_count_known || wave_count < 1 ? std::ceil(wave_count) : wave_count + 0.5;
    // Split-K and stream-K remove wave quantisation, but need a memset of their counters.
    const bool may_split = !tile_.has_high_register_pressure && (wave_count < 1 || !problem_.is_m_grouped());
    const double split_time =
        wave_count * tile_time + (tile_.split_cost + kFinalReductionCost) * k_tile_time + kLaunchTime;
    return may_split ? std::min(rounded_wave_count * tile_time, split_time) : rounded_wave_count * tile_time;
  }

  const GemmProblem& problem_;
  GemmShape shape_;
  KernelConfig config_;
  TileShape tile_;
  CostConstants constants_;

  double nonempty_group_count_;
  double local_fraction_;  // the fraction of the groups that is local to this device
  // Tile counts for one group:
  double row_tile_count_;
  double column_tile_count_;
  double k_tile_count_;
  double total_tile_count_;  // for all groups
  double mean_tile_rows_;    // the mean rows per tile, rounded up to full boxes
};

}  // namespace

double estimate_time(const GemmProblem& problem, const KernelConfig& config, TileShape tile, int sm_count,
                     const CostConstants& constants) {
  return CostModel(problem, config, tile, constants).estimate_time(sm_count);
}

double estimate_memory_pass_time(double bytes) {
  return kLaunchTime + bytes / (CostConstants{}.dram_terabytes_per_second * 1e6);
}

}  // namespace jaxgemm::cuda::sm90
