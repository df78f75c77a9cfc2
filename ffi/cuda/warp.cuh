// Warp-collective scans and reductions: every lane must call them.
#pragma once

namespace jaxgemm::cuda {

constexpr int kWarpSize = 32;
constexpr int kLastLane = kWarpSize - 1;
constexpr unsigned kAllLanes = 0xffffffff;

__device__ inline int get_lane_index() { return threadIdx.x % kWarpSize; }

template <class T>
__device__ T read_lane(T value, int lane) {
  return __shfl_sync(kAllLanes, value, lane);
}

// `value` must be equal in all lanes. The broadcast lets the compiler treat it as warp-uniform.
template <class T>
__device__ T make_warp_uniform(T value) {
  return read_lane(value, 0);
}

struct Plus {
  template <class T>
  __device__ T operator()(T x, T y) const {
    return x + y;
  }
};

struct Max {
  template <class T>
  __device__ T operator()(T x, T y) const {
    return max(x, y);
  }
};

template <class T, class Combine = Plus>
__device__ T inclusive_scan(T value, Combine combine = {}) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const T lower_lane_value = __shfl_up_sync(kAllLanes, value, distance);
    if (get_lane_index() >= distance) value = combine(lower_lane_value, value);
  }
  return value;
}

// All-reduces over each kLanes consecutive lanes.
template <int kLanes = kWarpSize, class T, class Combine = Plus>
__device__ T reduce_lanes(T value, Combine combine = {}) {
  static_assert(kWarpSize % kLanes == 0, "kLanes must be a power of two, at most kWarpSize");
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

}  // namespace jaxgemm::cuda
