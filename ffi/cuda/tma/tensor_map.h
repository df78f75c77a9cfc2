// One static tensor map that clips every copy at the end of a group that is known only on the device.
//
// The row axis has an extent of 2^30, and a copy's row coordinate is 2^30 - (rows to the group's end). So loads
// zero-fill past the group's end, and stores stop there. Two more axes cancel that offset. One adds the group's end
// row. The other, whose coordinate is always 2^30, subtracts 2^30 rows through a stride that wraps modulo 2^64.
#pragma once

#include <cuda.h>

#include "cuda/tma/box.h"
#include "problem/dtype.h"

namespace jaxgemm::cuda::tma {

// The extent of the map's row axis, and so the maximum row count of a matrix.
constexpr int kMaxRows = 1 << 30;

// The map's axes, innermost first.
struct Coordinates {
  int column, row, matrix, end, wrap;

  // Returns the coordinates of a box that starts at (row, column), and is clipped at `end_row`.
  JAXGEMM_HOST_DEVICE static Coordinates make(int matrix, int row, int end_row, int column) {
    const int remaining_rows = end_row - row;
    return {column, kMaxRows - remaining_rows, matrix, end_row, kMaxRows};
  }
};

// The map's element type. Packed quantised values are copied as 16-bit words.
enum class Element {
  word16,  // copied unchanged
  tf32,    // f32 in global memory, which a load rounds to the nearest TF32
};

struct BoxShape {
  int rows;
  int row_bytes = kRowBytes;  // 32, 64 or 128, which is also the span of the swizzle
  Element element = Element::word16;
};

// Encodes the map of a batch of row-major matrices with 16-byte aligned rows. `map` is an output parameter because the
// driver requires its alignment, which GCC does not always give to a returned value.
void encode_map(CUtensorMap& map, const void* data, int matrix_count, int rows, int64_t row_bytes, BoxShape box_shape);

}  // namespace jaxgemm::cuda::tma
