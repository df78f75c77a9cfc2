// The part of the CUDA runtime that kernel launchers use.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <elf.h>

#include <cstring>
#include <set>
#include <span>
#include <utility>

#include "machine.h"

#define API extern "C" __attribute__((visibility("default")))

namespace {

u64 read_field(const char* p, int bytes) {
  u64 value = 0;
  return memcpy(&value, p, bytes), value;
}

// The PTX or machine code in an entry of a fat binary.
std::string read_entry(const char* entry) {
  const char* payload = entry + read_field(entry + 4, 4);
  const u64 compressed_bytes = read_field(entry + 16, 4);
  if (!compressed_bytes) return {payload, read_field(entry + 8, 8)};
  static void* zstd = dlopen("libzstd.so.1", RTLD_NOW);
  auto decompress =
      zstd ? reinterpret_cast<size_t (*)(void*, size_t, const void*, size_t)>(dlsym(zstd, "ZSTD_decompress")) : nullptr;
  std::string out(read_field(entry + 56, 8), 0);
  if (!decompress || decompress(out.data(), out.size(), payload, compressed_bytes) > out.size())
    throw_fault("cannot decompress the PTX: build with nvcc --no-compress");
  return out;
}

// The registers per thread of each kernel in a cubin, from the records of its .nv.info section.
std::map<std::string, u32> read_register_counts(const std::string& cubin) {
  std::map<std::string, u32> counts;
  const auto* header = reinterpret_cast<const Elf64_Ehdr*>(cubin.data());
  const auto* sections = reinterpret_cast<const Elf64_Shdr*>(&cubin[header->e_shoff]);
  auto start = [&](int section) { return &cubin[sections[section].sh_offset]; };
  for (int s = 0; s < header->e_shnum; ++s) {
    if (strcmp(start(header->e_shstrndx) + sections[s].sh_name, ".nv.info")) continue;
    const auto* symbols = reinterpret_cast<const Elf64_Sym*>(start(sections[s].sh_link));
    const char* names = start(sections[sections[s].sh_link].sh_link);
    for (const char* p = start(s); p < start(s) + sections[s].sh_size; p += 4 + (*p == 4 ? read_field(p + 2, 2) : 0))
      if (read_field(p, 2) == 0x2F04) counts[names + symbols[read_field(p + 4, 4)].st_name] = read_field(p + 8, 4);
  }
  return counts;
}

// The PTX in a fat binary that best fits the simulated device; parsed on first use.
struct Binary {
  const char* fatbin;
  std::unique_ptr<Module> module;
  std::map<std::string, u32> registers;
  int arch = 0;

  // The score and address of the best entry of a kind. The score is twice its target, plus one for an
  // architecture-specific target such as sm_90a, and 0 if no entry can run.
  enum Kind { kPtx = 1, kCubin = 2 };
  std::pair<int, const char*> find_best_entry(Kind kind) const {
    std::pair<int, const char*> found{};
    for (const char *entry = fatbin + 16, *end = entry + read_field(fatbin + 8, 8); entry < end;
         entry += read_field(entry + 4, 4) + read_field(entry + 8, 8)) {
      const int target = read_field(entry + 28, 4), is_arch_specific = read_field(entry + 40, 8) >> 20 & 1;
      if (read_field(entry, 2) != kind || (is_arch_specific ? target != get_device().arch : target > get_device().arch))
        continue;
      if (kind == kPtx || target / 10 == get_device().arch / 10)
        found = std::max(found, {2 * target + is_arch_specific, entry});
    }
    return found;
  }

  Module& load() {
    if (module) return *module;
    const auto ptx = find_best_entry(kPtx), cubin = find_best_entry(kCubin);
    if (cubin.first > ptx.first)
      throw_fault("a GPU would run machine code whose PTX is not in this binary: build with code=compute_",
                  cubin.first / 2, cubin.first % 2 ? "a" : "");
    if (!ptx.first) throw_fault("no PTX in this binary runs on sm_", get_device().arch);
    if (cubin.first == ptx.first) registers = read_register_counts(read_entry(cubin.second));
    arch = ptx.first / 2;
    return *(module = std::make_unique<Module>(read_entry(ptx.second).c_str()));
  }
};

struct Function {
  Binary* binary;
  std::string name;
  std::map<int, u32> max_dynamic_shared;  // by device, as cudaFuncSetAttribute sets it
  std::set<int> initialized_on;           // the devices that loaded it in a handler's initialize stage

