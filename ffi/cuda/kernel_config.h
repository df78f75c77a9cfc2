// The tile shape and schedule of one GEMM kernel instance.
#pragma once

#include <ostream>

namespace jaxgemm::cuda {

enum class Arithmetic { fma, mma, wgmma };

// How operands are copied to shared memory.
enum class LoadMethod {
  registers,  // supports any alignment
  cp_async,
  tma,
  mixed,  // cp.async for each aligned chunk, and registers for the others
};

// The block counts of a cluster along M and N. Two blocks compute adjacent tiles, and share one operand by TMA
// multicast.
enum class ClusterShape { m1n1, m2n1, m1n2 };

struct KernelConfig {
  Arithmetic arithmetic;
  LoadMethod load_method;
  int tile_rows = 0;  // 0 if the kernel has no fixed tile
  int tile_columns = 0;
  bool ping_pong = false;  // two consumer warpgroups alternate on the tensor cores, each with its own tile
  ClusterShape cluster_shape = ClusterShape::m1n1;
  int split_k = 0;  // the number of warps along K, if the kernel splits K within a block
  int stage_count = 0;
  bool has_tma_gate = false;  // the gate's backward epilogue stores by TMA
};

bool operator==(const KernelConfig& x, const KernelConfig& y);

// Prints the config's name without its kernel's prefix, such as wgmma-tma-128x128-ping_pong-paired_rows. Tuning files
// store these names.
std::ostream& operator<<(std::ostream& stream, const KernelConfig& config);

}  // namespace jaxgemm::cuda
