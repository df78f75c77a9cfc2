// The GEMV kernel for a b stored as [K, N]. It is bound by the bandwidth of reading b.
//
// Memory bandwidth peaks with a few long sequential streams. So K is divided into kKnStreamCount ranges, and pass i of
// the microkernel reads row i of each range.
#pragma once

#include "cpu/gemm/packed_gemm.h"

namespace jaxgemm::cpu::JAXGEMM_ISA {

// Zen 3 is fastest with eight streams and hardware prefetch alone. Zen 5, with AVX-512's wider panels, then reaches
// half its bandwidth for m >= 2, and needs four streams with software prefetch.
constexpr bool kUsesSoftwarePrefetch = kVectorBytes == 64;
constexpr int kKnStreamCount = kUsesSoftwarePrefetch ? 4 : 8;

// Requires gemm.m <= mr. Leaves at least the last row of b to the packed GEMM, so that the last panel of every row read
// here may cross the end of its row.
template <class Tile>
void run_gemv_kn(const TileGemm& gemm, void* workspace_memory) {
  using Math = typename Tile::Math;
  using Accumulator = typename Tile::Accumulator;
  constexpr LoadSideEffect kSideEffect = kUsesSoftwarePrefetch ? LoadSideEffect::prefetch : LoadSideEffect::none;
  constexpr int kMaxPassCount = 4096 / kKnStreamCount;
  constexpr int kKPerPass = kKnStreamCount * Tile::kKr;
  static_assert(Tile::kMr * get_padded_stride<Accumulator>(kMaxPassCount * kKnStreamCount) * sizeof(Accumulator) <=
                sizeof(KernelWorkspace::packed_a));
  KernelWorkspace& workspace = *static_cast<KernelWorkspace*>(workspace_memory);
  Accumulator* const packed_a = reinterpret_cast<Accumulator*>(workspace.packed_a);

  MicrokernelParams<Accumulator> params{};
  params.k_step_count = kKnStreamCount;
  params.panel_count = ceil_div(gemm.n, Tile::kNr);
  params.b_row_stride = gemm.b.stride;
  params.initial_values_stride = get_accumulator_stride<Accumulator, Tile::kNr>(gemm);
  params.output = workspace.accumulators;
  params.output_row_stride = params.initial_values_stride * sizeof(Accumulator);
  params.output_panel_stride = Tile::kNr * sizeof(Accumulator);
  Prefetcher no_op_prefetcher;

  TileGemm remaining_gemm = gemm;
  while (remaining_gemm.k > kKPerPass) {
    const int pass_count = min((remaining_gemm.k - 1) / kKPerPass, kMaxPassCount);
    const int k_count = pass_count * kKPerPass;
    params.a_row_stride = get_padded_stride<Accumulator>(pass_count * kKnStreamCount);
    params.a_k_stride = pass_count;
    params.b_k_stride = pass_count * Tile::kKr * gemm.b.stride;
    pack_rows<Math>(remaining_gemm.a, {0, gemm.m, 0, k_count}, packed_a, int(params.a_row_stride));
    for (int pass = 0; pass < pass_count; ++pass) {
      params.a = packed_a + pass;
      params.b = remaining_gemm.b.data + pass * Tile::kKr * gemm.b.stride;
      params.initial_values =
          remaining_gemm.is_first ? nullptr : reinterpret_cast<const Accumulator*>(workspace.accumulators);
      multiply_in_place<Tile, kSideEffect>(params, gemm.m, gemm.b.dtype, no_op_prefetcher);
      remaining_gemm.is_first = false;
    }
    remaining_gemm.k -= k_count;
    remaining_gemm.a.data += k_count * get_dtype_bytes(gemm.a.dtype);
    remaining_gemm.b.data += k_count * gemm.b.stride;
  }
  run_packed_gemm<Tile>(remaining_gemm, workspace_memory);
}

template <class Tile>
constexpr KernelEntry make_gemv_kn_entry(const char* name) {
  KernelEntry entry{};
  entry.name = name;
  entry.block_sizes = {Tile::kMr, Tile::kNr, Tile::kKr, Tile::kMr};
  entry.workspace_bytes = sizeof(KernelWorkspace);
  entry.can_implement = [](const GemmProblem& problem) {
    const Operand& b = problem.b;
    if (!problem.a.k_major || b.k_major || b.gather || b.is_quantized()) return false;
    // A panel that crosses the end of a row must end within the next row.
    const bool has_wide_rows = int64_t{b.columns} * get_dtype_bytes(b.dtype) >= Tile::kNrVectors * kVectorBytes;
    return has_wide_rows && matches_operand_types<typename Tile::Math>(problem);
  };
  entry.is_preferred = [](const GemmProblem&, const SubproblemShape& shape, SelectionPolicy policy) {
    // With a larger m, the packed GEMM's arithmetic usually hides the latency of its prefetches.
    constexpr int kMaxRows = kUsesSoftwarePrefetch ? 5 : 3;
    constexpr int kMinK = 64;
    return shape.m <= (policy == SelectionPolicy::in_place ? Tile::kMr : kMaxRows) && shape.k >= kMinK;
  };
  entry.run_tile = run_gemv_kn<Tile>;
  return entry;
}

}  // namespace jaxgemm::cpu::JAXGEMM_ISA
