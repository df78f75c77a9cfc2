// Element types. The tables below are their only definition: the DType enum, each dtype's properties and printed
// name, and the mapping from XLA's types are generated from the tables.
#pragma once

#include <ostream>
#include <string>

#include "problem/common.h"

// An entry is ENTRY(enumerator, its value, xla::ffi::DataType enumerator, dtype_role flags). A new entry takes the next
// unused value, since the kernels depend on the existing values.
//
// A 4-bit array is packed contiguously, low nibble first, so a row of odd length may start in the middle of a byte.
#define JAXGEMM_4_BIT_DTYPES(ENTRY)               \
  ENTRY(int4, 5, S4, kIntegerValue | kZeroPoint)  \
  ENTRY(uint4, 6, U4, kIntegerValue | kZeroPoint) \
  ENTRY(e2m1, 9, F4E2M1FN, kFloatValue | kZeroPoint)

#define JAXGEMM_8_BIT_DTYPES(ENTRY)                           \
  ENTRY(int8, 4, S8, kIntegerValue | kZeroPoint)              \
  ENTRY(uint8, 11, U8, kZeroPoint)                            \
  ENTRY(e4m3, 7, F8E4M3FN, kFloatValue | kScale | kZeroPoint) \
  ENTRY(e5m2, 8, F8E5M2, kFloatValue | kScale | kZeroPoint)   \
  ENTRY(e8m0, 10, F8E8M0FNU, kScale)

#define JAXGEMM_16_BIT_DTYPES(ENTRY)                 \
  ENTRY(f16, 0, F16, kCompute | kScale | kZeroPoint) \
  ENTRY(bf16, 1, BF16, kCompute | kScale | kZeroPoint)

#define JAXGEMM_32_BIT_DTYPES(ENTRY) \
  ENTRY(int32, 12, S32, kZeroPoint)  \
  ENTRY(f32, 2, F32, kCompute | kScale | kZeroPoint)

#define JAXGEMM_64_BIT_DTYPES(ENTRY) ENTRY(f64, 3, F64, kCompute | kScale | kZeroPoint)

#define JAXGEMM_DTYPES(ENTRY) \
  JAXGEMM_4_BIT_DTYPES(ENTRY) \
  JAXGEMM_8_BIT_DTYPES(ENTRY) JAXGEMM_16_BIT_DTYPES(ENTRY) JAXGEMM_32_BIT_DTYPES(ENTRY) JAXGEMM_64_BIT_DTYPES(ENTRY)

namespace jaxgemm {

enum class DType {
#define JAXGEMM_ENTRY(name, value, xla_name, roles) name = value,
  JAXGEMM_DTYPES(JAXGEMM_ENTRY)
#undef JAXGEMM_ENTRY
};

// Bit flags for the kinds of array that a dtype is valid for.
namespace dtype_role {

constexpr unsigned kCompute = 1;       // unquantized operands and results
constexpr unsigned kIntegerValue = 2;  // this flag and the following ones are for the arrays of a quantized operand
constexpr unsigned kFloatValue = 4;
constexpr unsigned kValue = kIntegerValue | kFloatValue;
constexpr unsigned kScale = 8;
constexpr unsigned kZeroPoint = 16;

}  // namespace dtype_role

// Whether `dtype` has at least one of the flags in `role_mask`.
JAXGEMM_HOST_DEVICE constexpr bool has_role(DType dtype, unsigned role_mask) {
  using namespace dtype_role;
#define JAXGEMM_ENTRY(name, value, xla_name, roles) (((roles) & role_mask) && dtype == DType::name) ||
  return JAXGEMM_DTYPES(JAXGEMM_ENTRY) false;
#undef JAXGEMM_ENTRY
}

// There is one return statement per bit width, since nvcc generates longer code for one per dtype.
JAXGEMM_HOST_DEVICE constexpr int get_dtype_bits(DType dtype) {
#define JAXGEMM_ENTRY(name, value, xla_name, roles) case DType::name:
  // clang-format off
  switch (dtype) {
    JAXGEMM_4_BIT_DTYPES(JAXGEMM_ENTRY) return 4;
    JAXGEMM_8_BIT_DTYPES(JAXGEMM_ENTRY) return 8;
    JAXGEMM_16_BIT_DTYPES(JAXGEMM_ENTRY) return 16;
    JAXGEMM_32_BIT_DTYPES(JAXGEMM_ENTRY) return 32;
    JAXGEMM_64_BIT_DTYPES(JAXGEMM_ENTRY) return 64;
  }
  // clang-format on
#undef JAXGEMM_ENTRY
  return 0;
}

// The bytes of one element of a compute dtype, and 0 for any other dtype, which needs get_dtype_bits.
JAXGEMM_HOST_DEVICE constexpr int get_dtype_bytes(DType compute_dtype) {
  switch (compute_dtype) {
    case DType::f16:
    case DType::bf16: return 2;
    case DType::f32: return 4;
    case DType::f64: return 8;
    default: return 0;
  }
}

JAXGEMM_HOST_DEVICE constexpr bool is_value_dtype(DType dtype) { return has_role(dtype, dtype_role::kValue); }

// False for uint8 and int32, which occur only as zero points.
JAXGEMM_HOST_DEVICE constexpr bool is_integer_value_dtype(DType dtype) {
  return has_role(dtype, dtype_role::kIntegerValue);
}

JAXGEMM_HOST_DEVICE constexpr bool is_float8(DType dtype) { return dtype == DType::e4m3 || dtype == DType::e5m2; }

JAXGEMM_HOST_DEVICE constexpr DType select_accumulator_dtype(DType compute_dtype) {
  return compute_dtype == DType::f64 ? DType::f64 : DType::f32;
}

// The narrowest compute dtype that represents every value of the compute dtypes `x` and `y`.
JAXGEMM_HOST_DEVICE constexpr DType promote_dtypes(DType x, DType y) {
  if (x == y) return x;
  return x == DType::f64 || y == DType::f64 ? DType::f64 : DType::f32;
}

inline std::ostream& operator<<(std::ostream& stream, DType dtype) {
  switch (dtype) {
#define JAXGEMM_ENTRY(name, value, xla_name, roles) \
  case DType::name: return stream << #name;
    JAXGEMM_DTYPES(JAXGEMM_ENTRY)
#undef JAXGEMM_ENTRY
  }
  return stream;
}

// The names of the dtypes that have a flag of `role_mask`, separated by commas.
inline std::string format_dtype_names(unsigned role_mask) {
  std::string names;
#define JAXGEMM_ENTRY(name, value, xla_name, roles) \
  if (has_role(DType::name, role_mask)) names += names.empty() ? #name : ", " #name;
  JAXGEMM_DTYPES(JAXGEMM_ENTRY)
#undef JAXGEMM_ENTRY
  return names;
}

}  // namespace jaxgemm
