// The dot-product GEMV kernels. The small operand is packed; the large one is k-major, and is read once, in place.
//
// gemv_nk has a small m and a b stored as [N, K]. gemv_swap_ab has a small n, and exchanges the roles of a and b.
#pragma once

#include "cpu/gemm/epilogue.h"
#include "cpu/gemm/pack.h"
#include "cpu/gemm/workspace.h"
#include "cpu/kernel_table.h"

namespace jaxgemm::cpu::JAXGEMM_ISA {

// The number of rows of the large operand that are read concurrently. They are far apart, so that each is one long
// sequential stream for the hardware prefetcher.
constexpr int kStreamCount = 4;

// The maximum number of packed rows per microkernel call. The accumulators, one vector of each packed row and one
// vector of a stream must fit the registers.
constexpr int kMaxDotRows = (kRegisterCount - 1) / (kStreamCount + 1);

template <class Accumulator>
struct DotProductParams {
  const Accumulator* packed;  // rows of words, zero-padded
  int packed_stride;
  const char* streams[kStreamCount];
  int row_bytes;           // the bytes to read from each stream
  const char* buffer_end;  // the end of the large operand's buffer
  const char* prefetch_row;
  Accumulator* outputs[kStreamCount];  // the destination of each stream's dot product with the first packed row
  int output_stride;                   // the stride between the outputs of consecutive packed rows
  bool is_accumulating;                // add to the outputs instead of overwriting them
};

template <class Math, class Element, int kRows>
__attribute__((noinline)) void compute_dot_products(const DotProductParams<typename Math::Accumulator>& params) {
  using Accumulator = typename Math::Accumulator;
  using WordVector = typename Math::WordVector;
  constexpr int kStepBytes = kLaneCount<Accumulator> * Math::kElementsPerWord * Element::kBytes;

  WordVector accumulators[kRows][kStreamCount] = {};
  const Accumulator* packed = params.packed;
  auto run_k_step = [&](int64_t offset, int valid_bytes) __attribute__((always_inline)) {
    WordVector packed_words[kRows];
    JAXGEMM_UNROLL
    for (int row = 0; row < kRows; ++row) packed_words[row] = load<WordVector>(packed + row * params.packed_stride);
    JAXGEMM_UNROLL
    for (int stream = 0; stream < kStreamCount; ++stream) {
      const WordVector words =
          load_words_along_k<Math, Element>(params.streams[stream] + offset, valid_bytes, params.buffer_end);
      JAXGEMM_UNROLL
      for (int row = 0; row < kRows; ++row) {
        accumulators[row][stream] = Math::accumulate_words(packed_words[row], words, accumulators[row][stream]);
      }
    }
    packed += kLaneCount<Accumulator>;
  };
  int64_t offset = 0;
  for (; offset + kStepBytes <= params.row_bytes; offset += kStepBytes) {
    __builtin_prefetch(params.prefetch_row + offset, 0, 2);
    run_k_step(offset, kStepBytes);
  }
  if (offset < params.row_bytes) run_k_step(offset, int(params.row_bytes - offset));

  JAXGEMM_UNROLL
  for (int row = 0; row < kRows; ++row) {
    JAXGEMM_UNROLL
    for (int stream = 0; stream < kStreamCount; ++stream) {
      Accumulator& output = params.outputs[stream][row * params.output_stride];
      const Accumulator sum = sum_lanes<Accumulator>(accumulators[row][stream]);
      output = params.is_accumulating ? output + sum : sum;
    }
  }
}

struct GemvOperand {
  const MatrixView& view;
  int mn_count;            // the tile's m for a, and its n for b
  int accumulator_stride;  // the accumulators' stride along that axis, in words
};

// Copies the first block.mn_count columns of an n-major view to `destination`, and returns a k-major view of the copy.
inline MatrixView copy_transposed(const MatrixView& view, const OperandBlock& block, char* destination) {
  const int64_t stride = int64_t{block.k_count} * get_dtype_bytes(view.dtype);
  dispatch_element(view.dtype, [&](auto element) {
    constexpr int kBytes = decltype(element)::kBytes;
    for (int k_index = 0; k_index < block.k_count; ++k_index) {
      const char* row = get_row(view, block.k_begin + k_index);
      for (int column = 0; column < block.mn_count; ++column) {
        std::memcpy(destination + column * stride + k_index * kBytes, row + column * kBytes, kBytes);
      }
    }
  });
  return {destination, view.dtype, stride, nullptr, true, destination + block.mn_count * stride};
}

template <class Math>
void pack_small_operand(const MatrixView& view, const OperandBlock& block, int stride, KernelWorkspace& workspace) {
  static_assert(sizeof(KernelWorkspace::packed_b) >= sizeof(KernelWorkspace::packed_a));
  auto* packed = reinterpret_cast<typename Math::Accumulator*>(workspace.packed_a);
  if (view.k_major) return pack_rows<Math>(view, block, packed, stride);
  pack_rows<Math>(copy_transposed(view, block, workspace.packed_b), {0, block.mn_count, 0, block.k_count}, packed,
                  stride);
}

// max_small_mn_count bounds small_operand.mn_count in every tile of the subproblem.
// It determines kc, and therefore the accumulation order.
template <class Math>
void run_dot_product_gemv(const TileGemm& gemm, const GemvOperand& small_operand, int max_small_mn_count,
                          const GemvOperand& large_operand, KernelWorkspace& workspace) {
  using Accumulator = typename Math::Accumulator;
  constexpr int kPackedWords = sizeof(KernelWorkspace::packed_a) / sizeof(Accumulator);
  const int kc = (kPackedWords / max_small_mn_count / 64 - 1) * 64 * Math::kElementsPerWord;
  const int rows_per_stream = ceil_div(large_operand.mn_count, kStreamCount);
  const Accumulator* const packed = reinterpret_cast<Accumulator*>(workspace.packed_a);
  Accumulator* const accumulators = reinterpret_cast<Accumulator*>(workspace.accumulators);

  for (int k_begin = 0; k_begin < gemm.k;) {
    const int k_count = min(kc, gemm.k - k_begin);
    DotProductParams<Accumulator> params;
    params.packed_stride = get_padded_stride<Accumulator>(count_k_steps<Math>(k_count));
    params.buffer_end = large_operand.view.buffer_end;
    params.output_stride = small_operand.accumulator_stride;
    params.is_accumulating = k_begin > 0 || !gemm.is_first;
    pack_small_operand<Math>(small_operand.view, {0, small_operand.mn_count, k_begin, k_count}, params.packed_stride,
                             workspace);

    Math::dispatch_element(large_operand.view.dtype, [&](auto element) {
      using Element = decltype(element);
      params.row_bytes = k_count * Element::kBytes;
      for (int stream_row = 0; stream_row < rows_per_stream; ++stream_row) {
        for (int row = 0; row < small_operand.mn_count; row += kMaxDotRows) {
          for (int stream = 0; stream < kStreamCount; ++stream) {
            // An out-of-range index rereads the last row, and writes to the padding of the accumulators.
            const int index = stream * rows_per_stream + stream_row;
            params.streams[stream] = get_row(large_operand.view, min(index, large_operand.mn_count - 1)) +
                                     int64_t{k_begin} * Element::kBytes;
            params.outputs[stream] =
                accumulators + row * small_operand.accumulator_stride + index * large_operand.accumulator_stride;
          }
          params.packed = packed + row * params.packed_stride;
          // Later packed rows reread the streams from cache, so each such pass prefetches the next row of one stream.
          params.prefetch_row = params.streams[row / kMaxDotRows % kStreamCount] +
                                (small_operand.mn_count > kMaxDotRows ? large_operand.view.stride : 0);
          dispatch_count<kMaxDotRows>(small_operand.mn_count - row,
                                      [&](auto rows) { compute_dot_products<Math, Element, rows>(params); });
        }
      }
    });
    k_begin += k_count;
  }
  if (gemm.is_last) {
    run_epilogue(gemm, {0, gemm.m, 0, gemm.n}, accumulators, get_accumulator_stride<Accumulator, kStreamCount>(gemm));
  }
}

template <class Math>
bool can_implement_dot_products(const GemmProblem& problem) {
  const bool has_reduction = problem.shape.k > 0 && problem.batch.reduction.count > 0;
  return problem.a.k_major && has_reduction && !problem.b.is_quantized() && matches_operand_types<Math>(problem);
}

// A horizontal sum costs several k steps, so the profitable number of packed rows grows with k.
template <class Math>
int get_max_packed_rows(int k) {
  return count_k_steps<Math>(k) / kLaneCount<typename Math::Accumulator>;
}

template <class Math>
constexpr KernelEntry make_gemv_nk_entry(const char* name) {
  using Accumulator = typename Math::Accumulator;
  KernelEntry entry{};
  entry.name = name;
  entry.block_sizes = {kMaxDotRows, kStreamCount, kLaneCount<Accumulator> * Math::kElementsPerWord, kMaxTileRows};
  entry.workspace_bytes = sizeof(KernelWorkspace);
  entry.can_implement = [](const GemmProblem& problem) {
    return problem.b.k_major && can_implement_dot_products<Math>(problem);
  };
  entry.is_preferred = [](const GemmProblem& problem, const SubproblemShape& shape, SelectionPolicy policy) {
    // A larger m amortises the packed GEMM's transposition of b, and sooner if each load of b needs an upcast.
    const bool is_stored_as_words = get_dtype_bytes(problem.b.dtype) * Math::kElementsPerWord == sizeof(Accumulator);
    const int max_rows = (is_stored_as_words ? 30 : 18) * (policy == SelectionPolicy::in_place ? 2 : 1);
    return shape.m <= min(max_rows, get_max_packed_rows<Math>(shape.k));
  };
  entry.run_tile = [](const TileGemm& gemm, void* workspace) {
    const GemvOperand a{gemm.a, gemm.m, get_accumulator_stride<Accumulator, kStreamCount>(gemm)};
    run_dot_product_gemv<Math>(gemm, a, min(gemm.subproblem_m, kMaxTileRows), {gemm.b, gemm.n, 1},
                               *static_cast<KernelWorkspace*>(workspace));
  };
  return entry;
}

template <class Math>
constexpr KernelEntry make_gemv_swap_ab_entry(const char* name) {
  using Accumulator = typename Math::Accumulator;
  KernelEntry entry{};
  entry.name = name;
  entry.block_sizes = {kStreamCount, kMaxDotRows, kLaneCount<Accumulator> * Math::kElementsPerWord, kMaxTileRows};
  entry.workspace_bytes = sizeof(KernelWorkspace);
  entry.can_implement = [](const GemmProblem& problem) {
    // kMaxColumns is one AVX-512 vector of f32 columns for the gate weights, plus one for the up weights.
    constexpr int kMaxColumns = 32;
    return problem.shape.n <= kMaxColumns && !problem.b.gather && can_implement_dot_products<Math>(problem);
  };
  entry.is_preferred = [](const GemmProblem&, const SubproblemShape& shape, SelectionPolicy) {
    // The packed GEMM would fill at most one vector of each register tile row.
    const int max_columns = min(kLaneCount<Accumulator>, get_max_packed_rows<Math>(shape.k) / 2);
    return shape.m >= 4 * kStreamCount && shape.n <= max_columns;
  };
  entry.run_tile = [](const TileGemm& gemm, void* workspace) {
    const GemvOperand a{gemm.a, gemm.m, get_accumulator_stride<Accumulator, kStreamCount>(gemm)};
    run_dot_product_gemv<Math>(gemm, {gemm.b, gemm.n, 1}, gemm.subproblem_n, a,
                               *static_cast<KernelWorkspace*>(workspace));
  };
  return entry;
}

}  // namespace jaxgemm::cpu::JAXGEMM_ISA
