// Converts packed values to pairs of the activations' type T. Every value of these formats is exact in bf16 and in f16.
//
// convert(word, i) returns element i of the word's low half and element i of its high half.
#pragma once

#include "cuda/formats.cuh"

namespace jaxgemm::cuda::gemv {

// (word & mask) ^ xor_mask in one instruction. The compiler would emit two, since there are two constants.
__device__ inline uint32_t mask_and_xor(uint32_t word, uint32_t mask, uint32_t xor_mask) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0x6a;" : "=r"(result) : "r"(word), "r"(mask), "r"(xor_mask));
  return result;
}

// Returns a pair of the constant with these bits. Pair<T>::make would emit a conversion at each use, for ptxas to
// remove.
template <class T>
__device__ Pair<T> make_constant_pair(uint16_t bf16_bits, uint16_t f16_bits) {
  return {(std::is_same_v<T, bf16> ? bf16_bits : f16_bits) * 0x00010001u};
}

template <class T>
__device__ Pair<T> add_pairs(Pair<T> x, Pair<T> y) {
  return x.multiply_add(make_constant_pair<T>(0x3f80, 0x3c00), y);  // x * 1 + y
}

template <class T>
struct IdentityConverter {
  __device__ Pair<T> convert(uint32_t word, int) const { return {word}; }
};

// Converts int4 and uint4 codes.
template <class T>
struct Int4Converter {
  IntegerDecoder decoder;
  Pair<T> offset;

  __device__ explicit Int4Converter(DType format)
      : decoder{IntegerEncoding::from_format(format == DType::int4 ? DType::int4 : DType::uint4)},
        offset(Pair<T>::make(-kIntegerMagic<kTypeOf<T>> - decoder.encoding.sign)) {}

  __device__ Pair<T> convert(uint32_t word, int i) const {
    return add_pairs(decoder.decode_pair<T>(word >> 4 * i), offset);
  }
};

// Moves the exponent to the low two bits of T's exponent, as E2m1Decoder does, but shares instructions between a word's
// pairs.
template <class T>
struct E2m1Converter {
  __device__ Pair<T> convert(uint32_t word, int i) const {
    return Pair<T>{align_bits(word, i)}.multiply(make_constant_pair<T>(0x7e80, 0x7400));  // 2^126 and 2^14
  }

 private:
  __device__ static uint32_t align_bits(uint32_t word, int i) {
    if constexpr (std::is_same_v<T, f16>) {
      // Each of four codes becomes the high byte of its f16.
      const uint32_t codes = i % 2 ? word : word << 4;
      const uint32_t bytes = (codes & 0x80808080) | (codes >> 3 & 0x0e0e0e0e);
      return __byte_perm(bytes, 0, i / 2 ? 0x3414 : 0x2404);
    } else {
      // One multiplication makes two shifted copies: the sign at bit 15, and the magnitude at bit 6.
      const int shift = i % 2 * 4;
      return (word >> i / 2 * 8 & 0x000f000f << shift) * (0x1040 >> shift) & 0x81c081c0;
    }
  }
};

template <class T>
struct Int8Converter {
  __device__ Pair<T> convert(uint32_t word, int i) const {
    const uint32_t codes = word >> 8 * i;
    if constexpr (std::is_same_v<T, f16>) {
      // (1024 + value + 128) - 1152.
      return add_pairs<T>({mask_and_xor(codes, 0x00ff00ff, 0x64806480)}, {0xe480e480});
    } else {
      // bf16 has 7 mantissa bits: (128 + the low 7 bits) - 128, or - 256 if the sign bit is set.
      return add_pairs<T>({mask_and_xor(codes, 0x007f007f, 0x43004300)}, {mask_and_xor(codes, 0x00800080, 0xc300c300)});
    }
  }
};

template <class T, class Decoder>
struct Fp8Converter {
  __device__ Pair<T> convert(uint32_t word, int i) const {
    // An e5m2 code is the high byte of an f16.
    const uint32_t f16_pair = std::is_same_v<Decoder, E5m2Decoder>
                                  ? __byte_perm(word, 0, i ? 0x3414 : 0x2404)
                                  : Decoder::convert_to_f16(__byte_perm(word, 0, i ? 0x31 : 0x20), 0).bits;
    if constexpr (std::is_same_v<T, f16>) return {f16_pair};
    Pair<T> result;
    asm("{.reg .f16 low, high; .reg .f32 x, y; mov.b32 {low, high}, %1;"
        "cvt.f32.f16 x, low; cvt.f32.f16 y, high; cvt.rn.bf16x2.f32 %0, y, x;}"
        : "=r"(result.bits)
        : "r"(f16_pair));
    return result;
  }
};

}  // namespace jaxgemm::cuda::gemv
