// The format table: one entry for each format of quantised values, scales and zero points.
#pragma once

#include "cpu/quantized/elements.h"
#include "cpu/quantized/unpack.h"

namespace jaxgemm::cpu::JAXGEMM_ISA {

// The element type that a format is unpacked to. For quantised values it must be int8 or f16.
enum class UnpackedType { int8, uint8, int32, e8m0, f16, bf16, f32, f64 };

// How a kernel that reads a 4-bit format in place obtains unpacked value + unsigned_offset from a nibble.
enum class NibbleEncoding {
  none,              // not a 4-bit format
  unsigned_integer,  // use the nibble unchanged
  twos_complement,   // flip the nibble's sign bit
  lookup,            // index lookup_table with the nibble
};

constexpr uint32_t kNibbleSignBits = 0x88888888;

struct FormatEntry {
  UnpackedType unpacked_type = UnpackedType::int8;
  float multiplier = 1;  // value = multiplier * unpacked value
  // Converts a region to unpacked_type. Null if the format is stored as unpacked_type.
  StridedRows (*unpack)(const EncodedMatrix&, const Region&, KernelWorkspace&, Prefetcher*) = nullptr;

  NibbleEncoding nibble_encoding = NibbleEncoding::none;
  const int8_t* lookup_table = nullptr;  // the unpacked value of each nibble
  int unsigned_offset = 0;               // the smallest offset that makes every unpacked value non-negative
  int max_unsigned_value = 0;            // the maximum of unpacked value + unsigned_offset
};

template <const int8_t* kLookupTable>
constexpr FormatEntry make_nibble_entry(NibbleEncoding encoding, float multiplier = 1) {
  int min_value = 0, max_value = 0;
  for (int nibble = 0; nibble < 16; ++nibble) {
    min_value = min<int>(min_value, kLookupTable[nibble]);
    max_value = max<int>(max_value, kLookupTable[nibble]);
  }
  return {UnpackedType::int8, multiplier, unpack_nibbles<kLookupTable>, encoding,
          kLookupTable,       -min_value, max_value - min_value};
}

inline constexpr int8_t kInt4Values[16] = {0, 1, 2, 3, 4, 5, 6, 7, -8, -7, -6, -5, -4, -3, -2, -1};
inline constexpr int8_t kUint4Values[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
inline constexpr int8_t kDoubledE2m1Values[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

JAXGEMM_INLINE ByteVector convert_e5m2_to_f16(const char* address) {
  return ByteVector(load_extended<uint8_t>(address) << 8);
}

// Returns value / 256. The f16's top exponent bit stays clear, so subnormals map to f16 subnormals, which are never
// flushed.
JAXGEMM_INLINE ByteVector convert_e4m3_to_f16(const char* address) {
  // Sign extension copies the sign to that bit. Only a NaN carries into it, which leaves its exponent all ones.
  const BytePairVector shifted = load_extended<int8_t>(address) << 7;
  return ByteVector(shifted ^ ((shifted + 0x80) & 0x4000));
}

// The switch has no default, so -Wswitch reports a format without an entry.
constexpr FormatEntry make_format_entry(DType format) {
  switch (format) {
    case DType::int4: return make_nibble_entry<kInt4Values>(NibbleEncoding::twos_complement);
    case DType::uint4: return make_nibble_entry<kUint4Values>(NibbleEncoding::unsigned_integer);
    case DType::e2m1: return make_nibble_entry<kDoubledE2m1Values>(NibbleEncoding::lookup, 0.5f);
    case DType::e4m3: return {UnpackedType::f16, 256, unpack_to_f16<convert_e4m3_to_f16>};
    case DType::e5m2: return {UnpackedType::f16, 1, unpack_to_f16<convert_e5m2_to_f16>};
    case DType::int8: return {UnpackedType::int8};
    case DType::uint8: return {UnpackedType::uint8};
    case DType::int32: return {UnpackedType::int32};
    case DType::e8m0: return {UnpackedType::e8m0};
    case DType::f16: return {UnpackedType::f16};
    case DType::bf16: return {UnpackedType::bf16};
    case DType::f32: return {UnpackedType::f32};
    case DType::f64: return {UnpackedType::f64};
  }
  return {};
}

// make_format_entry, tabulated at compile time by enumerator value.
struct FormatTable {
  static constexpr int kCapacity = 32;
  static_assert(get_dtype_bits(DType(kCapacity)) == 0, "kCapacity must exceed every enumerator");
  FormatEntry entries[kCapacity];

  constexpr FormatTable() {
    for (int index = 0; index < kCapacity; ++index) entries[index] = make_format_entry(DType(index));
  }
};

inline constexpr FormatTable kFormatTable;

JAXGEMM_INLINE const FormatEntry& get_format_entry(DType format) { return kFormatTable.entries[int(format)]; }

// Returns `region` as its format's unpacked_type, valid until the next call. Rows of quantised values are finite up to
// a multiple of kQuantizedStep, so that zeros in a can pad K. Each converted row counts as one step of `prefetcher`.
__attribute__((noinline)) inline StridedRows unpack_region(const EncodedMatrix& matrix, const Region& region,
                                                           KernelWorkspace& workspace,
                                                           Prefetcher* prefetcher = nullptr) {
  const FormatEntry& format = get_format_entry(matrix.dtype);
  return format.unpack ? format.unpack(matrix, region, workspace, prefetcher)
                       : get_stored_rows(matrix, region, workspace);
}

// Calls function(Element{}) with the element type that quantised values of `format` are unpacked to.
template <class Function>
JAXGEMM_INLINE void dispatch_unpacked_element(DType format, Function function) {
  if (get_format_entry(format).unpacked_type == UnpackedType::f16) function(F16{});
  else function(Int8{});
}

}  // namespace jaxgemm::cpu::JAXGEMM_ISA
