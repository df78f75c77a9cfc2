// Each injected fault must be reported, and the same kernel without it must report none.
#include <cuda.h>
#include <cuda_runtime.h>
#include <dlfcn.h>

#include <cstdio>
#include <cstring>
#include <cuda/ptx>

namespace ptx = cuda::ptx;
enum Fault {
  none,
  no_wait,
  wrong_bytes,
  no_fence,
  early_reuse,
  early_accumulator,
  no_copy_wait,
  out_of_bounds,
  misaligned,
  negative_store,
  single_thread_fence
};

__global__ void pipeline(const __grid_constant__ CUtensorMap map, float* data, Fault fault) {
  __shared__ alignas(1024) float tile[64 * 32];
  __shared__ uint64_t full;
  const int t = threadIdx.x;
  if (t == 0) ptx::mbarrier_init(&full, 1);
  __syncthreads();
  if (t == 0) {
    ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, &full,
                                   sizeof tile + (fault == wrong_bytes) * 16);
    ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, tile, &map, {0, 0}, &full);
  }
  while (fault != no_wait && !ptx::mbarrier_try_wait_parity(&full, 0)) {
  }
  tile[t] += 1;
  if (fault != no_fence && (fault != single_thread_fence || t == 0)) ptx::fence_proxy_async(ptx::space_shared);
  __syncthreads();

  float d[4] = {};
  const uint64_t descriptor = __cvta_generic_to_shared(tile) >> 4 | 64ull << 32 | 1ull << 62;
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  asm volatile("wgmma.mma_async.sync.aligned.m64n8k8.f32.tf32.tf32 {%0,%1,%2,%3}, %4, %4, 1, 1, 1;"
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
               : "l"(descriptor));
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  if (fault == early_reuse) tile[t] = 0;
  if (fault == early_accumulator) data[t] = d[0];
  asm volatile("wgmma.wait_group.sync.aligned 0;" : "+f"(d[0])::"memory");
  if (t == 0) {
    ptx::cp_async_bulk_tensor(ptx::space_global, ptx::space_shared, &map, {0, fault == negative_store ? -1 : 0}, tile);
    ptx::cp_async_bulk_commit_group();
    ptx::cp_async_bulk_wait_group(ptx::n32_t<0>());
  }
  __syncthreads();

  const float* source = data + 4 * t + (fault == misaligned);
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(unsigned(__cvta_generic_to_shared(tile + 4 * t))),
               "l"(source)
               : "memory");
  if (fault != no_copy_wait) asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();
  data[1920 + t + (fault == out_of_bounds)] = tile[t] + d[0];
}

int main() {
  auto take_fault = reinterpret_cast<const char* (*)()>(dlsym(RTLD_DEFAULT, "ptxsim_take_fault"));
  decltype(&cuTensorMapEncodeTiled) encode;
  cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", reinterpret_cast<void**>(&encode), 12000,
                                   cudaEnableDefault);
  float* data;
  cudaMalloc(&data, 64 * 32 * 4);
  CUtensorMap map;
  const cuuint64_t dims[] = {32, 64}, strides[] = {128};
  const cuuint32_t box[] = {32, 64}, element_strides[] = {1, 1};
  encode(&map, CU_TENSOR_MAP_DATA_TYPE_FLOAT32, 2, data, dims, strides, box, element_strides,
         CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_NONE,
         CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  const char* expected[] = {nullptr,       "in flight",   "deadlock",         "fence.proxy.async",
                            "overwritten", "accumulator", "in flight",        "out of bounds",
                            "misaligned",  "negative",    "fence.proxy.async"};
  freopen("/dev/null", "w", stderr);
  int failure_count = 0;
  for (int fault = none; fault <= single_thread_fence; ++fault) {
    int pass_count = 0;
    for (int attempt = 0; attempt < 20; ++attempt) {  // a race shows in some schedules only
      pipeline<<<1, 128>>>(map, data, Fault(fault));
      const char* report = take_fault();
      pass_count += fault ? report && strstr(report, expected[fault]) : !report;
    }
    const bool ok = fault == no_wait || fault == single_thread_fence ? pass_count >= 5 : pass_count == 20;
    printf("%s injected fault %d, %s (%d of 20 runs)\n", ok ? "ok  " : "FAIL", fault, fault ? expected[fault] : "none",
           pass_count);
    failure_count += !ok;
  }
  return failure_count;
}
