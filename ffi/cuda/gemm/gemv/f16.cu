#include "cuda/gemm/gemv/kernel.cuh"

namespace jaxgemm::cuda::gemv {
template void launch_for_type<DType::f16>(const Params&, cudaStream_t);
}  // namespace jaxgemm::cuda::gemv
