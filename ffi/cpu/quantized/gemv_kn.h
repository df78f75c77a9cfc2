// The GEMV kernel for quantised weights stored as [K, N]. It multiplies one K tile at a time: up to kKTileSize rows of
// b within one quantisation block, which share one scale per column.
#pragma once

#include "cpu/quantized/gemv_common.h"

namespace jaxgemm::cpu::JAXGEMM_ISA {

constexpr int kKTileSize = 32;

// kUnpackColumns columns of a K tile are unpacked together. The scales of kQuantizedKnNc columns are upcast together.
constexpr int kUnpackColumns = 256;
constexpr int kQuantizedKnNc = 4096;
static_assert(kKTileSize * kUnpackColumns <= kMaxUnpackedElements && kQuantizedKnNc <= kMaxScaleCount);

// The maximum number of columns that the microkernel accumulates at a time, and so reads past the last column.
constexpr int kQuantizedKnNr = 64;
static_assert(kQuantizedKnNr <= kMaxOverread);

struct KTileParams {
  const float* packed_a;
  int packed_a_stride;
  int k_count, column_count;
  DType dtype;
  StridedRows values;
  RowScales<float> column_scales;  // one scale and zero point per column
  float* accumulators;
  int accumulator_stride;
};

// A weight loader returns value - zero point, for kVectorCount vectors of consecutive columns.

// Loads unpacked values.
template <class Traits>
class UnpackedLoader {
  using Element = typename Traits::Element;

 public:
  static constexpr int kVectorCount = 1;
  static constexpr int kBits = 8 * Element::kBytes;

  JAXGEMM_INLINE void set_column(const KTileParams& params, int column) {
    zero_points_ = Traits::kHasZeroPoints ? params.column_scales.zero_points + column : nullptr;
  }

  JAXGEMM_INLINE F32Vector load_vector(const char* address, int) const {
    const F32Vector values = load_upcast<Element>(address);
    return Traits::kHasZeroPoints ? values - load<F32Vector>(zero_points_) : values;
  }

  static JAXGEMM_INLINE void restore_column_order(F32Vector (&)[kVectorCount]) {}

 private:
  const float* zero_points_;
};

// Loads packed 4-bit integers in place, four per lane. Vector i masks nibble i without shifting it, and sets the f32
// exponent for which the nibble's lowest bit has weight 1. Subtracting the implicit bit and the zero point is exact.
class NibbleLoader {
 public:
  static constexpr int kVectorCount = 4;
  static constexpr int kBits = 4;

  JAXGEMM_INLINE void set_column(const KTileParams& params, int column) {
    const FormatEntry& format = get_format_entry(params.dtype);
    const bool is_signed = format.nibble_encoding == NibbleEncoding::twos_complement;
    xor_mask_ = U32Vector{} + (kExponentMask | (is_signed ? kNibbleSignBits >> 16 : 0));
    const float* zero_points = params.column_scales.zero_points;
    JAXGEMM_UNROLL
    for (int i = 0; i < kVectorCount; ++i) {
      offsets_[i] = zero_points ? load<F32Vector>(zero_points + column + i * kLaneCount<float>) : F32Vector{};
    }
    if (zero_points) deinterleave_vectors<float>(offsets_);
    JAXGEMM_UNROLL
    for (int i = 0; i < kVectorCount; ++i) offsets_[i] += float((1 << get_exponent(i)) + (is_signed ? 8 : 0));
  }

  JAXGEMM_INLINE F32Vector load_vector(const char* address, int i) const {
    const U32Vector nibbles = zero_extend(load<U16HalfVector>(address)) ^ xor_mask_;
    const uint32_t and_mask = (127 + get_exponent(i)) << 23 | 0xf << (4 * i);
    return F32Vector(nibbles & and_mask) - offsets_[i];
  }

  static JAXGEMM_INLINE void restore_column_order(F32Vector (&vectors)[kVectorCount]) {
    interleave_vectors<float>(vectors);
  }

 private:
  static constexpr uint32_t kExponentMask = 0x7f800000;
  static constexpr int get_exponent(int i) { return 23 - 4 * i; }

