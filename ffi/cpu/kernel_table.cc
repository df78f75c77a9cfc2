// The kernel table. This file is compiled once per instruction set, into the namespace JAXGEMM_ISA.
#include "cpu/kernel_table.h"

#include "cpu/elementwise/gate_kernel.h"
#include "cpu/elementwise/weighted_sum.h"
#include "cpu/gemm/packed_gemm.h"
#include "cpu/gemm/small_batch.h"
#include "cpu/gemv/gemv_kn.h"
#include "cpu/gemv/gemv_nk.h"
#include "cpu/quantized/gemv_kn.h"
#include "cpu/quantized/gemv_nk.h"
#include "cpu/quantized/gemv_nk_integer.h"

namespace jaxgemm::cpu::JAXGEMM_ISA {
namespace {

using F32Math = UpcastMath<float>;
using F64Math = UpcastMath<double>;

// The GEMM kernels, in descending priority. For each operand type, the last entry implements every problem.
constexpr KernelEntry kGemmKernels[] = {
#if JAXGEMM_VECTOR_BYTES >= 32
    make_quantized_gemv_nk_integer_entry("quantized_gemv_nk_integer"),
#endif
    make_quantized_gemv_nk_entry("quantized_gemv_nk"),
    make_quantized_gemv_kn_entry("quantized_gemv_kn"),

#if JAXGEMM_BF16_PAIRS
    make_small_batch_entry<DefaultRegisterTile<Bf16PairMath>>("small_batch"),
    make_gemv_nk_entry<Bf16PairMath>("gemv_nk"),
    make_gemv_swap_ab_entry<Bf16PairMath>("gemv_swap_ab"),
    make_gemv_kn_entry<DefaultRegisterTile<Bf16PairMath>>("gemv_kn"),
#endif
    make_small_batch_entry<DefaultRegisterTile<F32Math>>("small_batch"),
    make_gemv_nk_entry<F32Math>("gemv_nk"),
    make_gemv_swap_ab_entry<F32Math>("gemv_swap_ab"),
    make_gemv_kn_entry<DefaultRegisterTile<F32Math>>("gemv_kn"),

    make_small_batch_entry<DefaultRegisterTile<F64Math>>("small_batch"),
    make_gemv_nk_entry<F64Math>("gemv_nk"),
    make_gemv_swap_ab_entry<F64Math>("gemv_swap_ab"),
    make_gemv_kn_entry<DefaultRegisterTile<F64Math>>("gemv_kn"),

#if JAXGEMM_BF16_PAIRS
    make_packed_gemm_entry<DefaultRegisterTile<Bf16PairMath>>("packed_gemm"),
#endif
    make_packed_gemm_entry<DefaultRegisterTile<F32Math>>("packed_gemm"),
    make_packed_gemm_entry<DefaultRegisterTile<F64Math>>("packed_gemm"),
};

constexpr int kGemmKernelCount = sizeof(kGemmKernels) / sizeof(KernelEntry);
static_assert(kGemmKernelCount <= kMaxKernelCount);

constexpr bool are_entries_within_limits() {
  for (const KernelEntry& kernel : kGemmKernels) {
    const BlockSizes& sizes = kernel.block_sizes;
    if (sizes.mc > kMaxTileRows || sizes.mc % sizes.mr != 0 || sizes.nr > kMaxNr) return false;
    if (kernel.workspace_bytes > kMaxKernelWorkspaceBytes) return false;
  }
  return true;
}
static_assert(are_entries_within_limits());

void run_gate(const GateSpan& span, void* result) {
  dispatch_gate_kernel(span, [result](auto kernel) { kernel.run_forward(result); });
}

double run_gate_backward(const GateSpan& span, const GateGradientSpan& gradients) {
  double dot_product = 0;
  dispatch_gate_kernel(span, [&](auto kernel) { dot_product = kernel.run_backward(gradients); });
  return dot_product;
}

void sum_rows(const WeightedSum& sum) {
  dispatch_element(sum.rows.dtype, [&](auto element) {
    using Element = decltype(element);
    dispatch_result_element<typename Element::Accumulator>(
        sum.result_type, [&](auto result) { compute_weighted_sum<Element, decltype(result)>(sum); });
  });
}

}  // namespace

extern const KernelTable kKernelTable = {kGemmKernels, kGemmKernelCount, run_gate, run_gate_backward, sum_rows};

}  // namespace jaxgemm::cpu::JAXGEMM_ISA
