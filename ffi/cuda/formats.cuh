// Decodes quantised values, scales and zero points. All are exact in f32, except f64, and int32 beyond 2^24.
#pragma once

#include "cuda/elements.cuh"
#include "cuda/formats.h"

namespace jaxgemm::cuda {

// Two 16-bit floats packed in one word, with SIMD arithmetic on both.
template <class T>
struct Pair {
  using Native = std::conditional_t<std::is_same_v<T, f16>, __half2, __nv_bfloat162>;

  uint32_t bits;

  __device__ static Pair make(float value) { return {pack_pair<T>(value, value)}; }
  __device__ Pair multiply(Pair factor) const { return from_native(__hmul2(get_native(), factor.get_native())); }
  __device__ Pair multiply_add(Pair factor, Pair term) const {
    return from_native(__hfma2(get_native(), factor.get_native(), term.get_native()));
  }

  // Copies the high or the low half to both halves. The consuming instruction's operand swizzle does this at no cost.
  __device__ Pair broadcast_half(bool high) const {
    const T half = high ? get_native().y : get_native().x;
    return from_native(Native(half, half));
  }

 private:
  __device__ static Pair from_native(Native pair) { return {reinterpret_cast<const uint32_t&>(pair)}; }
  __device__ Native get_native() const { return reinterpret_cast<const Native&>(bits); }
};

// Each decoder's decode() takes four codes, one in each byte. A 4-bit code is the low nibble, and the high nibble is
// ignored. It writes value + get_bias() for each code.

struct IntegerDecoder {
  IntegerEncoding encoding;

  __device__ float get_bias() const { return kIntegerMagic<DType::f32> + encoding.sign; }

  __device__ void decode(uint32_t codes, float* values) const {
    constexpr uint32_t kEachByte = 0x01010101;
    const uint32_t unsigned_codes = (codes & encoding.mask * kEachByte) ^ encoding.sign * kEachByte;
    const uint32_t magic_bits = __float_as_uint(kIntegerMagic<DType::f32>);
#pragma unroll
    for (int i = 0; i < 4; ++i) values[i] = __uint_as_float(__byte_perm(unsigned_codes, magic_bits, 0x7650 + i));
  }

  // Decodes the 4-bit code in the lowest bits of each half of `codes` to value + kIntegerMagic + encoding.sign.
  template <class T>
  __device__ Pair<T> decode_pair(uint32_t codes) const {
    constexpr uint32_t kEachHalf = 0x00010001;
    constexpr uint32_t kMagicBits = std::is_same_v<T, f16> ? 0x6400 : 0x4300;  // kIntegerMagic
    // (codes & kMask) ^ xor_mask. Without the asm, the compiler shares the AND with e2m1, and emits two instructions.
    constexpr uint32_t kMask = 0xf * kEachHalf;
    const uint32_t xor_mask = (kMagicBits | encoding.sign) * kEachHalf;
    Pair<T> result;
    asm("lop3.b32 %0, %1, %2, %3, 0x6a;" : "=r"(result.bits) : "r"(codes), "n"(kMask), "r"(xor_mask));
    return result;
  }
};

// Decodes a float format via f16. Derived::convert_to_f16 converts the first or second pair of the four codes.
template <class Derived>
struct FloatDecoder {
  __device__ float get_bias() const { return 0; }

  __device__ void decode(uint32_t codes, float* values) const {
#pragma unroll
    for (int pair = 0; pair < 2; ++pair) {
      const float2 element_pair = unpack_pair<f16>(Derived::convert_to_f16(codes, pair).bits);
      values[2 * pair] = element_pair.x;
      values[2 * pair + 1] = element_pair.y;
    }
  }

  // Moves the first or second pair of bytes to the high byte of each 16-bit half.
  __device__ static uint32_t spread_bytes(uint32_t codes, int pair) {
    return __byte_perm(codes, 0, pair ? 0x3424 : 0x1404);
  }
};

// An e5m2 code is the high byte of an f16, including Inf and NaN.
struct E5m2Decoder : FloatDecoder<E5m2Decoder> {
  __device__ static Pair<f16> convert_to_f16(uint32_t codes, int pair) { return {spread_bytes(codes, pair)}; }
};

struct E4m3Decoder : FloatDecoder<E4m3Decoder> {
  __device__ static Pair<f16> convert_to_f16(uint32_t codes, int pair) {
    Pair<f16> result;
    if constexpr (kArch >= 89) {
      asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(result.bits) : "h"(uint16_t(codes >> 16 * pair)));
    } else {
      // The exponent becomes the low four bits of the f16 exponent, whose bias is greater by 8. Only e4m3's NaN has all
      // magnitude bits set, so only it carries into the fifth exponent bit, which gives an f16 NaN.
      const uint32_t element_pair = spread_bytes(codes, pair);
      const uint32_t magnitudes = (element_pair & 0x7f007f00) >> 1;
      const uint32_t fifth_bits = (magnitudes + 0x00800080) & 0x40004000;
      result.bits = (element_pair & 0x80008000) | fifth_bits | magnitudes;
      result = result.multiply(Pair<f16>::make(1 << 8));
    }
    return result;
  }
};

struct E2m1Decoder : FloatDecoder<E2m1Decoder> {
  // 2 to the power of the difference between T's exponent bias and e2m1's.
  template <class T>
  static constexpr float kExponentScale = std::is_same_v<T, f16> ? 0x1p14f : 0x1p126f;

