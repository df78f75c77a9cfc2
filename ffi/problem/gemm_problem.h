// GemmProblem: one shard's GEMM, as every backend receives it.
#pragma once

#include "problem/batch.h"
#include "problem/dtype.h"
#include "problem/gate.h"
#include "problem/quantization.h"

namespace jaxgemm {

// The extents of [m, k] x [k, n]. The extent of the grouped axis is the total over all groups.
struct GemmShape {
  int m, n, k;
};

// A or B: a contiguous array of row-major matrices, which may be quantized.
struct Operand {
  const void* data;
  DType dtype;                      // a compute dtype; for a quantized operand, the dtype after dequantization
  int matrix_count, rows, columns;  // the stored shape
  bool k_major;                     // K is the contiguous axis
  const int* gather;                // if not null, logical row r is stored at row gather[r]
  QuantizationParams quantization;  // kernels implement this only for b of an M-grouped GEMM

  JAXGEMM_HOST_DEVICE bool is_quantized() const { return quantization.scales.data != nullptr; }
};

// A contiguous array of vectors of length n.
struct Bias {
  const void* data;  // null if absent
  DType dtype;
};

// With GateLayout::separate, the weights and bias of columns [n / 2, n). They differ from GemmProblem's b and bias,
// which then have n / 2 columns, only in their addresses.
struct UpProjection {
  Operand b;
  Bias bias;
};

// b and bias may hold `count` layers, each with one matrix or vector for every group. The GEMM reads layer *index.
struct Layers {
  const int* index;  // a traced value, clamped to [0, count); null if there is no layer axis
  int count;         // the number of layers, at least 1

  // The index of the layer's first matrix in b, and of its first vector in bias.
  JAXGEMM_HOST_DEVICE int get_matrix_offset(int group_count) const {
    const int layer = index ? *index : 0;
    return (layer < 0 ? 0 : layer < count ? layer : count - 1) * group_count;
  }
};

// a @ b + bias: a contiguous array of [m, n] matrices.
struct GemmResult {
  void* data;   // null unless the epilogue is EpilogueKind::store
  DType dtype;  // the accumulators are rounded to this before any activation
  int matrix_count;
  bool zero_fills_padding_rows;  // rows outside every group are set to zero, in `data` or the saved pre-activation
};

// The axis that the group sizes partition. In an M-grouped GEMM, b and bias have one matrix or vector for each group.
// In a K-grouped GEMM (wgrad), the result has one matrix for each group.
enum class GroupedAxis { m, k };

// `sizes` and `origin` are traced values that the host cannot validate, so every kernel clamps them.
struct Groups {
  GroupedAxis axis;
  bool is_dense;      // `sizes` is null, and one group contains every row
  int count;          // the number of local groups
  int size_count;     // the length of one vector of `sizes`
  const int* sizes;   // the row counts of all groups, local or not
  const int* origin;  // the global indices of the first local group and the first local row; null means {0, 0}
};

enum class EpilogueKind { store, gate, gate_backward };

// The GEMM computes the pre-activation. F is n / 2, or n with GateLayout::none. Both arrays have the result's dtype.
struct GateForward {
  void* activation;      // [m, F]; padding rows are not written
  void* pre_activation;  // [assignments, n], in get_pre_activation_layout(layout); null if it is not saved
};

// The GEMM computes the activation's gradient, not yet scaled by the routing weight. F is n. `weights` and
// `weight_gradient` have the accumulator dtype, and the other arrays the result's.
struct GateBackward {
  const void* pre_activation;     // GateForward::pre_activation
  const void* weights;            // [assignments]: the routing weights
  void* pre_activation_gradient;  // [m, get_input_width(layout, F)]; with GateLayout::separate, the gate values' only
  void* up_gradient;              // [m, F] with GateLayout::separate, else null
  void* scaled_activation;        // [m, F]: the activation times the routing weight
  void* weight_gradient;          // [assignments, subtile_count]: partial sums, which the caller reduces
  int subtile_count;              // ceil(F / Backend::kSubtileColumns)
};

// The operation applied to the accumulators. The gate epilogues need an M-grouped GEMM with no batch axes, whose rows
// are the MoE layer's assignments sorted by expert (routing.h).
struct Epilogue {
  EpilogueKind kind;
  Gate gate;  // has GateLayout::none for EpilogueKind::store
  const int* assignment_of_row;
  GateForward forward;
  GateBackward backward;
};

// The number of columns of WgradEpilogue::row_weights: 16 bytes of 16-bit elements.
constexpr int kRowWeightColumns = 8;

// Optional fused operations of a K-grouped GEMM (wgrad) with 16-bit operands and no batch axes.
struct WgradEpilogue {
  const float* group_scales;  // [groups]: multiplies each group's accumulators; null if absent
  // The bias gradient is the same GEMM with `row_weights` in place of the operand that is not the cotangent. Both
  // pointers are null if it is not needed.
  const void* row_weights;  // [k, kRowWeightColumns], in the compute dtype
  float* bias_gradient;     // [groups, kRowWeightColumns, n], or [groups, m, kRowWeightColumns] if is_cotangent_a
  bool is_cotangent_a;
};

// Uninitialized memory from XLA, of the size that Backend::get_workspace_bytes returned.
struct WorkspaceBuffer {
  void* data;
  size_t bytes;
};

// a @ b + bias for each group and each element of batch.parallel, summed over batch.reduction.
struct GemmProblem {
  GemmShape shape;
  Operand a, b;
  bool true_f32;  // f32 operands must not be rounded to TF32
  // The summation order must depend only on the dtypes, k and n, and not on m, the groups or the batch.
  bool batch_invariant;
  Bias bias;
  UpProjection up;
  Layers layers;
  GemmResult result;
  Groups groups;
  Batch batch;
  Epilogue epilogue;
  WgradEpilogue wgrad;
  WorkspaceBuffer workspace;

