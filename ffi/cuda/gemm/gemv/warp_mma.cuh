// One warp's arithmetic. The weights are mma.sync's A operand, and the tile's rows its B operand (swap-AB).
//
// A dot product does not depend on the order of K. So a lane converts the weights in the order that is cheapest, and
// permutes the far fewer activations to match.
#pragma once

#include <cute/arch/copy_sm75.hpp>

#include "cuda/gemm/gemv/converters.cuh"
#include "cuda/gemm/gemv/loaders.cuh"

namespace jaxgemm::cuda::gemv {

constexpr int kLaneColumns = 4;
constexpr int kLaneRows = 2;
constexpr int kLanePairs = 4;  // element pairs of one column in a fragment; each mma takes two

using Accumulators = float[kLaneColumns][kLaneRows];

// These return the warp's split index along K, and its first column in the tile.
__device__ inline unsigned get_split_index(const Params& params) { return threadIdx.x >> params.tile_columns_log2; }
__device__ inline unsigned get_warp_column(const Params& params) {
  return threadIdx.x & ((1 << params.tile_columns_log2) - kWarpColumns);
}

// Scales are applied after each mma, whose unscaled sum can overflow where the result does not. Such an accumulator is
// recomputed from activations divided by kOverflowDivisor: a sum of 32 terms with e5m2's largest value then fits in
// f32.
constexpr float kOverflowDivisor = 0x1p21f;

template <class T, int kBits>
constexpr bool kMayOverflow = std::is_same_v<T, bf16> && kBits < 16;

template <class T, int kBits, bool kKMajor, bool kDividesActivations = false>
class WarpMma {
 public:
  __device__ __forceinline__ explicit WarpMma(const Params& params)
      : params_(params), first_k_(get_split_index(params) * kWarpK) {
    const unsigned warp_column = get_warp_column(params);
    weight_offset_ = kKMajor
                         ? get_chunk_offset(params.stage, warp_column + get_lane_index(), first_k_ / kChunkElements)
                         : get_chunk_offset(params.stage, first_k_ + get_lane_index(), warp_column / kChunkElements);
    const int lane_k = get_lane_k(kBits, kKMajor, params.scaling);
    // If lane_k == 2, the lane supplies the address of one row to ldmatrix.
    const int row = lane_k == 2 ? get_lane_index() % 8 : get_quad_index();
    const int k = first_k_ + (lane_k == 2 ? get_lane_index() / 8 * 8 : get_lane_in_quad() * lane_k);
    activation_offset_ = params.stage.activation_offset + row * params.stage.activation_pitch + k * sizeof(T);
    const unsigned per_k_offset =
        warp_column / kWarpColumns * params.scale_layout.table_pitch + get_lane_in_quad() * lane_k * sizeof(float);
    table_offset_ = params.scale_layout.is_per_k ? per_k_offset : get_column(params, 0) * sizeof(float);
  }

  // Returns the tile column of the lane's accumulators[i].
  __device__ static unsigned get_column(const Params& params, int i) {
    return get_warp_column(params) + get_quad_index() * kAdjacentColumns + get_column_offset(i);
  }

  __device__ __forceinline__ void multiply_k_tile(const char* tables, const char* stage, int k_tile_begin,
                                                  Accumulators& accumulators) const {
    if (k_tile_begin + first_k_ >= params_.shape.k) return;
    const KTile k_tile = {stage, tables + table_offset_,
                          (k_tile_begin & params_.scale_layout.window_k_mask) + first_k_};
    const DType format = params_.b.quantization.values;
    if constexpr (kBits == 16) {
      multiply_fragments<Scaling::none>(k_tile, IdentityConverter<T>{}, accumulators);
    } else if constexpr (kBits == 8) {
      if (format == DType::int8) {
        dispatch_scaling<Scaling::integer_zero_points>(k_tile, Int8Converter<T>{}, accumulators);
      } else if (format == DType::e4m3) {
        dispatch_scaling(k_tile, Fp8Converter<T, E4m3Decoder>{}, accumulators);
      } else {
        dispatch_scaling(k_tile, Fp8Converter<T, E5m2Decoder>{}, accumulators);
      }
    } else {
      if (format == DType::e2m1) dispatch_scaling<Scaling::short_blocks>(k_tile, E2m1Converter<T>{}, accumulators);
      else dispatch_scaling<Scaling::integer_zero_points>(k_tile, Int4Converter<T>(format), accumulators);
    }
  }

