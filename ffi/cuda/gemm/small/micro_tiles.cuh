// Computes micro-tiles from shared memory, on tensor cores or with FMAs.
//
// A worker iterates over one column of micro-tiles, so that values that depend only on B are computed once. In each
// micro-tile a thread has kRows x kColumns accumulators, whose coordinates get_row and get_column return.
#pragma once

#include <cute/arch/copy_sm75.hpp>

#include "cuda/gemm/mma_sync.cuh"
#include "cuda/gemm/small/loader.cuh"

namespace jaxgemm::cuda::small {

// One batch element's operand. `mn` is a row of A or a column of B.
template <class T, bool kKMajor>
struct Matrix {
  char* start;
  int pitch;
  int mn_extent;

  __device__ int get_mn_stride() const { return kKMajor ? pitch : sizeof(T); }
  __device__ int get_k_stride() const { return kKMajor ? sizeof(T) : pitch; }
  __device__ char* get_address(int mn, int k) const { return start + (mn * get_mn_stride() + k * get_k_stride()); }
};

// A micro-tile's rows and columns are strided, so that adjacent threads read adjacent elements. An out-of-bounds index
// maps to the micro-tile's first index, so a thread recomputes one of its own results and needs no bounds check.
template <class T>
struct FmaMicroTile {
  static constexpr MicroTileShape kShape = kFmaMicroTile;
  static constexpr int kRows = kShape.extent;
  static constexpr int kColumns = kShape.extent;

  // `micro_tile` is the micro-tile's index, along an axis of `mn_extent` elements.
  __device__ static int get_row(int micro_tile, int i, int mn_extent) {
    const int mn = micro_tile + i * int(ceil_div(unsigned(mn_extent), kShape.extent));
    return mn < mn_extent ? mn : micro_tile;
  }
  __device__ static int get_column(int micro_tile, int j, int mn_extent) { return get_row(micro_tile, j, mn_extent); }
  __device__ static bool is_in_bounds(int, int) { return true; }

  template <class A, class B>
  __device__ __forceinline__ static void accumulate(const A& a, const B& b, TileCoord micro_tile, Range k,
                                                    Accumulator<T> (&accumulators)[kRows][kColumns]) {
    char* rows[kRows];
    char* columns[kColumns];
#pragma unroll
    for (int i = 0; i < kShape.extent; ++i) {
      rows[i] = a.get_address(get_row(micro_tile.row, i, a.mn_extent), k.begin);
      columns[i] = b.get_address(get_column(micro_tile.column, i, b.mn_extent), k.begin);
    }

#pragma unroll 1
    for (int remaining_k = k.size(); remaining_k > 0; --remaining_k) {
      Accumulator<T> a_values[kRows];
      Accumulator<T> b_values[kColumns];
#pragma unroll
      for (int i = 0; i < kShape.extent; ++i) {
        a_values[i] = Accumulator<T>(dereference<T>(rows[i]));
        b_values[i] = Accumulator<T>(dereference<T>(columns[i]));
        rows[i] += a.get_k_stride();
        columns[i] += b.get_k_stride();
      }
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
#pragma unroll
        for (int j = 0; j < kColumns; ++j) accumulators[i][j] += a_values[i] * b_values[j];
      }
    }
  }
};

// Reads 16 rows of A or columns of B for mma.sync, over a K range. Out-of-bounds M or N indices may read any data,
// since their results are discarded. Out-of-bounds K indices must read zeros.
template <class T, MmaSide kSide, bool kKMajor>
class MmaReader {
  static constexpr bool kUsesLdmatrix = kKMajor || kIs16Bit<T>;  // ldmatrix transposes only 16-bit elements

 public:
  __device__ MmaReader(const Matrix<T, kKMajor>& matrix, int first_mn, int first_k) : matrix_(matrix) {
    // For ldmatrix, each lane supplies the address of one of the 8 rows of a submatrix.
    const unsigned lane = get_lane_index();
    OperandCoord lane_coord = kUsesLdmatrix ? get_register_coord<T, kSide>(lane / 8) : OperandCoord{lane / 4, lane % 4};
    if constexpr (kKMajor) lane_coord.mn += lane % 8;
    else if constexpr (kUsesLdmatrix) lane_coord.k += lane % 8;

    // For an MN-major operand, an out-of-bounds `mn` reads the following rows, or the guard bytes after the last.
    const int mn = first_mn + lane_coord.mn;
    lane_k_ = lane_coord.k;
    address_ = matrix.get_address(kKMajor ? min(mn, matrix.mn_extent - 1) : mn, first_k + lane_coord.k);
  }

