// Packs quantised weights of any format and block shape for the packed GEMM: it dequantises a chunk, then packs that.
#pragma once

#include <numeric>

#include "cpu/gemm/pack.h"
#include "cpu/quantized/scales.h"

namespace jaxgemm::cpu::JAXGEMM_ISA {

// The maximum stored shape of a chunk, which fits L1.
constexpr int kDequantizeRows = 16;
constexpr int kDequantizeColumns = 256;
static_assert(kDequantizeRows * kDequantizeColumns <= kMaxScaleCount);

// A block's last step may write past the block's end, into the next block, which is written later, or into the
// row padding that kDequantizedStride includes.
template <class Weight>
constexpr int kDequantizedStride = (kDequantizeColumns + kQuantizedStep) * Weight::kBytes + kCacheLineBytes;
static_assert(kDequantizeRows * kDequantizedStride<NativeFloat<double>> <= sizeof(KernelWorkspace::dequantized));

template <class Element, class Weight>
void dequantize_rows(const QuantizedView& b, const Region region, KernelWorkspace& workspace) {
  using Accumulator = typename Weight::Accumulator;
  using ValueVector = NativeVector<Accumulator>;
  const RegionScales<Accumulator> region_scales(b, region, workspace);
  const StridedRows unpacked = unpack_region(b.values, region, workspace);
  const Accumulator multiplier = get_format_entry(b.values.dtype).multiplier;
  const int block_columns = b.block_columns;

  for (int row = 0; row < region.row_count; ++row) {
    const RowScales<Accumulator> row_scales = region_scales.get_row(region.first_row + row);
    const char* const source = unpacked.get_row(row);
    char* const destination = workspace.dequantized + row * kDequantizedStride<Weight>;
    auto dequantize_vector = [&](int64_t column, ValueVector zero_points,
                                 ValueVector scales) __attribute__((always_inline)) {
      const ValueVector values = load_upcast<Element>(source + column * Element::kBytes);
      store_downcast<Weight>(destination + column * Weight::kBytes, (values * multiplier - zero_points) * scales);
    };
    if (block_columns == 1) {
      for (int column = 0; column < region.column_count; column += kLaneCount<Accumulator>) {
        const ValueVector zero_points =
            row_scales.zero_points ? load<ValueVector>(row_scales.zero_points + column) : ValueVector{};
        dequantize_vector(column, zero_points, load<ValueVector>(row_scales.scales + column));
      }
      continue;
    }
    for_each_block(region.first_column, region.column_count, block_columns, [&](int begin, int end, int block) {
      const ValueVector zero_points = splat<Accumulator>(row_scales.zero_points ? row_scales.zero_points[block] : 0);
      const ValueVector scales = splat(row_scales.scales[block]);
      for (int64_t column = begin; column < end; column += kQuantizedStep) {
        JAXGEMM_UNROLL
        for (int lane = 0; lane < kQuantizedStep; lane += kLaneCount<Accumulator>) {
          if (lane == kMinBlockSize && block_columns <= kMinBlockSize) break;
          dequantize_vector(column + lane, zero_points, scales);
        }
      }
    });
  }
}

// Dequantises a chunk to workspace.dequantized, as Math::Weight elements, which Math loads without further rounding.
template <class Math>
MatrixView dequantize_chunk(const QuantizedView& b, const Region& chunk, bool k_major, KernelWorkspace& workspace) {
  using Weight = typename Math::Weight;
  dispatch_unpacked_element(b.values.dtype, [&](auto element) {
    dequantize_rows<UpcastTo<typename Math::Accumulator, decltype(element)>, Weight>(b, chunk, workspace);
  });
  const char* buffer_end = workspace.dequantized + sizeof(workspace.dequantized);
  return {workspace.dequantized, Math::kWeightType, kDequantizedStride<Weight>, nullptr, k_major, buffer_end};
}

// The region of the stored matrix that holds `block`.
JAXGEMM_INLINE Region get_stored_region(const QuantizedView& b, bool k_major, const OperandBlock& block) {
  if (k_major) return {b.first_row + block.mn_begin, block.mn_count, b.first_column + block.k_begin, block.k_count};
  return {b.first_row + block.k_begin, block.k_count, b.first_column + block.mn_begin, block.mn_count};
}

// The output has the layout of pack_panels_transposed if k_major is set, and of pack_panels otherwise.
template <class Math, int kWidth>
void pack_quantized(const QuantizedView& b, bool k_major, const OperandBlock& block, typename Math::Accumulator* panels,
                    int panel_stride, KernelWorkspace& workspace) {
  // Along N, a chunk is either whole panels or lies within one panel.
  constexpr int kKMajorRows = kDequantizeRows % kWidth == 0 ? kDequantizeRows : std::gcd(kDequantizeRows, kWidth);
  const int chunk_rows = k_major ? kKMajorRows : kDequantizeRows;
  const int chunk_columns = k_major ? kDequantizeColumns : kDequantizeColumns / kWidth * kWidth;
  const Region region = get_stored_region(b, k_major, block);
  for (int row = 0; row < region.row_count; row += chunk_rows) {
    for (int column = 0; column < region.column_count; column += chunk_columns) {
      const int row_count = min(chunk_rows, region.row_count - row);
      const int column_count = min(chunk_columns, region.column_count - column);
      const Region chunk{region.first_row + row, row_count, region.first_column + column, column_count};
      const MatrixView weights = dequantize_chunk<Math>(b, chunk, k_major, workspace);

      const int n_index = k_major ? row : column;
      const int k_step = (k_major ? column : row) / Math::kElementsPerWord;
      auto* const destination = panels + n_index / kWidth * panel_stride + k_step * kWidth + n_index % kWidth;
      if (k_major)
        pack_panels_transposed<Math, kWidth>(weights, {0, row_count, 0, column_count}, destination, panel_stride);
      else pack_panels<Math, kWidth>(weights, {0, column_count, 0, row_count}, destination, panel_stride);
    }
  }
}

}  // namespace jaxgemm::cpu::JAXGEMM_ISA
