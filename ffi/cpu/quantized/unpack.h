// Unpacks regions of encoded matrices. A format that no instruction upcasts is first unpacked to int8 or f16, which is
// faster than converting it in a kernel's registers, and keeps the kernels independent of formats. See formats.h.
#pragma once

#include "cpu/gemm/workspace.h"
#include "cpu/simd/elements.h"
#include "cpu/simd/prefetcher.h"

#ifdef __aarch64__
#include <arm_neon.h>
#endif

#if defined(__AVX2__) && JAXGEMM_VECTOR_BYTES >= 32
#define JAXGEMM_BYTES_IN_YMM
#endif

namespace jaxgemm::cpu::JAXGEMM_ISA {

// The number of elements that the quantised kernels process per step, and to which they pad rows.
constexpr int kQuantizedStep = 32;

// The smallest block size along K that has GEMV kernels: NVFP4's.
constexpr int kMinBlockSize = 16;

// A kernel may read kMaxOverread elements past the end of an unpacked row, so it needs no partial vector load.
constexpr int kMaxOverread = 128;

// The maximum element count of an unpacked region. Half of the buffer remains for the padding of rows.
constexpr int kMaxUnpackedElements = 32768;
static_assert(2 * kMaxUnpackedElements * sizeof(uint16_t) <= sizeof(KernelWorkspace::unpacked));

constexpr int kByteLaneCount = min(kVectorBytes, kQuantizedStep);
using ByteVector = Vector<uint8_t, kByteLaneCount>;
using BytePairVector = Vector<uint16_t, kByteLaneCount / 2>;

// Loads kByteLaneCount / 2 bytes, and extends each to 16 bits.
template <class Byte>
JAXGEMM_INLINE BytePairVector load_extended(const char* address) {
#ifdef JAXGEMM_BYTES_IN_YMM
  const __m128i bytes = load<__m128i>(address);
  return BytePairVector(std::is_signed_v<Byte> ? _mm256_cvtepi8_epi16(bytes) : _mm256_cvtepu8_epi16(bytes));
#else
  return __builtin_convertvector((load<Vector<Byte, kByteLaneCount / 2> >(address)), BytePairVector);
#endif
}

// Returns table[indices[lane]] in each lane. `table` has 16 entries.
JAXGEMM_INLINE ByteVector look_up_bytes(const int8_t* table, ByteVector indices) {
#if defined(JAXGEMM_BYTES_IN_YMM)
  return ByteVector(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)), __m256i(indices)));
#elif defined(__aarch64__)
  return ByteVector(vqtbl1q_s8(vld1q_s8(table), uint8x16_t(indices)));
#else
  for (int lane = 0; lane < kByteLaneCount; ++lane) indices[lane] = table[indices[lane]];
  return indices;
#endif
}

struct StridedRows {
  const char* data;
  int64_t stride;  // in bytes

  JAXGEMM_INLINE const char* get_row(int index) const { return data + index * stride; }
};

JAXGEMM_INLINE int64_t get_index(const EncodedMatrix& matrix, int row, int column) {
  return matrix.first_index + row * matrix.column_count + column;
}

// Returns the address of element (row, column), which may be out of bounds if it is only prefetched.
JAXGEMM_INLINE uintptr_t get_address(const EncodedMatrix& matrix, int row, int column) {
  return uintptr_t(matrix.data) + get_index(matrix, row, column) * get_dtype_bits(matrix.dtype) / 8;
}

// Whether kMaxOverread elements follow `region` in its buffer.
JAXGEMM_INLINE bool is_readable_in_place(const EncodedMatrix& matrix, const Region& region) {
  const int64_t end =
      get_index(matrix, region.first_row + region.row_count - 1, region.first_column + region.column_count);
  return (end + kMaxOverread) * get_dtype_bits(matrix.dtype) <= matrix.buffer_bytes * 8;
}

