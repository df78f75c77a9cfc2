// Upcasts an operand from its stored type to the compute type T, in shared memory.
//
// The loaders copy stored chunks without converting them. A stored chunk of a narrower type expands to several chunks
// of the panel, which belong to adjacent lanes. It is loaded into the first of those chunks, and upcast in place.
#pragma once

#include "cuda/chunk.cuh"
#include "problem/gemm_problem.h"

namespace jaxgemm::cuda::sm80 {

// The stored element size of an operand, as a shift, which needs no branch or division.
template <class T>
class StoredSize {
 public:
  // No stored type is narrower than 16 bits, so the size is a constant for a 16-bit T.
  __device__ explicit StoredSize(const Operand& operand) : size_log2_(kIs16Bit<T> ? 1 : get_size_log2(operand.dtype)) {}

  __device__ int get_chunk_length() const { return kChunkBytes >> size_log2_; }

  template <class Int>
  __device__ Int count_bytes(Int element_count) const {
    return element_count * (1 << size_log2_);
  }

 private:
  __device__ static int get_size_log2(DType dtype) {
    return 1 + (get_dtype_bytes(dtype) > 2) + (get_dtype_bytes(dtype) > 4);
  }

  int size_log2_;
};

// The slice of a stored chunk that expands to one chunk of T.
template <class T, class Stored>
struct alignas(kChunkLength<T> * sizeof(Stored)) StoredSlice {
  Stored values[kChunkLength<T>];

  __device__ Chunk<T> upcast() const {
    AccumulatorChunk<T> accumulator_values;
#pragma unroll
    for (int i = 0; i < kChunkLength<T>; ++i) accumulator_values[i] = float(values[i]);
    return Chunk<T>::downcast(accumulator_values);
  }
};

// The thread has kChunkCount chunks of the panel at `column`. get_chunk(i, c) returns the chunk at column c in the row
// of its i-th chunk. Warp-collective: each lane's own loads must have completed.
template <class T, class Stored, int kChunkCount, class GetChunk>
__device__ __forceinline__ void upcast_from(unsigned column, GetChunk get_chunk) {
  using Slice = StoredSlice<T, Stored>;
  const unsigned column_in_stored_chunk = column % kChunkLength<Stored>;
  const unsigned slice_index = column_in_stored_chunk / kChunkLength<T>;

  __syncwarp();  // another lane may have loaded the stored chunk
  Slice slices[kChunkCount];
#pragma unroll
  for (int i = 0; i < kChunkCount; ++i) {
    slices[i] = reinterpret_cast<const Slice*>(&get_chunk(i, column - column_in_stored_chunk))[slice_index];
  }
  __syncwarp();  // that lane overwrites the stored chunk next
#pragma unroll
  for (int i = 0; i < kChunkCount; ++i) reinterpret_cast<Chunk<T>&>(get_chunk(i, column)) = slices[i].upcast();
}

// Dispatches upcast_from on operand.dtype. It does nothing for an operand that is stored as T.
template <class T, int kChunkCount, class GetChunk>
__device__ __forceinline__ void upcast_in_place(const Operand& operand, unsigned column, GetChunk get_chunk) {
  if constexpr (!kIs16Bit<T>) {
    if (operand.dtype == kTypeOf<T>) return;
    if (operand.dtype == DType::bf16) return upcast_from<T, bf16, kChunkCount>(column, get_chunk);
    if constexpr (std::is_same_v<T, double>) {
      if (operand.dtype == DType::f32) return upcast_from<T, float, kChunkCount>(column, get_chunk);
    }
    upcast_from<T, f16, kChunkCount>(column, get_chunk);
  }
}

}  // namespace jaxgemm::cuda::sm80
