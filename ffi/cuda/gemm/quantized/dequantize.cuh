// Dequantizes a warp tile of packed values into tensor-core operands, in registers.
//
// The weights are the instruction's A operand (swap-AB). A lane has 4 adjacent columns of the warp tile, by the 4 pairs
// along K that the instruction assigns to it. Each pass below branches on DequantizeParams once, around all 32 of those
// weights, so that the code size is additive in the cases and not multiplicative.
#pragma once

#include <cute/arch/copy_sm75.hpp>

#include "cuda/formats.cuh"
#include "cuda/gemm/quantized/stage.cuh"

namespace jaxgemm::cuda::quantized {

constexpr int kLaneColumns = 4;
constexpr int kLanePairs = 4;

// An instruction takes two of each lane's columns, and two of its pairs.
constexpr int kFragmentCount = kLaneColumns / 2;
constexpr int kSliceCount = kLanePairs / 2;

struct DequantizedTile {
  MmaOperand operands[kSliceCount][kFragmentCount];

  __device__ uint32_t& get_element(int column, int pair) {
    return operands[pair / 2][column / 2].registers[pair % 2 * 2 + column % 2];
  }
};

// These return a column index and a K index, both relative to the warp tile.
__device__ inline unsigned get_lane_column() { return get_quad_index() * kLaneColumns; }
__device__ inline unsigned get_pair_k(int pair) { return 8 * pair + 2 * get_lane_in_quad(); }

// Calls visit(column, pair) for each of a lane's pairs of weights.
template <class Visitor>
__device__ __forceinline__ void for_each_pair(Visitor visit) {
#pragma unroll
  for (int i = 0; i < kLaneColumns * kLanePairs; ++i) visit(i % kLaneColumns, i / kLaneColumns);
}

// Reads a lane's packed values of one warp tile from shared memory.
template <bool kKMajor>
class LaneReader {
 public:
  static constexpr int kWordCount = 2 * kLaneColumns * kLanePairs / 4;

  __device__ LaneReader(const PackedPanel& panel, unsigned warp_tile) : values_(panel.values), warp_tile_(warp_tile) {}

  // read_bytes returns codes in the order that is cheapest to gather. Returns the byte index of a pair's `element`.
  __device__ static constexpr int get_code_index(int column, int pair, int element) {
    if (kKMajor) return 8 * column + 4 * element + pair;
    return 8 * pair + 4 * (column % 2) + 2 * element + column / 2;
  }

  // Reads one code into each byte, as Decoder::decode takes them.
  template <int kBits>
  __device__ __forceinline__ void read_bytes(uint32_t (&words)[kWordCount]) const {
    uint32_t transposed[kLanePairs];
    if constexpr (kBits == 4 && !kKMajor) read_transposed(transposed);
#pragma unroll
    for (int i = 0; i < kWordCount / 2; ++i) {
      if constexpr (kBits == 4) {
        const uint32_t packed = kKMajor ? read_column_bytes(i) : transposed[i];
        words[2 * i] = packed;
        words[2 * i + 1] = packed >> 4;
      } else {
        const uint2 word_pair = kKMajor ? read_column_pairs(i) : read_pair_columns(i);
        words[2 * i] = __byte_perm(word_pair.x, word_pair.y, 0x6420);
        words[2 * i + 1] = __byte_perm(word_pair.x, word_pair.y, 0x7531);
      }
    }
  }

  // Reads one 4-bit code into each half of a word, as Decoder::decode_pair takes them.
  __device__ __forceinline__ void read_pairs(DequantizedTile& pairs) const {
    if constexpr (kKMajor) {
      constexpr uint32_t kZeroExtendSelector = 0x4440;
      // Adds a shifted copy whose high nibble is at bit 16. A multiplication offloads the shifter, which is the
      // bottleneck.
      constexpr uint32_t kDuplicateMultiplier = 1 + (1 << 12);
#pragma unroll
      for (int column = 0; column < kLaneColumns; ++column) {
        const uint4 chunk = read_column_chunk(column);
        const uint32_t words[] = {chunk.x, chunk.y, chunk.z, chunk.w};
#pragma unroll
        for (int pair = 0; pair < kLanePairs; ++pair) {
          pairs.get_element(column, pair) =
              __byte_perm(words[pair], 0, kZeroExtendSelector + get_lane_in_quad()) * kDuplicateMultiplier;
        }
      }
    } else {
      uint32_t transposed[kLanePairs];
      read_transposed(transposed);
      for_each_pair([&](int column, int pair) { pairs.get_element(column, pair) = transposed[pair] >> 4 * column; });
    }
  }