  U32Vector xor_mask_;
  F32Vector offsets_[kVectorCount];
};

// With more than kMaxNibbleLoaderRows rows of a, NibbleLoader's constants would spill from the registers.
constexpr int kMaxNibbleLoaderRows = kRowsPerPass - 1;

// Calls prefetch_batch at least once per kQuantizedKnNr columns and Prefetcher::kStepsPerBatch rows of b.
template <class Loader, int kRows>
__attribute__((noinline)) void multiply_k_tile(const KTileParams& caller_params, Prefetcher& caller_prefetcher) {
  constexpr int kLanes = kLaneCount<float>;
  constexpr int kLoaderColumns = Loader::kVectorCount * kLanes;
  // The accumulators, one broadcast element of each row of a and one vector of weights must fit the registers.
  constexpr int kVectors = min(kQuantizedKnNr / kLanes, 8 * kRows + kRows < kRegisterCount ? 8 : 4);
  constexpr int kLoaderCount = kVectors / Loader::kVectorCount;
  const KTileParams params = caller_params;  // local copies, which no store can alias
  Prefetcher prefetcher = caller_prefetcher;

  for (int column = 0; column < params.column_count; column += kVectors * kLanes) {
    Loader loaders[kLoaderCount];
    JAXGEMM_UNROLL
    for (int loader = 0; loader < kLoaderCount; ++loader)
      loaders[loader].set_column(params, column + loader * kLoaderColumns);

    F32Vector block_sums[kRows][kVectors] = {};
    const char* b_row = params.values.data + column * Loader::kBits / 8;
    for (int64_t k_index = 0; k_index < params.k_count; ++k_index) {
      if (k_index % Prefetcher::kStepsPerBatch == 0) prefetcher.prefetch_batch();
      F32Vector a_elements[kRows];
      JAXGEMM_UNROLL
      for (int row = 0; row < kRows; ++row)
        a_elements[row] = splat(params.packed_a[row * params.packed_a_stride + k_index]);
      JAXGEMM_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const int loader = v / Loader::kVectorCount;
        const char* const address = b_row + loader * kLoaderColumns * Loader::kBits / 8;
        const F32Vector values = loaders[loader].load_vector(address, v % Loader::kVectorCount);
        JAXGEMM_UNROLL
        for (int row = 0; row < kRows; ++row)
          block_sums[row][v] = multiply_add<float>(block_sums[row][v], a_elements[row], values);
      }
      b_row += params.values.stride;
    }

    JAXGEMM_UNROLL
    for (int row = 0; row < kRows; ++row) {
      JAXGEMM_UNROLL
      for (int loader = 0; loader < kLoaderCount; ++loader) {
        F32Vector ordered_sums[Loader::kVectorCount];
        JAXGEMM_UNROLL
        for (int v = 0; v < Loader::kVectorCount; ++v)
          ordered_sums[v] = block_sums[row][loader * Loader::kVectorCount + v];
        Loader::restore_column_order(ordered_sums);
        JAXGEMM_UNROLL
        for (int v = 0; v < Loader::kVectorCount; ++v) {
          const int index = column + loader * kLoaderColumns + v * kLanes;
          float* const accumulators = params.accumulators + row * params.accumulator_stride + index;
          store(accumulators, multiply_add<float>(load<F32Vector>(accumulators), ordered_sums[v],
                                                  load<F32Vector>(params.column_scales.scales + index)));
        }
      }
    }
  }
  caller_prefetcher = prefetcher;
}

class QuantizedGemvKn {
 public:
  QuantizedGemvKn(const TileGemm& gemm, KernelWorkspace& workspace)
      : gemm_(gemm),
        b_(*gemm.quantized_b),
        workspace_(workspace),
        uses_nibble_loader_(gemm.m <= kMaxNibbleLoaderRows && can_use_nibble_loader(b_)),
        accumulators_(reinterpret_cast<float*>(workspace.accumulators)),
        accumulator_stride_(get_accumulator_stride<float, kQuantizedKnNr>(gemm)) {}

