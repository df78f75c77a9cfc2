#include "cuda/gemm/sm80/kernel.cuh"

namespace jaxgemm::cuda::sm80 {
template void launch_variant<Type::f32, Arithmetic::mma>(const Product&, const KernelConfig&, int, cudaStream_t);
}
