#include "cuda/gemm/sm80/kernel.cuh"

namespace jaxgemm::cuda::sm80 {
template void launch_variant<Type::bf16, Arithmetic::fma>(const Product&, const KernelConfig&, int, cudaStream_t);
}
