// The Math policies, which define how a kernel loads, multiplies and accumulates operands.
//
// A word is one accumulator-sized lane. It holds kElementsPerWord elements that are consecutive along K, and one k step
// consumes one word of each operand. Loads read at most readable_bytes, and zero-fill the remainder.
#pragma once

#include "cpu/simd/elements.h"

namespace jaxgemm::cpu::JAXGEMM_ISA {

// FMA in T. A word is one element, upcast to T.
template <class T>
struct UpcastMath {
  using Accumulator = T;
  using WordVector = NativeVector<T>;
  static constexpr int kElementsPerWord = 1;

  // The element type that quantised weights are dequantised to.
  using Weight = NativeFloat<T>;
  static constexpr DType kWeightType = sizeof(T) == 8 ? DType::f64 : DType::f32;

  template <class Function>
  static JAXGEMM_INLINE void dispatch_element(DType dtype, Function function) {
    dispatch_operand_element<T>(dtype, function);
  }

  // Loads consecutive k steps of one row of a, or of one column of b.
  template <class Element>
  static JAXGEMM_INLINE WordVector load_along_k(const char* address, int64_t readable_bytes) {
    return load_upcast<Element>(address, readable_bytes);
  }

  // Loads one k step of consecutive rows of a, or of consecutive columns of b.
  template <class Element>
  static JAXGEMM_INLINE WordVector load_along_mn(const char* row, int64_t readable_bytes, const char*, int64_t) {
    return load_upcast<Element>(row, readable_bytes);
  }

  static JAXGEMM_INLINE WordVector accumulate_words(WordVector x, WordVector y, WordVector accumulator) {
    return multiply_add<T>(accumulator, x, y);
  }
};

// AVX-512's vdpbf16ps. A word is a pair of bf16 elements. Like XLA, the instruction flushes subnormals to zero.
struct Bf16PairMath {
  using Accumulator = float;
  using WordVector = F32Vector;
  static constexpr int kElementsPerWord = 2;

  struct Weight : Bf16 {
#ifdef __AVX512BF16__
    static JAXGEMM_INLINE U16HalfVector downcast(F32Vector x) { return U16HalfVector(_mm512_cvtneps_pbh(x)); }
#endif
  };
  static constexpr DType kWeightType = DType::bf16;

  template <class Function>
  static JAXGEMM_INLINE void dispatch_element(DType, Function function) {
    function(Bf16{});
  }

  template <class Element>
  static JAXGEMM_INLINE WordVector load_along_k(const char* address, int64_t readable_bytes) {
    return load_partial<WordVector>(address, readable_bytes);
  }

  template <class Element>
  static JAXGEMM_INLINE WordVector load_along_mn(const char* row, int64_t readable_bytes, const char* next_row,
                                                 int64_t next_readable_bytes) {
    const U32Vector low = zero_extend(load_partial<U16HalfVector>(row, readable_bytes));
    const U32Vector high = zero_extend(load_partial<U16HalfVector>(next_row, next_readable_bytes));
    return WordVector(low | (high << 16));
  }

  static JAXGEMM_INLINE WordVector accumulate_words(WordVector x, WordVector y, WordVector accumulator) {
#ifdef __AVX512BF16__
    return _mm512_dpbf16_ps(accumulator, __m512bh(x), __m512bh(y));
#else  // the instruction's definition, for the build that emulates it
    accumulator += Bf16::upcast_high_half(x) * Bf16::upcast_high_half(y);
    return accumulator + Bf16::upcast_low_half(x) * Bf16::upcast_low_half(y);
#endif
  }
};

// Loads the words in the first byte_count bytes of a row, and zero-fills the remainder. If buffer_end allows it, this
// loads a full vector and masks it, which is faster than a partial load.
template <class Math, class Element>
JAXGEMM_INLINE typename Math::WordVector load_words_along_k(const char* address, int byte_count,
                                                            const char* buffer_end) {
  using Accumulator = typename Math::Accumulator;
  constexpr int kWordBytes = Math::kElementsPerWord * Element::kBytes;
  constexpr int kLoadBytes = kLaneCount<Accumulator> * kWordBytes;
  if (byte_count >= kLoadBytes) return Math::template load_along_k<Element>(address, kLoadBytes);
  if (buffer_end - address < kLoadBytes) return Math::template load_along_k<Element>(address, byte_count);

  // The mask has byte granularity, so that it can clear half of a bf16 pair.
  const int valid_bytes = byte_count / Element::kBytes * int(sizeof(Accumulator) / Math::kElementsPerWord);
  using Mask = NativeVector<SameSizeInteger<Accumulator>>;
  return NativeVector<Accumulator>(Mask(Math::template load_along_k<Element>(address, kLoadBytes)) &
                                   make_prefix_mask<Mask>(valid_bytes));
}

// Calls function(Math{}) with the policy for these operand types. allow_pairs = false excludes Bf16PairMath.
template <class Function>
JAXGEMM_INLINE void dispatch_math(DType a_type, DType b_type, [[maybe_unused]] bool allow_pairs, Function function) {
  if (promote_dtypes(a_type, b_type) == DType::f64) return function(UpcastMath<double>{});
#if JAXGEMM_BF16_PAIRS
  if (allow_pairs && a_type == DType::bf16 && b_type == DType::bf16) return function(Bf16PairMath{});
#endif
  function(UpcastMath<float>{});
}

// Whether dispatch_math selects Math for the operands of `problem`.
template <class Math>
JAXGEMM_INLINE bool matches_operand_types(const GemmProblem& problem, bool allow_pairs = true) {
  bool matches = false;
  dispatch_math(problem.a.dtype, problem.b.dtype, allow_pairs,
                [&](auto math) { matches = std::is_same_v<decltype(math), Math>; });
  return matches;
}

template <class Math>
JAXGEMM_INLINE constexpr int count_k_steps(int k) {
  return ceil_div(k, Math::kElementsPerWord);
}

}  // namespace jaxgemm::cpu::JAXGEMM_ISA