  void run() {
    std::memset(accumulators_, 0, gemm_.m * accumulator_stride_ * sizeof(float));
    const int kc = select_quantized_gemv_kc(gemm_);
    for (int k_begin = 0; k_begin < gemm_.k; k_begin += kc) {
      const int k_count = min(kc, gemm_.k - k_begin);
      packed_a_ = pack_gemv_rows(gemm_, k_begin, k_count, workspace_);
      for (int column = 0; column < gemm_.n; column += kQuantizedKnNc) {
        const int column_count = min(kQuantizedKnNc, gemm_.n - column);
        multiply_n_block({b_.first_row + k_begin, k_count, b_.first_column + column, column_count},
                         accumulators_ + column);
      }
    }
    run_epilogue(gemm_, {0, gemm_.m, 0, gemm_.n}, accumulators_, accumulator_stride_);
  }

 private:
  static bool can_use_nibble_loader(const QuantizedView& b) {
    const NibbleEncoding encoding = get_format_entry(b.values.dtype).nibble_encoding;
    const bool is_4_bit_integer =
        encoding == NibbleEncoding::unsigned_integer || encoding == NibbleEncoding::twos_complement;
    const bool are_rows_byte_aligned = b.values.column_count % 2 == 0 && b.first_column % 2 == 0;
    return is_4_bit_integer && are_rows_byte_aligned && has_small_zero_points(b.zero_points.data, b.zero_points.dtype);
  }

  void multiply_n_block(const Region& n_block, float* accumulators) {
    for_each_block(n_block.first_row, n_block.row_count, b_.block_rows, [&](int begin, int end, int) {
      const RowScales<float> column_scales =
          load_column_scales({n_block.first_row + begin, 1, n_block.first_column, n_block.column_count});
      for (int k_index = begin; k_index < end; k_index += kKTileSize) {
        const Region k_tile{n_block.first_row + k_index, min(kKTileSize, end - k_index), n_block.first_column,
                            n_block.column_count};
        unpack_and_multiply(k_tile, packed_a_.data + k_index, column_scales, accumulators);
      }
    });
  }

  // Returns one scale and one zero point for each column of a region with one row.
  RowScales<float> load_column_scales(const Region& row) {
    const RowScales<float> block_scales = RegionScales<float>(b_, row, workspace_).get_row(row.first_row);
    float* const scales = reinterpret_cast<float*>(workspace_.packed_b);
    float* const zero_points = scales + kQuantizedKnNc + kQuantizedKnNr;
    broadcast_to_columns(block_scales.scales, row, scales);
    if (!block_scales.zero_points) return {scales, nullptr};
    broadcast_to_columns(block_scales.zero_points, row, zero_points);
    return {scales, zero_points};
  }

  void broadcast_to_columns(const float* block_values, const Region& row, float* destination) const {
    if (b_.block_columns == 1) return void(std::memcpy(destination, block_values, row.column_count * sizeof(float)));
    for_each_block(row.first_column, row.column_count, b_.block_columns, [&](int begin, int end, int block) {
      for (int column = begin; column < end; column += kLaneCount<float>)
        store(destination + column, splat(block_values[block]));
    });
  }