  // Reads the next kMmaShapeK elements along K, of which `remaining_k` are in bounds. A row's last chunk is already
  // zero-filled.
  __device__ __forceinline__ MmaOperand read_next(int remaining_k) {
    auto get_address = [&](OperandCoord coord) {
      char* address = address_ + (int(coord.mn) * matrix_.get_mn_stride() + int(coord.k) * matrix_.get_k_stride());
      return lane_k_ + int(coord.k) < remaining_k ? address : get_shared_address(kZerosStart);
    };

    MmaOperand operand;
    uint32_t* destination = operand.registers;
    if constexpr (kKMajor) {
      cute::SM75_U32x4_LDSM_N::copy(dereference<cute::uint128_t>(get_address({})), destination[0], destination[1],
                                    destination[2], destination[3]);
    } else if constexpr (kUsesLdmatrix) {
      cute::SM75_U16x8_LDSM_T::copy(dereference<cute::uint128_t>(get_address({})), destination[0], destination[1],
                                    destination[2], destination[3]);
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) destination[i] = dereference<uint32_t>(get_address(get_register_coord<T, kSide>(i)));
    }
    round_for_mma<T>(operand);
    address_ += kMmaShapeK<T> * matrix_.get_k_stride();
    return operand;
  }

 private:
  Matrix<T, kKMajor> matrix_;
  int lane_k_;
  char* address_;
};

// A micro-tile is two mma.sync instructions wide.
template <class T>
struct MmaMicroTile {
  static constexpr MicroTileShape kShape = kMmaMicroTile;
  static constexpr int kRows = 2;
  static constexpr int kColumns = 4;
  static_assert(kShape.extent == kMmaRows && kShape.worker_threads == kWarpSize && kKAlignment % kMmaShapeK<T> == 0);

  __device__ static int get_row(int micro_tile, int i, int) {
    return micro_tile * kShape.extent + get_mma_coord(2 * i).row;
  }
  __device__ static int get_column(int micro_tile, int j, int) {
    return micro_tile * kShape.extent + j / 2 * kMmaColumns + get_mma_coord(j % 2).column;
  }
  __device__ static bool is_in_bounds(int mn, int mn_extent) { return mn < mn_extent; }

  template <bool kAKMajor, bool kBKMajor>
  __device__ __forceinline__ static void accumulate(const Matrix<T, kAKMajor>& a, const Matrix<T, kBKMajor>& b,
                                                    TileCoord micro_tile, Range k,
                                                    float (&accumulators)[kRows][kColumns]) {
    auto get_accumulator = [&](int i) -> float& {
      return accumulators[i % kMmaAccumulators / 2][i / kMmaAccumulators * 2 + i % 2];
    };
    float mma_accumulators[2 * kMmaAccumulators];
#pragma unroll
    for (int i = 0; i < 2 * kMmaAccumulators; ++i) mma_accumulators[i] = get_accumulator(i);

    MmaReader<T, MmaSide::a, kAKMajor> rows(a, micro_tile.row * kShape.extent, k.begin);
    MmaReader<T, MmaSide::b, kBKMajor> columns(b, micro_tile.column * kShape.extent, k.begin);
    // An empty K range adds zeros.
    int remaining_k = k.size();
#pragma unroll 1
    do {
      issue_mma_pair<T>(mma_accumulators, rows.read_next(remaining_k), columns.read_next(remaining_k));
      remaining_k -= kMmaShapeK<T>;
    } while (remaining_k > 0);

#pragma unroll
    for (int i = 0; i < 2 * kMmaAccumulators; ++i) get_accumulator(i) = mma_accumulators[i];
  }
};

}  // namespace jaxgemm::cuda::small
