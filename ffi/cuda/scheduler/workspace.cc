#include "cuda/scheduler/workspace.h"

#include <algorithm>

#include "cuda/scheduler/plan.h"

namespace jaxgemm::cuda {

int64_t get_split_k_workspace_bytes(const WorkspaceQuery& query) {
  // This many tiles balance the largest GPU without split-K. K-grouped tiles differ in length, so they need more.
  const int balanced_tile_count = query.is_k_grouped ? 2048 : 256;
  constexpr int kMinKPerSplit = 64;

  // The counts are doubles, since multiplying them may exceed 2^63. They are exact below get_max_workspace_bytes.
  const double row_tile_count = ceil_div(query.m, kMaxTileRows);
  const double tiles_in_row = double(query.matrix_count) * ceil_div(query.n, kMaxTileColumns);
  const double split_count = query.k / kMinKPerSplit;
  if (split_count < 2 || row_tile_count * tiles_in_row >= balanced_tile_count) return 0;

  // Each group of an M-grouped GEMM can add a row of tiles.
  const double added_row_tile_count = query.is_k_grouped ? 0 : std::min(query.group_count, query.m);
  const double tile_count = (row_tile_count + added_row_tile_count) * tiles_in_row;
  const double tile_bytes = kMaxTileRows * kMaxTileColumns * query.accumulator_bytes;
  return int64_t(std::min<double>(tile_count * split_count * tile_bytes, get_max_workspace_bytes(query.is_k_grouped)));
}

}  // namespace jaxgemm::cuda