  // Multiplies one K tile of an N block, kUnpackColumns at a time, and prefetches the next K tile.
  void unpack_and_multiply(const Region& k_tile, const float* packed_a, RowScales<float> column_scales,
                           float* accumulators) {
    const int chunk_count = ceil_div(k_tile.column_count, kUnpackColumns);
    const int pass_count = chunk_count * ceil_div(gemm_.m, kRowsPerPass);
    const int n_step_count = ceil_div(min(k_tile.column_count, kUnpackColumns), kQuantizedKnNr);
    const int batches_per_k_tile = ceil_div(k_tile.row_count, Prefetcher::kStepsPerBatch);
    // Unpacking fp8 takes as long as the arithmetic, so it issues half of the prefetches to keep memory busy.
    const bool is_unpacked_to_f16 = get_format_entry(b_.values.dtype).unpacked_type == UnpackedType::f16;
    const int unpack_prefetch_rows = is_unpacked_to_f16 ? k_tile.row_count / 2 : 0;
    const Region next_tile = get_next_rows(k_tile);
    const Region unpack_prefetch_region{next_tile.first_row, unpack_prefetch_rows, next_tile.first_column,
                                        next_tile.column_count};
    const Region multiply_prefetch_region{next_tile.first_row + unpack_prefetch_rows,
                                          next_tile.row_count - unpack_prefetch_rows, next_tile.first_column,
                                          next_tile.column_count};
    Prefetcher unpack_prefetcher =
        make_region_prefetcher(b_.values, unpack_prefetch_region, chunk_count * batches_per_k_tile);
    Prefetcher multiply_prefetcher =
        make_region_prefetcher(b_.values, multiply_prefetch_region, pass_count * n_step_count * batches_per_k_tile);
    ScalePrefetcher scale_prefetcher(b_, next_tile, pass_count * n_step_count);

    KTileParams params;
    params.packed_a_stride = packed_a_.stride;
    params.k_count = k_tile.row_count;
    params.dtype = b_.values.dtype;
    params.accumulator_stride = accumulator_stride_;
    for (int column = 0; column < k_tile.column_count; column += kUnpackColumns) {
      params.column_count = min(kUnpackColumns, k_tile.column_count - column);
      const Region chunk{k_tile.first_row, k_tile.row_count, k_tile.first_column + column, params.column_count};
      params.values = uses_nibble_loader_ ? get_stored_rows(b_.values, chunk, workspace_)
                                          : unpack_region(b_.values, chunk, workspace_, &unpack_prefetcher);
      params.column_scales = {column_scales.scales + column,
                              column_scales.zero_points ? column_scales.zero_points + column : nullptr};
      for (int row = 0; row < gemm_.m; row += kRowsPerPass) {
        for (int step = 0; step < n_step_count; ++step) scale_prefetcher.prefetch_batch();
        params.packed_a = packed_a + row * packed_a_.stride;
        params.accumulators = accumulators + row * accumulator_stride_ + column;
        multiply_pass(params, gemm_.m - row, multiply_prefetcher);
      }
    }
  }

  // Multiplies min(remaining_rows, kRowsPerPass) rows of a.
  void multiply_pass(const KTileParams& params, int remaining_rows, Prefetcher& prefetcher) const {
    if (uses_nibble_loader_) {
      return dispatch_count<kMaxNibbleLoaderRows>(
          remaining_rows, [&](auto rows) { multiply_k_tile<NibbleLoader, rows>(params, prefetcher); });
    }
    dispatch_weight_traits(b_, [&](auto traits) {
      using Loader = UnpackedLoader<decltype(traits)>;
      dispatch_count<kRowsPerPass>(remaining_rows,
                                   [&](auto rows) { multiply_k_tile<Loader, rows>(params, prefetcher); });
    });
  }

  const TileGemm& gemm_;
  const QuantizedView& b_;
  KernelWorkspace& workspace_;
  const bool uses_nibble_loader_;  // NibbleLoader's results are bitwise identical to UnpackedLoader's
  float* const accumulators_;
  const int accumulator_stride_;
  PackedRows packed_a_{};
};

inline void run_quantized_gemv_kn(const TileGemm& gemm, KernelWorkspace& workspace) {
  QuantizedGemvKn(gemm, workspace).run();
}

constexpr KernelEntry make_quantized_gemv_kn_entry(const char* name) {
  KernelEntry entry{};
  entry.name = name;
  entry.block_sizes = {kRowsPerPass, kQuantizedKnNr, 1, kQuantizedGemvMc};
  entry.workspace_bytes = sizeof(KernelWorkspace);
  entry.can_implement = [](const GemmProblem& problem) {
    return !problem.b.k_major && can_implement_quantized_gemv(problem);
  };
  entry.is_preferred = [](const GemmProblem& problem, const SubproblemShape& shape, SelectionPolicy) {
    // A K tile ends with its quantisation block, and a short one does not amortise its pass over the accumulators.
    constexpr int kMinKTileSize = 8;
    return shape.m <= kQuantizedGemvMc && min(problem.b.quantization.block_rows, shape.k) >= kMinKTileSize;
  };
  entry.run_tile = run_with_range_check<run_quantized_gemv_kn>;
  return entry;
}

}  // namespace jaxgemm::cpu::JAXGEMM_ISA
