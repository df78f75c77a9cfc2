#include "cuda/gemm/gemv/entry.h"

#include <algorithm>

#include "cuda/alignment.h"
#include "cuda/formats.h"
#include "cuda/gemm/gemv/params.h"

namespace jaxgemm::cuda::gemv {
namespace {

struct Variant {
  int tile_columns, split_k, stage_count;
};

constexpr Variant kVariants[] = {{32, 8, 3}, {32, 4, 3}, {64, 4, 3}, {64, 2, 3}, {128, 2, 3}, {128, 1, 4}};

bool is_chunk_multiple(int64_t element_count, const Operand& b) {
  const int bits = b.is_quantized() ? get_dtype_bits(b.quantization.values) : 8 * get_dtype_bytes(b.dtype);
  return element_count * bits % (8 * kChunkBytes) == 0;
}

bool has_aligned_arrays(const Operand& b) {
  return is_aligned(b.data) && is_aligned(b.quantization.scales.data) && is_aligned(b.quantization.zero_points.data);
}

bool supports_problem(const GemmProblem& problem, const Device& device) {
  const bool has_mma =
      problem.a.dtype == DType::f16 || (problem.a.dtype == DType::bf16 && device.has_ampere_instructions());
  if (!has_mma || problem.b.dtype != problem.a.dtype || problem.epilogue.kind == EpilogueKind::gate_backward) {
    return false;
  }
  if (!problem.is_m_grouped() || problem.batch.reduction.count != 1 || !problem.a.k_major || problem.b.gather) {
    return false;
  }
  if (problem.shape.k == 0 || problem.a.rows == 0 || problem.b.matrix_count == 0) return false;
  if (!has_aligned_rows(problem.a) || !has_aligned_arrays(problem.b) ||
      !is_chunk_multiple(problem.b.columns, problem.b)) {
    return false;
  }
  if (has_up_weights(problem) && !has_aligned_arrays(problem.up.b)) return false;
  if (reads_up_half_at_row_offset(problem) && !is_chunk_multiple(problem.shape.n / 2, problem.b)) return false;
  if (problem.b.is_quantized() && !has_packed_decoders(problem.b.quantization)) return false;
  return make_scale_layout(problem).has_value();
}

KernelConfig make_config(const Variant& variant, const Device& device) {
  const LoadMethod load_method = device.has_ampere_instructions() ? LoadMethod::cp_async : LoadMethod::registers;
  KernelConfig config = {Arithmetic::mma, load_method, kTileRows, variant.tile_columns};
  config.split_k = variant.split_k;
  // Synchronous copies gain nothing from a third stage.
  config.stage_count = device.has_ampere_instructions() ? variant.stage_count : 2;
  return config;
}

std::vector<KernelConfig> list_configs(const GemmProblem&, const Device& device) {
  std::vector<KernelConfig> configs;
  for (const Variant& variant : kVariants) configs.push_back(make_config(variant, device));
  return configs;
}

bool can_implement(const GemmProblem& problem, const KernelConfig& config, const Device& device) {
  if (!supports_problem(problem, device)) return false;
  constexpr int kReservedSharedBytes = 2560;  // for the driver and the kernel's static shared memory
  const Params params = make_params(problem, config);
  const Grid grid = make_grid(params);
  const bool has_aligned_chunks =
      problem.b.k_major || is_chunk_multiple(1 << params.source_tile_columns_log2, problem.b);
  const bool has_full_warp_tiles =
      !params.scale_layout.is_per_k || 1 << params.source_tile_columns_log2 >= kWarpColumns;
  return has_aligned_chunks && has_full_warp_tiles && grid.block_count <= kMaxExtent &&
         grid.shared_bytes + kReservedSharedBytes <= device.sm_shared_bytes;
}

// Returns the number of non-empty row tiles if routing is even.
int64_t estimate_row_tiles(const GemmProblem& problem) {
  const int64_t local_row_count =
      int64_t{problem.shape.m} * problem.groups.count / std::max(problem.groups.size_count, 1);
  const int64_t active_group_count = std::clamp<int64_t>(local_row_count, 1, std::max(problem.groups.count, 1));
  return std::max(active_group_count, ceil_div(local_row_count, kTileRows)) * problem.batch.parallel.count;
}

Priority get_priority(const GemmProblem& problem, const KernelConfig&, const Device& device) {
  // Each row tile of a group converts its weights again.
  const bool is_decoding = problem.shape.m <= 2 * kTileRows || problem.estimate_group_m() <= 12;
  if (problem.batch_invariant || !problem.b.is_quantized() || !is_decoding) return Priority::on_request;

  // A large K with few tiles needs split-K across blocks, which this kernel lacks.
  constexpr int kLargeK = 16384;
  const int64_t max_block_count = estimate_row_tiles(problem) * ceil_div(problem.shape.n, kWarpColumns);
  const bool needs_split_k = problem.shape.k > kLargeK && max_block_count < device.sm_count / 4;
  return needs_split_k ? Priority::on_request : Priority::quantized_decoding;
}

// The criteria, most important first: a tile must read at least kMinRowBytes contiguous bytes of the weights, the grid
// must have enough warps to keep every SM's loads in flight, and a lower split_k has less overhead for each weight.
Cost estimate_cost(const GemmProblem& problem, const KernelConfig& config, const Device& device) {
  constexpr int kMinRowBytes = 128;
  constexpr int kMinWarpsPerSm = 5;
  const Params params = make_params(problem, config);
  const int row_bytes =
      (problem.b.k_major ? params.tile_k : 1 << params.source_tile_columns_log2) * params.value_bits / 8;
  const int64_t warp_count = estimate_row_tiles(problem) * ceil_div(problem.shape.n, kWarpColumns) * config.split_k;
  const int64_t warp_deficit = std::max<int64_t>(kMinWarpsPerSm * device.sm_count - warp_count, 0);
  return {double(std::max(kMinRowBytes - row_bytes, 0)), double(warp_deficit), double(config.split_k),
          double(config.tile_columns)};
}

void launch(const GemmProblem& problem, const KernelConfig& config, const Device&, cudaStream_t stream) {
  const Params params = make_params(problem, config);
  if (problem.a.dtype == DType::f16) launch_for_type<DType::f16>(params, stream);
  else launch_for_type<DType::bf16>(params, stream);
}

}  // namespace

const KernelEntry kEntry = {"gemv", list_configs, can_implement, get_priority, estimate_cost, nullptr, launch};

}  // namespace jaxgemm::cuda::gemv
