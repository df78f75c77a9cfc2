// The CUDA backend, as the Python module jaxgemm_kernels.cuda.
#include "xla/module.h"

#include "cuda/cost_queries.h"
#include "cuda/epilogue/subtiles.h"
#include "cuda/kernel_table.h"
#include "cuda/launch.h"
#include "cuda/launch_gemm.h"
#include "cuda/moe/launch.h"
#include "cuda/moe/row_scatter.h"
#include "cuda/scheduler/workspace.h"

namespace jaxgemm::cuda {
namespace {

struct Backend {
  using Context = ffi::PlatformStream<cudaStream_t>;
  static constexpr const char* kPrefix = "jaxgemm_";
  static constexpr bool kSupportsCudaGraphs = true;
  static constexpr bool kHasInitializer = true;
  static constexpr bool kIsGpu = true;

  static void initialize() { load_kernels(); }
  static void gemm(const GemmProblem& problem, const KernelRequest& request, cudaStream_t stream) {
    launch_gemm(problem, request, stream);
  }
  static void wgrad(const GemmProblem& problem, const KernelRequest& request, cudaStream_t stream) {
    launch_wgrad(problem, request, stream);
  }
  static void swiglu(const Swiglu& problem, cudaStream_t stream) { launch_swiglu(problem, stream); }
  static void swiglu_backward(const SwigluBackward& problem, cudaStream_t stream) {
    launch_swiglu_backward(problem, stream);
  }
  static void route(const RoutingProblem& routing, cudaStream_t stream) { launch_route(routing, stream); }
  static void combine(const CombineProblem& problem, cudaStream_t stream) { launch_combine(problem, stream); }
  static void scatter_rows(const RowScatter& problem, cudaStream_t stream) { launch_row_scatter(problem, stream); }

  static constexpr int kSubtileColumns = cuda::kSubtileColumns;
  static constexpr int kMaxRoutingPartitions = cuda::kMaxRoutingPartitions;
  static int get_routing_partition_count(int64_t assignment_count) {
    return cuda::get_routing_partition_count(assignment_count);
  }
  static int64_t get_workspace_bytes(const WorkspaceQuery& query) { return cuda::get_workspace_bytes(query); }
  static int64_t get_max_workspace_bytes(bool is_k_grouped) { return cuda::get_max_workspace_bytes(is_k_grouped); }
};

}  // namespace
}  // namespace jaxgemm::cuda

NB_MODULE(cuda, module) {
  jaxgemm::define_module<jaxgemm::cuda::Backend>(module);
  jaxgemm::cuda::define_cost_queries(module);
  module.attr("architectures") = JAXGEMM_ARCHITECTURES;
  module.attr("row_weight_columns") = jaxgemm::kRowWeightColumns;
}
