// The GEMV kernel for quantised weights stored as [N, K]: dot products in f32.
#pragma once

#include "cpu/quantized/row_streams.h"

namespace jaxgemm::cpu::JAXGEMM_ISA {

struct QuantizedDotParams {
  const float* packed_a;
  int packed_a_stride;
  int k_count;                       // rounded up to a multiple of the step size
  int first_block_size, block_size;  // quantisation block sizes along K, in elements
  int byte_offset_shift;             // converts a k index to a byte offset in the stored format
  int accumulator_stride;            // the stride between the accumulators of consecutive rows of a
};

// Every step of kStep elements must lie within one quantisation block.
template <class Traits, int kRows, int kStep>
__attribute__((noinline)) void compute_quantized_dot_products(const QuantizedDotParams& params,
                                                              const StreamRows& streams, int first_row) {
  using Element = typename Traits::Element;
  const float* const packed_a = params.packed_a + first_row * params.packed_a_stride;
  F32Vector accumulators[kRows][kStreamCount] = {};
  int64_t k_index = 0;
  int64_t block_end = params.first_block_size;
  for (int64_t block = 0; k_index < params.k_count; ++block) {
    F32Vector block_sums[kRows][kStreamCount];
    auto run_k_step = [&](bool is_first) __attribute__((always_inline)) {
      streams.prefetch<kQuantizedStep>(k_index >> params.byte_offset_shift);
      JAXGEMM_UNROLL
      for (int v = 0; v < kStep / kLaneCount<float>; ++v) {
        const int64_t index = k_index + v * kLaneCount<float>;
        F32Vector a_vectors[kRows];
        JAXGEMM_UNROLL
        for (int row = 0; row < kRows; ++row)
          a_vectors[row] = load<F32Vector>(packed_a + row * params.packed_a_stride + index);
        JAXGEMM_UNROLL
        for (int stream = 0; stream < kStreamCount; ++stream) {
          F32Vector values = load_upcast<Element>(streams.values[stream] + index * Element::kBytes);
          if constexpr (Traits::kHasZeroPoints) values -= streams.row_scales[stream].zero_points[block];
          JAXGEMM_UNROLL
          for (int row = 0; row < kRows; ++row) {
            F32Vector& sum = block_sums[row][stream];
            sum = is_first && v == 0 ? a_vectors[row] * values : multiply_add<float>(sum, a_vectors[row], values);
            add_scheduling_barrier(sum);
          }
        }
      }
      k_index += kStep;
    };
    run_k_step(true);
    while (__builtin_expect(k_index < block_end, 0)) run_k_step(false);
    block_end = min<int64_t>(block_end + params.block_size, params.k_count);

    JAXGEMM_UNROLL
    for (int stream = 0; stream < kStreamCount; ++stream) {
      const F32Vector scale = splat(streams.row_scales[stream].scales[block]);
      JAXGEMM_UNROLL
      for (int row = 0; row < kRows; ++row) {
        accumulators[row][stream] = multiply_add<float>(accumulators[row][stream], block_sums[row][stream], scale);
      }
    }
  }

  JAXGEMM_UNROLL
  for (int row = 0; row < kRows; ++row)
    streams.store_dot_products(accumulators[row], (first_row + row) * params.accumulator_stride);
}

// Whether every step of step_size elements from k_begin lies within one quantisation block of a row of length k.
inline bool are_steps_block_aligned(int64_t k, int block_size, int k_begin, int step_size) {
  return block_size >= k || (block_size % step_size == 0 && k_begin % step_size == 0);
}

// `region` is one K block of the tile's rows of b.
inline void multiply_k_block_f32(const TileGemm& gemm, const Region& region, const PackedRows& packed_a,
                                 bool is_accumulating, KernelWorkspace& workspace) {
  const QuantizedView& b = *gemm.quantized_b;
  QuantizedDotParams params;
  params.packed_a = packed_a.data;
  params.packed_a_stride = packed_a.stride;
  const bool are_full_steps_aligned =
      are_steps_block_aligned(b.values.column_count, b.block_columns, b.first_column, kQuantizedStep);
  const int step_size = are_full_steps_aligned ? kQuantizedStep : kMinBlockSize;
  params.k_count = round_up(packed_a.k_count, step_size);
  const int block_remainder = b.block_columns - region.first_column % b.block_columns;
  params.first_block_size = round_up(min(block_remainder, packed_a.k_count), step_size);
  params.block_size = b.block_columns;
  params.byte_offset_shift = get_dtype_bits(b.values.dtype) == 4 ? 1 : 0;
  params.accumulator_stride = get_accumulator_stride<float, kStreamCount>(gemm);

  RowStreamIterator iterator(b, true, workspace);
  iterator.for_each_row(region, is_accumulating, [&](const StreamRows& streams) {
    for (int row = 0; row < gemm.m; row += kRowsPerPass) {
      dispatch_weight_traits(b, [&](auto traits) {
        using Traits = decltype(traits);
        dispatch_count<kRowsPerPass>(gemm.m - row, [&](auto rows) {
          if (step_size == kQuantizedStep)
            compute_quantized_dot_products<Traits, rows, kQuantizedStep>(params, streams, row);
          else compute_quantized_dot_products<Traits, rows, kMinBlockSize>(params, streams, row);
        });
      });
    }
  });
}

// kMultiplyKBlock has the signature of multiply_k_block_f32.
template <auto kMultiplyKBlock>
void run_quantized_gemv_nk(const TileGemm& gemm, KernelWorkspace& workspace) {
  const QuantizedView& b = *gemm.quantized_b;
  const int kc = select_quantized_gemv_kc(gemm);
  for (int k_begin = 0; k_begin < gemm.k; k_begin += kc) {
    const int k_count = min(kc, gemm.k - k_begin);
    const Region region{b.first_row, gemm.n, b.first_column + k_begin, k_count};
    kMultiplyKBlock(gemm, region, pack_gemv_rows(gemm, k_begin, k_count, workspace), k_begin > 0, workspace);
  }
  float* const accumulators = reinterpret_cast<float*>(workspace.accumulators);
  run_epilogue(gemm, {0, gemm.m, 0, gemm.n}, accumulators, get_accumulator_stride<float, kStreamCount>(gemm));
}

inline bool supports_k_begin(const Operand& b, int k_begin) {
  return are_steps_block_aligned(b.columns, b.quantization.block_columns, k_begin, kMinBlockSize);
}

inline bool can_implement_quantized_gemv_nk(const GemmProblem& problem) {
  return problem.b.k_major && can_implement_quantized_gemv(problem) && supports_k_begin(problem.b, 0);
}

inline bool is_quantized_gemv_nk_preferred(const GemmProblem& problem, const SubproblemShape& shape,
                                           SelectionPolicy policy) {
  const int max_rows = policy == SelectionPolicy::in_place ? kQuantizedGemvMc : min(14, shape.k / kLaneCount<float>);
  return shape.m <= max_rows && supports_k_begin(problem.b, shape.k_begin);
}

constexpr KernelEntry make_quantized_gemv_nk_entry(const char* name) {
  KernelEntry entry{};
  entry.name = name;
  entry.block_sizes = {kRowsPerPass, kStreamCount, kQuantizedStep, kQuantizedGemvMc};
  entry.workspace_bytes = sizeof(KernelWorkspace);
  entry.can_implement = can_implement_quantized_gemv_nk;
  entry.is_preferred = is_quantized_gemv_nk_preferred;
  entry.run_tile = run_with_range_check<run_quantized_gemv_nk<multiply_k_block_f32>>;
  return entry;
}

}  // namespace jaxgemm::cpu::JAXGEMM_ISA