  Kernel& kernel() {
    Kernel& k = binary->load().kernel(name);
    k.hardware_register_count = (binary->registers[name] + 7) / 8 * 8;
    return k;
  }
};

struct CallConfiguration {
  dim3 grid, block;
  size_t shared;
  void* stream;
};

auto& get_functions() {
  static auto* all = new std::map<const void*, Function>;
  return *all;
}
thread_local std::vector<CallConfiguration> calls;
thread_local cudaError_t last_error = cudaSuccess;
thread_local int current_device = 0;
thread_local cudaStream_t xla_stream = nullptr;  // during a call from XLA
// The stage of such a call, if its handler has an initialize stage.
thread_local enum class Stage { unstaged, initialize, execute } stage = Stage::unstaged;

template <class F>
cudaError_t call_catching_faults(cudaError_t on_fault, F body) {
  std::lock_guard lock(get_device().mutex);
  try {
    body();
    return cudaSuccess;
  } catch (const std::exception& f) {
    fprintf(stderr, "ptxsim: %s\n", f.what());
    if (get_device().last_fault.empty()) get_device().last_fault = f.what();
    return last_error = on_fault;
  }
}

Function& get_function(const void* handle) {
  if (!get_functions().contains(handle)) throw_fault("not a registered kernel");
  return get_functions()[handle];
}

void check_stream(cudaStream_t stream) {
  if (xla_stream && stream != xla_stream) throw_fault("work is queued on another stream than XLA's");
}

cudaError_t launch(const cudaLaunchConfig_t& c, const void* handle, void** arguments, bool cooperative = false) {
  return call_catching_faults(cudaErrorLaunchFailure, [&] {
    Function& f = get_function(handle);
    Kernel& k = f.kernel();
    const dim3 size = c.gridDim, block = c.blockDim;
    const size_t shared = c.dynamicSmemBytes;
    if (stage == Stage::execute && !f.initialized_on.contains(current_device))
      throw_fault("the initialize stage did not load ", f.name, " on device ", current_device);
    Dim3 cluster{1, 1, 1};
    bool is_dependent_launch = false;
    for (const cudaLaunchAttribute& a : std::span(c.attrs, c.numAttrs)) {
      if (a.id == cudaLaunchAttributeClusterDimension)
        cluster = {a.val.clusterDim.x, a.val.clusterDim.y, a.val.clusterDim.z};
      if (a.id == cudaLaunchAttributeCooperative) cooperative = a.val.cooperative;
      if (a.id == cudaLaunchAttributeProgrammaticStreamSerialization)
        is_dependent_launch = a.val.programmaticStreamSerializationAllowed;
    }
    auto waits = [](const Instruction& instruction) {
      return instruction.name == "griddepcontrol" && instruction.has_modifier("wait");
    };
    if (is_dependent_launch && std::ranges::none_of(k.code, waits))
      throw_fault("a programmatic dependent launch of a kernel without griddepcontrol.wait");
    Grid g{k,
           {size.x, size.y, size.z},
           {block.x, block.y, block.z},
           get_directive(k, "reqnctapercluster", cluster),
           u32(shared)};
    check_stream(c.stream);
    if (!count_elements(g.size) || size.x >> 31 || size.y > 65535 || size.z > 65535)
      throw_fault("invalid grid ", size.x, " x ", size.y, " x ", size.z);
    if (!count_elements(g.block) || block.z > 64 ||
        count_elements(g.block) > count_elements(get_directive(k, "maxntid", {1024, 1, 1})) ||
        g.block != get_directive(k, "reqntid", g.block))
      throw_fault("invalid block of ", count_elements(g.block), " threads");
    if (!count_elements(g.cluster) || count_elements(g.cluster) > (get_device().arch < 90 ? 1 : 8))
      throw_fault("invalid cluster of ", count_elements(g.cluster), " blocks");
    for (int a = 0; a < 3; ++a)
      if (g.size[a] % g.cluster[a]) throw_fault("the grid is not a multiple of the cluster");
    if (shared > (f.max_dynamic_shared.contains(current_device) ? f.max_dynamic_shared[current_device]
                                                                : 48 * 1024 - k.static_shared))
      throw_fault(shared, " bytes of dynamic shared memory need cudaFuncAttributeMaxDynamicSharedMemorySize on device ",
                  current_device);
    const u64 capacity = get_device().sm_count * get_device().compute_occupancy(k, count_elements(g.block), shared);
    if (!capacity)
      throw_fault(count_elements(g.block), " threads of ", k.hardware_register_count,
                  " registers do not fit on a multiprocessor");
    if (cooperative && count_elements(g.size) > capacity)
      throw_fault("a cooperative launch of more than the ", capacity, " blocks that fit at once");
    static u64 grid_barrier, workspace = get_device().map(&grid_barrier, 8, false, "the grid barrier");
    grid_barrier = 0, g.workspace = cooperative ? workspace : 0;
    g.is_dependent_launch = is_dependent_launch;
    g.run(arguments);
  });
}

CUresult encode_tiled(CUtensorMap* out, CUtensorMapDataType format, cuuint32_t rank, void* base, const cuuint64_t* dims,
                      const cuuint64_t* strides, const cuuint32_t* box, const cuuint32_t* element_strides,
                      CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle, CUtensorMapL2promotion,
                      CUtensorMapFloatOOBfill fill) {
  return CUresult(call_catching_faults(cudaErrorInvalidValue, [&] {
    if (get_device().arch < 90) throw_fault("a tensor map needs compute capability 9.0");
    if (u64(out) % 64) throw_fault("a tensor map must be 64-byte aligned");
    if (interleave || swizzle > 3) throw_fault("not modelled: this interleave or swizzle");
    TensorMap map{.base = u64(base),
                  .rank = u8(rank),
                  .span = u8(swizzle ? 16 << swizzle : 0),
                  .format = u8(format),
                  .nan_fill = u8(fill),
                  .magic = TensorMap::kMagic};
    for (u32 d = 0; d < std::min(rank, 5u); ++d) {
      if (element_strides[d] != 1) throw_fault("not modelled: element strides other than 1");
      map.dims[d] = dims[d], map.box[d] = std::min(box[d], 257u);
      if (d) map.strides[d - 1] = strides[d - 1];
    }
    map.validate();
    memset(out, 0, sizeof *out), memcpy(out, &map, sizeof map);
  }));
}

// Parsing every kernel of a library would take long, so the attributes are left as -1.
cudaError_t load_in_initialize_stage(cudaFuncAttributes* out, const void* handle) {
  bool has_code = false;
  const cudaError_t error = call_catching_faults(cudaErrorInvalidDeviceFunction, [&] {
    Function& f = get_function(handle);
    has_code = f.binary->find_best_entry(Binary::kPtx).first || f.binary->find_best_entry(Binary::kCubin).first;
    f.initialized_on.insert(current_device);
  });
  memset(out, 0xFF, sizeof *out);
  if (error || has_code) return error;
  return last_error = cudaErrorNoKernelImageForDevice;
}

cudaError_t get_status() { return get_device().last_fault.empty() ? cudaSuccess : cudaErrorLaunchFailure; }

}  // namespace

