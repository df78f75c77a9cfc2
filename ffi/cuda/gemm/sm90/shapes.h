// The sm90 kernel's tile shapes. A new shape needs an alias here, a line in for_each_shape, and a source file like
// ping_pong.cu.
#pragma once

#include <algorithm>

#include "cuda/scheduler/plan.h"
#include "cuda/tma/box.h"

namespace jaxgemm::cuda::sm90 {

using tma::kBoxBytes;
using tma::kBoxExtent;
using tma::kRowBytes;

constexpr int kWarpgroupWarps = 4;
constexpr int kConsumerWarpgroups = 2;

// A wgmma computes kBoxExtent rows, and each warp of its warpgroup holds kWarpRows of them.
constexpr int kWarpRows = kBoxExtent / kWarpgroupWarps;

// The path of the weights from shared memory to the tensor cores.
enum class WeightPath {
  shared_memory,  // 16-bit weights, which wgmma reads from the stage
  dequantized,    // quantised weights, which the consumers convert in registers
  tf32,           // f32 weights, through registers: wgmma reads TF32 from shared memory only if it is K-major
};

// In ping-pong, each consumer warpgroup has its own tile, and stores it while the other uses the tensor cores. In the
// cooperative schedule they share a tile, which can then be twice as large and needs fewer loads.
//
// A tile with fewer than kBoxExtent rows uses swap-AB: B is wgmma's M operand, whose extent is always 64, and A is its
// N operand.
template <int kRows, int kColumns, bool kIsPingPong, int kStageCount>
struct Shape {
  static constexpr WeightPath kWeightPath = WeightPath::shared_memory;
  static constexpr bool kIsGateBackward = false;
  static constexpr bool kPingPong = kIsPingPong;
  static constexpr bool kSwapAB = kRows < kBoxExtent;
  static constexpr int kStages = kStageCount;
  static constexpr int kWarpgroupsPerTile = kPingPong ? 1 : kConsumerWarpgroups;
  static constexpr int kWarpsPerTile = kWarpgroupsPerTile * kWarpgroupWarps;
  static constexpr int kConcurrentTiles = kConsumerWarpgroups / kWarpgroupsPerTile;

  static constexpr int kBoxRows = kSwapAB ? kRows : kBoxExtent;  // the rows in a box of A
  static constexpr int kRowBoxes = kRows / kBoxRows;
  static constexpr int kBoxColumns = kBoxExtent;  // the columns in a box of B
  static constexpr int kColumnBoxes = kColumns / kBoxColumns;
  static constexpr int kWeightBoxBytes = kBoxBytes;
  static constexpr int kBoxesPerWarpgroup = kRowBoxes / kWarpgroupsPerTile;
  static_assert(kRows % (kBoxRows * kWarpgroupsPerTile) == 0 && kColumns % kBoxExtent == 0,
                "a warpgroup's tile must be a multiple of the TMA box");

  // The number of warps that store a tile.
  static constexpr int kEpilogueWarps = kSwapAB ? 1 : kWarpsPerTile;
  static_assert(!kSwapAB || kRows == kWarpRows, "one warp stores a swap-AB tile");

  // With more than 128 accumulators per thread, no registers remain for a gate, a gather, split-K, a K-grouped GEMM or
  // a batch reduction.
  static constexpr bool kHighRegisterPressure = kRows * kColumns / kWarpsPerTile > 128 * 32;

  // Ping-pong overlaps most of a split-K partial's store and load with the other warpgroup's wgmmas.
  static constexpr int kSplitCost = kPingPong ? 1 : 4;
  static constexpr TileShape kTile = {
      kRows, kColumns, kBoxExtent, kEpilogueWarps, kSplitCost, /*supports_work_stealing=*/true, kHighRegisterPressure};

  static constexpr KernelConfig get_config(ClusterShape cluster_shape) {
    return {Arithmetic::wgmma, LoadMethod::tma, kRows, kColumns, kPingPong, cluster_shape};
  }
};

// The shape for the backward pass of plain SwiGLU only. The buffers of gate_backward_epilogue.cuh replace one pipeline
// stage.
struct TmaGateBackward : Shape<128, 128, true, 5> {
  static constexpr bool kIsGateBackward = true;
  static constexpr TileShape kTile = {
      128, 128, kBoxExtent, kEpilogueWarps, 0, /*supports_work_stealing=*/true, /*has_high_register_pressure=*/true};

