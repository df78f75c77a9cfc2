// Small kernels for rules of the hardware: what it accepts must run, and what it rejects must be reported.
#include <cooperative_groups.h>
#include <cuda.h>
#include <dlfcn.h>

#include <cstdio>
#include <cstring>
#include <cuda/ptx>
#include <vector>

namespace cg = cooperative_groups;
namespace ptx = cuda::ptx;
template <int N>
constexpr ptx::n32_t<N> n{};

// Rounds a row of 5 floats to tf32 through a tensor map built from zeroed memory; every lane stores the tile.
__global__ void use_device_tensor_map(CUtensorMap* map, float* data, bool acquire, bool corrupts_mbarrier) {
  __shared__ alignas(128) float tile[32];
  __shared__ uint64_t full;
  tile[threadIdx.x] = 0;
  __syncwarp();
  if (threadIdx.x == 0) {
    ptx::tensormap_replace_global_address(ptx::space_shared, tile, data);
    ptx::tensormap_replace_rank(ptx::space_shared, tile, 0);
    ptx::tensormap_replace_box_dim(ptx::space_shared, tile, n<0>, 16);
    ptx::tensormap_replace_global_dim(ptx::space_shared, tile, n<0>, 5);
    ptx::tensormap_replace_element_stride(ptx::space_shared, tile, n<0>, 1);
    ptx::tensormap_replace_elemtype(ptx::space_shared, tile, n<11>);
    ptx::mbarrier_init(&full, 1);
    if (corrupts_mbarrier) full = 0;
  }
  __syncwarp();
  ptx::tensormap_cp_fenceproxy(ptx::sem_release, ptx::scope_gpu, map, tile, n<128>);
  if (acquire) ptx::fence_proxy_tensormap_generic(ptx::sem_acquire, ptx::scope_gpu, map, n<128>);
  if (threadIdx.x == 0) {
    ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, &full, 64);
    ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, tile, map, {0}, &full);
  }
  while (!ptx::mbarrier_try_wait_parity(&full, 2)) {
  }  // only the lowest bit counts
  ptx::cp_async_bulk_tensor(ptx::space_global, ptx::space_shared, map, {0}, tile);
}

__global__ void reuse_after_exit(float* data) {
  __shared__ alignas(16) volatile float tile[4];
  if (threadIdx.x == 0) {
    ptx::cp_async_bulk(ptx::space_global, ptx::space_shared, data, const_cast<float*>(tile), 16);
    return;
  }
  __syncthreads();
  tile[0] = 1;
}

__global__ void __cluster_dims__(2) exchange_in_cluster(float* data, bool wrong_space) {
  __shared__ alignas(16) float sent[4], received[8];
  __shared__ uint64_t full;
  cg::cluster_group cluster = cg::this_cluster();
  const int peer = 1 - blockIdx.x;
  sent[0] = 10 + blockIdx.x;
  ptx::mbarrier_init(&full, 1);
  ptx::fence_proxy_async();
  cluster.sync();
  float* remote_buffer = cluster.map_shared_rank(received, peer);
  if (wrong_space) asm volatile("st.shared.u32 [%0], 0;" ::"r"(unsigned(__cvta_generic_to_shared(remote_buffer))));
  ptx::cp_async_bulk(ptx::space_cluster, ptx::space_shared, remote_buffer, sent, 16,
                     cluster.map_shared_rank(&full, peer));
  ptx::st_async(remote_buffer + 4, 20.f + blockIdx.x, cluster.map_shared_rank(&full, peer));
  ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, &full, 20);
  while (!ptx::mbarrier_try_wait_parity(&full, 0)) {
  }
  data[blockIdx.x] = received[0] + received[4];
  cluster.sync();
}

__global__ void shuffle_divergently(float* data, bool mixes_collectives) {
  if (threadIdx.x % 2) data[threadIdx.x] = __shfl_xor_sync(~0u, __dp4a(threadIdx.x, 2u, 0u), 1);
  else if (mixes_collectives) __ballot_sync(~0u, 1);
  else atomicExch(data + threadIdx.x, __shfl_xor_sync(~0u, __fns(0xF0, 0, 2), 1));
}

__global__ void count_blocks(float* data) {
  atomicAdd(data + 31, 1);
  cg::this_grid().sync();
  data[blockIdx.x] = data[31];
}

// Multiplies ones by ones, into f16 accumulators.
__global__ void accumulate_in_f16(float* data, bool per_warp) {
  __shared__ alignas(1024) uint32_t ones[4096];
  for (int i = threadIdx.x; i < 4096; i += 128) ones[i] = 0x3C003C00;
  ptx::fence_proxy_async();
  __syncthreads();
  uint32_t d[2] = {0x3C00, 0};
  const uint64_t descriptor =
      (__cvta_generic_to_shared(ones) >> 4 | 64ull << 32 | 1ull << 62) + per_warp * (threadIdx.x / 32) * 64;
  asm volatile(
      "wgmma.fence.sync.aligned; wgmma.mma_async.sync.aligned.m64n8k16.f16.f16.f16 {%0,%1}, %2, %2, 1, 1, 1, 0, 0;"
      "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"
      : "+r"(d[0]), "+r"(d[1])
      : "l"(descriptor)
      : "memory");
  data[0] = d[0] == 0x4C004C40;
}

