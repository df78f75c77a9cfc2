// The weighted sum of rows, for the MoE combine and the split-K reduction.
#pragma once

#include "cpu/simd/elements.h"

namespace jaxgemm::cpu::JAXGEMM_ISA {

// Computes kVectorCount vectors of the result, starting at `column`. column_count of their lanes are valid.
template <class Element, class Result, int kVectorCount>
JAXGEMM_INLINE void sum_columns(const WeightedSum& weighted_sum, int64_t column, int column_count) {
  using Accumulator = typename Element::Accumulator;
  constexpr int kLanes = kLaneCount<Accumulator>;
  NativeVector<Accumulator> accumulators[kVectorCount] = {};
  for (int i = 0; i < weighted_sum.row_count; ++i) {
    if (weighted_sum.rows.gather && unsigned(weighted_sum.rows.gather[i]) >= unsigned(weighted_sum.source_row_count))
      continue;
    const Accumulator weight = weighted_sum.weights ? static_cast<const Accumulator*>(weighted_sum.weights)[i] : 1;
    const char* row = get_row(weighted_sum.rows, i) + column * Element::kBytes;
    JAXGEMM_UNROLL
    for (int v = 0; v < kVectorCount; ++v) {
      accumulators[v] += weight * load_upcast<Element>(row + v * kLanes * Element::kBytes,
                                                       (column_count - v * kLanes) * Element::kBytes);
    }
  }
  char* result = static_cast<char*>(weighted_sum.result) + column * Result::kBytes;
  JAXGEMM_UNROLL
  for (int v = 0; v < kVectorCount; ++v) {
    store_downcast<Result>(result + v * kLanes * Result::kBytes, accumulators[v],
                           (column_count - v * kLanes) * Result::kBytes);
  }
}

template <class Element, class Result>
void compute_weighted_sum(const WeightedSum weighted_sum) {
  constexpr int kLanes = kLaneCount<typename Element::Accumulator>;
  constexpr int kVectorCount = 8;
  int column = 0;
  for (; column + kVectorCount * kLanes <= weighted_sum.width; column += kVectorCount * kLanes) {
    sum_columns<Element, Result, kVectorCount>(weighted_sum, column, kVectorCount * kLanes);
  }
  for (; column < weighted_sum.width; column += kLanes)
    sum_columns<Element, Result, 1>(weighted_sum, column, weighted_sum.width - column);
}

}  // namespace jaxgemm::cpu::JAXGEMM_ISA
