// Lets XLA's CPU runtime call a CUDA FFI handler: supplies the GPU context, gives each buffer a
// device address, fills results with NaN first, and turns a fault into an XLA error.
#include <array>
#include <cfenv>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "xla/ffi/api/c_api.h"

extern "C" {
void* ptxsim_map(void* data, size_t bytes, bool read_only, const char* name);
void ptxsim_unmap(void* address);
void ptxsim_begin(int ordinal, void* stream);
void ptxsim_enter_stage(bool initializes);
const char* ptxsim_take_fault();
int cudaMalloc(void** out, size_t bytes);
int cudaFree(void* data);
}

namespace {

struct Stages {
  XLA_FFI_Handler* initialize;  // may be null
  XLA_FFI_Handler* execute;
};

constexpr size_t kMaxHandlers = 256;
Stages handlers[kMaxHandlers];
char stream;  // only its address matters

size_t get_buffer_bytes(const XLA_FFI_Buffer& buffer) {
  size_t bits = 8;
  switch (buffer.dtype) {
    case XLA_FFI_DataType_S4:
    case XLA_FFI_DataType_U4:
    case XLA_FFI_DataType_F4E2M1FN: bits = 4; break;
    case XLA_FFI_DataType_S16:
    case XLA_FFI_DataType_U16:
    case XLA_FFI_DataType_F16:
    case XLA_FFI_DataType_BF16: bits = 16; break;
    case XLA_FFI_DataType_S32:
    case XLA_FFI_DataType_U32:
    case XLA_FFI_DataType_F32: bits = 32; break;
    case XLA_FFI_DataType_S64:
    case XLA_FFI_DataType_U64:
    case XLA_FFI_DataType_F64:
    case XLA_FFI_DataType_C64: bits = 64; break;
    case XLA_FFI_DataType_C128: bits = 128; break;
    case XLA_FFI_DataType_TOKEN: return 0;
    default: break;
  }
  for (int64_t d = 0; d < buffer.rank; ++d) bits *= buffer.dims[d];
  return (bits + 7) / 8;
}

// XLA's GPU runtime runs the initialize stage before every execution. Its CPU runtime has none.
XLA_FFI_Error* initialize_and_execute(Stages stages, XLA_FFI_CallFrame* frame) {
  if (stages.initialize) {
    XLA_FFI_CallFrame initialize_frame = *frame;
    initialize_frame.stage = XLA_FFI_ExecutionStage_INITIALIZE;
    ptxsim_enter_stage(true);
    if (XLA_FFI_Error* error = stages.initialize(&initialize_frame)) return error;
    ptxsim_enter_stage(false);
  }
  return stages.execute(frame);
}

XLA_FFI_Error* run_handler(Stages stages, XLA_FFI_CallFrame* frame) {
  if (frame->extension_start || frame->stage != XLA_FFI_ExecutionStage_EXECUTE)
    return stages.execute(frame);  // no work on the device
  static std::mutex call_mutex;
  std::lock_guard lock(call_mutex);

  const XLA_FFI_Api* original_api = frame->api;
  std::vector<char> api_storage(original_api->struct_size + sizeof *original_api);
  auto* api = static_cast<XLA_FFI_Api*>(memcpy(api_storage.data(), original_api, original_api->struct_size));
  api->XLA_FFI_Stream_Get = [](auto* a) -> XLA_FFI_Error* { return a->stream = &stream, nullptr; };
  api->XLA_FFI_DeviceMemory_Allocate = [](auto* a) -> XLA_FFI_Error* { return cudaMalloc(&a->data, a->size), nullptr; };
  api->XLA_FFI_DeviceMemory_Free = [](auto* a) -> XLA_FFI_Error* { return cudaFree(a->data), nullptr; };

  XLA_FFI_DeviceOrdinal_Get_Args ordinal_args{XLA_FFI_DeviceOrdinal_Get_Args_STRUCT_SIZE, nullptr, frame->ctx};
  if (XLA_FFI_Error* error = original_api->XLA_FFI_DeviceOrdinal_Get(&ordinal_args)) return error;
  ptxsim_begin(ordinal_args.device_ordinal, &stream);

  std::vector<std::pair<XLA_FFI_Buffer*, void*>> buffers;  // with their host addresses
  std::map<std::pair<void*, size_t>, void*> addresses;
  for (int64_t i = 0; i < frame->rets.size + frame->args.size; ++i) {  // results first, so that an alias is writable
    const bool is_result = i < frame->rets.size;
    const int64_t index = is_result ? i : i - frame->rets.size;
    auto* buffer = static_cast<XLA_FFI_Buffer*>(is_result ? frame->rets.rets[index] : frame->args.args[index]);
    const size_t bytes = get_buffer_bytes(*buffer);
    bool is_unaliased_result = is_result && bytes;
    for (int64_t a = 0; is_unaliased_result && a < frame->args.size; ++a) {
      const auto* operand = static_cast<XLA_FFI_Buffer*>(frame->args.args[a]);
      is_unaliased_result = operand->data != buffer->data || !get_buffer_bytes(*operand);
    }
    if (is_unaliased_result) memset(buffer->data, 0xFF, bytes);
    void*& address = addresses[{buffer->data, bytes}];
    if (!address)
      address = ptxsim_map(buffer->data, bytes, !is_result,
                           ((is_result ? "result " : "operand ") + std::to_string(index)).c_str());
    buffers.emplace_back(buffer, std::exchange(buffer->data, address));
  }
  frame->api = api;
  // XLA's threads flush subnormals to zero, and a GPU does so only for an instruction with .ftz.
  std::fenv_t environment;
  std::fegetenv(&environment);
  std::fesetenv(FE_DFL_ENV);
  XLA_FFI_Error* error = initialize_and_execute(stages, frame);
  std::fesetenv(&environment);
  frame->api = original_api;
  for (auto [buffer, host] : buffers) buffer->data = host;
  for (auto [host, address] : addresses) ptxsim_unmap(address);

  const char* fault = ptxsim_take_fault();
  if (!fault) return error;
  const std::string message = std::string("ptxsim: ") + fault;
  XLA_FFI_Error_Create_Args args{XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr, message.c_str(),
                                 XLA_FFI_Error_Code_INTERNAL};
  return original_api->XLA_FFI_Error_Create(&args);
}

template <size_t... I>
constexpr std::array<XLA_FFI_Handler*, kMaxHandlers> make_trampolines(std::index_sequence<I...>) {
  return {[](XLA_FFI_CallFrame* frame) { return run_handler(handlers[I], frame); }...};
}

}  // namespace

extern "C" __attribute__((visibility("default"))) XLA_FFI_Handler* ptxsim_wrap(XLA_FFI_Handler* initialize,
                                                                               XLA_FFI_Handler* execute) {
  static size_t handler_count = 0;
  if (handler_count == kMaxHandlers) abort();
  handlers[handler_count] = {initialize, execute};
  return make_trampolines(std::make_index_sequence<kMaxHandlers>())[handler_count++];
}
