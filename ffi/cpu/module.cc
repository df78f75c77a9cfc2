// The CPU backend, as the Python module jaxgemm_kernels.cpu.
#include "xla/module.h"

#include "cpu/elementwise/swiglu.h"
#include "cpu/gemm_driver.h"
#include "cpu/instruction_sets.h"
#include "cpu/moe/routing.h"
#include "cpu/scheduler/split_k.h"
#include "cpu/scheduler/tile_runner.h"

namespace jaxgemm::cpu {
namespace {

ThreadPool wrap_thread_pool(ffi::ThreadPool& pool) {
  auto schedule = [&pool](std::function<void()> task) { pool.Schedule(std::move(task)); };
  return {int(pool.num_threads()), schedule};
}

struct Backend {
  using Context = ffi::ThreadPool;
  static constexpr const char* kPrefix = "jaxgemm_cpu_";
  static constexpr bool kSupportsCudaGraphs = false;
  static constexpr bool kHasInitializer = false;
  static constexpr bool kIsGpu = false;

  static void gemm(const GemmProblem& problem, const KernelRequest& request, Context pool) {
    run_gemm(problem, request, wrap_thread_pool(pool));
  }
  static void swiglu(const Swiglu& arguments, Context pool) { run_swiglu(arguments, wrap_thread_pool(pool)); }
  static void swiglu_backward(const SwigluBackward& arguments, Context pool) {
    run_swiglu_backward(arguments, wrap_thread_pool(pool));
  }
  static void route(const RoutingProblem& routing, Context) { run_route(routing); }
  static void combine(const CombineProblem& problem, Context pool) { run_combine(problem, wrap_thread_pool(pool)); }

  static constexpr int kSubtileColumns = kWeightGradientTileColumns;
  static constexpr int kMaxRoutingPartitions = kRoutingPartitionCount;
  static int get_routing_partition_count(int64_t) { return kRoutingPartitionCount; }
  static int64_t get_workspace_bytes(const WorkspaceQuery& query) { return get_split_k_workspace_bytes(query); }
  static int64_t get_max_workspace_bytes(bool) { return kMaxSplitKWorkspaceBytes; }
};

}  // namespace
}  // namespace jaxgemm::cpu

NB_MODULE(cpu, module) {
  using namespace jaxgemm::cpu;
  jaxgemm::define_module<Backend>(module);
  module.attr("instruction_set") = get_instruction_set().name;

  nanobind::list available_names;
  for (const InstructionSet& set : list_available_instruction_sets()) available_names.append(set.name);
  module.attr("instruction_sets") = available_names;
}
