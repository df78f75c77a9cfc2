// MoE routing: sorting assignments into rows, and combining rows into tokens.
//
// Assignment token * top_k + i sends a token to its i-th expert. Rows are the assignments, stably sorted by expert. An
// assignment whose expert is not local is invalid, and its row is a padding row, which comes after all valid rows.
#pragma once

#include "problem/dtype.h"

namespace jaxgemm {

struct RoutingProblem {
  int assignment_count, top_k, expert_count;
  const int* expert_of_assignment;  // [assignment_count]: invalid unless in [0, expert_count)
  int* sizes;                       // [expert_count]
  int* assignment_of_row;           // [assignment_count]
  int* token_of_row;                // [assignment_count]
  int* row_of_assignment;           // [assignment_count]: -1 if invalid
  int partition_count;              // the number of assignment ranges that are counted in parallel: at least 1
  int* histograms;                  // [partition_count + 1, expert_count + 1]: workspace
};

// result[token] = the sum of weights[i] * rows[row_of_assignment[i]] over the token's valid assignments i, in order.
// With top_k = 1 this is a row gather, which dispatches tokens.
struct CombineProblem {
  DType dtype;
  int token_count, top_k, width;
  int source_row_count;
  const void* rows;              // [source_row_count, width]
  const int* row_of_assignment;  // [token_count, top_k]: invalid unless in [0, source_row_count)
  const void* weights;           // [token_count, top_k], in the accumulator dtype; null means all ones
  void* result;                  // [token_count, width]
};

// rows[row] = row_factors[row] * tokens[token], for the row of each valid assignment. Padding rows are not written.
struct RowScatter {
  DType dtype;
  int token_count, top_k, width;
  const void* tokens;            // [token_count, width]
  const int* row_of_assignment;  // [token_count, top_k]: invalid unless in [0, token_count * top_k)
  const void* row_factors;       // [token_count * top_k], in the accumulator dtype; null means all ones
  void* rows;                    // [token_count * top_k, width]
};

}  // namespace jaxgemm