 private:
  static constexpr int kWarpK = get_warp_k(kBits);
  static constexpr int kChunkElements = 8 * kChunkBytes / kBits;
  static constexpr int kWordPairs = 16 / kBits;
  static constexpr int kFragmentChunks = kFragmentK / kChunkElements;
  static constexpr int kGeneralLaneK = get_lane_k(kBits, kKMajor, Scaling::general);
  static constexpr int kAdjacentColumns = kKMajor ? kLaneColumns : kWordPairs;

  using WeightFragment = Pair<T>[kLaneColumns][kLanePairs];
  using ActivationFragment = uint32_t[kLanePairs];
  using TableWords = uint32_t[4];

  struct KTile {
    const char* stage;
    const char* tables;  // points to the lane's first entry
    int window_k;        // the warp's first K index, relative to the tables' window
  };

  __device__ static constexpr int get_column_offset(int i) {
    return i / kAdjacentColumns * 8 * kAdjacentColumns + i % kAdjacentColumns;
  }

  // Every converter supports the symmetric and the general scaling. kSpecialized is an optional third scaling.
  template <Scaling kSpecialized = Scaling::none, class Converter>
  __device__ __forceinline__ void dispatch_scaling(const KTile& k_tile, const Converter& converter,
                                                   Accumulators& accumulators) const {
    if constexpr (kSpecialized != Scaling::none) {
      if (params_.scaling == kSpecialized) return multiply_fragments<kSpecialized>(k_tile, converter, accumulators);
    }
    if (params_.scaling == Scaling::symmetric) multiply_fragments<Scaling::symmetric>(k_tile, converter, accumulators);
    else multiply_fragments<Scaling::general>(k_tile, converter, accumulators);
  }

  template <Scaling kScaling, class Converter>
  __device__ __forceinline__ void multiply_fragments(const KTile& k_tile, const Converter& converter,
                                                     Accumulators& accumulators) const {
    constexpr int kLaneK = get_lane_k(kBits, kKMajor, kScaling);
    constexpr int kFragmentCount = kWarpK / kFragmentK;
    constexpr int kUnrollCount = kScaling == Scaling::general || kDividesActivations ? 1 : kFragmentCount;
    constexpr int kScaledPairs = kLanePairs * get_scaled_k(kScaling) / kFragmentK;
#pragma unroll kUnrollCount
    for (int fragment = 0; fragment < kFragmentCount; ++fragment) {
      WeightFragment weights;
      ActivationFragment activations;
      read_weights<kLaneK>(k_tile.stage, fragment, converter, weights);
      read_activations<kLaneK>(k_tile.stage + activation_offset_ + fragment * kFragmentK * sizeof(T), activations);
      if constexpr (kDividesActivations) {
#pragma unroll
        for (uint32_t& pair : activations) pair = Pair<T>{pair}.multiply(Pair<T>::make(1 / kOverflowDivisor)).bits;
      }
#pragma unroll
      for (int pair = 0; pair < kLanePairs; pair += kScaledPairs) {
        if constexpr (kScaling == Scaling::none) {
          multiply_pairs<kScaledPairs>(weights, activations, pair, accumulators);
        } else {
          const int window_k = k_tile.window_k + fragment * kFragmentK + pair / 2 * kMmaK;
          multiply_scaled<kScaling, kScaledPairs>(k_tile.tables, window_k, weights, activations, pair, accumulators);
        }
      }
    }
  }

