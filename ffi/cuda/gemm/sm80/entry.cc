#include "cuda/gemm/sm80/entry.h"

#include "cuda/alignment.h"
#include "cuda/gemm/sm80/variants.h"
#include "cuda/scheduler/workspace.h"
#include "problem/errors.h"

namespace jaxgemm::cuda::sm80 {
namespace {

std::vector<KernelConfig> list_configs(const GemmProblem& problem, const Device& device) {
  std::vector<KernelConfig> configs;
  for (const Variant& variant : kVariants) {
    const bool supports_types =
        variant.dtype == problem.get_compute_dtype() && (!problem.b.is_quantized() || variant.can_dequantize());
    if (supports_types && variant.supports_arch(device.code_arch)) configs.push_back(variant.get_config());
  }
  return configs;
}

bool can_implement(const GemmProblem& problem, const KernelConfig& config, const Device&) {
  const bool rounds_to_tf32 = problem.get_compute_dtype() == DType::f32 && config.arithmetic == Arithmetic::mma;
  if (rounds_to_tf32 && problem.true_f32) return false;
  return config.load_method == LoadMethod::registers || has_aligned_operands(problem);
}

Priority get_priority(const GemmProblem&, const KernelConfig&, const Device&) { return Priority::fallback; }

// Prefers tensor cores, then cp.async, and then the largest tile_rows, or the smallest if the groups have few rows.
Cost estimate_cost(const GemmProblem& problem, const KernelConfig& config, const Device&) {
  const bool has_few_rows = !problem.batch_invariant && problem.estimate_group_m() <= 64;
  return {double(config.arithmetic != Arithmetic::mma), double(config.load_method != LoadMethod::cp_async),
          double(has_few_rows ? config.tile_rows : -config.tile_rows)};
}

using Launcher = void (*)(const GemmProblem&, const KernelConfig&, int, cudaStream_t);

Launcher get_launcher(DType dtype, Arithmetic arithmetic) {
  constexpr Arithmetic kMma = Arithmetic::mma;
  constexpr Arithmetic kFma = Arithmetic::fma;
  const bool is_mma = arithmetic == kMma;
  switch (dtype) {
    case DType::f16: return launch_variant<DType::f16, kMma>;
    case DType::bf16: return is_mma ? launch_variant<DType::bf16, kMma> : launch_variant<DType::bf16, kFma>;
    case DType::f32: return is_mma ? launch_variant<DType::f32, kMma> : launch_variant<DType::f32, kFma>;
    case DType::f64: return launch_variant<DType::f64, kFma>;
    default: throw_invalid_argument("dtype must be f16, bf16, f32 or f64, got ", dtype);
  }
  return nullptr;
}

void launch(const GemmProblem& problem, const KernelConfig& config, const Device& device, cudaStream_t stream) {
  get_launcher(problem.get_compute_dtype(), config.arithmetic)(problem, config, device.sm_count, stream);
}

}  // namespace

const KernelEntry kEntry = {
    "sm80", list_configs, can_implement, get_priority, estimate_cost, get_split_k_workspace_bytes, launch};

}  // namespace jaxgemm::cuda::sm80
