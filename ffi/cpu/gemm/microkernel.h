// The outer-product microkernel. It multiplies a micro-panel of a (mr rows, broadcast word by word) by micro-panels of
// b (nr columns each, held in vector lanes).
#pragma once

#include "cpu/simd/arithmetic.h"
#include "cpu/simd/prefetcher.h"

namespace jaxgemm::cpu::JAXGEMM_ISA {

// An mr x nr tile of accumulators, with kVectorsPerRow vectors in each row.
template <class MathPolicy, int kRows, int kVectorsPerRow>
struct RegisterTile {
  using Math = MathPolicy;
  using Accumulator = typename Math::Accumulator;
  static constexpr int kMr = kRows;
  static constexpr int kNrVectors = kVectorsPerRow;
  static constexpr int kNr = kVectorsPerRow * kLaneCount<Accumulator>;
  static constexpr int kKr = Math::kElementsPerWord;
  static_assert((kMr + 1) * kNrVectors + 1 <= kRegisterCount,
                "the accumulators, one k step of b and one broadcast word of a must fit the registers");
};

// The widest RegisterTile of kRows rows that fits in the vector registers.
template <class Math, int kRows>
using WidestRegisterTile = RegisterTile<Math, kRows, (kRegisterCount - 1) / (kRows + 1)>;

template <class Math>
using DefaultRegisterTile = WidestRegisterTile<Math, 6>;

template <class Accumulator>
struct MicrokernelParams {
  int k_step_count;
  int panel_count;  // the number of micro-panels of b

  // Strides are in words. a_panel_stride is 0 unless each panel of b belongs to another GEMM of a batch.
  const Accumulator* a;
  int64_t a_row_stride, a_k_stride, a_panel_stride;

  Accumulator* packed_b;
  int packed_b_stride;  // the stride between panels, in words

  const char* b;                     // the unpacked operand
  int64_t b_row_stride, b_k_stride;  // the strides between rows and between k steps, in bytes

  const Accumulator* initial_values;  // the accumulators' initial values; null for zeros
  int64_t initial_values_stride;      // the row stride, in words

  const Accumulator* bias;  // one value per column, added after the last k step; null for none
  char* output;
  int64_t output_row_stride, output_panel_stride;  // in bytes
};

// The microkernel reads b from params.packed_b.
struct PackedSource {
  static constexpr bool kIsInPlace = false;
};

// The additional operation on each k step of b, when the microkernel reads b in place.
enum class LoadSideEffect {
  none,
  pack,      // store the k step to params.packed_b for later micro-panels of a, overlapped with arithmetic
  prefetch,  // prefetch the same columns of the next rows in memory
};

// The microkernel reads an n-major b from params.b.
template <class ElementType, LoadSideEffect kSideEffect>
struct InPlaceSource {
  using Element = ElementType;
  static constexpr bool kIsInPlace = true;
  static constexpr bool kPacks = kSideEffect == LoadSideEffect::pack;
  static constexpr bool kPrefetches = kSideEffect == LoadSideEffect::prefetch;
};

// Prefetches the kRowCount rows that follow the kRowCount rows at `address`.
template <int kRowCount>
JAXGEMM_INLINE void prefetch_next_rows(const char* address, int64_t stride) {
  JAXGEMM_UNROLL
  for (int row = kRowCount; row < 2 * kRowCount; ++row) prefetch_line(uintptr_t(address) + row * stride);
}

// Computes kRows x kVectors vectors of each panel, whose full width is kNr. Accumulation is sequential in K, so the
// result is bitwise independent of how K is divided among calls.
template <class Math, int kNr, int kRows, int kVectors, class Source,
          class Result = NativeFloat<typename Math::Accumulator>>
__attribute__((noinline)) void run_microkernel(const MicrokernelParams<typename Math::Accumulator>& caller_params,
                                               Prefetcher& prefetcher) {
  using Accumulator = typename Math::Accumulator;
  using WordVector = typename Math::WordVector;
  constexpr int kLanes = kLaneCount<Accumulator>;
  const MicrokernelParams<Accumulator> params = caller_params;  // a local copy, which no store can alias

  for (int panel = 0; panel < params.panel_count; ++panel) {
    const int column = panel * kNr;
    WordVector accumulators[kRows][kVectors];
    JAXGEMM_UNROLL
    for (int row = 0; row < kRows; ++row) {
      JAXGEMM_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        accumulators[row][v] =
            params.initial_values
                ? load<WordVector>(params.initial_values + row * params.initial_values_stride + column + v * kLanes)
                : WordVector{};
      }
    }

    const Accumulator* a = params.a + panel * params.a_panel_stride;
    Accumulator* packed_b = params.packed_b + panel * params.packed_b_stride;
    [[maybe_unused]] const char* b = nullptr;
    if constexpr (Source::kIsInPlace) b = params.b + column * Source::Element::kBytes;

    auto run_k_step = [&]() __attribute__((always_inline)) {
      WordVector b_vectors[kVectors];
      JAXGEMM_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        if constexpr (Source::kIsInPlace) {
          using Element = typename Source::Element;
          const char* address = b + v * kLanes * Element::kBytes;
          b_vectors[v] =
              Math::template load_along_mn<Element>(address, kVectorBytes, address + params.b_row_stride, kVectorBytes);
          if constexpr (Source::kPacks) store(packed_b + v * kLanes, b_vectors[v]);
          const bool starts_cache_line = v * kLanes * Element::kBytes % kCacheLineBytes == 0;
          if (Source::kPrefetches && starts_cache_line)
            prefetch_next_rows<Math::kElementsPerWord>(address, params.b_row_stride);
        } else {
          b_vectors[v] = load<WordVector>(packed_b + v * kLanes);
        }
      }
      JAXGEMM_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const WordVector a_word = splat(load<Accumulator>(a + row * params.a_row_stride));
        JAXGEMM_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          accumulators[row][v] = Math::accumulate_words(a_word, b_vectors[v], accumulators[row][v]);
        }
      }
      a += params.a_k_stride;
      packed_b += kNr;
      if constexpr (Source::kIsInPlace) b += params.b_k_stride;
    };

    int remaining_steps = params.k_step_count;
    for (; remaining_steps >= Prefetcher::kStepsPerBatch; remaining_steps -= Prefetcher::kStepsPerBatch) {
      prefetcher.prefetch_batch();
      JAXGEMM_UNROLL
      for (int step = 0; step < Prefetcher::kStepsPerBatch; ++step) run_k_step();
    }
    for (; remaining_steps > 0; --remaining_steps) run_k_step();

    if (params.bias) {
      JAXGEMM_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const WordVector bias = load<WordVector>(params.bias + column + v * kLanes);
        JAXGEMM_UNROLL
        for (int row = 0; row < kRows; ++row) accumulators[row][v] += bias;
      }
    }

    char* const output = params.output + panel * params.output_panel_stride;
    JAXGEMM_UNROLL
    for (int row = 0; row < kRows; ++row) {
      JAXGEMM_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        store_downcast<Result>(output + row * params.output_row_stride + v * kLanes * Result::kBytes,
                               accumulators[row][v]);
      }
    }
  }
}

