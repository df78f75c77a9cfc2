#include "cuda/gemm/sm90/kernel.cuh"

namespace jaxgemm::cuda::sm90 {
template void launch_shape<WidePingPong>(const GemmProblem&, ClusterShape, int, cudaStream_t);
}