API void** __cudaRegisterFatBinary(void* wrapper) {
  return reinterpret_cast<void**>(new Binary{static_cast<const char**>(wrapper)[1]});
}
API void __cudaRegisterFatBinaryEnd(void**) {}
API void __cudaUnregisterFatBinary(void**) {}
API void __cudaRegisterVar() {}
API char __cudaInitModule(void**) { return 1; }
API void __cudaRegisterFunction(void** binary, const char* handle, char*, const char* name) {
  get_functions()[handle] = {reinterpret_cast<Binary*>(binary), name};
}
API unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, void* stream) {
  return calls.push_back({grid, block, shared, stream}), 0;
}
API cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, void** stream) {
  *grid = calls.back().grid, *block = calls.back().block, *shared = calls.back().shared, *stream = calls.back().stream;
  return calls.pop_back(), cudaSuccess;
}
API cudaError_t __cudaGetKernel(const void** kernel, const void* handle) { return *kernel = handle, cudaSuccess; }
API cudaError_t __cudaLaunchKernel(const void* handle, dim3 grid, dim3 block, void** arguments, size_t shared,
                                   cudaStream_t stream) {
  return launch({grid, block, shared, stream}, handle, arguments);
}
API cudaError_t cudaLaunchKernel(const void* handle, dim3 grid, dim3 block, void** arguments, size_t shared,
                                 cudaStream_t stream) {
  return launch({grid, block, shared, stream}, handle, arguments);
}
API cudaError_t cudaLaunchCooperativeKernel(const void* handle, dim3 grid, dim3 block, void** arguments, size_t shared,
                                            cudaStream_t stream) {
  return launch({grid, block, shared, stream}, handle, arguments, true);
}
API cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* handle, void** arguments) {
  return launch(*config, handle, arguments);
}

