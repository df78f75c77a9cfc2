// The gate and up values of one chunk of results, in registers and in memory.
#pragma once

#include "cuda/chunk.cuh"
#include "problem/gate.h"

namespace jaxgemm::cuda {

// Two chunks in memory order: a gate chunk and an up chunk, or two chunks of interleaved pairs. With GateLayout::none,
// `second` is neither loaded nor stored.
template <class T>
struct GateUp {
  static constexpr int kLength = kChunkLength<T>;

  Chunk<T> first, second;

  __device__ static GateUp downcast(const AccumulatorChunk<T>& gates, const AccumulatorChunk<T>& ups,
                                    GateLayout layout) {
    AccumulatorChunk<T> values[] = {gates, ups};
    if (layout == GateLayout::interleaved) {
#pragma unroll
      for (int i = 0; i < kLength; ++i) {
        AccumulatorChunk<T>& pairs = values[2 * i / kLength];
        pairs[2 * i % kLength] = gates[i];
        pairs[2 * i % kLength + 1] = ups[i];
      }
    }
    return {Chunk<T>::downcast(values[0]), Chunk<T>::downcast(values[1])};
  }

  __device__ void upcast(AccumulatorChunk<T>& gates, AccumulatorChunk<T>& ups, GateLayout layout) const {
    const AccumulatorChunk<T> values[] = {first.upcast(), second.upcast()};
    gates = values[0];
    ups = values[1];
    if (layout == GateLayout::interleaved) {
#pragma unroll
      for (int i = 0; i < kLength; ++i) {
        const AccumulatorChunk<T>& pairs = values[2 * i / kLength];
        gates[i] = pairs[2 * i % kLength];
        ups[i] = pairs[2 * i % kLength + 1];
      }
    }
  }
};

// load_chunk and store_chunk wrap Chunk::load and Chunk::store. kVectorized requires a full, aligned chunk, and omits
// the scalar path.
template <bool kVectorized, class T>
__device__ Chunk<T> load_chunk(const T* source, int valid_count) {
  if constexpr (kVectorized) {
    const uint4 bits = __ldg(reinterpret_cast<const uint4*>(source));
    return reinterpret_cast<const Chunk<T>&>(bits);
  } else {
    return Chunk<T>::load(source, valid_count);
  }
}

template <bool kVectorized, class T>
__device__ void store_chunk(const Chunk<T>& chunk, T* destination, int valid_count) {
  if constexpr (kVectorized) __stwb(reinterpret_cast<uint4*>(destination), reinterpret_cast<const uint4&>(chunk));
  else chunk.store(destination, valid_count);
}

// The global memory addresses of a GateUp. Element is T, or const T for loads only.
template <class Element, bool kVectorized = false>
class GateUpAddress {
  using T = std::remove_const_t<Element>;
  using Array = std::conditional_t<std::is_const_v<Element>, const void*, void*>;
  static constexpr int kLength = kChunkLength<T>;

 public:
  // Addresses the chunk of results at (row, column), where a row has `width` results.
  __device__ GateUpAddress(Array gates, Array ups, GateLayout layout, int64_t width, int64_t row, int64_t column) {
    const int64_t row_start = row * get_input_width(layout, width);
    const int valid_count = clamp_valid_count(width - column);
    first_ = static_cast<Element*>(gates) + row_start + get_gate_column(layout, column);
    if (layout == GateLayout::interleaved) {
      second_ = first_ + kLength;
      first_valid_count_ = 2 * valid_count;
      second_valid_count_ = 2 * valid_count - kLength;
    } else {
      second_ = static_cast<Element*>(ups) + row_start + get_up_column(layout, width, column);
      first_valid_count_ = valid_count;
      second_valid_count_ = layout == GateLayout::none ? 0 : valid_count;
    }
  }

  // Addresses gate and up values that share the array `values`.
  __device__ GateUpAddress(Array values, GateLayout layout, int64_t width, int64_t row, int64_t column)
      : GateUpAddress(values, values, layout, width, row, column) {}

  __device__ GateUp<T> load() const {
    return {load_chunk<kVectorized>(first_, first_valid_count_), load_chunk<kVectorized>(second_, second_valid_count_)};
  }

  __device__ void store(const GateUp<T>& values) const {
    store_chunk<kVectorized>(values.first, first_, first_valid_count_);
    store_chunk<kVectorized>(values.second, second_, second_valid_count_);
  }

 private:
  Element* first_;
  Element* second_;
  int first_valid_count_;
  int second_valid_count_;
};

}  // namespace jaxgemm::cuda
