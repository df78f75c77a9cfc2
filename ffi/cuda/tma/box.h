// A box is the region that one TMA copy transfers: up to 64 rows of 64 16-bit elements.
#pragma once

namespace jaxgemm::cuda::tma {

constexpr int kBoxExtent = 64;
constexpr int kElementBytes = 2;
constexpr int kRowBytes = kBoxExtent * kElementBytes;
constexpr int kBoxBytes = kBoxExtent * kRowBytes;
static_assert(kRowBytes == 128, "each row of a box is one span of the 128-byte swizzle");

// The swizzle repeats every 8 rows and depends on the address, so a box must be aligned to kSwizzleBytes.
constexpr int kSwizzleBytes = 8 * kRowBytes;

}  // namespace jaxgemm::cuda::tma
