// Wrappers for wgmma, with B in shared memory, and A in shared memory or registers.
#pragma once

#include <cute/arch/mma_sm90_desc.hpp>
#include <cute/arch/mma_sm90_gmma.hpp>
#include <utility>

#include "cuda/elements.cuh"
#include "cuda/gemm/sm90/storage.cuh"

namespace jaxgemm::cuda::sm90 {

namespace gmma = cute::SM90::GMMA;

// The K extent of one instruction on 16-bit elements.
constexpr int kWgmmaK = 16;

// Prevents the compiler from moving an access to the accumulators to where a wgmma may be writing them.
template <int kCount>
__device__ __forceinline__ void fence_accumulators(float (&accumulators)[kCount]) {
#pragma unroll
  for (float& accumulator : accumulators) cute::warpgroup_fence_operand(accumulator);
}

// Accumulates one box of A times kColumns columns of B into a warpgroup's accumulators.
template <class T, int kColumns, bool kAKMajor, bool kBKMajor>
class Wgmma {
 public:
  static constexpr int kAccumulatorCount = kBoxExtent * kColumns / kWarpgroupThreads;  // per thread

  // Issues one instruction, at index `k` of the K tile.
  __device__ __forceinline__ static void issue(const char* a_box, const char* b_boxes, int k, float* accumulators) {
    const uint64_t a = make_descriptor<kAKMajor>(a_box, k);
    const uint64_t b = make_descriptor<kBKMajor>(b_boxes, k);
    issue_instruction<decltype(select_shared_instruction())>(
        accumulators, std::make_integer_sequence<int, kAccumulatorCount>(), a, b);
  }

  // Issues one instruction with A in registers. Each warp has 16 of its rows, in mma.sync's layout.
  __device__ __forceinline__ static void issue(const uint32_t (&a)[4], const char* b_boxes, int k,
                                               float* accumulators) {
    static_assert(kAKMajor && kBKMajor);
    using Instruction = decltype(select_register_instruction());
    const uint64_t b = make_descriptor<kBKMajor>(b_boxes, k);
    issue_instruction<Instruction>(accumulators, std::make_integer_sequence<int, kAccumulatorCount>(), a[0], a[1], a[2],
                                   a[3], b);
  }

 private:
  static constexpr gmma::Major kMajorA = kAKMajor ? gmma::Major::K : gmma::Major::MN;
  static constexpr gmma::Major kMajorB = kBKMajor ? gmma::Major::K : gmma::Major::MN;

  template <class ForF16, class ForBf16, class ForTf32 = void>
  using ByType = std::conditional_t<kIs16Bit<T>, std::conditional_t<std::is_same_v<T, f16>, ForF16, ForBf16>, ForTf32>;

  // Each type and width has its own instruction.
  __device__ static auto select_shared_instruction() {
    if constexpr (kColumns == 16) {
      return ByType<gmma::MMA_64x16x16_F32F16F16_SS<kMajorA, kMajorB>,
                    gmma::MMA_64x16x16_F32BF16BF16_SS<kMajorA, kMajorB>>();
    } else if constexpr (kColumns == 128) {
      return ByType<gmma::MMA_64x128x16_F32F16F16_SS<kMajorA, kMajorB>,
                    gmma::MMA_64x128x16_F32BF16BF16_SS<kMajorA, kMajorB>>();
    } else if constexpr (kColumns == 192) {
      return ByType<gmma::MMA_64x192x16_F32F16F16_SS<kMajorA, kMajorB>,
                    gmma::MMA_64x192x16_F32BF16BF16_SS<kMajorA, kMajorB>>();
    } else {
      static_assert(kColumns == 256);
      return ByType<gmma::MMA_64x256x16_F32F16F16_SS<kMajorA, kMajorB>,
                    gmma::MMA_64x256x16_F32BF16BF16_SS<kMajorA, kMajorB>>();
    }
  }

  __device__ static auto select_register_instruction() {
    if constexpr (kColumns == 64) {
      return ByType<gmma::MMA_64x64x16_F32F16F16_RS<kMajorA, kMajorB>,
                    gmma::MMA_64x64x16_F32BF16BF16_RS<kMajorA, kMajorB>, gmma::MMA_64x64x8_F32TF32TF32_RS_TN<>>();
    } else if constexpr (kColumns == 128) {
      return ByType<gmma::MMA_64x128x16_F32F16F16_RS<kMajorA, kMajorB>,
                    gmma::MMA_64x128x16_F32BF16BF16_RS<kMajorA, kMajorB>, gmma::MMA_64x128x8_F32TF32TF32_RS_TN<>>();
    } else if constexpr (kColumns == 192) {
      return ByType<gmma::MMA_64x192x16_F32F16F16_RS<kMajorA, kMajorB>,
                    gmma::MMA_64x192x16_F32BF16BF16_RS<kMajorA, kMajorB>, gmma::MMA_64x192x8_F32TF32TF32_RS_TN<>>();
    } else {
      static_assert(kColumns == 256);
      return ByType<gmma::MMA_64x256x16_F32F16F16_RS<kMajorA, kMajorB>,
                    gmma::MMA_64x256x16_F32BF16BF16_RS<kMajorA, kMajorB>, gmma::MMA_64x256x8_F32TF32TF32_RS_TN<>>();
    }
  }

  // The instruction takes each accumulator as a separate operand.
  template <class Instruction, int... kIndex, class... Operands>
  __device__ __forceinline__ static void issue_instruction(float* accumulators, std::integer_sequence<int, kIndex...>,
                                                           Operands... operands) {
    Instruction::fma(operands..., accumulators[kIndex]...);
  }

  // Returns the matrix descriptor of consecutive boxes, at index `k` of the K tile. Its fields are in units of 16
  // bytes.
  template <bool kKMajor>
  __device__ static uint64_t make_descriptor(const char* boxes, int k) {
    cute::GmmaDescriptor descriptor;
    descriptor.bitfield.layout_type_ = uint8_t(gmma::LayoutType::B128);
    descriptor.bitfield.stride_byte_offset_ = tma::kSwizzleBytes / kChunkBytes;
    // The stride between boxes. It is unused for a K-major operand, whose boxes are consecutive rows.
    descriptor.bitfield.leading_byte_offset_ = kKMajor ? 1 : kBoxBytes / kChunkBytes;

    // Shared memory addresses have the block's cluster rank above these bits.
    constexpr uint32_t kAddressMask = 0x3fff;
    const uint32_t start_address = (cute::cast_smem_ptr_to_uint(boxes) / kChunkBytes) & kAddressMask;
    const int k_bytes = k * (kKMajor ? int(sizeof(T)) : kRowBytes);
    return descriptor.desc_ | (start_address + k_bytes / kChunkBytes);
  }
};

}  // namespace jaxgemm::cuda::sm90