  // Multiplies and scales kPairCount pairs of each column, which share a scale.
  template <Scaling kScaling, int kPairCount>
  __device__ __forceinline__ void multiply_scaled(const char* tables, int window_k, WeightFragment& weights,
                                                  const ActivationFragment& activations, int first_pair,
                                                  Accumulators& accumulators) const {
    const ScaleLayout& layout = params_.scale_layout;
    const char* entries = tables + (window_k >> layout.block_k_log2) * layout.table_pitch;
    TableWords scales;
    if (kScaling == Scaling::general && (layout.is_per_k || layout.zero_point_bits)) {
      if (layout.is_per_k) dequantize_weights<true>(tables + window_k * sizeof(float), weights, first_pair);
      else dequantize_weights<false>(entries, weights, first_pair);
#pragma unroll
      for (uint32_t& scale : scales) scale = __float_as_uint(1);
    } else {
      read_table<false>(entries, scales);
    }
    if constexpr (kScaling == Scaling::integer_zero_points) {
      TableWords offsets;
      read_table<false>(entries + layout.table_bytes, offsets);
#pragma unroll
      for (int column = 0; column < kLaneColumns; ++column) {
#pragma unroll
        for (Pair<T>& pair : weights[column]) pair = add_pairs<T>(pair, {offsets[column]});
      }
    }

    Accumulators partial_sums = {};
    multiply_pairs<kPairCount>(weights, activations, first_pair, partial_sums);
#pragma unroll
    for (int column = 0; column < kLaneColumns; ++column) {
#pragma unroll
      for (int row = 0; row < kLaneRows; ++row) {
        accumulators[column][row] += partial_sums[column][row] * __uint_as_float(scales[column]);
      }
    }
  }

