// Reads a stage's weights into the registers that wgmma takes as its A operand.
//
// Each lane has two rows of that operand. They map to two adjacent columns of the GEMM, so that the epilogue stores
// pairs. The mapping depends on the weights' layout, and makes these reads free of bank conflicts.
#pragma once

#include <cute/arch/copy_sm75.hpp>

#include "cuda/formats.cuh"
#include "cuda/gemm/mma_sync.cuh"
#include "cuda/gemm/sm90/storage.cuh"

namespace jaxgemm::cuda::sm90 {

// The number of wgmmas along K in one stage.
constexpr int kStageSlices = 4;

// Register 2 * h + c of a slice holds the lane's column c, in half h of the slice's K.
struct WeightFragments {
  uint32_t slices[kStageSlices][4];
};

// Returns the column, 0 or 1, of the lane's pair that a K-major reader reads first. Quads 4 to 7 start with column 1,
// since eight rows that are two apart share their banks.
__device__ inline int get_first_read_column() { return get_quad_index() / 4; }

template <class T, class Shape, WeightPath kPath = Shape::kWeightPath>
class FragmentReader;

template <class T, class Shape>
class FragmentReader<T, Shape, WeightPath::dequantized> {
  // One word for every 8 K indices, with one code in each byte: the lane's two columns at its even k, then at its odd
  // k.
  using Codes = uint32_t[2 * kStageSlices];
  static_assert(StageScales<Shape>::kSliceCount == kStageSlices);

 public:
  // `warp` is relative to the first consumer warp.
  __device__ FragmentReader(const Plan& plan, int warp) : plan_(plan), warp_(warp) {}

  // Returns the lane's even column within the tile.
  __device__ int get_lane_column() const {
    if (has_4_bits() && !plan_.b.k_major) return warp_ / 2 * 32 + 4 * get_quad_index() + 2 * get_element_byte();
    return warp_ * kWarpRows + 2 * get_quad_index();
  }

  __device__ __forceinline__ WeightFragments read_fragments(const Storage<Shape>& storage, int stage) const {
    const char* box = storage.stages[stage].b[warp_ / kWarpgroupWarps];
    Codes codes;
    if (plan_.b.k_major) {
      if (has_4_bits()) read_k_major_4_bits(box, codes);
      else read_k_major_8_bits(box, codes);
    } else {
      if (has_4_bits()) read_n_major_4_bits(box, codes);
      else read_n_major_8_bits(box, codes);
    }

    WeightFragments fragments;
    const QuantizationParams& quantization = plan_.b.quantization;
    dispatch_decoder(quantization.values, IntegerEncoding::from_format(quantization.values), [&](auto decoder) {
      if (quantization.zero_points.data) dequantize_codes<true>(decoder, codes, storage.stage_scales[stage], fragments);
      else dequantize_codes<false>(decoder, codes, storage.stage_scales[stage], fragments);
    });
    return fragments;
  }

 private:
  __device__ bool has_4_bits() const { return plan_.value_bits == 4; }

  // Two warps share a chunk of N-major 4-bit values, and each takes one byte of every element. Quads 4 to 7 take the
  // other byte, which spreads the epilogue's writes over all banks.
  __device__ int get_element_byte() const { return warp_ % 2 ^ get_quad_index() / 4; }

  // Returns the box row that holds the lane's first (read_index = 0) or second (read_index = 1) column.
  __device__ int get_k_major_row(int read_index) const {
    return warp_ % kWarpgroupWarps * kWarpRows + 2 * get_quad_index() + (read_index ^ get_first_read_column());
  }

  __device__ __forceinline__ void read_k_major_8_bits(const char* box, Codes& codes) const {
    const uint32_t selector = get_first_read_column() ? 0x1504 : 0x5140;
#pragma unroll
    for (int i = 0; i < 2 * kStageSlices; ++i) {
      auto read_pair = [&](int read_index) {
        const int offset =
            tma::get_swizzled_offset<64>(get_k_major_row(read_index), i / 2) + i % 2 * 8 + 2 * get_lane_in_quad();
        return reinterpret_cast<const uint16_t&>(box[offset]);
      };
      codes[i] = __byte_perm(read_pair(0), read_pair(1), selector);
    }
  }

  // Each word of a row has one byte for each lane of the quad.
  __device__ __forceinline__ void read_k_major_4_bits(const char* box, Codes& codes) const {
    const uint32_t selector = (get_first_read_column() ? 0x04 : 0x40) + 0x11 * get_lane_in_quad();
#pragma unroll
    for (int chunk = 0; chunk < 2; ++chunk) {
      using Words = Vector<uint32_t, 4>;
      const Words first_row =
          reinterpret_cast<const Words&>(box[tma::get_swizzled_offset<32>(get_k_major_row(0), chunk)]);
      const Words second_row =
          reinterpret_cast<const Words&>(box[tma::get_swizzled_offset<32>(get_k_major_row(1), chunk)]);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t column_pair = __byte_perm(first_row[i], second_row[i], selector);
        codes[4 * chunk + i] = __byte_perm(column_pair, column_pair >> 4, 0x5410);
      }
    }
  }

