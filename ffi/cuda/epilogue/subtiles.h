// An epilogue subtile is the 64 columns of a tile that the epilogue processes at a time.
#pragma once

#include "problem/gemm_problem.h"

namespace jaxgemm::cuda {

constexpr int kSubtileColumns = 64;

// True if columns [n / 2, n) of B and the bias are in the separate arrays of GemmProblem::up.
inline bool has_up_weights(const GemmProblem& problem) {
  return problem.epilogue.kind == EpilogueKind::gate && problem.epilogue.gate.layout == GateLayout::separate;
}

// A fused gate needs the gate and up value of each result in one tile. If they are in the two halves of a row, or in
// two arrays, the tile's even subtiles are gate columns and its odd subtiles are up columns.
inline bool interleaves_gate_up(const GemmProblem& problem) {
  const GateLayout layout = get_pre_activation_layout(problem.epilogue.gate.layout);
  return problem.epilogue.kind == EpilogueKind::gate && layout == GateLayout::halves;
}

}  // namespace jaxgemm::cuda
