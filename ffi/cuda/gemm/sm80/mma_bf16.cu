#include "cuda/gemm/sm80/kernel.cuh"

namespace jaxgemm::cuda::sm80 {
template void launch_variant<DType::bf16, Arithmetic::mma>(const GemmProblem&, const KernelConfig&, int, cudaStream_t);
}
