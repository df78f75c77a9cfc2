// The C++ types of elements, and conversions between them.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <tuple>
#include <type_traits>

#include "problem/dtype.h"
#include "problem/errors.h"

namespace jaxgemm::cuda {

// The target architecture of this compilation pass. The host pass uses the newest architecture, so that it checks all
// code paths.
#ifdef __CUDA_ARCH__
constexpr int kArch = __CUDA_ARCH__ / 10;
#else
constexpr int kArch = 90;
#endif

using f16 = __half;
using bf16 = __nv_bfloat16;

template <class T>
constexpr bool kIs16Bit = sizeof(T) == 2;

template <class T>
using Accumulator = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <class T>
constexpr DType kTypeOf = std::is_same_v<T, f16>     ? DType::f16
                          : std::is_same_v<T, bf16>  ? DType::bf16
                          : std::is_same_v<T, float> ? DType::f32
                                                     : DType::f64;

template <DType kType>
using ElementOf = std::tuple_element_t<size_t(kType), std::tuple<f16, bf16, float, double>>;
static_assert(kTypeOf<ElementOf<DType::f16>> == DType::f16 && kTypeOf<ElementOf<DType::bf16>> == DType::bf16 &&
                  kTypeOf<ElementOf<DType::f32>> == DType::f32 && kTypeOf<ElementOf<DType::f64>> == DType::f64,
              "ElementOf lists the types in the order of DType");

// Calls visit(T{}) with the C++ type of `dtype`.
template <class Visitor>
void dispatch_type(DType dtype, Visitor visit) {
  switch (dtype) {
    case DType::f16: return visit(f16{});
    case DType::bf16: return visit(bf16{});
    case DType::f32: return visit(float{});
    case DType::f64: return visit(double{});
    default: throw_invalid_argument("dtype must be f16, bf16, f32 or f64, got ", dtype);
  }
}

// Calls visit(Output{}) with the C++ type of `result_dtype`, which must be a supported result type for operands of type
// T.
template <class T, class Visitor>
__device__ __forceinline__ void dispatch_result_type(DType result_dtype, Visitor visit) {
  if constexpr (std::is_same_v<T, double>) {
    visit(double{});
  } else if (result_dtype == DType::f32) {
    visit(float{});
  } else if constexpr (kIs16Bit<T>) {
    visit(T{});
  } else if (result_dtype == DType::bf16) {
    visit(bf16{});
  } else {
    visit(f16{});
  }
}

// Rounds two values to the 16-bit type T and packs them, in one instruction.
template <class T>
__device__ uint32_t pack_pair(float low, float high) {
  static_assert(kIs16Bit<T>);
  if constexpr (std::is_same_v<T, f16>) {
    const __half2 pair = __floats2half2_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  } else {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  }
}

template <class T>
__device__ float2 unpack_pair(uint32_t bits) {
  static_assert(kIs16Bit<T>);
  if constexpr (std::is_same_v<T, f16>) return __half22float2(reinterpret_cast<const __half2&>(bits));
  // A bf16 is the high 16 bits of an f32.
  else return {__uint_as_float(bits << 16), __uint_as_float(bits & 0xffff0000)};
}

}  // namespace jaxgemm::cuda