  // Computes one mma's weights in f32 and rounds them once, as Quantized.dequantize does.
  template <bool kPerK>
  __device__ __forceinline__ void dequantize_weights(const char* entries, WeightFragment& weights,
                                                     int first_pair) const {
    TableWords scales, zero_points = {};
    read_table<kPerK>(entries, scales);
    if (params_.scale_layout.zero_point_bits) {
      read_table<kPerK>(entries + params_.scale_layout.table_bytes, zero_points);
    }
#pragma unroll
    for (int column = 0; column < kLaneColumns; ++column) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        auto dequantize_element = [&](float value, int element) {
          const int word = !kPerK ? column : kGeneralLaneK == 4 ? i + 2 * element : 2 * i + element;
          return (value - __uint_as_float(zero_points[word])) * __uint_as_float(scales[word]);
        };
        Pair<T>& pair = weights[column][first_pair + i];
        const float2 values = unpack_pair<T>(pair.bits);
        pair = {pack_pair<T>(dequantize_element(values.x, 0), dequantize_element(values.y, 1))};
      }
    }
  }

  template <int kPairCount>
  __device__ __forceinline__ static void multiply_pairs(const WeightFragment& weights, const ActivationFragment& b,
                                                        int first_pair, Accumulators& accumulators) {
    using AmpereMma = std::conditional_t<std::is_same_v<T, bf16>, cute::SM80_16x8x16_F32BF16BF16F32_TN,
                                         cute::SM80_16x8x16_F32F16F16F32_TN>;
    using TuringMma = cute::SM75_16x8x8_F32F16F16F32_TN;
#pragma unroll
    for (int i = first_pair; i < first_pair + kPairCount; i += kArch < 80 ? 1 : 2) {
#pragma unroll
      for (int column = 0; column < kLaneColumns; column += 2) {
        const Pair<T>*top = weights[column] + i, *bottom = weights[column + 1] + i;
        float *c = accumulators[column], *d = accumulators[column + 1];
        if constexpr (kArch < 80) {
          TuringMma::fma(c[0], c[1], d[0], d[1], top[0].bits, bottom[0].bits, b[i], c[0], c[1], d[0], d[1]);
        } else {
          AmpereMma::fma(c[0], c[1], d[0], d[1], top[0].bits, bottom[0].bits, top[1].bits, bottom[1].bits, b[i],
                         b[i + 1], c[0], c[1], d[0], d[1]);
        }
      }
    }
  }

  template <int kLaneK, class Converter>
  __device__ __forceinline__ void read_weights(const char* stage, int fragment, const Converter& converter,
                                               WeightFragment& weights) const {
    using LoadMatrices = std::conditional_t<kKMajor, cute::SM75_U32x4_LDSM_N, cute::SM75_U16x8_LDSM_T>;
#pragma unroll
    for (int chunk = 0; chunk < kFragmentChunks; ++chunk) {
      const unsigned chunk_bytes = (kKMajor ? fragment * kFragmentChunks + chunk : chunk) * kChunkBytes;
      const unsigned row_bytes = kKMajor ? 0 : fragment * kFragmentK * kChunkBytes << params_.stage.row_chunks_log2;
      const char* address = stage + (weight_offset_ ^ chunk_bytes) + row_bytes;
      uint32_t words[4];
      LoadMatrices::copy(*reinterpret_cast<const cute::uint128_t*>(address), words[0], words[1], words[2], words[3]);
#pragma unroll
      for (int matrix = 0; matrix < 4; ++matrix) {
        const uint32_t word = kKMajor && kBits == 4 && kLaneK == 4 ? separate_blocks(words[matrix]) : words[matrix];
#pragma unroll
        for (int i = 0; i < kWordPairs; ++i) {
          const int index = chunk * kWordPairs + i;
          (kKMajor ? weights[matrix][index] : weights[index][matrix]) = converter.convert(word, i);
        }
      }
    }
  }

  // A quad's 32 4-bit values are two blocks of 16. Returns 4 values of each block: pairs 0 and 1 from the first block,
  // and pairs 2 and 3 from the second.
  __device__ __forceinline__ static uint32_t separate_blocks(uint32_t word) {
    const uint32_t first_word = __shfl_sync(kAllLanes, word, get_lane_in_quad() / 2, 4);
    const uint32_t second_word = __shfl_sync(kAllLanes, word, get_lane_in_quad() / 2 + 2, 4);
    return __byte_perm(first_word, second_word, get_lane_in_quad() % 2 ? 0x7362 : 0x5140);
  }

  // Pairs element i of a lane's kLaneK activations with element i + kLaneK / 2, as the converters do.
  template <int kLaneK>
  __device__ __forceinline__ static void read_activations(const char* address, ActivationFragment& pairs) {
    auto interleave_words = [&](int index, uint32_t first_word, uint32_t second_word) {
      pairs[index] = __byte_perm(first_word, second_word, 0x5410);
      pairs[index + 1] = __byte_perm(first_word, second_word, 0x7632);
    };
    if constexpr (kLaneK == 8) {
      const uint4 words = *reinterpret_cast<const uint4*>(address);
      interleave_words(0, words.x, words.z);
      interleave_words(2, words.y, words.w);
    } else if constexpr (kLaneK == 4) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const uint2 words = *reinterpret_cast<const uint2*>(address + i * kMmaK * sizeof(T));
        interleave_words(2 * i, words.x, words.y);
      }
    } else {
      const auto& row = *reinterpret_cast<const cute::uint128_t*>(address);
      cute::SM75_U32x4_LDSM_N::copy(row, pairs[0], pairs[1], pairs[2], pairs[3]);
    }
  }

  // Reads the table entries of the lane's 4 columns, or with kPerK, of its 4 K indices in one mma.
  template <bool kPerK>
  __device__ __forceinline__ static void read_table(const char* address, TableWords& words) {
    if constexpr ((kPerK ? kGeneralLaneK : kAdjacentColumns) == 4) {
      const uint4 entry_vector = *reinterpret_cast<const uint4*>(address);
      words[0] = entry_vector.x, words[1] = entry_vector.y, words[2] = entry_vector.z, words[3] = entry_vector.w;
    } else {
      constexpr int kOffset = kPerK ? kMmaK / 2 : get_column_offset(2);
      const uint2 first_pair = *reinterpret_cast<const uint2*>(address);
      const uint2 second_pair = *reinterpret_cast<const uint2*>(address + kOffset * sizeof(float));
      words[0] = first_pair.x, words[1] = first_pair.y, words[2] = second_pair.x, words[3] = second_pair.y;
    }
  }

  const Params& params_;
  int first_k_;  // the warp's first K index, relative to the K tile
  unsigned weight_offset_, activation_offset_, table_offset_;
};

}  // namespace jaxgemm::cuda::gemv
