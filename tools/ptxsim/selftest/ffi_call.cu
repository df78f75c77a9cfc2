// A minimal CUDA FFI handler for ffi_call.py. It runs `overrun` elements past its buffers, and injects `fault_id`.
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

__global__ void double_elements(const float* x, float* y, int n) {
  if (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n) y[i] = 2 * x[i];
}

enum Fault { none, default_stream, attribute_set_once };

ffi::Error Launch(cudaStream_t stream, ffi::Buffer<ffi::F32> x, ffi::ResultBuffer<ffi::F32> y, int32_t overrun,
                  int32_t fault_id) {
  [[maybe_unused]] static auto once =
      cudaFuncSetAttribute(double_elements, cudaFuncAttributeMaxDynamicSharedMemorySize, 60000);
  if (uintptr_t(y->typed_data()) % 256) return ffi::Error::Internal("a result is less aligned than on a GPU");
  double_elements<<<8, 128, fault_id == attribute_set_once ? 60000 : 0,
                    fault_id == default_stream ? nullptr : stream>>>(x.typed_data(), y->typed_data(),
                                                                     x.element_count() + overrun);
  return ffi::Error::Success();
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(DoubleElements, Launch,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::PlatformStream<cudaStream_t>>()
                                  .Arg<ffi::Buffer<ffi::F32>>()
                                  .Ret<ffi::Buffer<ffi::F32>>()
                                  .Attr<int32_t>("overrun")
                                  .Attr<int32_t>("fault_id"),
                              {ffi::Traits::kCmdBufferCompatible});

// Two initialize stages, of which only the first loads the kernel.
ffi::Error Load(ffi::Dictionary, ffi::RemainingArgs, ffi::RemainingRets) {
  cudaFuncAttributes attributes;
  cudaFuncGetAttributes(&attributes, double_elements);
  return ffi::Error::Success();
}
ffi::Error SkipLoad(ffi::Dictionary, ffi::RemainingArgs, ffi::RemainingRets) { return ffi::Error::Success(); }

XLA_FFI_DEFINE_HANDLER_SYMBOL(InitializeAndLoad, Load,
                              ffi::Ffi::BindInitialize().Attrs().RemainingArgs().RemainingRets());
XLA_FFI_DEFINE_HANDLER_SYMBOL(InitializeWithoutLoad, SkipLoad,
                              ffi::Ffi::BindInitialize().Attrs().RemainingArgs().RemainingRets());
