#include "cuda/cost_queries.h"

#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <cmath>

#include "cuda/gemm/sm90/entry.h"
#include "cuda/kernel_table.h"
#include "problem/errors.h"

namespace jaxgemm::cuda {
namespace {

constexpr Device kH100 = {132, 228 * 1024, 90, true};

// A non-null, aligned placeholder for any array. Kernel selection never dereferences a pointer.
alignas(16) constexpr int kPlaceholderArray[4] = {};

constexpr std::pair<const char*, double sm90::CostConstants::*> kConstantFields[] = {
    {"mma_time", &sm90::CostConstants::mma_time},
    {"ping_pong_mma_time", &sm90::CostConstants::ping_pong_mma_time},
    {"load_time", &sm90::CostConstants::load_time},
    {"l2_miss_cost", &sm90::CostConstants::l2_miss_cost},
    {"store_time", &sm90::CostConstants::store_time},
    {"cluster_stall_fraction", &sm90::CostConstants::cluster_stall_fraction},
    {"dram_terabytes_per_second", &sm90::CostConstants::dram_terabytes_per_second},
    {"schedule_stall_fraction", &sm90::CostConstants::schedule_stall_fraction},
};

Operand make_operand(DType dtype, int matrix_count, int rows, int columns, bool k_major) {
  return {kPlaceholderArray, dtype, matrix_count, rows, columns, k_major, nullptr, {}};
}

// Returns the GEMM of [m, k] rows by [group_count, k, n] weights, or by [group_count, n, k] if they are K-major.
GemmProblem make_m_grouped_gemm(DType dtype, int m, int k, int n, int group_count, bool is_k_major) {
  GemmProblem problem{};
  problem.shape = {m, n, k};
  problem.a = make_operand(dtype, 1, m, k, true);
  problem.b = make_operand(dtype, group_count, is_k_major ? n : k, is_k_major ? k : n, is_k_major);
  problem.result = {nullptr, dtype, 1, false};
  problem.groups = {GroupedAxis::m, false, group_count, group_count, kPlaceholderArray, nullptr};
  return problem;
}

// Returns the GEMM that computes the gradient of [group_count, k, n] weights.
GemmProblem make_wgrad_gemm(DType dtype, int row_count, int k, int n, int group_count) {
  GemmProblem problem{};
  problem.shape = {k, n, row_count};
  problem.a = make_operand(dtype, 1, row_count, k, false);
  problem.b = make_operand(dtype, 1, row_count, n, false);
  problem.result = {nullptr, dtype, group_count, false};
  problem.groups = {GroupedAxis::k, false, group_count, group_count, kPlaceholderArray, nullptr};
  return problem;
}

// GatherGemm in jaxgemm/_backends/protocol.py: kind, width, weight_bits and is_transposed.
using GatherGemm = std::tuple<std::string, int, int, bool>;

GemmProblem make_layer_gemm(const GatherGemm& gather_gemm, DType dtype, int row_count, int token_width, int group_count,
                            bool has_gather) {
  const auto& [kind, width, weight_bits, is_transposed] = gather_gemm;
  const int* gather = has_gather ? kPlaceholderArray : nullptr;
  if (kind == "wgrad") {
    GemmProblem problem = make_wgrad_gemm(dtype, row_count, is_transposed ? width : token_width,
                                          is_transposed ? token_width : width, group_count);
    (is_transposed ? problem.b : problem.a).gather = gather;
    return problem;
  }

  GemmProblem problem = make_m_grouped_gemm(dtype, row_count, token_width, width, group_count, is_transposed);
  problem.a.gather = gather;
  problem.epilogue.kind = kind == "gate" ? EpilogueKind::gate : EpilogueKind::gate_backward;
  problem.epilogue.gate = {Activation::silu, GateLayout::halves, 1, INFINITY, 0, false};
  if (weight_bits <= 8) {
    constexpr int kTypicalBlockLength = 128;
    const DType values = weight_bits == 4 ? DType::int4 : DType::int8;
    problem.b.quantization = {values, {kPlaceholderArray, DType::f32}, {}, kTypicalBlockLength, kTypicalBlockLength};
  } else if (weight_bits != 8 * get_dtype_bytes(dtype)) {
    problem.b.dtype = DType::bf16;
  }
  return problem;
}

// The target device is unknown during tracing, so this queries GPU 0, and assumes an H100 if there is no GPU. It
// creates no CUDA context.
bool targets_hopper() {
  int major;
  if (cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, 0) == cudaSuccess) {
    return JAXGEMM_SM90 && major == 9;
  }
  cudaGetLastError();
  return JAXGEMM_SM90;
}

// True if writing the sorted rows once is faster than a gather in each GEMM of `uses`. Before Hopper, all loads are
// cp.async, so a gather has no extra cost.
bool should_sort_rows(int row_count, int token_width, int group_count, int element_bytes,
                      const std::vector<GatherGemm>& uses) {
  if (row_count == 0 || element_bytes == get_dtype_bytes(DType::f64) || !targets_hopper()) return false;
  const DType dtype = element_bytes == get_dtype_bytes(DType::f32) ? DType::f32 : DType::bf16;
  double saved_time = 0;
  for (const GatherGemm& gather_gemm : uses) {
    const GemmProblem gathered_problem = make_layer_gemm(gather_gemm, dtype, row_count, token_width, group_count, true);
    const GemmProblem sorted_problem = make_layer_gemm(gather_gemm, dtype, row_count, token_width, group_count, false);
    if (select_default_candidate(sorted_problem, kH100).kernel != &sm90::kEntry) continue;
    // The wgmma TF32 kernel has no gather, and mma.sync has half of its throughput.
    constexpr double kMmaSyncCost = 2;
    const double sorted_time = sm90::estimate_default_time(sorted_problem, kH100).value();
    saved_time +=
        sm90::estimate_default_time(gathered_problem, kH100).value_or(kMmaSyncCost * sorted_time) - sorted_time;
  }
  return saved_time > sm90::estimate_memory_pass_time(double(row_count) * token_width * element_bytes);
}

// Returns the default config, and each Hopper config's time in microseconds under `constants`, for the pass `form` of a
// bf16 grouped GEMM whose forward pass is [m, k] by [group_count, k, n].
std::tuple<std::string, std::map<std::string, double>> estimate_h100_times(
    const std::string& form, int m, int k, int n, int group_count, const std::map<std::string, double>& constants) {
  require(form == "forward" || form == "dx" || form == "dw", "form must be forward, dx or dw, got ", form);
  const GemmProblem problem = form == "dw"   ? make_wgrad_gemm(DType::bf16, m, k, n, group_count)
                              : form == "dx" ? make_m_grouped_gemm(DType::bf16, m, n, k, group_count, true)
                                             : make_m_grouped_gemm(DType::bf16, m, k, n, group_count, false);
  sm90::CostConstants cost_constants;
  for (const auto& [name, field] : kConstantFields) cost_constants.*field = constants.at(name);
  std::map<std::string, double> times;
  for (const sm90::Estimate& estimate : sm90::estimate_candidates(problem, kH100, cost_constants)) {
    times[concatenate(Candidate{&sm90::kEntry, estimate.config})] = estimate.microseconds;
  }
  return {concatenate(select_default_candidate(problem, kH100)), times};
}

}  // namespace

void define_cost_queries(nanobind::module_& module) {
  using nanobind::arg;
  std::map<std::string, double> constants;
  for (const auto& [name, field] : kConstantFields) constants[name] = sm90::CostConstants{}.*field;
  module.attr("cost_constants") = constants;
  module.def("should_sort_rows", should_sort_rows, arg("row_count"), arg("token_width"), arg("group_count"),
             arg("element_bytes"), arg("uses"));
  module.def("estimate_h100_times", estimate_h100_times, arg("form"), arg("m"), arg("k"), arg("n"), arg("group_count"),
             arg("constants") = constants);
}

}  // namespace jaxgemm::cuda
