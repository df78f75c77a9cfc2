// The table of quantised value formats, for both kernel selection and device code.
#pragma once

#include "problem/quantization.h"

namespace jaxgemm::cuda {

struct FormatEntry {
  DType dtype;

  // A JAXGEMM_HOST_DEVICE function from a code of get_dtype_bits(format) bits to its value. Only the general
  // dequantizing loader (gemm/sm80/dequantize.cuh) calls it, and the other kernels reject the format.
  //
  // It is null for a format with packed decoders, which convert several codes per call in every quantised
  // kernel: dispatch_decoder in formats.cuh, the converters in gemm/gemv, and for 4 bits, PackedDequantizer in
  // gemm/quantized.
  float (*decode_scalar)(uint32_t code);
};

// A new format of 4 or 8 bits needs only a decode_scalar function and a line here.
constexpr FormatEntry kValueFormats[] = {
    {DType::int8, nullptr},   // IntegerDecoder
    {DType::int4, nullptr},   // IntegerDecoder
    {DType::uint4, nullptr},  // IntegerDecoder
    {DType::e4m3, nullptr},   // E4m3Decoder
    {DType::e5m2, nullptr},   // E5m2Decoder
    {DType::e2m1, nullptr},   // E2m1Decoder
};

// Returns null if `format` is not in kValueFormats.
inline const FormatEntry* find_value_format(DType format) {
  for (const FormatEntry& entry : kValueFormats) {
    if (entry.dtype == format) return &entry;
  }
  return nullptr;
}

// True if the general dequantizing loader supports the formats of the values and the zero points.
inline bool has_decoders(const QuantizationParams& quantization) {
  const DType format = quantization.zero_points.dtype;
  const bool supports_zero_points = !quantization.zero_points.data || find_value_format(format) ||
                                    format == DType::uint8 || get_dtype_bits(format) > 8;
  return find_value_format(quantization.values) && supports_zero_points;
}

// True if neither the values nor the zero points need a decode_scalar function. Requires has_decoders.
inline bool has_packed_decoders(const QuantizationParams& quantization) {
  auto needs_scalar_decoder = [](DType format) {
    const FormatEntry* entry = find_value_format(format);
    return entry && entry->decode_scalar;
  };
  if (quantization.zero_points.data && needs_scalar_decoder(quantization.zero_points.dtype)) return false;
  return !needs_scalar_decoder(quantization.values);
}

// The magic number for integer-to-float conversion without a cvt: the ULP of a float of this magnitude is 1.
template <DType kType>
constexpr float kIntegerMagic = kType == DType::bf16  ? 1 << 7
                                : kType == DType::f16 ? 1 << 10
                                                      : 1 << 23;

// (code & mask) ^ sign converts an integer format's code to the unsigned value + `sign`.
struct IntegerEncoding {
  uint32_t mask, sign;

  JAXGEMM_HOST_DEVICE static constexpr IntegerEncoding from_format(DType format) {
    if (format == DType::int8) return {0xff, 0x80};
    return {0xf, format == DType::int4 ? 8u : 0u};
  }
};

}  // namespace jaxgemm::cuda