  static constexpr KernelConfig get_config(ClusterShape cluster_shape) {
    KernelConfig config = Shape::get_config(cluster_shape);
    config.has_tma_gate = true;
    return config;
  }
};

// Swap-AB with the weights in registers: each consumer warpgroup has 64 of the tile's columns as wgmma's M, and all of
// its rows as N. So each weight is converted once for kRows rows, and a group's last tile uses a narrower instruction.
template <int kRows, WeightPath kPath, int kStageCount>
struct RegisterWeightShape {
  static constexpr WeightPath kWeightPath = kPath;
  static constexpr bool kIsGateBackward = false;
  static constexpr bool kPingPong = false;
  static constexpr bool kHighRegisterPressure = kRows > kBoxExtent;  // the producer has no registers for a gather
  static constexpr bool kSwapAB = false;
  static constexpr int kStages = kStageCount;
  static constexpr int kWarpsPerTile = kConsumerWarpgroups * kWarpgroupWarps;
  static constexpr int kConcurrentTiles = 1;

  static constexpr int kColumns = kConsumerWarpgroups * kBoxExtent;
  static constexpr int kBlockK = kRowBytes / (kPath == WeightPath::tf32 ? sizeof(float) : tma::kElementBytes);
  static constexpr int kBoxRows = kBoxExtent;
  static constexpr int kRowBoxes = kRows / kBoxRows;
  // A box of B is square: 64 x 64 values of at most 8 bits, or 32 x 32 values of 32 bits.
  static constexpr int kBoxColumns = kBlockK;
  static constexpr int kColumnBoxes = kColumns / kBoxColumns;
  static constexpr int kWeightBoxBytes = 4096;

  static constexpr int kEpilogueWarps = std::min(kWarpsPerTile, kRows / kWarpRows);
  static constexpr TileShape kTile = {kRows,
                                      kColumns,
                                      kBlockK,
                                      kEpilogueWarps,
                                      0,
                                      /*supports_work_stealing=*/true,
                                      /*has_high_register_pressure=*/true};

  static constexpr KernelConfig get_config(ClusterShape cluster_shape) {
    return {Arithmetic::wgmma, LoadMethod::tma, kRows, kColumns, kPingPong, cluster_shape};
  }
};

// A quantisation block's K extent must be a multiple of kScaleGranularity, the K extent of one wgmma.
constexpr int kScaleGranularity = 16;

inline WeightPath get_weight_path(const GemmProblem& problem) {
  if (problem.b.is_quantized()) return WeightPath::dequantized;
  return problem.b.dtype == DType::f32 ? WeightPath::tf32 : WeightPath::shared_memory;
}

inline int get_weight_bits(const Operand& b) {
  return b.is_quantized() ? get_dtype_bits(b.quantization.values) : 8 * get_dtype_bytes(b.dtype);
}

using Cooperative = Shape<128, 256, false, 4>;
using WidePingPong = Shape<128, 192, true, 4>;
using PingPong = Shape<128, 128, true, 6>;
using FewRows = Shape<64, 128, true, 8>;
using Decoding = Shape<16, 128, true, 11>;
using QuantizedPrefill = RegisterWeightShape<256, WeightPath::dequantized, 4>;
using QuantizedFewRows = RegisterWeightShape<64, WeightPath::dequantized, 10>;
using Tf32 = RegisterWeightShape<256, WeightPath::tf32, 4>;

template <class Visitor>
void for_each_shape(Visitor visit) {
  visit(Cooperative{});
  visit(WidePingPong{});
  visit(TmaGateBackward{});
  visit(PingPong{});
  visit(FewRows{});
  visit(Decoding{});
  visit(QuantizedPrefill{});
  visit(QuantizedFewRows{});
  visit(Tf32{});
}

// Instantiated in one source file for each shape, so that they compile in parallel.
template <class Shape>
void launch_shape(const GemmProblem& problem, ClusterShape cluster_shape, int sm_count, cudaStream_t stream);

}  // namespace jaxgemm::cuda::sm90
