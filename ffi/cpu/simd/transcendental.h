// The vectorised transcendental functions of the activations. Each propagates NaN.
#pragma once

#include "cpu/simd/vector.h"

namespace jaxgemm::cpu::JAXGEMM_ISA {

// min(x, bound), or NaN if x is NaN. GCC does not reduce the generic form to one x86 instruction.
template <class T>
JAXGEMM_INLINE NativeVector<T> clamp_max(NativeVector<T> x, T bound) {
  const NativeVector<T> bounds = splat(bound);
#ifdef JAXGEMM_YMM
  if constexpr (sizeof(T) == 4) return _mm256_min_ps(bounds, x);
#endif
  return bounds < x ? bounds : x;
}

template <class T>
JAXGEMM_INLINE NativeVector<T> clamp_min(NativeVector<T> x, T bound) {
  const NativeVector<T> bounds = splat(bound);
#ifdef JAXGEMM_YMM
  if constexpr (sizeof(T) == 4) return _mm256_max_ps(bounds, x);
#endif
  return bounds > x ? bounds : x;
}

template <class T>
JAXGEMM_INLINE NativeVector<T> clamp_symmetric(NativeVector<T> x, T bound) {
  return clamp_min(clamp_max(x, bound), -bound);
}

constexpr double compute_inverse_factorial(int n) { return n == 0 ? 1 : compute_inverse_factorial(n - 1) / n; }

// The Taylor series of exp from kFirstDegree to kLastDegree, divided by x^kFirstDegree. Second-order Horner evaluation
// halves the dependency chain.
template <class T, int kFirstDegree, int kLastDegree>
JAXGEMM_INLINE NativeVector<T> evaluate_exp_series(NativeVector<T> x, NativeVector<T> x_squared) {
  static_assert((kLastDegree - kFirstDegree) % 2 == 1);
  constexpr T kEvenCoefficient = compute_inverse_factorial(kFirstDegree);
  constexpr T kOddCoefficient = compute_inverse_factorial(kFirstDegree + 1);
  const NativeVector<T> term_pair = kOddCoefficient * x + kEvenCoefficient;
  if constexpr (kFirstDegree + 1 == kLastDegree) return term_pair;
  else return evaluate_exp_series<T, kFirstDegree + 2, kLastDegree>(x, x_squared) * x_squared + term_pair;
}

// Computes 2^n * exp(r), with |r| <= ln(2) / 2. A result within a factor of 2 of T's smallest normal value becomes 0,
// and one within a factor of 2 of its largest finite value becomes Inf.
template <class T>
JAXGEMM_INLINE NativeVector<T> exp(NativeVector<T> x) {
  using Unsigned = NativeVector<std::make_unsigned_t<SameSizeInteger<T>>>;
  constexpr bool kIsDouble = sizeof(T) == 8;
  constexpr int kFractionBits = kIsDouble ? 52 : 23;
  constexpr int kExponentBias = kIsDouble ? 1023 : 127;
  constexpr int kDegree = kIsDouble ? 13 : 7;  // the truncation error is below half an ulp
  constexpr double kLn2 = 0.693147180559945309417;
  // Cody-Waite range reduction: kLn2High has so few significant bits that n * kLn2High is exact.
  constexpr T kLn2High = 0.693145751953125;
  constexpr T kLn2Low = 1.42860682030941723212e-6;
  // Adding kRoundingConstant rounds to an integer n, and leaves n + kExponentBias in the low bits.
  constexpr T kRoundingConstant = T(int64_t{3} << (kFractionBits - 1)) + kExponentBias;

  // At these bounds the exponent's field is all ones, which is Inf, or all zeros, which is 0.
  const NativeVector<T> upper_clamped = clamp_max<T>(x, (kExponentBias + 1) * kLn2);
  const NativeVector<T> clamped = clamp_min<T>(upper_clamped, -kExponentBias * kLn2);
  const NativeVector<T> shifted = clamped * T(1 / kLn2) + kRoundingConstant;
  const NativeVector<T> n = shifted - kRoundingConstant;
  const NativeVector<T> r = clamped - n * kLn2High - n * kLn2Low;
  const NativeVector<T> power_of_two = NativeVector<T>(Unsigned(shifted) << kFractionBits);
  return evaluate_exp_series<T, 0, kDegree>(r, r * r) * power_of_two;
}

template <class T>
JAXGEMM_INLINE NativeVector<T> sigmoid(NativeVector<T> x) {
  return 1 / (1 + exp<T>(-x));
}

template <class T>
JAXGEMM_INLINE NativeVector<T> erfc(NativeVector<T> x) {
  if constexpr (sizeof(T) == 8) {
    NativeVector<T> result = x;
    for (int lane = 0; lane < kLaneCount<T>; ++lane) result[lane] = __builtin_erfc(x[lane]);
    return result;
  } else {
    // erfc(z) = exp(-z^2) t P(t) for z >= 0, with t = 1 / (1 + z / 2). P is a least-squares fit, with a relative error
    // below 2^-24 for z <= 10. For larger z the result underflows to 0. kCoefficients has P's coefficients in t - 1/2,
    // highest degree first.
    constexpr float kCoefficients[] = {0.035706643f, -0.012128221f, -0.07587117f, 0.053287707f,
                                       0.09800246f,  -0.10361782f,  -0.1720455f,  0.14576729f,
                                       0.5589435f,   0.6871607f,    0.51079136f};
    const NativeVector<T> z = x < 0 ? -x : x;
    const NativeVector<T> t = 1 / (1 + 0.5f * z);
    const NativeVector<T> centred_t = t - 0.5f;
    NativeVector<T> polynomial = {};
    JAXGEMM_UNROLL
    for (const float coefficient : kCoefficients) polynomial = polynomial * centred_t + coefficient;
    const NativeVector<T> tail = exp<T>(-z * z) * t * polynomial;
    return x < 0 ? 2 - tail : tail;
  }
}

}  // namespace jaxgemm::cpu::JAXGEMM_ISA