  // For every 8 K indices, reads the quad's 16-bit element of `chunk` at the lane's two K indices.
  template <int kBoxRowBytes>
  __device__ __forceinline__ static void read_transposed(const char* box, int chunk, Codes& words) {
#pragma unroll
    for (int i = 0; i < 2 * kStageSlices; i += 4) {
      const int offset = tma::get_swizzled_offset<kBoxRowBytes>(8 * i + get_lane_index(), chunk);
      const auto& row = reinterpret_cast<const cute::uint128_t&>(box[offset]);
      cute::SM75_U16x8_LDSM_T::copy(row, words[i], words[i + 1], words[i + 2], words[i + 3]);
    }
  }

  __device__ __forceinline__ void read_n_major_8_bits(const char* box, Codes& codes) const {
    read_transposed<64>(box, warp_ % kWarpgroupWarps, codes);
  }

  __device__ __forceinline__ void read_n_major_4_bits(const char* box, Codes& codes) const {
    read_transposed<32>(box, warp_ % kWarpgroupWarps / 2, codes);
    const uint32_t selector = 0x6240 + 0x1111 * get_element_byte();
#pragma unroll
    for (uint32_t& word : codes) word = __byte_perm(word, word >> 4, selector);
  }

  // Computes each weight in f32, as Quantized.dequantize does, and rounds it once.
  template <bool kHasZeroPoints, class Decoder>
  __device__ __forceinline__ void dequantize_codes(const Decoder& decoder, const Codes& codes,
                                                   const StageScales<Shape>& stage, WeightFragments& fragments) const {
#pragma unroll
    for (int slice = 0; slice < kStageSlices; ++slice) {
      const float2 scales = reinterpret_cast<const float2&>(stage.scales[slice][get_lane_column()]);
      float2 zero_points = {};
      if constexpr (kHasZeroPoints) {
        zero_points = reinterpret_cast<const float2&>(stage.zero_points[slice][get_lane_column()]);
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float values[4];
        decoder.decode(codes[2 * slice + half], values);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          values[i] = (values[i] - decoder.get_bias() - (i % 2 ? zero_points.y : zero_points.x)) *
                      (i % 2 ? scales.y : scales.x);
        }
        fragments.slices[slice][2 * half] = pack_pair<T>(values[0], values[2]);
        fragments.slices[slice][2 * half + 1] = pack_pair<T>(values[1], values[3]);
      }
    }
  }

  const Plan& plan_;
  int warp_;
};

// TMA has already rounded the weights to TF32. Two warps share a box of 32 columns.
template <class Shape>
class FragmentReader<float, Shape, WeightPath::tf32> {
 public:
  __device__ FragmentReader(const Plan& plan, int warp) : plan_(plan), warp_(warp) {}

  __device__ int get_lane_column() const {
    if (plan_.b.k_major) return warp_ * kWarpRows + 2 * get_quad_index();
    // The swizzle spreads a quad's four K indices over four adjacent chunks, so each half warp takes chunks that are
    // four apart.
    const int chunk = get_quad_index() / 2 % 2 * 4 + warp_ % 2 * 2 + get_quad_index() / 4;
    return warp_ / 2 * Shape::kBoxColumns + chunk * kChunkLength<float> + get_quad_index() % 2 * 2;
  }

  __device__ __forceinline__ WeightFragments read_fragments(const Storage<Shape>& storage, int stage) const {
    const char* box = storage.stages[stage].b[warp_ / 2];
    WeightFragments fragments;
    if (plan_.b.k_major) read_k_major(box, fragments);
    else read_n_major(box, fragments);
    return fragments;
  }

 private:
  __device__ __forceinline__ void read_k_major(const char* box, WeightFragments& fragments) const {
    // Each lane gives ldmatrix the address of one row of one of the slice's four registers.
    const int quad = get_lane_index() % 8;
    const int read_index = get_lane_index() / 8 % 2;
    const int row = warp_ % 2 * kWarpRows + 2 * quad + (read_index ^ quad / 4);
#pragma unroll
    for (int slice = 0; slice < kStageSlices; ++slice) {
      const auto& chunk = reinterpret_cast<const cute::uint128_t&>(
          box[tma::get_swizzled_offset(row, 2 * slice + get_lane_index() / 16)]);
      uint32_t words[4];
      cute::SM75_U32x4_LDSM_N::copy(chunk, words[0], words[1], words[2], words[3]);
#pragma unroll
      for (int i = 0; i < 4; ++i) fragments.slices[slice][i] = get_first_read_column() ? words[i ^ 1] : words[i];
    }
  }

  __device__ __forceinline__ void read_n_major(const char* box, WeightFragments& fragments) const {
    const int column_bytes = get_lane_column() % Shape::kBoxColumns * sizeof(float);
#pragma unroll
    for (int i = 0; i < 2 * kStageSlices; ++i) {
      const int offset =
          tma::get_swizzled_offset(4 * i + get_lane_in_quad(), column_bytes / kChunkBytes) + column_bytes % kChunkBytes;
      const uint2 pair = reinterpret_cast<const uint2&>(box[offset]);
      fragments.slices[i / 2][i % 2 * 2] = pair.x;
      fragments.slices[i / 2][i % 2 * 2 + 1] = pair.y;
    }
  }

  const Plan& plan_;
  int warp_;
};

}  // namespace jaxgemm::cuda::sm90
