// Software prefetch of a strided region, a few cache lines at a time, overlapped with arithmetic on earlier data.
#pragma once

#include "cpu/simd/vector.h"
#include "problem/dtype.h"

namespace jaxgemm::cpu::JAXGEMM_ISA {

// Prefetches into L2. The address need not be mapped: a prefetch never faults.
JAXGEMM_INLINE void prefetch_line(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
}

class Prefetcher {
 public:
  static constexpr int kStepsPerBatch = 4;

  Prefetcher() = default;

  // Distributes the prefetches over step_count loop steps. Call prefetch_batch once per kStepsPerBatch steps.
  Prefetcher(uintptr_t first_address, int row_count, int row_bytes, int64_t stride, int step_count)
      : next_address_(first_address),
        row_end_(first_address + row_bytes),
        stride_(stride),
        row_bytes_(row_bytes),
        remaining_rows_(row_count) {
    const int line_count = row_count * ceil_div(row_bytes, kCacheLineBytes);
    const int batch_count = max(step_count / kStepsPerBatch, 1);
    lines_per_batch_ = min(ceil_div(line_count, batch_count), 2 * kStepsPerBatch);
  }

  JAXGEMM_INLINE void prefetch_batch() {
    for (int line = 0; line < lines_per_batch_; ++line) {
      prefetch_line(next_address_);
      next_address_ += kCacheLineBytes;
      if (__builtin_expect(next_address_ >= row_end_, 0)) start_next_row();
    }
  }

 private:
  JAXGEMM_INLINE void start_next_row() {
    row_end_ += stride_;
    next_address_ = (row_end_ - row_bytes_) & -uintptr_t{kCacheLineBytes};
    if (--remaining_rows_ == 0) lines_per_batch_ = 0;
  }

  uintptr_t next_address_ = 0, row_end_ = 0;
  int64_t stride_ = 0;
  int row_bytes_ = 0, remaining_rows_ = 0, lines_per_batch_ = 0;
};

}  // namespace jaxgemm::cpu::JAXGEMM_ISA
