#include "cuda/tma/tensor_map.h"

#include "cuda/errors.h"

namespace jaxgemm::cuda::tma {
namespace {

using Encoder = decltype(cuTensorMapEncodeTiled);

// Looks up the encoder at run time, so that the module can be imported without a CUDA driver.
Encoder* find_encoder() {
  constexpr const char* kName = "cuTensorMapEncodeTiled";
  void* address = nullptr;
#if CUDART_VERSION >= 12050
  constexpr int kCuda12 = 12000;
  check_cuda(cudaGetDriverEntryPointByVersion(kName, &address, kCuda12, cudaEnableDefault, nullptr));
#else
  // The lookup by version needs CUDA 12.5, and CUDA 13 removed this one.
  check_cuda(cudaGetDriverEntryPoint(kName, &address, cudaEnableDefault, nullptr));
#endif
  require(address != nullptr, "the CUDA driver has no cuTensorMapEncodeTiled: it must support CUDA 12");
  return reinterpret_cast<Encoder*>(address);
}

CUtensorMapSwizzle get_swizzle_mode(int span_bytes) {
  if (span_bytes == 32) return CU_TENSOR_MAP_SWIZZLE_32B;
  return span_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_128B;
}

}  // namespace

void encode_map(CUtensorMap& map, const void* data, int matrix_count, int rows, int64_t row_bytes, BoxShape box_shape) {
  static Encoder* const encode = find_encoder();
  const bool is_tf32 = box_shape.element == Element::tf32;
  const int element_bytes = is_tf32 ? sizeof(float) : kElementBytes;
  const cuuint64_t columns = row_bytes / element_bytes;

  // A stride cannot be negative. This one is kWrapTerm - row_bytes, and kWrapTerm * kMaxRows is 0 modulo 2^64.
  constexpr cuuint64_t kWrapTerm = cuuint64_t{1} << 35;
  static_assert(kWrapTerm * kMaxRows == 0, "kWrapTerm * kMaxRows must wrap to 0");
  static_assert(kWrapTerm > cuuint64_t{kMaxExtent} * sizeof(float), "the stride must be positive for the longest row");
  const cuuint64_t row_stride = row_bytes;
  const cuuint64_t wrap_stride = kWrapTerm - row_stride;

  // The axes are in the order of Coordinates. The innermost axis has no stride.
  constexpr int kAxisCount = 5;
  const cuuint64_t extents[kAxisCount] = {columns, kMaxRows, cuuint64_t(matrix_count), kMaxExtent, kMaxExtent};
  const cuuint64_t strides[kAxisCount - 1] = {row_stride, row_stride * rows, row_stride, wrap_stride};
  const cuuint32_t box[kAxisCount] = {cuuint32_t(box_shape.row_bytes / element_bytes), cuuint32_t(box_shape.rows), 1, 1,
                                      1};
  const cuuint32_t element_strides[kAxisCount] = {1, 1, 1, 1, 1};

  const CUtensorMapDataType dtype = is_tf32 ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32 : CU_TENSOR_MAP_DATA_TYPE_UINT16;
  const CUresult status = encode(&map, dtype, kAxisCount, const_cast<void*>(data), extents, strides, box,
                                 element_strides, CU_TENSOR_MAP_INTERLEAVE_NONE, get_swizzle_mode(box_shape.row_bytes),
                                 CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error(concatenate("cuTensorMapEncodeTiled failed with error ", status, " for ", matrix_count,
                                         " matrices of ", rows, " x ", columns));
  }
}

}  // namespace jaxgemm::cuda::tma
