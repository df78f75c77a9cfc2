#include "cuda/launch_gemm.h"

#include "cuda/errors.h"
#include "cuda/formats.h"
#include "cuda/kernel_table.h"

namespace jaxgemm::cuda {
namespace {

void clear_result(const GemmProblem& problem, cudaStream_t stream) {
  const size_t element_count = size_t(problem.result.matrix_count) * problem.shape.m * problem.shape.n;
  check_cuda(cudaMemsetAsync(problem.result.data, 0, element_count * get_dtype_bytes(problem.result.dtype), stream));
}

// Returns the candidate that request.config names, or else `default_candidate`. Logs it if request.label is set.
Candidate apply_request(const KernelRequest& request, const Candidate& default_candidate, const GemmProblem& problem,
                        const Device& device) {
  return resolve_config(request, default_candidate, [&] { return list_candidates(problem, device); });
}

// Returns false, and launches and logs nothing, if the bias gradient should be a second GEMM.
bool try_launch_fused_wgrad(const GemmProblem& problem, const KernelRequest& request, cudaStream_t stream) {
  if (problem.is_empty()) return false;
  const Device device = get_current_device();
  const Candidate candidate =
      apply_request({request.config, {}}, select_default_candidate(problem, device), problem, device);
  const auto should_fuse = candidate.kernel->should_fuse_bias_gradient;
  if (!should_fuse || !should_fuse(problem, candidate.config, device)) return false;
  apply_request({{}, request.label}, candidate, problem, device);  // only logs the launch
  candidate.kernel->launch(problem, candidate.config, device, stream);
  return true;
}

}  // namespace

void launch_gemm(const GemmProblem& unfolded_problem, const KernelRequest& request, cudaStream_t stream) {
  const GemmProblem problem = fold_batch_axes(unfolded_problem);
  if (problem.is_empty()) return;
  if (problem.batch.reduction.count == 0) return clear_result(problem, stream);
  require(!problem.b.is_quantized() || has_decoders(problem.b.quantization),
          "kValueFormats in ffi/cuda/formats.h has no entry for the format of the weights' values or zero points");
  const Device device = get_current_device();
  const Candidate candidate = apply_request(request, select_default_candidate(problem, device), problem, device);
  candidate.kernel->launch(problem, candidate.config, device, stream);
}

void launch_wgrad(const GemmProblem& problem, const KernelRequest& request, cudaStream_t stream) {
  if (!problem.wgrad.bias_gradient) return launch_gemm(problem, request, stream);
  if (try_launch_fused_wgrad(problem, request, stream)) return;

  // Without the bias gradient's rows or columns the tile count differs, so this GEMM has its own default config.
  GemmProblem without_bias = problem;
  without_bias.wgrad.bias_gradient = nullptr;
  launch_gemm(without_bias, request, stream);
  launch_gemm(make_bias_gradient_gemm(problem), {}, stream);
}

}  // namespace jaxgemm::cuda
