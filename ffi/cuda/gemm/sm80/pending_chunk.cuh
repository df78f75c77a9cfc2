// An in-flight load of one chunk from global memory into registers.
#pragma once

#include "cuda/alignment.h"

namespace jaxgemm::cuda::sm80 {

// The load methods only issue loads. No instruction uses the result until a get method does, so all of a thread's
// chunks are in flight together.
class PendingChunk {
 public:
  // `source` must be 16-byte aligned.
  __device__ __forceinline__ void load_aligned(const char* source, bool is_valid) {
    words_ = is_valid ? __ldg(reinterpret_cast<const uint4*>(source)) : uint4{};
  }

  // `source` must be 2-byte aligned, and bytes past `valid_bytes` become zero. This loads the aligned words that
  // contain the chunk. A trailing half word is loaded separately, since the array may end there.
  __device__ __forceinline__ void load_unaligned(const char* source, int valid_bytes) {
    const int begin = reinterpret_cast<uintptr_t>(source) % kWordBytes;
    const int end = valid_bytes > 0 ? begin + min(valid_bytes, kChunkBytes) : 0;
    bounds_ = end * kWordBytes + begin;
    const char* first_word = source - begin;
    auto load_word = [&](int i) {
      return (i + 1) * kWordBytes <= end ? __ldg(reinterpret_cast<const uint32_t*>(first_word) + i) : 0;
    };
    words_ = {load_word(0), load_word(1), load_word(2), load_word(3)};
    const bool ends_in_word = end % kWordBytes != 0;
    last_half_ = ends_in_word ? __ldg(reinterpret_cast<const uint16_t*>(first_word + end) - 1) : 0;
  }

  // Valid after load_aligned, or if the elements are at least 4 bytes wide.
  __device__ __forceinline__ uint4 get_words() const { return words_; }

  // Valid after load_unaligned, for any element size.
  __device__ __forceinline__ uint4 get_realigned_words() const {
    const unsigned begin = bounds_ % kWordBytes;
    const unsigned end = bounds_ / kWordBytes;
    uint32_t words[] = {words_.x, words_.y, words_.z, words_.w, 0};
#pragma unroll
    for (int i = 0; i <= kChunkBytes / kWordBytes; ++i) {
      if (end == i * kWordBytes + kWordBytes / 2) words[i] = last_half_;
    }
    auto get_shifted_word = [&](int i) { return __funnelshift_r(words[i], words[i + 1], 8 * begin); };
    return {get_shifted_word(0), get_shifted_word(1), get_shifted_word(2), get_shifted_word(3)};
  }

 private:
  static constexpr int kWordBytes = 4;

  // If uninitialised, these would occupy registers for the whole kernel.
  uint4 words_{};
  uint16_t last_half_ = 0;
  unsigned bounds_ = 0;  // the valid byte range relative to the first word, packed as end * kWordBytes + begin
};

}  // namespace jaxgemm::cuda::sm80
