// Packs operands into the words that the microkernel reads.
//
// Padding along K is zero in both operands, since 0 x Inf is NaN. Padding along M or N is arbitrary: it reaches only
// lanes that are never stored. A micro-panel has kWidth consecutive words for each k step.
#pragma once

#include "cpu/simd/arithmetic.h"

namespace jaxgemm::cpu::JAXGEMM_ISA {

// A block of an operand. `mn` is the M axis of a, or the N axis of b.
struct OperandBlock {
  int mn_begin, mn_count;
  int k_begin, k_count;
};

// Rounds word_count up to an odd number of cache lines, so that consecutive rows map to different cache sets.
template <class Accumulator>
JAXGEMM_INLINE constexpr int get_padded_stride(int word_count) {
  constexpr int kWordsPerLine = kCacheLineBytes / sizeof(Accumulator);
  return (ceil_div(word_count, kWordsPerLine) | 1) * kWordsPerLine;
}

// Packs a k-major view into k-major rows of words, zero-padded to whole vectors.
template <class Math>
void pack_rows(const MatrixView& view, const OperandBlock& block, typename Math::Accumulator* packed, int row_stride) {
  using Accumulator = typename Math::Accumulator;
  Math::dispatch_element(view.dtype, [&, block](auto element) {
    using Element = decltype(element);
    constexpr int kStepBytes = kLaneCount<Accumulator> * Math::kElementsPerWord * Element::kBytes;
    const char* const buffer_end = view.buffer_end;
    const int row_bytes = block.k_count * Element::kBytes;
    for (int row = 0; row < block.mn_count; ++row) {
      const char* source = get_row(view, block.mn_begin + row) + int64_t{block.k_begin} * Element::kBytes;
      Accumulator* destination = packed + row * row_stride;
      for (int offset = 0; offset < row_bytes; offset += kStepBytes) {
        store(destination, load_words_along_k<Math, Element>(source + offset, row_bytes - offset, buffer_end));
        destination += kLaneCount<Accumulator>;
      }
    }
  });
}

// Packs an mn-major view into micro-panels, reading it in memory order. It stores whole vectors, so if kWidth is not a
// multiple of the lane count, each panel needs one vector of padding after its last k step.
template <class Math, int kWidth>
void pack_panels(const MatrixView& view, const OperandBlock& block, typename Math::Accumulator* panels,
                 int panel_stride) {
  using Accumulator = typename Math::Accumulator;
  Math::dispatch_element(view.dtype, [&, block](auto element) {
    using Element = decltype(element);
    const char* const buffer_end = view.buffer_end;
    const int64_t mn_offset = int64_t{block.mn_begin} * Element::kBytes;
    for (int k_index = 0; k_index < block.k_count; k_index += Math::kElementsPerWord) {
      const bool has_next_row = Math::kElementsPerWord == 2 && k_index + 1 < block.k_count;
      const char* row = get_row(view, block.k_begin + k_index) + mn_offset;
      const char* next_row = has_next_row ? get_row(view, block.k_begin + k_index + 1) + mn_offset : row;
      const int64_t readable_bytes = buffer_end - row;
      const int64_t next_readable_bytes = has_next_row ? buffer_end - next_row : 0;
      Accumulator* destination = panels + k_index / Math::kElementsPerWord * kWidth;
      for (int mn_index = 0; mn_index < block.mn_count; mn_index += kWidth) {
        JAXGEMM_UNROLL
        for (int lane = 0; lane < kWidth; lane += kLaneCount<Accumulator>) {
          if (mn_index + lane >= block.mn_count) break;
          const int offset = (mn_index + lane) * Element::kBytes;
          store(destination + lane,
                Math::template load_along_mn<Element>(row + offset, readable_bytes - offset, next_row + offset,
                                                      next_readable_bytes - offset));
        }
        destination += panel_stride;
      }
    }
  });
}

// Transposes up to kLaneCount rows of a k-major view into the lanes of a micro-panel, in whole square blocks.
template <class Math, class Element, int kWidth>
JAXGEMM_INLINE void transpose_rows(const char* first_row, int64_t stride, const char* buffer_end, int row_count,
                                   int row_bytes, typename Math::Accumulator* destination) {
  using Accumulator = typename Math::Accumulator;
  constexpr int kLanes = kLaneCount<Accumulator>;
  // bf16 is transposed in pairs and upcast afterwards, which halves the shuffles.
  constexpr bool kSplitsPairs = std::is_same_v<Element, Bf16> && Math::kElementsPerWord == 1;
  using LoadMath = std::conditional_t<kSplitsPairs, Bf16PairMath, Math>;
  constexpr int kBlockBytes = kLanes * LoadMath::kElementsPerWord * Element::kBytes;

  auto transpose_block = [&](const char* source, int valid_bytes, int valid_rows) __attribute__((always_inline)) {
    NativeVector<Accumulator> block[kLanes];
    JAXGEMM_UNROLL
    for (int row = 0; row < kLanes; ++row) {
      block[row] = load_words_along_k<LoadMath, Element>(source, valid_bytes, buffer_end);
      if (row + 1 < valid_rows) source += stride;
    }
    transpose<Accumulator>(block);
    JAXGEMM_UNROLL
    for (int step = 0; step < kLanes; ++step) {
      if constexpr (kSplitsPairs) {
        store(destination, Bf16::upcast_low_half(block[step]));
        store(destination + kWidth, Bf16::upcast_high_half(block[step]));
        destination += 2 * kWidth;
      } else {
        store(destination, block[step]);
        destination += kWidth;
      }
    }
  };
  int offset = 0;
  if (row_count >= kLanes) {
    for (; offset + kBlockBytes <= row_bytes; offset += kBlockBytes)
      transpose_block(first_row + offset, kBlockBytes, kLanes);
  }
  for (; offset < row_bytes; offset += kBlockBytes) transpose_block(first_row + offset, row_bytes - offset, row_count);
}

// Packs a k-major view with no gather into micro-panels. Each micro-panel needs capacity for its k step count,
// rounded up to a multiple of 2 * kLaneCount.
template <class Math, int kWidth>
void pack_panels_transposed(const MatrixView& view, const OperandBlock& block, typename Math::Accumulator* panels,
                            int panel_stride) {
  using Accumulator = typename Math::Accumulator;
  static_assert(kWidth % kLaneCount<Accumulator> == 0);
  Math::dispatch_element(view.dtype, [&, block](auto element) {
    using Element = decltype(element);
    const char* source = get_row(view, block.mn_begin) + int64_t{block.k_begin} * Element::kBytes;
    for (int row = 0; row < block.mn_count; row += kLaneCount<Accumulator>) {
      Accumulator* destination = panels + row / kWidth * panel_stride + row % kWidth;
      const int row_bytes = block.k_count * Element::kBytes;
      transpose_rows<Math, Element, kWidth>(source + row * view.stride, view.stride, view.buffer_end,
                                            block.mn_count - row, row_bytes, destination);
    }
  });
}

// A block of a, as the microkernel reads it. Strides are in words.
template <class Accumulator>
struct PanelsOfA {
  const Accumulator* data;
  int64_t row_stride, k_stride, panel_stride;
};

// Packs a block of a into `packed`. With has_low_reuse a copy is not amortised, so a is read in place if its
// layout allows.
template <class Math, int kMr>
PanelsOfA<typename Math::Accumulator> prepare_a(const MatrixView& a, const OperandBlock& block, bool has_low_reuse,
                                                typename Math::Accumulator* packed) {
  using Accumulator = typename Math::Accumulator;
  constexpr int kKr = Math::kElementsPerWord;
  const int k_step_count = count_k_steps<Math>(block.k_count);
  const bool is_stored_as_words = get_dtype_bytes(a.dtype) * kKr == sizeof(Accumulator) && (a.k_major || kKr == 1);
  const bool is_word_aligned = block.k_count % kKr == 0 && a.stride % sizeof(Accumulator) == 0;
  if (has_low_reuse && is_stored_as_words && is_word_aligned && !a.gather) {
    const int64_t stored_stride = a.stride / sizeof(Accumulator);
    const int64_t row_stride = a.k_major ? stored_stride : 1;
    const int64_t k_stride = a.k_major ? 1 : stored_stride;
    const Accumulator* data = reinterpret_cast<const Accumulator*>(a.data) + block.mn_begin * row_stride;
    return {data + block.k_begin / kKr * k_stride, row_stride, k_stride, kMr * row_stride};
  }
  if (a.k_major) {
    const int row_stride = get_padded_stride<Accumulator>(k_step_count);
    pack_rows<Math>(a, block, packed, row_stride);
    return {packed, row_stride, 1, kMr * row_stride};
  }
  const int panel_stride = kMr * k_step_count + kLaneCount<Accumulator>;
  pack_panels<Math, kMr>(a, block, packed, panel_stride);
  return {packed, 1, kMr, panel_stride};
}

}  // namespace jaxgemm::cpu::JAXGEMM_ISA
