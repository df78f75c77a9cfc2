// Loads the scales and zero points of a region of a quantised matrix, in the accumulator type.
#pragma once

#include "cpu/quantized/formats.h"

namespace jaxgemm::cpu::JAXGEMM_ISA {

// The branch avoids a division, which costs as much as a short row's arithmetic.
JAXGEMM_INLINE int get_block_index(int index, int block_size) { return block_size <= 1 ? index : index / block_size; }

// Calls visit(begin, end, block) for each quantisation block that overlaps [first_index, first_index + count). `begin`
// and `end` are relative to first_index, and `block` is relative to the block that contains first_index.
template <class Visitor>
JAXGEMM_INLINE void for_each_block(int first_index, int count, int block_size, Visitor visit) {
  int length = block_size - first_index % block_size;
  for (int begin = 0, block = 0; begin < count; ++block) {
    const int end = begin + min(length, count - begin);
    visit(begin, end, block);
    begin = end;
    length = block_size;
  }
}

// The maximum number of scales in a region, with each row of them padded to a multiple of kQuantizedStep.
constexpr int kMaxScaleCount = 4096;
static_assert((kMaxScaleCount + kMaxOverread) * sizeof(double) <=
              min(sizeof(KernelWorkspace::scales), sizeof(KernelWorkspace::unpacked)));

template <class Element, bool kHasMultiplier>
JAXGEMM_INLINE void upcast_rows(StridedRows source, int row_count, int column_count, float multiplier,
                                char* destination, int stride) {
  using Accumulator = typename Element::Accumulator;
  for (int row = 0; row < row_count; ++row) {
    for (int column = 0; column < column_count; column += kLaneCount<Accumulator>) {
      const NativeVector<Accumulator> values = load_upcast<Element>(source.get_row(row) + column * Element::kBytes);
      store(destination + row * stride + column * sizeof(Accumulator),
            kHasMultiplier ? values * Accumulator(multiplier) : values);
    }
  }
}

// Returns `region` as rows of Accumulator, in place or at `destination`. A vector load may cross the end of a row.
template <class Accumulator>
__attribute__((noinline)) StridedRows upcast_region(const EncodedMatrix& matrix, const Region& region,
                                                    char* destination, KernelWorkspace& workspace) {
  // Full rows are converted as one contiguous row, which is much faster if they are short.
  const bool is_contiguous = region.column_count == matrix.column_count;
  const int row_count = is_contiguous ? 1 : region.row_count;
  const int column_count = is_contiguous ? region.row_count * region.column_count : region.column_count;
  const int stride =
      (is_contiguous ? region.column_count : round_up(region.column_count, kQuantizedStep)) * sizeof(Accumulator);

  constexpr DType kAccumulatorFormat = std::is_same_v<Accumulator, double> ? DType::f64 : DType::f32;
  if (matrix.dtype == kAccumulatorFormat && is_readable_in_place(matrix, region))
    return get_stored_rows(matrix, region, workspace);

  const FormatEntry& format = get_format_entry(matrix.dtype);
  const StridedRows source =
      unpack_region(matrix, {region.first_row, row_count, region.first_column, column_count}, workspace);
  const auto convert_vectors = [&](auto element) {
    // Even a multiplication by 1 would flush e8m0's smallest value to zero.
    constexpr bool kHasMultiplier = !std::is_same_v<decltype(element), E8m0>;
    upcast_rows<UpcastTo<Accumulator, decltype(element)>, kHasMultiplier>(source, row_count, column_count,
                                                                          format.multiplier, destination, stride);
  };
  const auto convert_scalars = [&](auto scalar) {
    for (int row = 0; row < row_count; ++row) {
      for (int column = 0; column < column_count; ++column) {
        scalar = load<decltype(scalar)>(source.get_row(row) + column * sizeof(scalar));
        store(destination + row * stride + column * sizeof(Accumulator), Accumulator(scalar));
      }
    }
  };
  switch (format.unpacked_type) {
    case UnpackedType::int8: convert_vectors(Int8{}); break;
    case UnpackedType::uint8: convert_vectors(Uint8{}); break;
    case UnpackedType::int32: convert_scalars(int32_t{}); break;
    case UnpackedType::e8m0: convert_vectors(E8m0{}); break;
    case UnpackedType::f16: convert_vectors(F16{}); break;
    case UnpackedType::bf16: convert_vectors(Bf16{}); break;
    case UnpackedType::f32: convert_vectors(NativeFloat<float>{}); break;
    case UnpackedType::f64: convert_scalars(double{}); break;
  }
  return {destination, stride};
}

// The region of b.scales that covers a region of b.values.
JAXGEMM_INLINE Region get_scale_region(const QuantizedView& b, const Region& region) {
  const int first_row = get_block_index(region.first_row, b.block_rows);
  const int last_row = get_block_index(region.first_row + region.row_count - 1, b.block_rows);
  const int first_column = get_block_index(region.first_column, b.block_columns);
  const int last_column = get_block_index(region.first_column + region.column_count - 1, b.block_columns);
  return {first_row, last_row - first_row + 1, first_column, last_column - first_column + 1};
}

// The scales and zero points of one row of values, starting at the region's first block.
template <class Accumulator>
struct RowScales {
  const Accumulator* scales;
  const Accumulator* zero_points;  // null for none
};

// The constructor overwrites KernelWorkspace::unpacked, so unpack the values after it.
template <class Accumulator>
class RegionScales {
 public:
  RegionScales() = default;

  // Converted scales and zero points are stored at byte_offset in workspace.scales and workspace.zero_points.
  RegionScales(const QuantizedView& b, const Region& region, KernelWorkspace& workspace, int byte_offset = 0)
      : block_rows_(b.block_rows), scale_region_(get_scale_region(b, region)) {
    scales_ = upcast_region<Accumulator>(b.scales, scale_region_, workspace.scales + byte_offset, workspace);
    if (b.zero_points.data) {
      zero_points_ =
          upcast_region<Accumulator>(b.zero_points, scale_region_, workspace.zero_points + byte_offset, workspace);
    }
  }

  // `row` indexes the whole matrix of values.
  JAXGEMM_INLINE RowScales<Accumulator> get_row(int row) const {
    const int index = get_block_index(row, block_rows_) - scale_region_.first_row;
    return {reinterpret_cast<const Accumulator*>(scales_.get_row(index)),
            reinterpret_cast<const Accumulator*>(zero_points_.get_row(index))};
  }

 private:
  int block_rows_;
  Region scale_region_;
  StridedRows scales_;
  StridedRows zero_points_{nullptr, 0};
};

}  // namespace jaxgemm::cpu::JAXGEMM_ISA
