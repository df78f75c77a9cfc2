// The element types. Each upcasts a stored vector to its accumulator type, and downcasts one for storage.
#pragma once

#include "cpu/kernel_arguments.h"
#include "cpu/simd/vector.h"

namespace jaxgemm::cpu::JAXGEMM_ISA {

using F32Vector = NativeVector<float>;
using U32Vector = NativeVector<uint32_t>;
using U16HalfVector = Vector<uint16_t, kLaneCount<float>>;

// GCC splits the generic conversions into two halves, so x86 uses intrinsics.
JAXGEMM_INLINE U32Vector zero_extend(U16HalfVector x) {
#if defined(JAXGEMM_ZMM)
  return U32Vector(_mm512_maskz_cvtepu16_epi32(0xffff, __m256i(x)));
#elif defined(JAXGEMM_YMM)
  return U32Vector(_mm256_cvtepu16_epi32(__m128i(x)));
#else
  return __builtin_convertvector(x, U32Vector);
#endif
}

// Every lane of x must be below 2^16.
JAXGEMM_INLINE U16HalfVector truncate_to_u16(U32Vector x) {
#if defined(JAXGEMM_ZMM)
  return U16HalfVector(_mm512_maskz_cvtepi32_epi16(0xffff, __m512i(x)));
#elif defined(JAXGEMM_YMM)
  return U16HalfVector(_mm_packus_epi32(_mm256_castsi256_si128(__m256i(x)), _mm256_extracti128_si256(__m256i(x), 1)));
#else
  return __builtin_convertvector(x, U16HalfVector);
#endif
}

// The element type of f32 or f64, which needs no conversion.
template <class T>
struct NativeFloat {
  using Accumulator = T;
  using StorageVector = NativeVector<T>;
  static constexpr int kBytes = sizeof(T);

  static JAXGEMM_INLINE NativeVector<T> upcast(StorageVector x) { return x; }
  static JAXGEMM_INLINE StorageVector downcast(NativeVector<T> x) { return x; }
};

struct Bf16 {
  using Accumulator = float;
  using StorageVector = U16HalfVector;
  static constexpr int kBytes = 2;

  static JAXGEMM_INLINE F32Vector upcast(U16HalfVector x) { return F32Vector(zero_extend(x) << 16); }

  // Rounds to nearest, ties to even.
  static JAXGEMM_INLINE U16HalfVector downcast(F32Vector x) {
    const U32Vector bits = U32Vector(x);
    const U32Vector is_odd = (bits >> 16) & 1;
    const U32Vector rounded = bits + 0x7fff + is_odd;
    // The carry could turn a NaN into a finite value, so NaN lanes are set to all ones, which is a NaN.
    const U32Vector nan_mask = U32Vector(x != x);
    return truncate_to_u16((rounded | nan_mask) >> 16);
  }