template <int kMinRegisters, int kMaxRegisters>
__global__ void __launch_bounds__(384, 1) reallocate_registers(int producer_count) {
  if (threadIdx.x >= 128) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kMaxRegisters));
  else if (threadIdx.x < producer_count) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kMinRegisters));
}

__global__ void use_many_registers(volatile float* data) {
  float values[100];
  for (float& x : values) x = data[0];
  for (float x : values) data[1] = x;
}

__global__ void store_after_dependency(float* data, bool stores_before_wait) {
  if (stores_before_wait) data[1] = 0;
  cudaGridDependencySynchronize();
  data[0] = 3;
}

int main() {
  auto take_fault = reinterpret_cast<const char* (*)()>(dlsym(RTLD_DEFAULT, "ptxsim_take_fault"));
  float* data;
  CUtensorMap* map;
  cudaMalloc(&data, 128), cudaMalloc(&map, 128);
  freopen("/dev/null", "w", stderr);
  int failure_count = 0;
  auto check_result = [&](const char* name, const char* fault, std::vector<float> expected = {}) {
    std::vector<float> actual(expected.size()), initial_data(32, 1.0001f);
    cudaMemcpy(actual.data(), data, 4 * actual.size(), cudaMemcpyDeviceToHost);
    cudaMemcpy(data, initial_data.data(), 128, cudaMemcpyHostToDevice);
    const char* report = take_fault();
    const bool ok = fault ? report && strstr(report, fault) : !report && actual == expected;
    printf("%s %s%s%s\n", ok ? "ok  " : "FAIL", name, ok ? "" : ": ", ok || !report ? "" : report);
    failure_count += !ok;
  };
  use_many_registers<<<1, 1024>>>(data), check_result("too many registers for the block", "do not fit");
  use_device_tensor_map<<<1, 32>>>(map, data, true, false),
      check_result("tensor map made on the device, tf32, whole chunks", nullptr, {1, 1, 1, 1, 1, 0, 0, 0, 1.0001f});
  use_device_tensor_map<<<1, 32>>>(map, data, false, false), check_result("tensor map that is not acquired", "acquire");
  use_device_tensor_map<<<1, 32>>>(map, data, true, true), check_result("store onto an mbarrier", "overwritten");
  reuse_after_exit<<<1, 64>>>(data), check_result("bulk store that outlives its thread", "overwritten");
  exchange_in_cluster<<<2, 1>>>(data, false), check_result("copies within a cluster", nullptr, {32, 30});
  exchange_in_cluster<<<2, 1>>>(data, true),
      check_result("another block's memory without .shared::cluster", "shared::cluster");
  shuffle_divergently<<<1, 32>>>(data, false), check_result("shuffle from two branches", nullptr, {2, 5, 6, 5});
  shuffle_divergently<<<1, 32>>>(data, true), check_result("shuffle that meets a vote", "deadlock");
  void* arguments[] = {&data};
  cudaMemset(data, 0, 128), cudaLaunchCooperativeKernel(count_blocks, 12, 2, arguments),
      check_result("grid barrier", nullptr, {24, 24});
  accumulate_in_f16<<<1, 128>>>(data, false), check_result("f16 accumulators", nullptr, {1});
  accumulate_in_f16<<<1, 128>>>(data, true), check_result("wgmma descriptor that depends on the warp", "differs");
  reallocate_registers<40, 160><<<1, 384>>>(128), check_result("setmaxnreg below the launch bounds", nullptr);
  reallocate_registers<40, 240><<<1, 384>>>(128), check_result("setmaxnreg beyond the pool", "deadlock");
  reallocate_registers<176, 184><<<1, 384>>>(128), check_result("setmaxnreg.dec upwards", "wrong way");
  reallocate_registers<24, 176><<<1, 384>>>(32), check_result("setmaxnreg in one warp", "part of a warpgroup");
  cudaLaunchAttribute dependent_launch{cudaLaunchAttributeProgrammaticStreamSerialization};
  dependent_launch.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{1, 1, 0, nullptr, &dependent_launch, 1};
  cudaLaunchKernelEx(&config, use_many_registers, data),
      check_result("dependent launch that never waits", "griddepcontrol");
  cudaLaunchKernelEx(&config, store_after_dependency, data, true),
      check_result("dependent launch that waits too late", "before griddepcontrol");
  cudaLaunchKernelEx(&config, store_after_dependency, data, false), check_result("dependent launch", nullptr, {3});
  return failure_count;
}
