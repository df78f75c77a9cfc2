// The one-byte element types of unpacked values, scales and zero points. They support loads only.
#pragma once

#include "cpu/simd/elements.h"

namespace jaxgemm::cpu::JAXGEMM_ISA {

struct Int8 {
  using Accumulator = float;
  using StorageVector = Vector<int8_t, kLaneCount<float>>;
  static constexpr int kBytes = 1;

  static JAXGEMM_INLINE NativeVector<int32_t> sign_extend(StorageVector x) {
#if defined(JAXGEMM_ZMM)
    return NativeVector<int32_t>(_mm512_maskz_cvtepi8_epi32(0xffff, __m128i(x)));
#elif defined(JAXGEMM_YMM)
    return NativeVector<int32_t>(_mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(&x))));
#else
    return __builtin_convertvector((__builtin_convertvector(x, Vector<int16_t, kLaneCount<float>>)),
                                   NativeVector<int32_t>);
#endif
  }

  static JAXGEMM_INLINE F32Vector upcast(StorageVector x) { return __builtin_convertvector(sign_extend(x), F32Vector); }
};

struct Uint8 {
  using Accumulator = float;
  using StorageVector = Int8::StorageVector;
  static constexpr int kBytes = 1;

  static JAXGEMM_INLINE F32Vector upcast(StorageVector x) {
    return __builtin_convertvector(Int8::sign_extend(x) & 0xff, F32Vector);
  }
};

// The exponent field of an f32. Its smallest value, 2^-127, is subnormal: see runtime/subnormals.h.
struct E8m0 {
  using Accumulator = float;
  using StorageVector = Int8::StorageVector;
  static constexpr int kBytes = 1;

  static JAXGEMM_INLINE F32Vector upcast(StorageVector x) {
    const U32Vector exponent = U32Vector(Int8::sign_extend(x)) & 0xff;
    // Setting the top fraction bit turns 0 into 2^-127, and Inf into NaN.
    const U32Vector is_special = U32Vector((exponent == 0) | (exponent == 0xff));
    return F32Vector((exponent << 23) | (is_special & 0x400000));
  }
};

// Adapts an Element with f32 accumulators to Accumulator.
template <class Accumulator, class Element>
using UpcastTo = std::conditional_t<std::is_same_v<Accumulator, double>, UpcastToF64<Element>, Element>;

}  // namespace jaxgemm::cpu::JAXGEMM_ISA