API cudaError_t cudaFuncSetAttribute(const void* handle, cudaFuncAttribute attribute, int value) {
  return call_catching_faults(cudaErrorInvalidValue, [&] {
    Kernel& k = get_function(handle).kernel();
    if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize) return;
    if (k.static_shared + value > get_device().max_shared)
      throw_fault(k.static_shared + value, " bytes of shared memory: sm_", get_device().arch, " has ",
                  get_device().max_shared);
    get_function(handle).max_dynamic_shared[current_device] = value;
  });
}
API cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* out, const void* handle) {
  if (stage == Stage::initialize) return load_in_initialize_stage(out, handle);
  return call_catching_faults(cudaErrorNoKernelImageForDevice, [&] {
    Kernel& k = get_function(handle).kernel();
    *out = {};
    out->sharedSizeBytes = k.static_shared,
    out->maxThreadsPerBlock = count_elements(get_directive(k, "maxntid", {1024, 1, 1}));
    out->numRegs = k.hardware_register_count, out->ptxVersion = get_function(handle).binary->arch,
    out->binaryVersion = get_device().arch;
  });
}
API cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* out, const void* handle, int threads,
                                                                       size_t shared, unsigned) {
  return call_catching_faults(cudaErrorInvalidValue, [&] {
    *out = get_device().compute_occupancy(get_function(handle).kernel(), threads, shared);
  });
}
API cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* out, const void* handle, int threads,
                                                              size_t shared) {
  return cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(out, handle, threads, shared, 0);
}
API cudaError_t cudaOccupancyMaxActiveClusters(int* out, const void*, const cudaLaunchConfig_t* config) {
  *out = get_device().sm_count;
  for (unsigned i = 0; i < config->numAttrs; ++i)
    if (const auto& a = config->attrs[i]; a.id == cudaLaunchAttributeClusterDimension)
      *out /= a.val.clusterDim.x * a.val.clusterDim.y * a.val.clusterDim.z;
  return cudaSuccess;
}

API cudaError_t cudaDeviceGetAttribute(int* out, cudaDeviceAttr attribute, int) {
  const Device& d = get_device();
  const std::map<cudaDeviceAttr, int> values{
      {cudaDevAttrComputeCapabilityMajor, d.arch / 10},
      {cudaDevAttrComputeCapabilityMinor, d.arch % 10},
      {cudaDevAttrMultiProcessorCount, d.sm_count},
      {cudaDevAttrMaxSharedMemoryPerBlock, 48 * 1024},
      {cudaDevAttrMaxSharedMemoryPerBlockOptin, d.max_shared},
      {cudaDevAttrMaxSharedMemoryPerMultiprocessor, d.max_shared + (d.arch > 75) * 1024},
      {cudaDevAttrL2CacheSize, 50 << 20},
      {cudaDevAttrWarpSize, 32},
      {cudaDevAttrMaxThreadsPerBlock, 1024},
      {cudaDevAttrMaxThreadsPerMultiProcessor, d.get_max_threads()},
      {cudaDevAttrClusterLaunch, d.arch >= 90},
      {cudaDevAttrCooperativeLaunch, 1},
      {cudaDevAttrMaxGridDimX, 0x7FFFFFFF},
      {cudaDevAttrMaxGridDimY, 65535},
      {cudaDevAttrMaxGridDimZ, 65535},
      {cudaDevAttrMaxRegistersPerBlock, 65536},
      {cudaDevAttrReservedSharedMemoryPerBlock, (d.arch > 75) * 1024}};
  return call_catching_faults(cudaErrorInvalidValue, [&] {
    if (!values.contains(attribute)) throw_fault("not modelled: device attribute ", attribute);
    *out = values.at(attribute);
  });
}
API cudaError_t cudaGetDeviceProperties(cudaDeviceProp* out, int) {
  *out = {};
  strcpy(out->name, "ptxsim");
  out->major = get_device().arch / 10, out->minor = get_device().arch % 10,
  out->multiProcessorCount = get_device().sm_count;
  out->sharedMemPerBlockOptin = get_device().max_shared, out->l2CacheSize = 50 << 20,
  out->maxThreadsPerMultiProcessor = get_device().get_max_threads();
  return cudaSuccess;
}
API cudaError_t cudaGetDevice(int* out) { return *out = current_device, cudaSuccess; }
API cudaError_t cudaSetDevice(int index) { return current_device = index, cudaSuccess; }
API cudaError_t cudaGetDeviceCount(int* out) { return *out = 16, cudaSuccess; }  // one for each of JAX's host devices
API cudaError_t cudaDriverGetVersion(int* out) { return *out = CUDART_VERSION, cudaSuccess; }
API cudaError_t cudaRuntimeGetVersion(int* out) { return *out = CUDART_VERSION, cudaSuccess; }
API cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** out, unsigned, unsigned long long,
                                                 cudaDriverEntryPointQueryResult* result) {
  *out = strcmp(name, "cuTensorMapEncodeTiled") ? nullptr : reinterpret_cast<void*>(encode_tiled);
  if (result) *result = *out ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return cudaSuccess;
}
API cudaError_t cudaGetDriverEntryPoint(const char* name, void** out, unsigned long long flags,
                                        cudaDriverEntryPointQueryResult* result) {
  return cudaGetDriverEntryPointByVersion(name, out, CUDART_VERSION, flags, result);
}

