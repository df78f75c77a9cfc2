// Converts 16-bit floats to block fixed point, exactly, for integer dot products with 4-bit weights. A byte
// multiply-add processes four times the elements of an f32 one, and needs no conversion of the weights.
//
// Each lane covers 8 consecutive elements, as a lane of packed weights does. They share a power-of-two scale, and each
// has a 23-bit integer mantissa, stored as three signed byte digits. That represents a bf16 element exactly unless it
// is below 2^-14 of its lane's maximum. The residual of such elements is converted again, so no bit is lost.
#pragma once

#include "cpu/quantized/unpack.h"
#include "cpu/simd/integer_dot.h"

namespace jaxgemm::cpu::JAXGEMM_ISA {

constexpr int kNibblesPerLane = 8;
constexpr int kNibblesPerVector = kNibblesPerLane * kLaneCount<float>;
static_assert(kNibblesPerVector <= kMaxOverread);

// mantissa = the sum of digit[i] * kDigitFactors[i]. The last factor is negative so that it fits int16.
constexpr int kDigitCount = 3;
constexpr int16_t kDigitFactors[kDigitCount] = {1, 256, -32768};

// kNibblesPerVector elements of a row of a, or their residuals.
struct FixedPointVector {
  U32Vector digits[kDigitCount][2];  // [digit][0] has the even elements, for the low nibbles; [digit][1] the odd ones
  U32Vector mantissa_sum;            // the sum of each lane's mantissas
  F32Vector scale;
};

// elements[i] holds element i of each lane. Converts them to mantissas below 2^mantissa_bits, and leaves the residuals
// in `elements`. Returns false if an element is not finite, or if a lane's scale would be subnormal.
JAXGEMM_INLINE bool convert_to_fixed_point(F32Vector (&elements)[kNibblesPerLane], int mantissa_bits,
                                           FixedPointVector& result) {
  constexpr int kFractionBits = 23;
  constexpr int kExponentBias = 127;
  I32Vector max_magnitude = {};
  JAXGEMM_UNROLL
  for (const F32Vector& element : elements) {
    const I32Vector magnitude = I32Vector(element) & 0x7fffffff;
    max_magnitude = magnitude > max_magnitude ? magnitude : max_magnitude;
  }
  const I32Vector exponent = max_magnitude == 0 ? I32Vector{} + kExponentBias : max_magnitude >> kFractionBits;
  if (is_any_lane_set((exponent < mantissa_bits) | (exponent == 0xff))) return false;
  const I32Vector scale_exponent = exponent + 1 - mantissa_bits;
  const F32Vector inverse_scale = F32Vector((2 * kExponentBias - scale_exponent) << kFractionBits);

  result = FixedPointVector{};
  result.scale = F32Vector(scale_exponent << kFractionBits);
  JAXGEMM_UNROLL
  for (int i = 0; i < kNibblesPerLane; ++i) {
    const I32Vector mantissa = __builtin_convertvector(elements[i] * inverse_scale, I32Vector);
    elements[i] -= __builtin_convertvector(mantissa, F32Vector) * result.scale;
    result.mantissa_sum += U32Vector(mantissa);

    // The low digit is signed, so upper_bits is rounded to nearest. An element has too few bits to round up to 2^14.
    const I32Vector upper_bits = (mantissa + 128) >> 8;
    // With u = upper_bits: u = 128 (u >> 7) + (u & 127) = -128 ~(u >> 7) + ((u & 127) - 128)
    const I32Vector digits[kDigitCount] = {mantissa, upper_bits | ~127, ~(upper_bits >> 7)};
    JAXGEMM_UNROLL
    for (int digit = 0; digit < kDigitCount; ++digit)
      result.digits[digit][i % 2] |= (U32Vector(digits[digit]) & 0xff) << (i / 2 * 8);
  }
  return true;
}

}  // namespace jaxgemm::cpu::JAXGEMM_ISA
