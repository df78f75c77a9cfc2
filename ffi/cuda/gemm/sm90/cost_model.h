// Estimates the time of a GEMM on each config of the Hopper kernel, from static shapes alone.
#pragma once

#include "cuda/kernel_config.h"
#include "cuda/scheduler/plan.h"
#include "problem/gemm_problem.h"

namespace jaxgemm::cuda::sm90 {

// scripts/fit_cost_model.py fits these constants to timings on an H100. Times are in microseconds, and per-SM times are
// for a 128 x 256 tile.
struct CostConstants {
  double mma_time = 0.66;             // one K tile on the tensor cores
  double ping_pong_mma_time = 0.086;  // added in ping-pong, where one warpgroup underutilises the tensor cores
  double load_time = 0.57;            // loading one K tile's 48 KiB from L2
  double l2_miss_cost = 0.451;        // the relative extra cost of a byte that misses L2
  double store_time = 1.057;          // the plain store epilogue
  double dram_terabytes_per_second = 2.92;
  // Fractions of the weights' DRAM time that are not overlapped:
  double schedule_stall_fraction = 0.34;
  double cluster_stall_fraction = 0.169;
};

double estimate_time(const GemmProblem& problem, const KernelConfig& config, TileShape tile, int sm_count,
                     const CostConstants& constants = {});

// Returns the time of a kernel that only transfers `bytes` to or from DRAM.
double estimate_memory_pass_time(double bytes);

}  // namespace jaxgemm::cuda::sm90