API cudaError_t cudaMalloc(void** out, size_t bytes) {
  return call_catching_faults(cudaErrorMemoryAllocation, [&] {
    *out = reinterpret_cast<void*>(
        get_device().map(memset(operator new(bytes), 0xFF, bytes), bytes, false, "a cudaMalloc block"));
  });
}
API cudaError_t cudaFree(void* data) {
  return call_catching_faults(cudaErrorInvalidValue, [&] {
    if (data) operator delete(get_device().unmap(u64(data)));
  });
}
API cudaError_t cudaMemsetAsync(void* data, int value, size_t bytes, cudaStream_t stream) {
  return call_catching_faults(cudaErrorInvalidValue, [&] {
    check_stream(stream);
    ++get_device().memset_count;
    if (bytes) memset(get_device().translate_global(u64(data), bytes, true), value, bytes);
  });
}
API cudaError_t cudaMemset(void* data, int value, size_t bytes) { return cudaMemsetAsync(data, value, bytes, nullptr); }
API cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t stream) {
  return call_catching_faults(cudaErrorInvalidValue, [&] {
    auto translate_to_host = [&](u64 p, bool write) {
      return p < kGlobalStart || p >= get_device().next_address ? reinterpret_cast<u8*>(p)
                                                                : get_device().translate_global(p, bytes, write);
    };
    check_stream(stream);
    if (bytes) memmove(translate_to_host(u64(to), true), translate_to_host(u64(from), false), bytes);
  });
}
API cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  return cudaMemcpyAsync(to, from, bytes, kind, xla_stream);
}
API cudaError_t cudaDeviceSynchronize() { return get_status(); }
API cudaError_t cudaStreamSynchronize(cudaStream_t) { return get_status(); }
API cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
API cudaError_t cudaPeekAtLastError() { return last_error; }
API const char* cudaGetErrorString(cudaError_t error) { return error ? "ptxsim reported a fault" : "no error"; }
API const char* cudaGetErrorName(cudaError_t error) { return error ? "cudaErrorLaunchFailure" : "cudaSuccess"; }

// For the XLA bridge, which owns the buffers of a call.
API u64 ptxsim_map(void* data, size_t bytes, bool read_only, const char* name) {
  return get_device().map(data, bytes, read_only, name);
}
API void ptxsim_unmap(u64 address) { get_device().unmap(address); }
API void ptxsim_begin(int ordinal, void* stream) {
  current_device = ordinal, xla_stream = static_cast<cudaStream_t>(stream);
  if (get_functions().empty())
    get_device().last_fault = "no kernel is registered: link with the shared CUDA runtime, not the static one";
}
API void ptxsim_enter_stage(bool initializes) { stage = initializes ? Stage::initialize : Stage::execute; }
API const char* ptxsim_take_fault() {
  stage = Stage::unstaged;
  static std::string fault_message;
  fault_message = std::exchange(get_device().last_fault, ""), last_error = cudaSuccess, xla_stream = nullptr;
  return fault_message.empty() ? nullptr : fault_message.c_str();
}
