// Enumerates a GEMM's subproblems. A subproblem is one group of one batch element: a range of result rows if the GEMM
// is M-grouped, and a whole result matrix if it is K-grouped.
#pragma once

#include "cpu/scheduler/groups.h"

namespace jaxgemm::cpu {

struct Subproblem {
  BatchOffsets offsets;  // the offsets of its matrices in the first summed batch element
  Range rows;            // the row range of the result
  Range k_range;         // the K range in each summed batch element
  bool is_valid;         // false for padding rows, which belong to no group
  int64_t total_k;       // k_range.size() times the number of summed batch elements
};

template <class Visitor>
void for_each_m_grouped_subproblem(const GemmProblem& problem, const BatchOffsets& offsets, Visitor visit) {
  auto visit_padding = [&](Range rows) {
    if (problem.result.zero_fills_padding_rows && rows.size() > 0) visit(Subproblem{offsets, rows, {0, 0}, false, 0});
  };
  GroupCursor cursor(problem, offsets);
  visit_padding({0, cursor.get_rows().begin});

  const int k = problem.shape.k;
  Subproblem subproblem{offsets, {}, {0, k}, true, int64_t{k} * problem.batch.reduction.count};
  const int layer_offset = problem.layers.get_matrix_offset(problem.groups.count);
  subproblem.offsets.b += layer_offset;
  subproblem.offsets.bias += layer_offset;
  for (int group = 0; group < problem.groups.count; ++group) {
    cursor.advance();
    subproblem.rows = cursor.get_rows();
    if (subproblem.rows.size() > 0) visit(subproblem);
    ++subproblem.offsets.b;
    ++subproblem.offsets.bias;
  }
  visit_padding({cursor.get_rows().end, problem.shape.m});
}

template <class Visitor>
void for_each_k_grouped_subproblem(const GemmProblem& problem, const BatchOffsets& offsets, Visitor visit) {
  Subproblem subproblem{offsets, {0, problem.shape.m}, {0, 0}, true, 0};
  GroupCursor cursor(problem, offsets);
  for (int group = 0; group < problem.groups.count; ++group) {
    cursor.advance();
    subproblem.k_range = cursor.get_rows();
    subproblem.total_k = int64_t{subproblem.k_range.size()} * problem.batch.reduction.count;
    visit(subproblem);
    ++subproblem.offsets.result;
  }
}

// Visits the subproblems of one result batch element, in the memory order of the result.
template <class Visitor>
void for_each_subproblem(const GemmProblem& problem, int batch_index, Visitor visit) {
  const BatchOffsets offsets = advance_offsets({}, problem.batch.parallel, batch_index);
  if (problem.is_m_grouped()) for_each_m_grouped_subproblem(problem, offsets, visit);
  else for_each_k_grouped_subproblem(problem, offsets, visit);
}

}  // namespace jaxgemm::cpu
