// The layout of a tile's accumulators in the workspace, and their conversion to results.
#pragma once

#include "cpu/gemm/pack.h"

namespace jaxgemm::cpu::JAXGEMM_ISA {

// The row stride of KernelWorkspace::accumulators, in words, for a kernel that writes kNr columns at a time.
template <class Accumulator, int kNr>
JAXGEMM_INLINE int get_accumulator_stride(const TileGemm& gemm) {
  static_assert(kNr + 2 * kCacheLineBytes / sizeof(Accumulator) <= kAccumulatorPadding);
  return get_padded_stride<Accumulator>(round_up(gemm.n, kNr));
}

// Downcasts and stores one region of the result. `accumulators` points to the region's first element.
template <class Accumulator>
void store_result(const TileGemm& gemm, const Region& region, const Accumulator* accumulators, int stride) {
  constexpr int kLanes = kLaneCount<Accumulator>;
  dispatch_result_element<Accumulator>(gemm.result_type, [&, region](auto element) {
    using Element = decltype(element);
    const int64_t result_stride = gemm.result_stride;
    char* destination = gemm.result + region.first_row * result_stride + region.first_column * Element::kBytes;
    for (int row = 0; row < region.row_count; ++row) {
      const Accumulator* source = accumulators + row * stride;
      int column = 0;
      for (; column + kLanes <= region.column_count; column += kLanes) {
        store_downcast<Element>(destination + column * Element::kBytes,
                                load<NativeVector<Accumulator>>(source + column));
      }
      if (column < region.column_count) {
        // A full vector store is much faster than a partial one. Its excess lanes may overwrite rows of `region` that
        // are stored later.
        const bool is_contiguous = result_stride == region.column_count * Element::kBytes;
        const int writable_rows = is_contiguous ? region.row_count - row : 1;
        const int64_t writable_bytes = (int64_t{writable_rows} * region.column_count - column) * Element::kBytes;
        store_downcast<Element>(destination + column * Element::kBytes,
                                load<NativeVector<Accumulator>>(source + column), writable_bytes);
      }
      destination += result_stride;
    }
  });
}

// Adds gemm.bias, if any, to the accumulators, and then calls store_result.
template <class Accumulator>
void run_epilogue(const TileGemm& gemm, const Region& region, Accumulator* accumulators, int stride) {
  constexpr int kLanes = kLaneCount<Accumulator>;
  if (gemm.bias.data) {
    dispatch_result_element<Accumulator>(gemm.bias.dtype, [&, region](auto element) {
      using Element = decltype(element);
      const char* bias = static_cast<const char*>(gemm.bias.data) + region.first_column * Element::kBytes;
      for (int column = 0; column < region.column_count; column += kLanes) {
        const int readable_bytes = (region.column_count - column) * Element::kBytes;
        const NativeVector<Accumulator> values = load_upcast<Element>(bias + column * Element::kBytes, readable_bytes);
        for (int row = 0; row < region.row_count; ++row) {
          Accumulator* address = accumulators + row * stride + column;
          store(address, load<NativeVector<Accumulator>>(address) + values);
        }
      }
    });
  }
  store_result(gemm, region, accumulators, stride);
}

}  // namespace jaxgemm::cpu::JAXGEMM_ISA