  // Decodes the code in the lowest bits of each half of `codes` to value / kExponentScale. The exponent becomes
  // the low two bits of T's exponent, which also converts subnormals correctly.
  template <class T>
  __device__ static Pair<T> decode_pair(uint32_t codes) {
    constexpr uint32_t kEachHalf = 0x00010001;
    constexpr int kSignShift = 12;
    constexpr int kMagnitudeShift = std::is_same_v<T, f16> ? 9 : 6;
    constexpr uint32_t kResultMask = 8 << kSignShift | 7 << kMagnitudeShift;
    const uint32_t masked_codes = codes & 0xf * kEachHalf;
    if constexpr (kSignShift - kMagnitudeShift >= 4) {
      // The two shifted copies do not overlap, so one multiplication makes both.
      return {masked_codes * (1 << kSignShift | 1 << kMagnitudeShift) & kResultMask * kEachHalf};
    } else {
      return {(masked_codes << kSignShift & 0x8000 * kEachHalf) |
              (masked_codes << kMagnitudeShift & (7 << kMagnitudeShift) * kEachHalf)};
    }
  }

  __device__ static Pair<f16> convert_to_f16(uint32_t codes, int pair) {
    const uint32_t element_pair = __byte_perm(codes, 0, pair ? 0x4342 : 0x4140);
    return decode_pair<f16>(element_pair).multiply(Pair<f16>::make(kExponentScale<f16>));
  }
};

// Calls visit(decoder) for a format with packed decoders. This hoists the branch out of the caller's loops.
template <class Visitor>
__device__ __forceinline__ void dispatch_decoder(DType format, IntegerEncoding integer_encoding, Visitor visit) {
  if (format == DType::e4m3) visit(E4m3Decoder{});
  else if (format == DType::e2m1) visit(E2m1Decoder{});
  else if (format == DType::e5m2) visit(E5m2Decoder{});
  else visit(IntegerDecoder{integer_encoding});
}

// Decodes one code in the lowest bits of `code`.
template <class Decoder>
__device__ float decode_single_code(const Decoder& decoder, uint32_t code) {
  float values[4];
  decoder.decode(code, values);
  return values[0] - decoder.get_bias();
}

// Decodes one quantised value. `format` must have packed decoders.
__device__ inline float decode_value(DType format, uint32_t code) {
  float value;
  dispatch_decoder(format, IntegerEncoding::from_format(format),
                   [&](auto decoder) { value = decode_single_code(decoder, code); });
  return value;
}

// Decodes one scale, of any scale format except f64.
__device__ inline float decode_scale(DType format, uint32_t code) {
  if (format == DType::f32) return __uint_as_float(code);
  if (format == DType::bf16) return unpack_pair<bf16>(code).x;
  if (format == DType::f16) return unpack_pair<f16>(code).x;
  if (format == DType::e4m3) return unpack_pair<f16>(E4m3Decoder::convert_to_f16(code, 0).bits).x;
  if (format == DType::e5m2) return unpack_pair<f16>(E5m2Decoder::convert_to_f16(code, 0).bits).x;
  // An e8m0 code is an f32 exponent field, except that code 0 is 2^-127 and code 255 is NaN.
  const bool is_extreme_exponent = code == 0 || code == 0xff;
  return __uint_as_float(code << 23 | uint32_t{is_extreme_exponent} << 22);
}

__device__ inline float decode_zero_point(DType format, uint32_t code) {
  if (format == DType::uint8 || format == DType::int32) return float(int32_t(code));
  return get_dtype_bits(format) > 8 ? decode_scale(format, code) : decode_value(format, code);
}

// Decodes the code in the lowest bits of `code`: with the decode_scalar of `format` if it has one, and otherwise with
// kDecodePacked.
template <float (*kDecodePacked)(DType, uint32_t), size_t kIndex = 0>
__device__ __forceinline__ float decode_any_format(DType format, uint32_t code) {
  if constexpr (kIndex == std::extent_v<decltype(kValueFormats)>) {
    return kDecodePacked(format, code);
  } else {
    constexpr FormatEntry kFormatEntry = kValueFormats[kIndex];
    if constexpr (kFormatEntry.decode_scalar != nullptr) {
      if (format == kFormatEntry.dtype) {
        return kFormatEntry.decode_scalar(code & ((1u << get_dtype_bits(kFormatEntry.dtype)) - 1));
      }
    }
    return decode_any_format<kDecodePacked, kIndex + 1>(format, code);
  }
}

// An in-flight global load of one code of up to 32 bits. It reads only that code's bytes, and nothing waits for it
// until get_code().
class CodeLoad {
 public:
  __device__ __forceinline__ void load_code(const void* array, int bits, uint64_t index) {
    const uint64_t first_bit = index * unsigned(bits);
    load_bytes(static_cast<const char*>(array) + first_bit / 8, bits / 8);
    shift_ = first_bit % 8;
  }

  // Loads a code of 1, 2 or 4 bytes. These loads zero-extend: a compiler-generated conversion would stall on the
  // result.
  __device__ __forceinline__ void load_bytes(const char* address, int bytes) {
    if (bytes == 4) asm volatile("ld.global.nc.u32 %0, [%1];" : "=r"(loaded_bits_) : "l"(address));
    else if (bytes == 2) asm volatile("ld.global.nc.u16 %0, [%1];" : "=r"(loaded_bits_) : "l"(address));
    else asm volatile("ld.global.nc.u8 %0, [%1];" : "=r"(loaded_bits_) : "l"(address));
  }

  __device__ uint32_t get_code() const { return loaded_bits_ >> shift_; }

 private:
  uint32_t loaded_bits_ = 0;
  int shift_ = 0;
};

}  // namespace jaxgemm::cuda