// Returns `region` in its stored format: in place, or copied to workspace.unpacked if it is at the end of its buffer.
// Its rows must be byte-aligned.
inline StridedRows get_stored_rows(const EncodedMatrix& matrix, const Region& region, KernelWorkspace& workspace) {
  const int bits = get_dtype_bits(matrix.dtype);
  const char* const data = matrix.data + get_index(matrix, region.first_row, region.first_column) * bits / 8;
  const StridedRows stored_rows{data, matrix.column_count * bits / 8};
  if (is_readable_in_place(matrix, region)) return stored_rows;

  const int row_bytes = ceil_div(region.column_count * bits, 8);
  for (int row = 0; row < region.row_count; ++row)
    std::memcpy(workspace.unpacked + row * row_bytes, stored_rows.get_row(row), row_bytes);
  return {workspace.unpacked, row_bytes};
}

// Unpacks `region` to workspace.unpacked. convert(address) expands kByteLaneCount / 2 bytes to one ByteVector.
template <int kBits, class Converter>
JAXGEMM_INLINE StridedRows unpack_rows(const EncodedMatrix& matrix, const Region& region, KernelWorkspace& workspace,
                                       Prefetcher* prefetcher, Converter convert) {
  constexpr int kElementsPerByte = 8 / kBits;
  constexpr int kLoadBytes = kByteLaneCount / 2;
  // If a row starts in the middle of a byte, the preceding element is unpacked too, into the previous row's padding.
  const int stride = (ceil_div(2 * region.column_count / kElementsPerByte + 2 * kQuantizedStep, kCacheLineBytes) | 1) *
                     kCacheLineBytes;
  char* const first_row = workspace.unpacked + kCacheLineBytes;
  const char* const data = matrix.data;
  const int64_t buffer_bytes = matrix.buffer_bytes;
  const int64_t source_stride = matrix.column_count;

  uint64_t index = get_index(matrix, region.first_row, region.first_column);
  for (int row = 0, row_count = region.row_count, column_count = region.column_count; row < row_count;
       ++row, index += source_stride) {
    if (prefetcher && row % Prefetcher::kStepsPerBatch == 0) prefetcher->prefetch_batch();
    const int misalignment = index % kElementsPerByte;
    const char* const source = data + index / kElementsPerByte;
    char* const destination = first_row + row * stride - misalignment;
    const int64_t row_bytes = ceil_div(column_count + misalignment, kElementsPerByte);
    const int64_t readable_bytes = buffer_bytes - index / kElementsPerByte;
    const int64_t full_load_end = min(row_bytes, readable_bytes - kLoadBytes + 1);
    int64_t offset = 0;
#pragma GCC unroll 4
    for (; offset < full_load_end; offset += kLoadBytes) store(destination + 2 * offset, convert(source + offset));
    if (offset < row_bytes) {
      char tail[kLoadBytes] = {};
      std::memcpy(tail, source + offset, row_bytes - offset);
      store(destination + 2 * offset, convert(tail));
    }
  }
  return {first_row, stride};
}

// Unpacks a 4-bit format to int8, through its 16-entry table.
template <const int8_t* kLookupTable>
StridedRows unpack_nibbles(const EncodedMatrix& matrix, const Region& region, KernelWorkspace& workspace,
                           Prefetcher* prefetcher) {
  return unpack_rows<4>(matrix, region, workspace, prefetcher, [](const char* address) {
    const BytePairVector pairs = load_extended<uint8_t>(address);
    return look_up_bytes(kLookupTable, ByteVector((pairs | (pairs << 4)) & 0x0f0f));
  });
}

// Unpacks an 8-bit format to f16, and zero-pads each row to a multiple of kQuantizedStep.
template <ByteVector (*kConvert)(const char*)>
StridedRows unpack_to_f16(const EncodedMatrix& matrix, const Region& region, KernelWorkspace& workspace,
                          Prefetcher* prefetcher) {
  const StridedRows rows =
      unpack_rows<8>(matrix, region, workspace, prefetcher, [](const char* address) { return kConvert(address); });
  const int padding = round_up(region.column_count, kQuantizedStep) - region.column_count;
  for (int row = 0; padding > 0 && row < region.row_count; ++row) {
    std::memset(const_cast<char*>(rows.get_row(row)) + region.column_count * F16::kBytes, 0, padding * F16::kBytes);
  }
  return rows;
}

}  // namespace jaxgemm::cpu::JAXGEMM_ISA
