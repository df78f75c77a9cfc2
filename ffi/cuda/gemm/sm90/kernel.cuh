// The persistent, warp-specialised kernel: one producer warpgroup and two consumer warpgroups.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "cuda/gemm/sm90/consumer.cuh"
#include "cuda/gemm/sm90/producer.cuh"
#include "cuda/gemm/sm90/register_weights/consumer.cuh"
#include "cuda/launch.cuh"

namespace jaxgemm::cuda::sm90 {

constexpr int kWarpgroupCount = 1 + kConsumerWarpgroups;
constexpr int kThreads = kWarpgroupCount * kWarpgroupThreads;
constexpr int kMaxSharedBytes = 227 * 1024;

// The registers per thread. A block starts with the SM's registers divided evenly, in multiples of 8, and setmaxnreg
// reallocates them: a consumer needs them for its accumulators, and the producer for the scheduler.
template <class Shape>
struct RegisterCounts {
  static constexpr int kAtLaunch = 65536 / kThreads / 8 * 8;
  static constexpr int kProducer = !Shape::kHighRegisterPressure                   ? 136
                                   : Shape::kWeightPath == WeightPath::dequantized ? 88
                                                                                   : 56;
  static constexpr int kConsumer = (kWarpgroupCount * kAtLaunch - kProducer) / kConsumerWarpgroups;
  static_assert(kProducer + kConsumerWarpgroups * kConsumer <= kWarpgroupCount * kAtLaunch,
                "setmaxnreg would deadlock: kProducer and kConsumer exceed the block's registers");
};

template <class T, class Shape>
__global__ __launch_bounds__(kThreads, 1) void sm90_kernel(const __grid_constant__ Plan plan,
                                                           const __grid_constant__ TensorMaps maps) {
  extern __shared__ __align__(tma::kSwizzleBytes) char shared[];
  auto& storage = reinterpret_cast<Storage<Shape>&>(*shared);
  if (threadIdx.x == 0) {
    cute::prefetch_tma_descriptor(&maps.a);
    cute::prefetch_tma_descriptor(&maps.b);
    cute::prefetch_tma_descriptor(&maps.up);
    if (plan.result.data && kIs16Bit<T>) cute::prefetch_tma_descriptor(&maps.result);
    storage.initialize(plan);
  }
  __syncthreads();
  // The peer block in the cluster also arrives at this block's barriers.
  if (plan.cluster_shape != ClusterShape::m1n1) cute::cluster_sync();
  grid_dependency_sync();

  const int warp = make_warp_uniform<int>(threadIdx.x / kWarpSize);
  if (warp < kWarpgroupWarps) {
    cutlass::arch::warpgroup_reg_dealloc<RegisterCounts<Shape>::kProducer>();
    Producer<Shape>(plan, maps, storage, warp).run();
  } else {
    if (warp == kWarpgroupWarps) prefetch_sizes(plan.groups);
    cutlass::arch::warpgroup_reg_alloc<RegisterCounts<Shape>::kConsumer>();
    constexpr bool kHasSharedMemoryWeights = Shape::kWeightPath == WeightPath::shared_memory;
    using ShapeConsumer =
        std::conditional_t<kHasSharedMemoryWeights, Consumer<T, Shape>, RegisterWeightConsumer<T, Shape>>;
    ShapeConsumer(plan, maps, storage, warp - kWarpgroupWarps).run();
  }
}

template <class Shape>
void encode_maps(TensorMaps& maps, const GemmProblem& problem) {
  constexpr bool kIsTf32 = Shape::kWeightPath == WeightPath::tf32;
  constexpr tma::Element kElement = kIsTf32 ? tma::Element::tf32 : tma::Element::word16;
  const int64_t a_row_bytes = int64_t{problem.a.columns} * get_dtype_bytes(problem.a.dtype);
  tma::encode_map(maps.a, problem.a.data, problem.a.matrix_count, problem.a.rows, a_row_bytes,
                  {Shape::kBoxRows, kRowBytes, kElement});

  const int weight_bits = get_weight_bits(problem.b);
  const int64_t b_row_bytes = int64_t{problem.b.columns} * weight_bits / 8;
  const tma::BoxShape b_box = {Shape::kBoxColumns, Shape::kBoxColumns * weight_bits / 8, kElement};
  tma::encode_map(maps.b, problem.b.data, problem.b.matrix_count, problem.b.rows, b_row_bytes, b_box);
  if (has_up_weights(problem)) {
    tma::encode_map(maps.up, problem.up.b.data, problem.b.matrix_count, problem.b.rows, b_row_bytes, b_box);
  } else {
    maps.up = maps.b;
  }

  if (problem.wgrad.bias_gradient) {
    tma::encode_map(maps.row_weights, problem.wgrad.row_weights, 1, problem.shape.k,
                    kRowWeightColumns * tma::kElementBytes, {kBoxExtent});
  }

  auto encode_result = [&](CUtensorMap& map, const void* data, int64_t columns) {
    tma::encode_map(map, data, problem.result.matrix_count, problem.shape.m, columns * tma::kElementBytes, {kWarpRows});
  };
  if (problem.result.data && !kIsTf32) encode_result(maps.result, problem.result.data, problem.shape.n);
  if (Shape::kIsGateBackward) {
    const GateBackward& arrays = problem.epilogue.backward;
    encode_result(maps.result, arrays.scaled_activation, problem.shape.n);
    encode_result(maps.gate_gradient, arrays.pre_activation_gradient,
                  get_input_width(problem.epilogue.gate.layout, int64_t{problem.shape.n}));
    if (arrays.up_gradient) encode_result(maps.up_gradient, arrays.up_gradient, problem.shape.n);
    else maps.up_gradient = maps.gate_gradient;
  }
}

template <class Shape>
void launch_shape(const GemmProblem& problem, ClusterShape cluster_shape, int sm_count, cudaStream_t stream) {
  constexpr int kSharedBytes = sizeof(Storage<Shape>);
  static_assert(kSharedBytes <= kMaxSharedBytes, "the shape has too many stages");

  // One block is resident on each SM.
  const Plan plan = make_plan(problem, Shape::kTile, cluster_shape, sm_count);
  clear_counters(plan, stream);

  const Grid grid = {plan.cluster_count * plan.cluster_size, kThreads, kSharedBytes, plan.cluster_size};
  TensorMaps maps{};
  encode_maps<Shape>(maps, problem);
  if constexpr (Shape::kWeightPath == WeightPath::tf32) {
    launch_kernel<sm90_kernel<float, Shape>>(grid, stream, plan, maps);
  } else if (problem.get_compute_dtype() == DType::f16) {
    launch_kernel<sm90_kernel<f16, Shape>>(grid, stream, plan, maps);
  } else {
    launch_kernel<sm90_kernel<bf16, Shape>>(grid, stream, plan, maps);
  }
}

}  // namespace jaxgemm::cuda::sm90