 private:
  // Returns the lane's first column within the output tile.
  __device__ static unsigned get_first_column() { return get_warp_index() * kWarpTileExtent + get_lane_column(); }

  // The row is `lane_row + constant_row`, where `constant_row` is known at compile time.
  template <class Value, int kBits>
  __device__ const Value& get_element(unsigned lane_row, unsigned constant_row, unsigned byte_offset) const {
    using Layout = ValueLayout<kKMajor, kBits>;
    return *reinterpret_cast<const Value*>(values_ + Layout::get_row_offset(lane_row) +
                                           Layout::get_row_offset(constant_row) + byte_offset);
  }

  // Reads one column of K-major 4-bit values. The chunk has a word for each pair, with a byte for each lane of the
  // quad.
  __device__ uint4 read_column_chunk(int column) const {
    return get_element<uint4, 4>(get_first_column(), column, warp_tile_ * kChunkBytes);
  }

  __device__ uint32_t read_column_bytes(int column) const {
    const uint4 chunk = read_column_chunk(column);
    const uint32_t selector = 0x40 + 0x11 * get_lane_in_quad();
    return __byte_perm(__byte_perm(chunk.x, chunk.y, selector), __byte_perm(chunk.z, chunk.w, selector), 0x5410);
  }

  // Reads N-major 4-bit values. A lane's four columns are one 16-bit element, so ldmatrix gives it a word for each
  // pair.
  __device__ void read_transposed(uint32_t (&words)[kLanePairs]) const {
    const auto& chunk =
        get_element<cute::uint128_t, 4>(get_lane_index(), warp_tile_ * kWarpTileExtent, get_warp_index() * kChunkBytes);
    cute::SM75_U16x8_LDSM_T::copy(chunk, words[0], words[1], words[2], words[3]);
  }

  // Reads the lane's pairs in one column of K-major 8-bit values.
  __device__ uint2 read_column_pairs(int column) const {
    auto read_pair = [&](int pair) {
      return get_element<uint16_t, 8>(get_first_column(), column, warp_tile_ * kWarpTileExtent + get_pair_k(pair));
    };
    return {__byte_perm(read_pair(0), read_pair(1), 0x5410), __byte_perm(read_pair(2), read_pair(3), 0x5410)};
  }

  // Reads one pair of N-major 8-bit values in the lane's columns. Returns a word for each element of the pair.
  __device__ uint2 read_pair_columns(int pair) const {
    const unsigned constant_row = warp_tile_ * kWarpTileExtent + 8 * pair;
    auto read_word = [&](int element) {
      return get_element<uint32_t, 8>(get_pair_k(0), constant_row + element, get_first_column());
    };
    return {read_word(0), read_word(1)};
  }

  const char* values_;
  unsigned warp_tile_;
};

// The words that one lane needs from ScaleGroups::scales or ScaleGroups::offsets.
template <bool kHasColumnScales>
class LaneScales {
 public:
  __device__ __forceinline__ explicit LaneScales(const uint32_t (&group_words)[kWarpTileExtent]) {
    if constexpr (kHasColumnScales) {
      reinterpret_cast<uint4&>(words_[0]) = reinterpret_cast<const uint4&>(group_words[get_lane_column()]);
    } else {
#pragma unroll
      for (int pair = 0; pair < kLanePairs; ++pair) {
        reinterpret_cast<uint2&>(words_[2 * pair]) = reinterpret_cast<const uint2&>(group_words[get_pair_k(pair)]);
      }
    }
  }

  __device__ float get_element(int column, int pair, int element) const {
    return __uint_as_float(get_word(column, pair, element));
  }

  template <class T>
  __device__ Pair<T> get_pair(int column) const {
    static_assert(kHasColumnScales);
    return {words_[column]};
  }

 private:
  __device__ uint32_t get_word(int column, int pair, int element) const {
    return words_[kHasColumnScales ? column : 2 * pair + element];
  }

  alignas(kChunkBytes) uint32_t words_[2 * kLanePairs];
};

// Supports any DequantizeParams. It computes each weight in f32, as Quantized.dequantize does.
template <class T, bool kKMajor>
class F32Dequantizer {
  using Reader = LaneReader<kKMajor>;
  using Values = float[4 * Reader::kWordCount];  // indexed by Reader::get_code_index

