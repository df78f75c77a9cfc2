// Alignment predicates. Kernels access memory in 16-byte vectors (chunks), which must be 16-byte aligned.
#pragma once

#include "cuda/epilogue/subtiles.h"
#include "problem/gemm_problem.h"

namespace jaxgemm::cuda {

constexpr int kChunkBytes = 16;

constexpr int get_chunk_length(DType dtype) { return kChunkBytes / get_dtype_bytes(dtype); }

JAXGEMM_HOST_DEVICE inline bool is_aligned(const void* address) {
  return reinterpret_cast<uintptr_t>(address) % kChunkBytes == 0;
}

inline bool has_aligned_rows(const Operand& operand) {
  return is_aligned(operand.data) && operand.columns % get_chunk_length(operand.dtype) == 0;
}

// True if the up half of B starts at column n / 2 of each stored row, so that this offset must be aligned too.
inline bool reads_up_half_at_row_offset(const GemmProblem& problem) {
  return interleaves_gate_up(problem) && !has_up_weights(problem) && !problem.b.k_major;
}

// True if every row range that a tile reads from A or B begins and ends at a multiple of kChunkBytes.
inline bool has_aligned_operands(const GemmProblem& problem) {
  if (!has_aligned_rows(problem.a) || !has_aligned_rows(problem.b) || !is_aligned(problem.up.b.data)) return false;
  return !reads_up_half_at_row_offset(problem) ||
         get_result_width(GateLayout::halves, problem.shape.n) % get_chunk_length(problem.b.dtype) == 0;
}

}  // namespace jaxgemm::cuda
