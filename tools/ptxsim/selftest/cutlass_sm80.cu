// CUTLASS's Turing and Ampere kernels, which are known to be correct on hardware, must be correct in the simulator.
#include <cutlass/gemm/device/gemm.h>

#include "matrix.h"

using Row = cutlass::layout::RowMajor;
using Col = cutlass::layout::ColumnMajor;
using cutlass::gemm::GemmShape;

template <class In, class Out, class Sum, class A, class B, class Arch, class Tile, class Warp, class Mma, int Stages>
int check_dense_gemm(const char* name) {
  constexpr bool simt = Mma::kM == 1;
  using Gemm = cutlass::gemm::device::Gemm<
      In, A, In, B, Out, Row, Sum, std::conditional_t<simt, cutlass::arch::OpClassSimt, cutlass::arch::OpClassTensorOp>,
      Arch, Tile, Warp, Mma,
      cutlass::epilogue::thread::LinearCombination<Out, simt || sizeof(Out) == 8 ? 1 : 16 / sizeof(Out), Sum, Sum>,
      cutlass::gemm::threadblock::GemmIdentityThreadblockSwizzle<>, Stages>;
  const int m = 200, n = 136, k = 168;
  Matrix<In> a(m, k, std::is_same_v<A, Row>), b(k, n, std::is_same_v<B, Row>);
  Matrix<Out> d(m, n, true);
  Gemm()({{m, n, k}, {a.data, a.ld()}, {b.data, b.ld()}, {d.data, n}, {d.data, n}, {Sum(1), Sum(0)}});
  return check(name, a, b, d);
}

int main() {
  using bf16 = cutlass::bfloat16_t;
  using f16 = cutlass::half_t;
  using Sm75 = cutlass::arch::Sm75;
  using Sm80 = cutlass::arch::Sm80;
  using Tile = GemmShape<128, 128, 32>;
  using Warp = GemmShape<64, 64, 32>;
  using Small = GemmShape<64, 64, 16>;
  using SmallWarp = GemmShape<32, 32, 16>;
  return check_dense_gemm<bf16, bf16, float, Row, Col, Sm80, Tile, Warp, GemmShape<16, 8, 16>, 3>(
             "sm80 bf16, cp.async, ldmatrix") +
         check_dense_gemm<bf16, float, float, Col, Row, Sm80, Tile, Warp, GemmShape<16, 8, 16>, 4>(
             "sm80 bf16, ldmatrix.trans") +
         check_dense_gemm<f16, f16, float, Row, Row, Sm75, Tile, Warp, GemmShape<16, 8, 8>, 2>("sm75 f16") +
         check_dense_gemm<float, float, float, Row, Row, Sm80, Small, SmallWarp, GemmShape<16, 8, 8>, 3>("sm80 tf32") +
         check_dense_gemm<double, double, double, Row, Col, Sm80, Small, SmallWarp, GemmShape<8, 8, 4>, 3>("sm80 f64") +
         check_dense_gemm<float, float, float, Row, Row, Sm75, GemmShape<64, 64, 8>, GemmShape<32, 64, 8>,
                          GemmShape<1, 1, 1>, 2>("f32 without tensor cores");
}
