// The XLA FFI handlers, generic over the backend. They validate and unpack buffers, so no kernel depends on XLA.
//
// A backend is a struct with these static members, where C is ContextOf<Backend>:
//
//   using Context = ...;        ffi::PlatformStream<...> or ffi::ThreadPool
//   const char* kPrefix;        the prefix of its custom call names
//   bool kSupportsCudaGraphs;   its calls may be captured in a CUDA graph
//   bool kHasInitializer;       it has `void initialize()`, which XLA calls before a program's first execution
//   bool kIsGpu;                it has `wgrad` and `scatter_rows`
//
//   void gemm(const GemmProblem&, const KernelRequest&, C);     supports any Epilogue
//   void swiglu(const Swiglu&, C);
//   void swiglu_backward(const SwigluBackward&, C);
//   void route(const RoutingProblem&, C);
//   void combine(const CombineProblem&, C);
//   void wgrad(const GemmProblem&, const KernelRequest&, C);    supports a WgradEpilogue
//   void scatter_rows(const RowScatter&, C);
//
// Each function accepts an empty problem, and throws std::invalid_argument for one that it cannot implement. Python
// uses the remaining members to compute result shapes:
//
//   int kSubtileColumns;        the number of columns summed into one element of GateBackward::weight_gradient
//   int get_routing_partition_count(int64_t assignment_count);
//   int kMaxRoutingPartitions;                             its upper bound, for symbolic shapes
//   int64_t get_workspace_bytes(const WorkspaceQuery&);
//   int64_t get_max_workspace_bytes(bool is_k_grouped);    its upper bound, for symbolic shapes
#pragma once

#include <map>
#include <string>

#include "xla/binding.h"
#include "xla/unpack_gemm.h"
#include "xla/unpack_moe.h"

namespace jaxgemm {

// The parameters of each function are its custom call's operands and results, in order.
template <class Backend>
struct Handlers {
  using Context = ContextOf<Backend>;

  static void handle_gemm(Context context, ffi::Dictionary attributes, Buffer a, Buffer b, Buffer bias, Buffer scales,
                          Buffer zero_points, Buffer layer, Buffer sizes, Buffer origin, Buffer gather, Result result,
                          Result workspace) {
    const GemmBuffers buffers{a, {b, bias, scales, zero_points}, layer, sizes, origin, gather, *workspace};
    Backend::gemm(unpack_gemm(attributes, buffers, *result), unpack_kernel_request(attributes), context);
  }

  static void handle_wgrad(Context context, ffi::Dictionary attributes, Buffer a, Buffer b, Buffer bias, Buffer scales,
                           Buffer zero_points, Buffer layer, Buffer sizes, Buffer origin, Buffer gather,
                           Buffer group_scales, Buffer row_weights, Result result, Result bias_gradient,
                           Result workspace) {
    const GemmBuffers buffers{a, {b, bias, scales, zero_points}, layer, sizes, origin, gather, *workspace};
    const GemmProblem problem = unpack_wgrad(attributes, buffers, *result, {group_scales, row_weights, *bias_gradient});
    Backend::wgrad(problem, unpack_kernel_request(attributes), context);
  }

  static void handle_gated_gemm(Context context, ffi::Dictionary attributes, Buffer a, Buffer b, Buffer bias,
                                Buffer scales, Buffer zero_points, Buffer layer, Buffer sizes, Buffer origin,
                                Buffer gather, Buffer assignment_of_row, Buffer up_b, Buffer up_bias, Buffer up_scales,
                                Buffer up_zero_points, Result activation, Result pre_activation, Result workspace) {
    const GemmBuffers buffers{a, {b, bias, scales, zero_points}, layer, sizes, origin, gather, *workspace};
    const WeightBuffers up{up_b, up_bias, up_scales, up_zero_points};
    const GateForwardBuffers gate{assignment_of_row, up, *activation, *pre_activation};
    Backend::gemm(unpack_gated_gemm(attributes, buffers, gate), unpack_kernel_request(attributes), context);
  }

  static void handle_gated_gemm_backward(Context context, ffi::Dictionary attributes, Buffer a, Buffer b, Buffer bias,
                                         Buffer scales, Buffer zero_points, Buffer layer, Buffer sizes, Buffer origin,
                                         Buffer gather, Buffer assignment_of_row, Buffer pre_activation, Buffer weights,
                                         Result pre_activation_gradient, Result up_gradient, Result scaled_activation,
                                         Result weight_gradient, Result workspace) {
    const GemmBuffers buffers{a, {b, bias, scales, zero_points}, layer, sizes, origin, gather, *workspace};
    const GateBackwardBuffers gate{
        assignment_of_row, pre_activation,     weights,          *pre_activation_gradient,
        *up_gradient,      *scaled_activation, *weight_gradient,
    };
    const GemmProblem problem = unpack_gated_gemm_backward(attributes, buffers, gate, Backend::kSubtileColumns);
    Backend::gemm(problem, unpack_kernel_request(attributes), context);
  }

  static void handle_swiglu(Context context, ffi::Dictionary attributes, Buffer x, Buffer y, Result result) {
    Backend::swiglu(unpack_swiglu(attributes, {x, y}, *result), context);
  }

  static void handle_swiglu_backward(Context context, ffi::Dictionary attributes, Buffer x, Buffer y, Buffer cotangent,
                                     Result dx, Result dy) {
    Backend::swiglu_backward(unpack_swiglu_backward(attributes, {x, y}, cotangent, {*dx, *dy}), context);
  }

  static void handle_route(Context context, ffi::Dictionary, Buffer expert_ids, Result sizes, Result assignment_of_row,
                           Result token_of_row, Result row_of_assignment, Result histograms) {
    const RoutingBuffers buffers{expert_ids,         *sizes,     *assignment_of_row, *token_of_row,
                                 *row_of_assignment, *histograms};
    Backend::route(unpack_routing(buffers), context);
  }

  static void handle_combine(Context context, ffi::Dictionary, Buffer rows, Buffer row_of_assignment, Buffer weights,
                             Result result) {
    Backend::combine(unpack_combine(rows, row_of_assignment, weights, *result), context);
  }

  static void handle_scatter_rows(Context context, ffi::Dictionary, Buffer tokens, Buffer row_of_assignment,
                                  Buffer row_factors, Result rows) {
    Backend::scatter_rows(unpack_row_scatter(tokens, row_of_assignment, row_factors, *rows), context);
  }

  // Maps each custom call's name to its handler.
  static std::map<std::string, XLA_FFI_Handler*> list_handlers() {
    const std::string prefix = Backend::kPrefix;
    std::map<std::string, XLA_FFI_Handler*> handlers = {
        {prefix + "product", call_handler<Backend, handle_gemm>},
        {prefix + "gated_product", call_handler<Backend, handle_gated_gemm>},
        {prefix + "gated_product_backward", call_handler<Backend, handle_gated_gemm_backward>},
        {prefix + "swiglu", call_handler<Backend, handle_swiglu>},
        {prefix + "swiglu_backward", call_handler<Backend, handle_swiglu_backward>},
        {prefix + "route", call_handler<Backend, handle_route>},
        {prefix + "combine", call_handler<Backend, handle_combine>},
    };
    if constexpr (Backend::kIsGpu) {
      handlers.emplace(prefix + "wgrad", call_handler<Backend, handle_wgrad>);
      handlers.emplace(prefix + "scatter_rows", call_handler<Backend, handle_scatter_rows>);
    }
    return handlers;
  }
};

}  // namespace jaxgemm
