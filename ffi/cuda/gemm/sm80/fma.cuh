// Register-tiled FMA arithmetic for f64, true f32, and types that the GPU's tensor cores do not support.
#pragma once

#include "cuda/gemm/sm80/panel.cuh"
#include "cuda/scheduler/work_tile.cuh"

namespace jaxgemm::cuda::sm80 {

// In each pass a lane has 4 rows by 8 columns. The mapping depends on the operand's layout, so that a lane always reads
// full vectors and adjacent lanes read different banks.
template <class Element, int kRows>
struct Fma {
  using T = Element;
  using Real = Accumulator<T>;
  static constexpr Arithmetic kArithmetic = Arithmetic::fma;
  static constexpr int kPassCount = kRows / kPassRows;
  static constexpr int kSplitCost = 1;
  static constexpr TileShape kTile = {kRows, kColumns, Panel<T, kRows>::kBlockK, 1, kSplitCost};

  static constexpr int kLaneRows = 4;
  static constexpr int kLaneColumns = 8;
  static_assert(kRows % kPassRows == 0 && kLaneRows * kLaneColumns == kPassAccumulators);

  Real accumulators[kPassCount * kPassAccumulators] = {};

  // A K tile's compute time far exceeds the latency of its first operand loads, so nothing is prefetched across the
  // barrier, and end_k_tile does all the work.
  struct Operands {};
  template <bool kAKMajor, bool kBKMajor>
  __device__ void begin_k_tile(Panel<T, kRows>&, Panel<T, kColumns>&, Operands&) {}
  __device__ void end_reduction(Operands&) {}

  template <bool kAKMajor, bool kBKMajor>
  __device__ __forceinline__ void end_k_tile(Panel<T, kRows>& a, Panel<T, kColumns>& b, Operands&) {
#pragma unroll 2
    for (int k = 0; k < kTile.block_k; k += kReadLength) {
      Real rows[kPassCount * kLaneRows][kReadLength];
      Real columns[kLaneColumns][kReadLength];
      load_values<kAKMajor>(a, k, get_lane_rows(kAKMajor), rows);
      load_values<kBKMajor>(b, k, get_lane_columns(kBKMajor), columns);
#pragma unroll
      for (int j = 0; j < kReadLength; ++j) {
#pragma unroll
        for (int i = 0; i < kPassCount * kPassAccumulators; ++i) {
          accumulators[i] += rows[i / kLaneColumns][j] * columns[i % kLaneColumns][j];
        }
      }
    }
  }

  // Returns the tile coordinates of accumulators[i].
  __device__ static TileCoord get_coord(const GemmProblem& problem, int i) {
    const MnIndices rows = get_lane_rows(problem.a.k_major);
    const MnIndices columns = get_lane_columns(problem.b.k_major);
    const int row = rows.first_index + rows.get_offset(i / kLaneColumns);
    const int column = columns.first_index + columns.get_offset(i % kLaneColumns);
    return {row, column};
  }

  __device__ __forceinline__ void write_staging(const GemmProblem& problem, int pass, Staging<T>& staging) const {
#pragma unroll
    for (int i = 0; i < kPassAccumulators; ++i) {
      const TileCoord coord = get_coord(problem, i);
      staging[coord.row][coord.column] = accumulators[pass * kPassAccumulators + i];
    }
  }

 private:
  // The number of adjacent elements that a lane reads with one instruction.
  static constexpr int kReadLength = kChunkLength<Real>;
  static_assert(kLaneRows % kReadLength == 0 && kLaneColumns % kReadLength == 0);
  struct alignas(kReadLength * sizeof(T)) ReadVector {
    T values[kReadLength];
  };

  // A lane's rows of A, or columns of B. They are interleaved over `lane_count` lanes: one at a time for a K-major
  // operand, and otherwise kReadLength at a time.
  struct MnIndices {
    bool k_major;
    unsigned first_index;
    unsigned lane_count;
    unsigned indices_per_pass;

    __device__ MnIndices(bool k_major, unsigned warp_start, unsigned lane, unsigned lane_count,
                         unsigned indices_per_pass)
        : k_major(k_major),
          first_index(warp_start + lane * (k_major ? 1 : kReadLength)),
          lane_count(lane_count),
          indices_per_pass(indices_per_pass) {}

    // Returns the offset of the i-th index from `first_index`. It is the same in every lane.
    __device__ unsigned get_offset(unsigned i) const {
      const unsigned pass_start = i / indices_per_pass * kPassRows;
      const unsigned j = i % indices_per_pass;
      const unsigned offset_in_pass =
          k_major ? j * lane_count : j / kReadLength * lane_count * kReadLength + j % kReadLength;
      return pass_start + offset_in_pass;
    }
  };

  static constexpr int kLanesAlongM = kWarpRows / kLaneRows;
  static constexpr int kLanesAlongN = kWarpColumns / kLaneColumns;
  static_assert(kLanesAlongM * kLanesAlongN == kWarpSize);

  __device__ static MnIndices get_lane_rows(bool k_major) {
    return MnIndices(k_major, get_warp_row(), get_lane_index() / kLanesAlongN, kLanesAlongM, kLaneRows);
  }
  __device__ static MnIndices get_lane_columns(bool k_major) {
    return MnIndices(k_major, get_warp_column(), get_lane_index() % kLanesAlongN, kLanesAlongN, kLaneColumns);
  }

  // Sets values[i][j] to element k + j at the lane's i-th M or N index.
  template <bool kKMajor, int kWidth, int kCount>
  __device__ __forceinline__ static void load_values(Panel<T, kWidth>& panel, unsigned k, MnIndices indices,
                                                     Real (&values)[kCount][kReadLength]) {
    auto read_vector = [&](unsigned mn, unsigned read_k) -> ReadVector {
      return panel.template get_element<kKMajor, ReadVector>({indices.first_index, 0},
                                                             {indices.get_offset(mn), read_k});
    };
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if constexpr (kKMajor) {
        const ReadVector vector = read_vector(i, k);
#pragma unroll
        for (int j = 0; j < kReadLength; ++j) values[i][j] = Real(vector.values[j]);
      } else {
        const unsigned first_mn = i / kReadLength * kReadLength;
        const unsigned j = i % kReadLength;
        const ReadVector vector = read_vector(first_mn, k + j);
#pragma unroll
        for (int mn = 0; mn < kReadLength; ++mn) values[first_mn + mn][j] = Real(vector.values[mn]);
      }
    }
  }
};

}  // namespace jaxgemm::cuda::sm80
