// CUTLASS's Hopper kernels, which are known to be correct on hardware, must be correct in the simulator.
#include <cutlass/cutlass.h>
#include <cutlass/gemm/device/gemm_universal_adapter.h>

#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/group_array_problem_shape.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

#include "matrix.h"

using namespace cute;
namespace gemm = cutlass::gemm;
namespace epilogue = cutlass::epilogue;
using Row = cutlass::layout::RowMajor;
using Col = cutlass::layout::ColumnMajor;
using bf16 = cutlass::bfloat16_t;

template <class In, class Out, class A, class B, class D, class Tile, class Cluster, class Main, class Epi,
          class Problem = Shape<int, int, int, int>, class Scheduler = void>
struct Build {
  static constexpr int kIn = 16 / sizeof(In), kOut = 16 / sizeof(Out);
  using Epilogue =
      typename epilogue::collective::CollectiveBuilder<cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Tile,
                                                       Cluster, epilogue::collective::EpilogueTileAuto, float, float,
                                                       Out, D, kOut, Out, D, kOut, Epi>::CollectiveOp;
  using Mainloop = typename gemm::collective::CollectiveBuilder<
      cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, In, A, kIn, In, B, kIn, float, Tile, Cluster,
      gemm::collective::StageCountAutoCarveout<sizeof(typename Epilogue::SharedStorage)>, Main>::CollectiveOp;
  using Gemm = gemm::device::GemmUniversalAdapter<gemm::kernel::GemmUniversal<Problem, Mainloop, Epilogue, Scheduler>>;
};

template <class Stride>
Stride stride(int ld) {
  Stride s{};
  if constexpr (is_static<decltype(get<0>(Stride{}))>::value) get<1>(s) = ld;
  else get<0>(s) = ld;
  return s;
}

template <class Gemm>
void launch(typename Gemm::Arguments args) {
  args.hw_info.sm_count = cutlass::KernelHardwareInfo::query_device_multiprocessor_count(0);
  void* workspace;
  cudaMalloc(&workspace, Gemm::get_workspace_size(args) + 1);
  Gemm()(args, workspace);
}

template <class In, class Out, class A, class B, class Tile, class Cluster, class Main, class Epi,
          class Scheduler = void>
int check_dense_gemm(const char* name, int m = 656, int n = 400, int k = 592) {
  using Gemm = typename Build<In, Out, A, B, Row, Tile, Cluster, Main, Epi, Shape<int, int, int, int>, Scheduler>::Gemm;
  using K = typename Gemm::GemmKernel;
  Matrix<In> a(m, k, is_same_v<A, Row>), b(k, n, is_same_v<B, Row>);
  Matrix<Out> d(m, n, true);
  auto sd = stride<typename K::StrideD>(n);
  launch<Gemm>({gemm::GemmUniversalMode::kGemm,
                {m, n, k, 1},
                {a.data, stride<typename K::StrideA>(a.ld()), b.data, stride<typename K::StrideB>(b.ld())},
                {{1.f, 0.f}, d.data, sd, d.data, sd}});
  return check(name, a, b, d);
}

template <class T>
T* upload(const std::vector<T>& host) {
  T* data;
  cudaMalloc(&data, host.size() * sizeof(T));
  cudaMemcpy(data, host.data(), host.size() * sizeof(T), cudaMemcpyHostToDevice);
  return data;
}

#if PART == 3
int check_grouped_gemm() {
  using Problem = gemm::GroupProblemShape<Shape<int, int, int>>;
  using Gemm = Build<bf16, bf16, Row*, Col*, Row*, Shape<_64, _128, _64>, Shape<_2, _1, _1>,
                     gemm::KernelPtrArrayTmaWarpSpecializedPingpong, epilogue::PtrArrayTmaWarpSpecializedPingpong,
                     Problem>::Gemm;
  using K = Gemm::GemmKernel;
  const int n = 136, k = 200;
  std::vector<Matrix<bf16>> a, b, d;
  std::vector<Shape<int, int, int>> shapes;
  std::vector<const bf16*> pa, pb;
  std::vector<bf16*> pd;
  for (int m : {130, 1, 300, 64, 77}) {
    a.emplace_back(m, k, true), b.emplace_back(k, n, false), d.emplace_back(m, n, true);
    shapes.push_back({m, n, k}), pa.push_back(a.back().data), pb.push_back(b.back().data), pd.push_back(d.back().data);
  }
  auto* sd = upload(std::vector(5, stride<K::InternalStrideD>(n)));
  launch<Gemm>({gemm::GemmUniversalMode::kGrouped,
                {5, upload(shapes), nullptr},
                {upload(pa), upload(std::vector(5, stride<K::InternalStrideA>(k))), upload(pb),
                 upload(std::vector(5, stride<K::InternalStrideB>(k)))},
                {{1.f, 0.f}, nullptr, sd, upload(pd), sd}});
  int failure_count = 0;
  for (int g = 0; g < 5; ++g)
    failure_count += check("sm90 grouped bf16, tensor maps rewritten on the device", a[g], b[g], d[g]);
  return failure_count;
}
#endif

int main() {
  using One = Shape<_1, _1, _1>;
  using Cooperative = gemm::KernelTmaWarpSpecializedCooperative;
  using Pingpong = gemm::KernelTmaWarpSpecializedPingpong;
  using Two = epilogue::TmaWarpSpecializedCooperative;
  using Single = epilogue::TmaWarpSpecialized;
#if PART == 1
  return check_dense_gemm<bf16, bf16, Row, Col, Shape<_128, _256, _64>, Shape<_2, _1, _1>, Cooperative, Two>(
             "sm90 bf16 K-major, 128B swizzle, multicast") +
         check_dense_gemm<bf16, bf16, Col, Row, Shape<_128, _128, _64>, Shape<_1, _2, _1>, Pingpong, Single>(
             "sm90 bf16 MN-major, 128B swizzle, ping-pong") +
         check_dense_gemm<cutlass::half_t, float, Row, Row, Shape<_64, _96, _32>, One, Pingpong, Single>(
             "sm90 f16, 64B swizzle, both majors");
#elif PART == 2
  return check_dense_gemm<bf16, float, Row, Row, Shape<_64, _48, _16>, One, Pingpong, Single>(
             "sm90 bf16, 32B swizzle, both majors") +
         check_dense_gemm<float, float, Col, Col, Shape<_128, _64, _32>, One, Cooperative, Two>(
             "sm90 tf32, A from registers") +
         check_dense_gemm<cutlass::float_e4m3_t, bf16, Row, Col, Shape<_128, _128, _128>, One, Cooperative, Two,
                          gemm::StreamKScheduler>("sm90 e4m3 stream-K", 272, 144, 4096);
#else
  return check_grouped_gemm() +
         check_dense_gemm<bf16, float, Row, Row, Shape<_64, _24, _32>, One, gemm::KernelTma,
                          epilogue::NoSmemWarpSpecialized>("sm90 bf16, no swizzle") +
         check_dense_gemm<bf16, bf16, Row, Col, Shape<_128, _64, _64>, One,
                          gemm::KernelCpAsyncWarpSpecializedCooperative, epilogue::NoSmemWarpSpecialized>(
             "sm90 bf16, cp.async producers");
#endif
}