  // The dtype in which the operands are multiplied. A narrower operand is upcast as it is loaded.
  JAXGEMM_HOST_DEVICE DType get_compute_dtype() const { return promote_dtypes(a.dtype, b.dtype); }
  JAXGEMM_HOST_DEVICE DType get_accumulator_dtype() const { return select_accumulator_dtype(get_compute_dtype()); }
  JAXGEMM_HOST_DEVICE bool is_m_grouped() const { return groups.axis == GroupedAxis::m; }
  JAXGEMM_HOST_DEVICE int get_grouped_extent() const { return is_m_grouped() ? shape.m : shape.k; }
  JAXGEMM_HOST_DEVICE bool has_gather() const { return a.gather || b.gather; }
  bool is_empty() const { return result.matrix_count == 0 || shape.m == 0 || shape.n == 0; }

  // Both estimates assume equal group sizes, since the host knows only static shapes.
  int get_mean_group_size() const {
    return groups.size_count > 1 ? ceil_div(get_grouped_extent(), groups.size_count) : get_grouped_extent();
  }
  int estimate_group_m() const { return is_m_grouped() ? get_mean_group_size() : shape.m; }
};

// Folds the only batch axis of a dense GEMM into M, if b is broadcast along it, or into K, if it is a reduction axis.
// Small matrices then fill whole tiles. Returns any other problem unchanged.
GemmProblem fold_batch_axes(GemmProblem problem);

// Returns the GEMM whose result is `problem.wgrad.bias_gradient`.
GemmProblem make_bias_gradient_gemm(const GemmProblem& problem);

// The arguments of Backend::get_workspace_bytes, which Python calls at trace time.
struct WorkspaceQuery {
  int64_t matrix_count;  // batch.parallel.count
  int64_t m, n;
  int64_t k;            // shape.k * batch.reduction.count
  int64_t group_count;  // the number of matrices of b per batch element: 1 if is_k_grouped
  bool is_k_grouped;
  int accumulator_bytes;
};

}  // namespace jaxgemm
