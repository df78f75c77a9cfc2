// The interface between the scheduler and the kernels. kernel_table.cc lists the entries.
#pragma once

#include "cpu/kernel_arguments.h"

namespace jaxgemm::cpu {

// How kernels are selected when none is forced. Tuning files store these names.
enum class SelectionPolicy {
  by_shape,  // GEMV kernels for a small m, and the packed GEMM otherwise
  in_place,  // as by_shape, with about twice the limits on m
  panels,    // batch-invariant kernels only
};

// The shape of one group of one batch element, or of one split-K range of that group.
struct SubproblemShape {
  int m, n, k;
  int k_begin;
};

constexpr int kMaxNr = 64;

struct BlockSizes {
  int mr, nr;  // the register tile. The scheduler aligns tile boundaries to it.
  int kr;      // K is consumed in multiples of kr. Split-K ranges are aligned to kr when the kernel is forced.
  int mc;      // the maximum m of a tile: a multiple of mr
};

struct KernelEntry {
  // The config name that forces the kernel. Entries that implement disjoint operand types may share one.
  const char* name;
  BlockSizes block_sizes;
  int workspace_bytes;      // the workspace size per thread
  bool is_batch_invariant;  // a row's accumulation order is independent of m

  // Whether the kernel computes `problem` correctly, for any group sizes.
  bool (*can_implement)(const GemmProblem& problem);

  // Whether the kernel is preferred to every later entry, given can_implement(problem). Null means always preferred.
  bool (*is_preferred)(const GemmProblem& problem, const SubproblemShape& shape, SelectionPolicy policy);

  // Exactly one of run_tile and run_batch is set. run_batch computes whole batch elements, and bypasses the tiling.
  void (*run_tile)(const TileGemm& gemm, void* workspace);
  void (*run_batch)(const BatchedGemm& batch, void* workspace);
};

constexpr int kMaxKernelCount = 64;

// The kernels of one instruction set.
struct KernelTable {
  const KernelEntry* gemm_kernels;  // in descending priority
  int gemm_kernel_count;

  void (*run_gate)(const GateSpan&, void* result);
  // Returns the dot product of the activation and the unweighted cotangent, or 0 if scaled_activation is null.
  double (*run_gate_backward)(const GateSpan&, const GateGradientSpan&);
  void (*sum_rows)(const WeightedSum&);
};

}  // namespace jaxgemm::cpu
