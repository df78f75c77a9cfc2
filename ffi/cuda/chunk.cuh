// Vectorized access to chunks. A chunk is 16 bytes of elements, the widest load or store of one thread.
#pragma once

#include "cuda/alignment.h"
#include "cuda/elements.cuh"

namespace jaxgemm::cuda {

template <class T>
constexpr int kChunkLength = kChunkBytes / sizeof(T);

template <class T, int kLength>
struct alignas(kChunkBytes) Vector {
  T values[kLength];

  __device__ T& operator[](int i) { return values[i]; }
  __device__ const T& operator[](int i) const { return values[i]; }
};

// The elements of one Chunk<T>, in the accumulator type.
template <class T>
using AccumulatorChunk = Vector<Accumulator<T>, kChunkLength<T>>;

// A chunk is stored as words, so that each register packs two 16-bit elements.
template <class T>
struct Chunk {
  using Word = std::conditional_t<kIs16Bit<T>, uint32_t, T>;
  static constexpr int kLength = kChunkLength<T>;
  static constexpr int kWordCount = kChunkLength<Word>;

  Vector<Word, kWordCount> words;

  __device__ static Chunk downcast(const AccumulatorChunk<T>& accumulator_values) {
    Chunk chunk;
#pragma unroll
    for (int i = 0; i < kWordCount; ++i) {
      if constexpr (kIs16Bit<T>) {
        chunk.words[i] = pack_pair<T>(accumulator_values[2 * i], accumulator_values[2 * i + 1]);
      } else {
        chunk.words[i] = accumulator_values[i];
      }
    }
    return chunk;
  }

  __device__ AccumulatorChunk<T> upcast() const {
    AccumulatorChunk<T> accumulator_values;
#pragma unroll
    for (int i = 0; i < kWordCount; ++i) {
      if constexpr (kIs16Bit<T>) {
        const float2 pair = unpack_pair<T>(words[i]);
        accumulator_values[2 * i] = pair.x;
        accumulator_values[2 * i + 1] = pair.y;
      } else {
        accumulator_values[i] = words[i];
      }
    }
    return accumulator_values;
  }

  // True if one 16-byte access can be used at `address`, which has `valid_count` in-bounds elements.
  __device__ static bool is_vectorizable(const T* address, int valid_count) {
    return valid_count >= kLength && is_aligned(address);
  }

  // Loads the first `valid_count` elements from global memory, at any alignment, and zero-fills the rest.
  __device__ static Chunk load(const T* source, int valid_count) {
    Chunk chunk{};
    if (is_vectorizable(source, valid_count)) {
      reinterpret_cast<uint4&>(chunk) = __ldg(reinterpret_cast<const uint4*>(source));
      return chunk;
    }
#pragma unroll
    for (int i = 0; i < kLength; ++i) {
      if (i >= valid_count) continue;
      if constexpr (kIs16Bit<T>) {
        const uint32_t bits = __ldg(reinterpret_cast<const uint16_t*>(source) + i);
        chunk.words[i / 2] |= bits << get_bit_offset(i);
      } else {
        chunk.words[i] = __ldg(source + i);
      }
    }
    return chunk;
  }

  // Stores the elements in [first_index, valid_count) to global memory, at any alignment.
  __device__ void store(T* destination, int valid_count, int first_index = 0) const {
    if (first_index <= 0 && is_vectorizable(destination, valid_count)) {
      // The compiler would merge an ordinary store with the scalar loop below, and not vectorize it.
      __stwb(reinterpret_cast<uint4*>(destination), reinterpret_cast<const uint4&>(*this));
      return;
    }
#pragma unroll
    for (int i = 0; i < kLength; ++i) {
      if (i < first_index || i >= valid_count) continue;
      if constexpr (kIs16Bit<T>) reinterpret_cast<uint16_t*>(destination)[i] = words[i / 2] >> get_bit_offset(i);
      else destination[i] = words[i];
    }
  }

 private:
  __device__ static constexpr int get_bit_offset(int element) { return element % 2 * 16; }
};

// Clamps a 64-bit element count to an int that still covers two chunks.
__device__ inline int clamp_valid_count(int64_t remaining_count) {
  constexpr int kMaxValidCount = 2 * kChunkBytes;
  return remaining_count < kMaxValidCount ? int(remaining_count) : kMaxValidCount;
}

}  // namespace jaxgemm::cuda