  // Each 32-bit lane of `pairs` holds two bf16 values.
  static JAXGEMM_INLINE F32Vector upcast_low_half(F32Vector pairs) { return F32Vector(U32Vector(pairs) << 16); }
  static JAXGEMM_INLINE F32Vector upcast_high_half(F32Vector pairs) { return F32Vector(U32Vector(pairs) & 0xffff0000); }
};

struct F16 {
  using Accumulator = float;
  using StorageVector = U16HalfVector;
  static constexpr int kBytes = 2;

#if defined(JAXGEMM_ZMM)
  static JAXGEMM_INLINE F32Vector upcast(U16HalfVector x) { return _mm512_maskz_cvtph_ps(0xffff, __m256i(x)); }
  static JAXGEMM_INLINE U16HalfVector downcast(F32Vector x) {
    return U16HalfVector(_mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT));
  }
#elif defined(JAXGEMM_YMM)
  static JAXGEMM_INLINE F32Vector upcast(U16HalfVector x) { return _mm256_cvtph_ps(__m128i(x)); }
  static JAXGEMM_INLINE U16HalfVector downcast(F32Vector x) {
    return U16HalfVector(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
  }
#else
  static constexpr uint32_t kBiasDifference = (127 - 15) << 23;
  static constexpr int kDroppedBits = 23 - 10;

  // No intermediate value is an f32 subnormal, since XLA's threads flush those to zero.
  static JAXGEMM_INLINE F32Vector upcast(U16HalfVector x) {
    const U32Vector bits = zero_extend(x);
    const U32Vector magnitude = bits & 0x7fff;
    const U32Vector normal = (magnitude << kDroppedBits) + kBiasDifference;
    const U32Vector subnormal =
        U32Vector(__builtin_convertvector(NativeVector<int32_t>(magnitude), F32Vector) * 0x1p-24f);
    const U32Vector finite = magnitude < 0x400 ? subnormal : normal;
    const U32Vector unsigned_result = magnitude >= 0x7c00 ? normal | 0x7f800000 : finite;
    return F32Vector(unsigned_result | ((bits & 0x8000) << 16));
  }

  static JAXGEMM_INLINE U16HalfVector downcast(F32Vector x) {
    const U32Vector magnitude = U32Vector(x) & 0x7fffffff;
    const F32Vector absolute_value = F32Vector(magnitude);
    const U32Vector is_odd = (magnitude >> kDroppedBits) & 1;
    const U32Vector normal = (magnitude - kBiasDifference + 0xfff + is_odd) >> kDroppedBits;
    // The ulp of 0.5f is 2^-24, which is the spacing of f16 subnormals.
    const U32Vector subnormal = U32Vector(absolute_value + 0.5f) & 0x7ff;
    const U32Vector finite = absolute_value < 0x1p-14f ? subnormal : normal;
    const U32Vector non_finite = (U32Vector(x != x) & 0x200) | 0x7c00;
    const U32Vector unsigned_result = absolute_value < 0x1p16f ? finite : non_finite;
    return truncate_to_u16(unsigned_result | ((U32Vector(x) >> 16) & 0x8000));
  }
#endif
};

// Adapts an Element with f32 accumulators to f64 accumulators. It supports loads only.
template <class Element>
struct UpcastToF64 {
  using Accumulator = double;
  static constexpr int kBytes = Element::kBytes;
  using StorageVector = Vector<uint16_t, kLaneCount<double> * kBytes / 2>;

  static JAXGEMM_INLINE NativeVector<double> upcast(StorageVector x) {
    typename Element::StorageVector padded = {};
    std::memcpy(&padded, &x, sizeof(x));
    const F32Vector floats = Element::upcast(padded);
    return __builtin_convertvector((load<Vector<float, kLaneCount<double>>>(&floats)), NativeVector<double>);
  }
};

// Loads and upcasts one vector of elements. Only byte_count bytes are read, and the remaining lanes are zero.
template <class Element>
JAXGEMM_INLINE NativeVector<typename Element::Accumulator> load_upcast(const void* address,
                                                                       int64_t byte_count = kVectorBytes) {
  return Element::upcast(load_partial<typename Element::StorageVector>(address, byte_count));
}

template <class Element>
JAXGEMM_INLINE void store_downcast(void* address, NativeVector<typename Element::Accumulator> values,
                                   int64_t byte_count = kVectorBytes) {
  store_partial(address, Element::downcast(values), byte_count);
}

// Calls function(Element{}) for `dtype`, whose accumulator type must be Accumulator.
template <class Accumulator, class Function>
JAXGEMM_INLINE void dispatch_result_element(DType dtype, Function function) {
  if constexpr (std::is_same_v<Accumulator, float>) {
    if (dtype == DType::bf16) return function(Bf16{});
    if (dtype == DType::f16) return function(F16{});
  }
  function(NativeFloat<Accumulator>{});
}

// As dispatch_result_element, but f64 accumulators also accept a narrower `dtype`.
template <class Accumulator, class Function>
JAXGEMM_INLINE void dispatch_operand_element(DType dtype, Function function) {
  if constexpr (std::is_same_v<Accumulator, double>) {
    if (dtype != DType::f64)
      return dispatch_result_element<float>(dtype, [&](auto x) { function(UpcastToF64<decltype(x)>{}); });
  }
  dispatch_result_element<Accumulator>(dtype, function);
}

template <class Function>
JAXGEMM_INLINE void dispatch_element(DType dtype, Function function) {
  if (dtype == DType::f64) return function(NativeFloat<double>{});
  dispatch_result_element<float>(dtype, function);
}

JAXGEMM_INLINE const char* get_row(const MatrixView& view, int row) {
  return view.data + (view.gather ? view.gather[row] : row) * view.stride;
}

}  // namespace jaxgemm::cpu::JAXGEMM_ISA
