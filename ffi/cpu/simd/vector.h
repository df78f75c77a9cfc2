// SIMD vectors of the instruction set being compiled, built on the compiler's vector extensions.
//
// All code that kernel_table.cc includes for its kernels is in the namespace JAXGEMM_ISA. An inline function outside it
// has one definition for the whole module, and the linker could keep one with instructions that this CPU lacks.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#ifdef __AVX2__
#include <immintrin.h>
#endif

// The x86 register class that holds a native vector. The build that emulates AVX-512 defines neither.
#ifdef __AVX512F__
#define JAXGEMM_ZMM
#elif defined(__AVX2__) && JAXGEMM_VECTOR_BYTES == 32
#define JAXGEMM_YMM
#endif

#define JAXGEMM_INLINE inline __attribute__((always_inline))
// Arrays of vectors stay in registers only if every loop over them is unrolled. Sanitizer builds omit the unrolling,
// which would take them minutes to compile.
#ifdef NDEBUG
#define JAXGEMM_UNROLL _Pragma("GCC unroll 16")
#else
#define JAXGEMM_UNROLL
#endif

namespace jaxgemm::cpu::JAXGEMM_ISA {

constexpr int kVectorBytes = JAXGEMM_VECTOR_BYTES;
constexpr int kRegisterCount = JAXGEMM_REGISTER_COUNT;
constexpr int kCacheLineBytes = 64;

template <class T, int kSize>
struct VectorTraits {
  typedef T Type __attribute__((vector_size(kSize * sizeof(T))));
};

template <class T, int kSize>
using Vector = typename VectorTraits<T, kSize>::Type;

template <class T>
constexpr int kLaneCount = kVectorBytes / sizeof(T);

// One full register of T.
template <class T>
using NativeVector = Vector<T, kLaneCount<T>>;

// The signed integer with T's size, which is also the element type of a comparison mask.
template <class T>
using SameSizeInteger = std::conditional_t<sizeof(T) == 8, int64_t, int32_t>;

template <class T>
JAXGEMM_INLINE constexpr T min(T x, T y) {
  return y < x ? y : x;
}

template <class T>
JAXGEMM_INLINE constexpr T max(T x, T y) {
  return x < y ? y : x;
}

// load and store accept any alignment.
template <class V>
JAXGEMM_INLINE V load(const void* address) {
  V value;
  std::memcpy(&value, address, sizeof(V));
  return value;
}

template <class V>
JAXGEMM_INLINE void store(void* address, V value) {
  std::memcpy(address, &value, sizeof(V));
}

// An inline memcpy. byte_count must be even and less than 2 * kChunkBytes.
template <int kChunkBytes>
JAXGEMM_INLINE void copy_partial(char* destination, const char* source, int byte_count) {
  if (byte_count & kChunkBytes) {
    std::memcpy(destination, source, kChunkBytes);
    destination += kChunkBytes;
    source += kChunkBytes;
  }
  if constexpr (kChunkBytes > 2) copy_partial<kChunkBytes / 2>(destination, source, byte_count);
}

// Loads min(byte_count, sizeof(V)) bytes, and zero-fills the remainder.
template <class V>
JAXGEMM_INLINE V load_partial(const void* address, int64_t byte_count) {
  if (__builtin_expect(byte_count >= int64_t{sizeof(V)}, 1)) return load<V>(address);
  char buffer[sizeof(V)] = {};
  if (byte_count > 0) copy_partial<sizeof(V) / 2>(buffer, static_cast<const char*>(address), int(byte_count));
  return load<V>(buffer);
}

template <class V>
JAXGEMM_INLINE void store_partial(void* address, V value, int64_t byte_count) {
  if (__builtin_expect(byte_count >= int64_t{sizeof(V)}, 1)) return store(address, value);
  char buffer[sizeof(V)];
  store(buffer, value);
  if (byte_count > 0) copy_partial<sizeof(V) / 2>(static_cast<char*>(address), buffer, int(byte_count));
}

// A mask whose first byte_count bytes are all ones.
template <class V>
JAXGEMM_INLINE V make_prefix_mask(int byte_count) {
  static constexpr int64_t kOnesThenZeros[16] = {-1, -1, -1, -1, -1, -1, -1, -1};
  return load<V>(reinterpret_cast<const char*>(kOnesThenZeros + 8) - byte_count);
}

// Returns accumulator + x * y, pinned to the accumulator's register. Otherwise GCC selects the FMA form that
// overwrites a factor, then moves and spills the accumulators.
template <class T>
JAXGEMM_INLINE NativeVector<T> multiply_add(NativeVector<T> accumulator, NativeVector<T> x, NativeVector<T> y) {
#if defined(JAXGEMM_ZMM) || defined(JAXGEMM_YMM)
  if constexpr (sizeof(T) == 8) asm("vfmadd231pd %2, %1, %0" : "+v"(accumulator) : "v"(x), "v"(y));
  else asm("vfmadd231ps %2, %1, %0" : "+v"(accumulator) : "v"(x), "v"(y));
  return accumulator;
#else
  return accumulator + x * y;
#endif
}

// Forces `value` to be computed here rather than at its use, so that independent dependency chains stay interleaved and
// hide each other's latency.
template <class V>
JAXGEMM_INLINE void add_scheduling_barrier([[maybe_unused]] V& value) {
#if defined(JAXGEMM_ZMM) || defined(JAXGEMM_YMM)
  asm volatile("" : "+v"(value));
#endif
}

// Broadcasts without arithmetic, since `value` may hold a bf16 pair rather than an f32.
template <class T, int... kLane>
JAXGEMM_INLINE NativeVector<T> splat(T value, std::integer_sequence<int, kLane...>) {
  return NativeVector<T>{(void(kLane), value)...};
}

template <class T>
JAXGEMM_INLINE NativeVector<T> splat(T value) {
  return splat(value, std::make_integer_sequence<int, kLaneCount<T>>{});
}

template <class T, class Pattern, int... kLane>
JAXGEMM_INLINE NativeVector<T> shuffle(NativeVector<T> x, NativeVector<T> y, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(x, y, std::integral_constant<int, Pattern::get_source_lane(kLane)>::value...);
#else
  return __builtin_shuffle(
      x, y, NativeVector<SameSizeInteger<T>>{std::integral_constant<int, Pattern::get_source_lane(kLane)>::value...});
#endif
}

// Lane i of the result is lane Pattern::get_source_lane(i) of the concatenation of x and y.
template <class T, class Pattern>
JAXGEMM_INLINE NativeVector<T> shuffle(NativeVector<T> x, NativeVector<T> y) {
  return shuffle<T, Pattern>(x, y, std::make_integer_sequence<int, kLaneCount<T>>{});
}

// Within each group of kGroupSize lanes, alternates blocks of kBlockSize lanes of x and y, from the low (kHalf = 0) or
// high (kHalf = 1) half of the group.
template <int kSize, int kGroupSize, int kBlockSize, int kHalf>
struct InterleavePattern {
  static constexpr int get_source_lane(int lane) {
    const int group_start = lane / kGroupSize * kGroupSize;
    const int block = lane % kGroupSize / kBlockSize;
    const int source_lane = group_start + kHalf * kGroupSize / 2 + block / 2 * kBlockSize + lane % kBlockSize;
    return block % 2 * kSize + source_lane;
  }
};

template <class T, int kHalf, int kGroupSize = kLaneCount<T>, int kBlockSize = 1>
JAXGEMM_INLINE NativeVector<T> interleave(NativeVector<T> x, NativeVector<T> y) {
  return shuffle<T, InterleavePattern<kLaneCount<T>, kGroupSize, kBlockSize, kHalf>>(x, y);
}

// Selects the even (kParity = 0) or odd (kParity = 1) lanes.
template <int kParity>
struct DeinterleavePattern {
  static constexpr int get_source_lane(int lane) { return 2 * lane + kParity; }
};

// Deinterleaves consecutive elements: lane l of vectors[i] receives element kCount * l + i.
template <class T, int kCount>
JAXGEMM_INLINE void deinterleave_vectors(NativeVector<T> (&vectors)[kCount]) {
  JAXGEMM_UNROLL
  for (int stride = 1; stride < kCount; stride *= 2) {
    NativeVector<T> shuffled[kCount];
    JAXGEMM_UNROLL
    for (int i = 0; i < kCount / 2; ++i) {
      shuffled[i] = shuffle<T, DeinterleavePattern<0>>(vectors[2 * i], vectors[2 * i + 1]);
      shuffled[i + kCount / 2] = shuffle<T, DeinterleavePattern<1>>(vectors[2 * i], vectors[2 * i + 1]);
    }
    JAXGEMM_UNROLL
    for (int i = 0; i < kCount; ++i) vectors[i] = shuffled[i];
  }
}

// The inverse of deinterleave_vectors.
template <class T, int kCount>
JAXGEMM_INLINE void interleave_vectors(NativeVector<T> (&vectors)[kCount]) {
  JAXGEMM_UNROLL
  for (int stride = 1; stride < kCount; stride *= 2) {
    NativeVector<T> shuffled[kCount];
    JAXGEMM_UNROLL
    for (int i = 0; i < kCount / 2; ++i) {
      shuffled[2 * i] = interleave<T, 0>(vectors[i], vectors[i + kCount / 2]);
      shuffled[2 * i + 1] = interleave<T, 1>(vectors[i], vectors[i + kCount / 2]);
    }
    JAXGEMM_UNROLL
    for (int i = 0; i < kCount; ++i) vectors[i] = shuffled[i];
  }
}

// Within each group of lanes, transposes the kBlockCount x kBlockCount matrix of blocks held by vectors kBlockSize
// apart. Each interleave stage rotates the bits of a block's index by one, so log2(kBlockCount) stages suffice.
template <class T, int kGroupSize, int kBlockSize>
JAXGEMM_INLINE void transpose_blocks(NativeVector<T>* vectors) {
  constexpr int kBlockCount = kGroupSize / kBlockSize;
  JAXGEMM_UNROLL
  for (int stride = 1; stride < kBlockCount; stride *= 2) {
    NativeVector<T> shuffled[kBlockCount];
    JAXGEMM_UNROLL
    for (int i = 0; i < kBlockCount / 2; ++i) {
      const NativeVector<T> x = vectors[i * kBlockSize];
      const NativeVector<T> y = vectors[(i + kBlockCount / 2) * kBlockSize];
      shuffled[2 * i] = interleave<T, 0, kGroupSize, kBlockSize>(x, y);
      shuffled[2 * i + 1] = interleave<T, 1, kGroupSize, kBlockSize>(x, y);
    }
    JAXGEMM_UNROLL
    for (int i = 0; i < kBlockCount; ++i) vectors[i * kBlockSize] = shuffled[i];
  }
}

// Transposes within 128-bit lanes and then across them, since x86 has a single instruction for each of those shuffles.
template <class T>
JAXGEMM_INLINE void transpose(NativeVector<T> (&matrix)[kLaneCount<T>]) {
  constexpr int kSubvectorSize = 16 / sizeof(T);
  JAXGEMM_UNROLL
  for (int row = 0; row < kLaneCount<T>; row += kSubvectorSize) transpose_blocks<T, kSubvectorSize, 1>(matrix + row);
  if constexpr (kLaneCount<T> > kSubvectorSize) {
    JAXGEMM_UNROLL
    for (int row = 0; row < kSubvectorSize; ++row) transpose_blocks<T, kLaneCount<T>, kSubvectorSize>(matrix + row);
  }
}

// Exchanges lanes kDistance apart.
template <int kDistance>
struct ButterflyPattern {
  static constexpr int get_source_lane(int lane) { return lane ^ kDistance; }
};

template <class T, int kDistance = kLaneCount<T> / 2>
JAXGEMM_INLINE T sum_lanes(NativeVector<T> x) {
  const NativeVector<T> sums = x + shuffle<T, ButterflyPattern<kDistance>>(x, x);
  if constexpr (kDistance == 1) return sums[0];
  else return sum_lanes<T, kDistance / 2>(sums);
}

// Returns the horizontal sums of x[0..3] in lanes 0 to 3.
template <class T>
JAXGEMM_INLINE NativeVector<T> sum_lanes_x4(const NativeVector<T> (&x)[4]) {
  const auto add_interleaved = [](NativeVector<T> y, NativeVector<T> z) {
    return interleave<T, 0, 4>(y, z) + interleave<T, 1, 4>(y, z);
  };
  NativeVector<T> sums = add_interleaved(add_interleaved(x[0], x[2]), add_interleaved(x[1], x[3]));
  if constexpr (kLaneCount<T> > 8) sums += shuffle<T, ButterflyPattern<8>>(sums, sums);
  if constexpr (kLaneCount<T> > 4) sums += shuffle<T, ButterflyPattern<4>>(sums, sums);
  return sums;
}

// `mask` is the result of a comparison.
JAXGEMM_INLINE bool is_any_lane_set(NativeVector<int32_t> mask) { return sum_lanes<int32_t>(mask) != 0; }

// Calls function(std::integral_constant<int, min(count, kMaxCount)>), for count >= 1.
template <int kMaxCount, class Function>
JAXGEMM_INLINE void dispatch_count(int count, Function function) {
  if constexpr (kMaxCount > 1) {
    if (count < kMaxCount) return dispatch_count<kMaxCount - 1>(count, function);
  }
  function(std::integral_constant<int, kMaxCount>{});
}

}  // namespace jaxgemm::cpu::JAXGEMM_ISA
