// CUDA's own device libraries against their host implementations: libm, the small float formats, CUB.
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cmath>
#include <cstdio>
#include <cub/block/block_radix_sort.cuh>
#include <cub/block/block_scan.cuh>
#include <vector>

constexpr int kThreads = 256, kColumns = 28;

__host__ __device__ __noinline__ double multiply_add_noinline(double x, int n) { return x * n + 1; }

__host__ __device__ void compute_scalars(int i, int divisor, double* out) {
  const float x = (i - 127.5f) * 0.173f;
  const long long large_integer = (i - 100) * 123456789012345ll;
  const __nv_bfloat162 pair = __hmul2(__floats2bfloat162_rn(x, -x), __floats2bfloat162_rn(1.5f, 3.f));
  const double values[] = {expf(x),
                           tanhf(x),
                           erff(x / 8),
                           logf(fabsf(x)),
                           sinf(x * 1e5f),
                           1 / (1 + expf(-x)),
                           sqrtf(fabsf(x)),
                           powf(fabsf(x), 2.5f),
                           exp(double(x)),
                           erf(x / 8.0),
                           tanh(double(x)),
                           log1p(fabs(double(x))),
                           multiply_add_noinline(x, i),
                           float(__nv_bfloat16(x)),
                           float(__half(x * 1e-6f)),
                           float(__nv_fp8_e4m3(x * 30)),
                           float(__nv_fp8_e5m2(x)),
                           float(pair.y),
                           double(large_integer / divisor % 1000),
                           double(large_integer % (i + divisor)),
                           double((i - 128) / divisor),
                           double(int(x)),
                           double(large_integer >> (i % 60) & 255),
                           double(unsigned(i * 2654435761u) / 13 % 100)};
  for (int c = 0; c < 24; ++c) out[c] = values[c];
}

__global__ void compute_on_device(int divisor, double* table, int* counter) {
  const int i = threadIdx.x;
  double* out = table + i * kColumns;
  compute_scalars(i, divisor, out);
  int sum, keys[1] = {i * 37 % kThreads};
  cub::BlockScan<int, kThreads>().ExclusiveSum(i, sum);
  cub::BlockRadixSort<int, kThreads, 1>().Sort(keys);
  auto tile = cooperative_groups::tiled_partition<8>(cooperative_groups::this_thread_block());
  atomicAdd(counter, i);
  const int odd = __syncthreads_count(i % 2);
  out[24] = sum, out[25] = keys[0],
  out[26] = cooperative_groups::reduce(tile, float(i), cooperative_groups::plus<float>());
  out[27] = *counter + odd;
}

int main() {
  double* table;
  int* counter;
  cudaMalloc(&table, kThreads * kColumns * 8), cudaMalloc(&counter, 4), cudaMemset(counter, 0, 4);
  compute_on_device<<<1, kThreads>>>(7, table, counter);
  std::vector<double> actual(kThreads * kColumns);
  cudaMemcpy(actual.data(), table, actual.size() * 8, cudaMemcpyDeviceToHost);
  int mismatch_count = 0;
  for (int i = 0; i < kThreads; ++i) {
    double expected[kColumns];
    compute_scalars(i, 7, expected);
    expected[24] = i * (i - 1) / 2, expected[25] = i, expected[26] = i / 8 * 64 + 28, expected[27] = 255 * 128 + 128;
    for (int c = 0; c < kColumns; ++c) {
      const double tolerance = c < 8 ? 2e-6 : c < 13 ? 1e-14 : 0;
      if (!(fabs(actual[i * kColumns + c] - expected[c]) <= tolerance * fabs(expected[c])) && ++mismatch_count < 9)
        printf("thread %d column %d: %.17g, expected %.17g\n", i, c, actual[i * kColumns + c], expected[c]);
    }
  }
  printf("%s libm, float formats, integer division, CUB (%d mismatches)\n", mismatch_count ? "FAIL" : "ok  ",
         mismatch_count);
  return mismatch_count != 0;
}
