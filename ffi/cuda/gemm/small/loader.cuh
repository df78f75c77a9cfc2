// Loads a contiguous range of an operand's rows into shared memory. The copies are block-collective.
#pragma once

#include <cute/arch/copy_sm80.hpp>

#include "cuda/chunk.cuh"
#include "cuda/gemm/small/packing.h"

namespace jaxgemm::cuda::small {

// Returns the address of byte `offset` in the block's dynamic shared memory.
__device__ inline char* get_shared_address(int offset) {
  extern __shared__ __align__(kChunkBytes) char shared[];
  return shared + offset;
}

template <class Value>
__device__ Value& dereference(char* address) {
  return *reinterpret_cast<Value*>(address);
}

// Returns the address of the byte at `position`, an offset from the first row that excludes padding.
__device__ inline char* get_padded_address(const Layout& layout, int position) {
  return get_shared_address(layout.start) + (position + layout.segment_bytes.divide(position) * layout.padding);
}

// Starts copying `row_count` rows, from `first_byte` of `array`. The destination has the source's misalignment, so the
// copy is vectorized for any row length. Returns the address of the first row.
template <class T>
__device__ __forceinline__ char* start_copy(const void* array, int64_t first_byte, int row_count,
                                            const OperandLayout& layout) {
  const int misalignment = first_byte & (kChunkBytes - 1);
  const int64_t first_chunk = first_byte - misalignment;
  const int end = misalignment + row_count * layout.row_bytes;
  const int aligned_end = min(int64_t{end}, layout.aligned_bytes - first_chunk);

  int position = threadIdx.x * kChunkBytes;
  const uint4* source = reinterpret_cast<const uint4*>(static_cast<const char*>(array) + first_chunk) + threadIdx.x;
#pragma unroll(kArch >= 80 ? 1 : 4)
  for (; position < aligned_end; position += kThreads * kChunkBytes) {
    uint4& destination = dereference<uint4>(get_padded_address(layout.copied, position));
    if constexpr (kArch >= 80) cute::SM80_CP_ASYNC_CACHEGLOBAL<uint4>::copy(*source, destination);
    else destination = __ldg(source);
    source += kThreads;
  }
  // At most one thread loads the array's partial last chunk.
  if (position < end) {
    const int valid_count = (end - position) / int(sizeof(T));
    dereference<Chunk<T>>(get_padded_address(layout.copied, position)) =
        Chunk<T>::load(reinterpret_cast<const T*>(source), valid_count);
  }
  return get_shared_address(layout.copied.start) + misalignment;
}

// Copies `row_count` rows, starting at `first_row`, to 16-byte aligned addresses, and zero-fills each row's last chunk.
// A thread copies a full row, so that its shift is constant and bank conflicts are rare.
template <class T>
__device__ __forceinline__ void copy_realigned_rows(char* first_row, int row_count, const OperandLayout& layout) {
  constexpr int kWordCount = kChunkLength<uint32_t>;
  using Words = Vector<uint32_t, kWordCount>;
  const int row_bytes = layout.row_bytes;
  const int first_offset = first_row - get_shared_address(0);

#pragma unroll 1
  for (int row = threadIdx.x; row < row_count; row += kThreads) {
    const int offset = first_offset + row * row_bytes;
    const int shift = 8 * offset;  // the funnel shift takes it modulo 32
    const uint32_t* source = &dereference<uint32_t>(get_shared_address(offset & -int(sizeof(uint32_t))));
    auto read_next_chunk = [&] {
      uint32_t words[kWordCount + 1];
#pragma unroll
      for (int i = 0; i <= kWordCount; ++i) words[i] = source[i];
      source += kWordCount;
      Words chunk;
#pragma unroll
      for (int i = 0; i < kWordCount; ++i) {
        chunk[i] = kIs16Bit<T> ? __funnelshift_r(words[i], words[i + 1], shift) : words[i];
      }
      return chunk;
    };

    Words* destination =
        &dereference<Words>(get_shared_address(layout.multiplied.start) + row * layout.multiplied.row_pitch);
#pragma unroll 1
    for (int remaining_bytes = row_bytes; remaining_bytes >= kChunkBytes; remaining_bytes -= kChunkBytes) {
      *destination++ = read_next_chunk();
    }

    Words last_chunk = read_next_chunk();
#pragma unroll
    for (int i = 0; i < kWordCount; ++i) last_chunk[i] &= layout.last_chunk_mask[i];
    *destination = last_chunk;
  }
}

}  // namespace jaxgemm::cuda::small
