#include "cuda/gemm/quantized/entry.h"

#include "cuda/alignment.h"
#include "cuda/formats.h"
#include "cuda/gemm/quantized/dequantize_params.h"
#include "cuda/gemm/quantized/variants.h"
#include "cuda/scheduler/workspace.h"

namespace jaxgemm::cuda::quantized {
namespace {

// True if no warp tile crosses the end of K or the gate/up boundary, and all stored rows are 16-byte aligned.
bool has_full_warp_tiles(const GemmProblem& problem) {
  const bool has_up_half_offset = interleaves_gate_up(problem) && !has_up_weights(problem);
  const bool has_aligned_up_half =
      !has_up_half_offset || get_result_width(GateLayout::halves, problem.shape.n) % kWarpTileExtent == 0;
  const bool has_aligned_values = is_aligned(problem.b.data) && is_aligned(problem.up.b.data);
  const bool has_aligned_value_rows =
      int64_t{problem.b.columns} * get_dtype_bits(problem.b.quantization.values) % (8 * kChunkBytes) == 0;
  return problem.shape.k % kWarpTileExtent == 0 && has_aligned_up_half && has_aligned_values && has_aligned_value_rows;
}

std::vector<KernelConfig> list_configs(const GemmProblem& problem, const Device& device) {
  std::vector<KernelConfig> configs;
  if (!problem.b.is_quantized() || get_dtype_bytes(problem.a.dtype) != 2) return configs;
  for (const Variant& variant : kVariants) {
    const bool is_built = variant.arithmetic != Arithmetic::wgmma || device.supports_sm90;
    if (is_built && variant.supports_arch(device.code_arch, problem.a.dtype)) configs.push_back(variant.get_config());
  }
  return configs;
}

bool can_implement(const GemmProblem& problem, const KernelConfig&, const Device&) {
  const bool has_supported_rows =
      problem.a.k_major && has_aligned_rows(problem.a) && problem.batch.reduction.count == 1;
  return has_supported_rows && has_full_warp_tiles(problem) && has_packed_decoders(problem.b.quantization) &&
         make_dequantize_params(problem);
}

Priority get_priority(const GemmProblem&, const KernelConfig&, const Device&) { return Priority::packed_weights; }

// Each row tile of a group dequantizes its weights again, so the smallest tile_rows is preferred only if most groups
// fit in one such tile, and the largest otherwise. wgmma breaks ties.
Cost estimate_cost(const GemmProblem& problem, const KernelConfig& config, const Device&) {
  const bool is_decoding =
      !problem.batch_invariant && (problem.shape.m <= kDecodingRows || problem.estimate_group_m() <= 12);
  return {double(is_decoding ? config.tile_rows : -config.tile_rows), double(config.arithmetic != Arithmetic::wgmma)};
}

void launch(const GemmProblem& problem, const KernelConfig& config, const Device& device, cudaStream_t stream) {
  if (config.arithmetic == Arithmetic::mma) {
    launch_variant<Arithmetic::mma>(problem, config, device.sm_count, stream);
  } else if constexpr (JAXGEMM_SM90) {
    launch_variant<Arithmetic::wgmma>(problem, config, device.sm_count, stream);
  }
}

}  // namespace

const KernelEntry kEntry = {
    "quantized", list_configs, can_implement, get_priority, estimate_cost, get_split_k_workspace_bytes, launch};

}  // namespace jaxgemm::cuda::quantized
