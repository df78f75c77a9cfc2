// Wraps a function of buffers as an XLA FFI handler.
#pragma once

#include <type_traits>

#include "xla/buffers.h"

namespace jaxgemm {

// The type to which XLA decodes Backend::Context: a stream or a thread pool.
template <class Backend>
using ContextOf = typename ffi::CtxDecoding<typename Backend::Context>::Type;

// Adds an operand to the binding for each Buffer, and a result for each Result.
template <class First, class... Rest, class Binding>
auto bind_buffers(Binding&& binding) {
  auto bind_first = [&] {
    if constexpr (std::is_same_v<First, Buffer>) return std::move(binding).template Arg<Buffer>();
    else return std::move(binding).template Ret<Buffer>();
  };
  if constexpr (sizeof...(Rest) > 0) return bind_buffers<Rest...>(bind_first());
  else return bind_first();
}

// Converts an exception from `function` to an ffi::Error, since none may propagate into XLA.
template <class Function>
ffi::Error call_catching_exceptions(Function function) {
  try {
    function();
    return ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return ffi::Error::InvalidArgument(concatenate("jaxgemm: ", error.what()));
  } catch (const std::exception& error) {
    return ffi::Error::Internal(concatenate("jaxgemm: ", error.what()));
  }
}

template <class Backend, class... Buffers>
auto bind_function(void (*function)(ContextOf<Backend>, ffi::Dictionary, Buffers...)) {
  auto checked_function = [function](ContextOf<Backend> context, ffi::Dictionary attributes, Buffers... buffers) {
    return call_catching_exceptions([&] { function(context, attributes, buffers...); });
  };
  auto binding = bind_buffers<Buffers...>(ffi::Ffi::Bind().Ctx<typename Backend::Context>().Attrs());
  if constexpr (Backend::kSupportsCudaGraphs) return binding.To(checked_function, {ffi::Traits::kCmdBufferCompatible});
  else return binding.To(checked_function);
}

template <class Backend, auto kFunction>
XLA_FFI_Error* call_handler(XLA_FFI_CallFrame* frame) {
  // The handler is never freed, since XLA may still call it while the process exits.
  static auto* const bound_handler = bind_function<Backend>(kFunction).release();
  return bound_handler->Call(frame);
}

// A handler for XLA's initialize stage, which precedes a program's first execution on a device. It accepts any operands
// and results.
template <void (*kFunction)()>
XLA_FFI_Error* call_initializer(XLA_FFI_CallFrame* frame) {
  auto checked_function = [](ffi::Dictionary, ffi::RemainingArgs, ffi::RemainingRets) {
    return call_catching_exceptions(kFunction);
  };
  static auto* const bound_handler =
      ffi::Ffi::BindInitialize().Attrs().RemainingArgs().RemainingRets().To(checked_function).release();
  return bound_handler->Call(frame);
}

}  // namespace jaxgemm