// Reads b in place, for a tile whose row_count <= mr rows are a single micro-panel.
template <class Tile, LoadSideEffect kSideEffect = LoadSideEffect::none>
void multiply_in_place(const MicrokernelParams<typename Tile::Accumulator>& params, int row_count, DType b_type,
                       Prefetcher& prefetcher) {
  using Math = typename Tile::Math;
  Math::dispatch_element(b_type, [&](auto element) {
    using Source = InPlaceSource<decltype(element), kSideEffect>;
    dispatch_count<Tile::kMr>(row_count, [&](auto rows) {
      run_microkernel<Math, Tile::kNr, rows, Tile::kNrVectors, Source>(params, prefetcher);
    });
  });
}

// Reads b in place and packs it, for the first of several micro-panels of a, which has mr rows.
template <class Tile>
void multiply_and_pack(const MicrokernelParams<typename Tile::Accumulator>& params, DType b_type,
                       Prefetcher& prefetcher) {
  using Math = typename Tile::Math;
  Math::dispatch_element(b_type, [&](auto element) {
    using Source = InPlaceSource<decltype(element), LoadSideEffect::pack>;
    run_microkernel<Math, Tile::kNr, Tile::kMr, Tile::kNrVectors, Source>(params, prefetcher);
  });
}

// Stores result_type directly, for the last K block of full register tiles. The stores overlap the next panel.
template <class Tile>
void multiply_and_downcast(const MicrokernelParams<typename Tile::Accumulator>& params, DType result_type,
                           Prefetcher& prefetcher) {
  dispatch_result_element<typename Tile::Accumulator>(result_type, [&](auto result) {
    run_microkernel<typename Tile::Math, Tile::kNr, Tile::kMr, Tile::kNrVectors, PackedSource, decltype(result)>(
        params, prefetcher);
  });
}

// Computes row_count rows, and the first vector_count vectors of each packed panel.
template <class Tile>
void multiply_packed(const MicrokernelParams<typename Tile::Accumulator>& params, int row_count, int vector_count,
                     Prefetcher& prefetcher) {
  dispatch_count<Tile::kMr>(row_count, [&](auto rows) {
    dispatch_count<Tile::kNrVectors>(vector_count, [&](auto vectors) {
      run_microkernel<typename Tile::Math, Tile::kNr, decltype(rows)::value, vectors, PackedSource>(params, prefetcher);
    });
  });
}

}  // namespace jaxgemm::cpu::JAXGEMM_ISA
