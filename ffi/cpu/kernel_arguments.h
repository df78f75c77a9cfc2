// The arguments of the kernels that are compiled per instruction set. A kernel runs on one thread, and receives
// matrices with their groups and batch axes already resolved.
#pragma once

#include "problem/gate.h"
#include "problem/gemm_problem.h"

namespace jaxgemm::cpu {

// A submatrix of a row-major matrix. `data` points to its first element.
struct MatrixView {
  const char* data;
  DType dtype;
  int64_t stride;          // the row stride, in bytes
  const int* gather;       // if set, row r is stored at row gather[r]
  bool k_major;            // K is the contiguous axis
  const char* buffer_end;  // a vector load may cross the end of a row, but never this address
};

struct Region {
  int first_row, row_count;
  int first_column, column_count;
};

// One matrix in a stack of quantised values, of scales or of zero points.
struct EncodedMatrix {
  const char* data;      // the start of the stack; null if absent
  int64_t buffer_bytes;  // the size of the whole stack
  DType dtype;
  int64_t first_index;  // the stack index of the matrix's first element, which need not be byte-aligned
  int64_t column_count;
};

// The submatrix of a quantised matrix that starts at (first_row, first_column).
struct QuantizedView {
  EncodedMatrix values, scales, zero_points;
  int block_rows, block_columns;
  int first_row, first_column;
};

// Every tile satisfies m <= kMaxTileRows, and m * (n + kAccumulatorPadding) * accumulator size <= kMaxAccumulatorBytes.
constexpr int kMaxTileRows = 192;
constexpr int kAccumulatorPadding = 96;
constexpr int kMaxAccumulatorBytes = 512 << 10;

// A tile with m <= kMaxUnsplitRows is never split along M to balance the load.
constexpr int kMaxUnsplitRows = 24;

// The size of the per-thread workspace that a kernel receives. It is aligned to a cache line, and uninitialised.
constexpr int kMaxKernelWorkspaceBytes = 1536 << 10;

// The GEMM of one tile and one summed batch element: result = downcast(sum of a @ b over those elements + bias). The
// same kernel runs every element of a tile, and keeps the accumulators in its workspace between the calls.
struct TileGemm {
  int m, n, k;
  MatrixView a, b;
  const QuantizedView* quantized_b;  // if set, it replaces b, of which only `dtype` and `k_major` are valid
  bool is_first, is_last;            // whether this is the tile's first or last summed batch element
  // The extents of the subproblem that contains the tile. The accumulation order may depend on these but not on m or n,
  // so that results are bitwise identical for any tiling, and so for any thread count.
  int subproblem_m, subproblem_n;
  Bias bias;
  char* result;
  DType result_type;
  int64_t result_stride;  // in bytes
};

// batch_size whole GEMMs, whose matrices are consecutive in every array.
struct BatchedGemm {
  TileGemm first_gemm;
  int batch_size;
  bool is_a_broadcast;  // all GEMMs share one matrix a
};

// The inputs of element_count consecutive results of a gate. With the layouts `interleaved` and `none`, all inputs are
// in `gates`.
struct GateSpan {
  DType dtype;  // the dtype of every array
  Gate gate;
  int64_t element_count;
  const void* gates;
  const void* ups;
};

struct GateGradientSpan {
  const void* cotangent;
  double weight;            // multiplies the cotangent
  void *gates, *ups;        // the gradients, in the layout of the inputs
  void* scaled_activation;  // receives activation * weight; null to skip it
};

// result = downcast(the sum, in order of i, of weights[i] * rows[i]).
struct WeightedSum {
  MatrixView rows;
  int source_row_count;  // row i is skipped unless rows.gather[i] is in [0, source_row_count)
  int row_count, width;
  const void* weights;  // in the accumulator type; null for ones
  void* result;
  DType result_type;
};

}  // namespace jaxgemm::cpu
