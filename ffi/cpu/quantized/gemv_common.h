// The code that the quantised GEMV kernels share. They defer scaling: each accumulates a block's unscaled products in
// f32, and then multiplies that sum by the block's scale.
#pragma once

#include "cpu/gemm/packed_gemm.h"
#include "cpu/quantized/scales.h"

namespace jaxgemm::cpu::JAXGEMM_ISA {

// The number of rows of a that one pass over the weights multiplies.
constexpr int kRowsPerPass = kRegisterCount > 16 ? 4 : 3;

// The maximum m of a tile. Load balancing never splits such a tile along M, so can_defer_scales sees the same rows for
// any thread count.
constexpr int kQuantizedGemvMc = 24;
static_assert(kQuantizedGemvMc <= kMaxUnsplitRows);

constexpr int kQuantizedGemvMaxKc = 8192;

template <class UnpackedElement, bool kSubtractsZeroPoints>
struct WeightTraits {
  using Element = UnpackedElement;
  static constexpr bool kHasZeroPoints = kSubtractsZeroPoints;
};

// Calls function(WeightTraits<...>{}) for b.
template <class Function>
JAXGEMM_INLINE void dispatch_weight_traits(const QuantizedView& b, Function function) {
  if (b.zero_points.data) return function(WeightTraits<Int8, true>{});
  dispatch_unpacked_element(b.values.dtype, [&](auto element) { function(WeightTraits<decltype(element), false>{}); });
}

inline bool can_implement_quantized_gemv(const GemmProblem& problem) {
  if (!problem.b.is_quantized()) return false;
  const QuantizationParams& quantization = problem.b.quantization;
  const bool has_weight_traits = is_integer_value_dtype(quantization.values) || !quantization.zero_points.data;
  // The summed batch elements of a tile share accumulators, but can_defer_scales could differ between them.
  const bool has_one_reduction = problem.batch.reduction.count == 1 && problem.shape.k > 0;
  return has_weight_traits && has_one_reduction && problem.a.k_major && problem.a.dtype != DType::f64;
}

// Whether value - zero point is an integer of at most 10 bits. zero_points is null if there are none.
inline bool has_small_zero_points(const void* zero_points, DType format) {
  return !zero_points || is_integer_value_dtype(format) || format == DType::uint8;
}

// K blocks have about equal sizes, in whole steps. They are as large as the workspace allows, since short contiguous
// reads of b lose bandwidth.
inline int select_quantized_gemv_kc(const TileGemm& gemm) {
  constexpr int kPackedSteps = sizeof(KernelWorkspace::packed_a) / sizeof(float) / kQuantizedStep;
  const int max_rows = min(gemm.subproblem_m, kQuantizedGemvMc);
  const int k_capacity = (kPackedSteps / max_rows - 1) * kQuantizedStep;  // one step per row is padding
  const int64_t block_count = ceil_div(gemm.k, min(k_capacity, kQuantizedGemvMaxKc));
  return round_up(int(ceil_div<int64_t>(gemm.k, int(block_count))), kQuantizedStep);
}

// A K block of a in f32, multiplied by the weight format's multiplier, and zero-padded to a multiple of kQuantizedStep.
struct PackedRows {
  const float* data;
  int stride, k_count;
};

inline PackedRows pack_gemv_rows(const TileGemm& gemm, int k_begin, int k_count, KernelWorkspace& workspace) {
  float* const packed = reinterpret_cast<float*>(workspace.packed_a);
  const int padded_k_count = round_up(k_count, kQuantizedStep);
  const int stride = get_padded_stride<float>(padded_k_count);
  pack_rows<UpcastMath<float>>(gemm.a, {0, gemm.m, k_begin, k_count}, packed, stride);

  const float multiplier = get_format_entry(gemm.quantized_b->values.dtype).multiplier;
  for (int row = 0; row < gemm.m; ++row) {
    float* const elements = packed + row * stride;
    for (int k_index = k_count; k_index < padded_k_count; ++k_index) elements[k_index] = 0;
    if (multiplier == 1) continue;
    for (int k_index = 0; k_index < k_count; k_index += kLaneCount<float>) {
      store(elements + k_index, multiplier * load<F32Vector>(elements + k_index));
    }
  }
  return {packed, stride, k_count};
}

// Whether each block's sum of unscaled products stays in f32's normal range. The result depends on a alone, so it is
// the same for all tiles of the same rows.
inline bool can_defer_scales(const TileGemm& gemm, KernelWorkspace& workspace) {
  if (gemm.a.dtype == DType::f16) return true;

  // A value minus an int32 zero point is below 2^32, and a K block has at most 2^13 elements. e5m2's smallest value is
  // 2^-16.
  constexpr float kMaxMagnitude = 0x1p64f;
  const float min_magnitude = is_integer_value_dtype(gemm.quantized_b->values.dtype) ? 0 : 0x1p-110f;
  float* const packed = reinterpret_cast<float*>(workspace.packed_a);
  NativeVector<int32_t> is_out_of_range = {};
  for (int row = 0; row < gemm.m; ++row) {
    for (int k_begin = 0; k_begin < gemm.k; k_begin += kQuantizedGemvMaxKc) {
      const int k_count = min(kQuantizedGemvMaxKc, gemm.k - k_begin);
      pack_rows<UpcastMath<float>>(gemm.a, {row, 1, k_begin, k_count}, packed, get_padded_stride<float>(k_count));
      for (int k_index = 0; k_index < k_count; k_index += kLaneCount<float>) {
        const F32Vector magnitudes = F32Vector(load<U32Vector>(packed + k_index) & 0x7fffffff);
        is_out_of_range |= (magnitudes > kMaxMagnitude) | ((magnitudes < min_magnitude) & (magnitudes != 0));
      }
    }
  }
  return !is_any_lane_set(is_out_of_range);
}

// A KernelEntry::run_tile. If deferred scaling would overflow or underflow, it calls the packed GEMM, which scales
// each weight before multiplying it, instead of kRunGemv.
template <void (*kRunGemv)(const TileGemm&, KernelWorkspace&)>
void run_with_range_check(const TileGemm& gemm, void* workspace_memory) {
  KernelWorkspace& workspace = *static_cast<KernelWorkspace*>(workspace_memory);
  if (can_defer_scales(gemm, workspace)) return kRunGemv(gemm, workspace);
  dispatch_math(gemm.a.dtype, gemm.b.dtype, true,
                [&](auto math) { run_packed_gemm<DefaultRegisterTile<decltype(math)>>(gemm, workspace_memory); });
}

// Returns `region` advanced by region.row_count rows. The result may be out of bounds.
JAXGEMM_INLINE Region get_next_rows(const Region& region) {
  return {region.first_row + region.row_count, region.row_count, region.first_column, region.column_count};
}

// Prefetches `region`, which may be out of bounds, over batch_count calls of prefetch_batch.
inline Prefetcher make_region_prefetcher(const EncodedMatrix& matrix, const Region& region, int batch_count) {
  const int bits = get_dtype_bits(matrix.dtype);
  const uintptr_t address = get_address(matrix, region.first_row, region.first_column);
  const int step_count = batch_count * Prefetcher::kStepsPerBatch;
  if (region.column_count == matrix.column_count) {
    return Prefetcher(address, 1, ceil_div(region.row_count * region.column_count * bits, 8), 0, step_count);
  }
  return Prefetcher(address, region.row_count, ceil_div(region.column_count * bits, 8), matrix.column_count * bits / 8,
                    step_count);
}

// Prefetches the scales and zero points of a region of values.
class ScalePrefetcher {
 public:
  ScalePrefetcher() = default;

  ScalePrefetcher(const QuantizedView& b, const Region& region, int batch_count) {
    const Region scale_region = get_scale_region(b, region);
    scales_ = make_region_prefetcher(b.scales, scale_region, batch_count);
    if (b.zero_points.data) zero_points_ = make_region_prefetcher(b.zero_points, scale_region, batch_count);
  }

  JAXGEMM_INLINE void prefetch_batch() {
    scales_.prefetch_batch();
    zero_points_.prefetch_batch();
  }

 private:
  Prefetcher scales_, zero_points_;
};

}  // namespace jaxgemm::cpu::JAXGEMM_ISA