 public:
  __device__ __forceinline__ static DequantizedTile dequantize(const DequantizeParams& params, const Reader& reader,
                                                               const ScaleGroups& scale_groups) {
    uint32_t codes[Reader::kWordCount];
    dispatch_value_bits</*kPackedScaling=*/false>(params,
                                                  [&](auto bits) { reader.template read_bytes<bits.value>(codes); });

    Values values;
    dispatch_decoder(params.values, params.integer_encoding, [&](auto decoder) {
#pragma unroll
      for (int i = 0; i < Reader::kWordCount; ++i) decoder.decode(codes[i], values + 4 * i);
    });
    if (params.removes_bias_first) {
#pragma unroll
      for (float& value : values) value -= IntegerDecoder{params.integer_encoding}.get_bias();
    }
    return params.has_column_scales ? apply_scales<true>(params, scale_groups, values)
                                    : apply_scales<false>(params, scale_groups, values);
  }

 private:
  template <bool kHasColumnScales>
  __device__ __forceinline__ static DequantizedTile apply_scales(const DequantizeParams& params,
                                                                 const ScaleGroups& scale_groups, Values& values) {
    const LaneScales<kHasColumnScales> scales(scale_groups.scales);
    if (params.has_offsets) {
      const LaneScales<kHasColumnScales> offsets(scale_groups.offsets);
      for_each_pair([&](int column, int pair) {
        values[Reader::get_code_index(column, pair, 0)] -= offsets.get_element(column, pair, 0);
        values[Reader::get_code_index(column, pair, 1)] -= offsets.get_element(column, pair, 1);
      });
    }
    DequantizedTile result;
    for_each_pair([&](int column, int pair) {
      const float first_weight = values[Reader::get_code_index(column, pair, 0)] * scales.get_element(column, pair, 0);
      const float second_weight = values[Reader::get_code_index(column, pair, 1)] * scales.get_element(column, pair, 1);
      result.get_element(column, pair) = pack_pair<T>(first_weight, second_weight);
    });
    return result;
  }
};

// Requires uses_packed_scaling. value - zero point is exact, and the rounding error of a split scale's low term is at
// most 2^-7 of the final rounding error.
template <class T, bool kKMajor>
class PackedDequantizer {
 public:
  __device__ __forceinline__ static DequantizedTile dequantize(const DequantizeParams& params,
                                                               const LaneReader<kKMajor>& reader,
                                                               const ScaleGroups& scale_groups) {
    const LaneScales</*kHasColumnScales=*/true> scales(scale_groups.scales);
    const LaneScales</*kHasColumnScales=*/true> offsets(scale_groups.offsets);
    DequantizedTile warp_tile;
    reader.read_pairs(warp_tile);
    // Replaces each pair by transform(pair, column).
    auto transform_pairs = [&](auto transform) {
      for_each_pair([&](int column, int pair) {
        warp_tile.get_element(column, pair) = transform(Pair<T>{warp_tile.get_element(column, pair)}, column).bits;
      });
    };

    auto subtract_offsets = [&](auto decoder, float multiplier) {
      transform_pairs([&](Pair<T> codes, int column) {
        const Pair<T> decoded = decoder.template decode_pair<T>(codes.bits);
        return decoded.multiply_add(Pair<T>::make(multiplier), offsets.template get_pair<T>(column));
      });
    };
    if (params.values == DType::e2m1) subtract_offsets(E2m1Decoder{}, E2m1Decoder::kExponentScale<T>);
    else subtract_offsets(IntegerDecoder{params.integer_encoding}, 1);

    auto get_high_term = [&](int column) { return scales.template get_pair<T>(column).broadcast_half(/*high=*/false); };
    auto get_low_term = [&](int column) { return scales.template get_pair<T>(column).broadcast_half(/*high=*/true); };
    if (std::is_same_v<T, bf16> && params.splits_scales) {
      transform_pairs([&](Pair<T> x, int column) {
        return x.multiply_add(get_high_term(column), x.multiply(get_low_term(column)));
      });
    } else {
      transform_pairs([&](Pair<T> x, int column) { return x.multiply(get_high_term(column)); });
    }
    return warp_tile;
  }
};

}  // namespace jaxgemm::cuda::quantized
