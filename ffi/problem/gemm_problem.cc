#include "problem/gemm_problem.h"

namespace jaxgemm {
namespace {

void concatenate_matrices(Operand& operand, int matrix_count) {
  operand.rows *= matrix_count;
  operand.matrix_count = 1;
}

}  // namespace

GemmProblem fold_batch_axes(GemmProblem problem) {
  const bool is_parallel = problem.batch.parallel.rank > 0;
  BatchAxes& axes = is_parallel ? problem.batch.parallel : problem.batch.reduction;
  const bool has_one_axis = problem.batch.parallel.rank + problem.batch.reduction.rank == 1;
  if (!problem.groups.is_dense || !has_one_axis || axes.count == 0) return problem;
  // Quantization blocks restart at each matrix, so a quantized operand cannot be concatenated.
  if (problem.a.is_quantized()) return problem;

  const BatchOffsets stride = axes.stride[0];
  if (stride.a == 0 || int64_t{axes.count} * problem.a.rows > kMaxExtent) return problem;

  if (is_parallel && problem.a.k_major && stride.b == 0 && stride.bias == 0) {
    concatenate_matrices(problem.a, axes.count);
    problem.shape.m *= axes.count;
    problem.result.matrix_count = 1;
    axes = {};
  } else if (!is_parallel && !problem.a.k_major && !problem.b.k_major && stride.b != 0) {
    if (problem.b.is_quantized()) return problem;
    concatenate_matrices(problem.a, axes.count);
    concatenate_matrices(problem.b, axes.count);
    problem.shape.k *= axes.count;
    axes = {};
  }
  return problem;
}

GemmProblem make_bias_gradient_gemm(const GemmProblem& problem) {
  GemmProblem bias_problem = problem;
  const WgradEpilogue& wgrad = problem.wgrad;
  Operand row_weights{};
  row_weights.data = wgrad.row_weights;
  row_weights.dtype = problem.get_compute_dtype();
  row_weights.matrix_count = 1;
  row_weights.rows = problem.shape.k;
  row_weights.columns = kRowWeightColumns;
  (wgrad.is_cotangent_a ? bias_problem.b : bias_problem.a) = row_weights;
  (wgrad.is_cotangent_a ? bias_problem.shape.n : bias_problem.shape.m) = kRowWeightColumns;
  bias_problem.result.data = wgrad.bias_gradient;
  bias_problem.result.dtype = DType::f32;
  bias_problem.wgrad = {wgrad.group_scales, nullptr, nullptr, false};
  return bias_problem;
}

}  // namespace jaxgemm
