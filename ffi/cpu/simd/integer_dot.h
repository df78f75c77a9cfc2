// x86's integer dot-product and permute instructions. The portable definitions are for the build that emulates AVX-512.
#pragma once

#include "cpu/simd/elements.h"

namespace jaxgemm::cpu::JAXGEMM_ISA {

using I32Vector = NativeVector<int32_t>;
using I16Vector = NativeVector<int16_t>;

// vpshufb permutes bytes within 128-bit lanes.
constexpr int kShuffleLaneBytes = 16;

// vpshufb. Each byte of `indices` must be below 16, and indexes the same 128-bit lane of `table`.
JAXGEMM_INLINE U32Vector shuffle_bytes(U32Vector table, U32Vector indices) {
#if defined(JAXGEMM_ZMM)
  return U32Vector(_mm512_shuffle_epi8(__m512i(table), __m512i(indices)));
#elif defined(JAXGEMM_YMM)
  return U32Vector(_mm256_shuffle_epi8(__m256i(table), __m256i(indices)));
#else
  uint8_t table_bytes[kVectorBytes], bytes[kVectorBytes];
  store(table_bytes, table);
  store(bytes, indices);
#pragma GCC unroll 1
  for (int i = 0; i < kVectorBytes; ++i) bytes[i] = table_bytes[i / kShuffleLaneBytes * kShuffleLaneBytes + bytes[i]];
  return load<U32Vector>(bytes);
#endif
}

// vpmaddubsw: multiplies unsigned bytes of x by signed bytes of y, and adds adjacent pairs. The sums must fit int16.
JAXGEMM_INLINE I16Vector multiply_add_bytes(U32Vector x, U32Vector y) {
#if defined(JAXGEMM_ZMM)
  return I16Vector(_mm512_maddubs_epi16(__m512i(x), __m512i(y)));
#elif defined(JAXGEMM_YMM)
  return I16Vector(_mm256_maddubs_epi16(__m256i(x), __m256i(y)));
#else
  using Unsigned = NativeVector<uint16_t>;
  const I16Vector low = I16Vector(Unsigned(x) & 0xff) * (I16Vector(Unsigned(y) << 8) >> 8);
  const I16Vector high = I16Vector(Unsigned(x) >> 8) * (I16Vector(y) >> 8);
  return low + high;
#endif
}

// vpmaddwd: adds adjacent pairs of x, multiplied by `factor`, modulo 2^32.
JAXGEMM_INLINE U32Vector sum_scaled_pairs(I16Vector x, int16_t factor) {
#if defined(JAXGEMM_ZMM)
  return U32Vector(_mm512_madd_epi16(__m512i(x), _mm512_set1_epi16(factor)));
#elif defined(JAXGEMM_YMM)
  return U32Vector(_mm256_madd_epi16(__m256i(x), _mm256_set1_epi16(factor)));
#else
  return U32Vector((I32Vector(U32Vector(x) << 16) >> 16) + (I32Vector(x) >> 16)) * uint32_t(factor);
#endif
}

// Returns values[indices[lane]] in each lane. Each index must be below half the lane count.
JAXGEMM_INLINE F32Vector gather_lanes(const float* values, I32Vector indices) {
#if defined(JAXGEMM_ZMM)
  return _mm512_maskz_permutexvar_ps(0xffff, __m512i(indices), _mm512_maskz_loadu_ps(0x00ff, values));
#elif defined(JAXGEMM_YMM)
  return _mm256_permutevar_ps(_mm256_broadcast_ps(reinterpret_cast<const __m128*>(values)), __m256i(indices));
#else
  F32Vector gathered = {};
  for (int lane = 0; lane < kLaneCount<float>; ++lane) gathered[lane] = values[indices[lane]];
  return gathered;
#endif
}

}  // namespace jaxgemm::cpu::JAXGEMM_ISA
