// The gated activation as elementwise kernels, with one thread for each chunk of the result.
#include "cuda/epilogue/gate.cuh"
#include "cuda/launch.cuh"
#include "cuda/moe/launch.h"

namespace jaxgemm::cuda {
namespace {

constexpr int kThreads = 256;

// This thread's chunk of the result.
template <class T>
class ThreadChunk {
 public:
  __device__ explicit ThreadChunk(const GateInput& input) : input_(input) {
    const uint64_t chunk_index = uint64_t{blockIdx.x} * kThreads + threadIdx.x;
    const uint64_t chunks_in_row = ceil_div(input.width, kChunkLength<T>);
    row_ = input.row_count == 1 ? 0 : chunk_index / chunks_in_row;  // a single row avoids a 64-bit division
    column_ = (chunk_index - row_ * chunks_in_row) * kChunkLength<T>;
  }

  __device__ bool is_in_bounds() const { return row_ < input_.row_count && column_ < input_.width; }

  // These overloads access arrays of the result's shape.
  __device__ Chunk<T> load(const void* array) const {
    return Chunk<T>::load(static_cast<const T*>(array) + get_offset(), get_valid_count());
  }
  __device__ void store(void* array, const Chunk<T>& values) const {
    values.store(static_cast<T*>(array) + get_offset(), get_valid_count());
  }

  // These overloads access arrays of the input's shape.
  __device__ GateUp<T> load(GateUpArrays<const void*> arrays) const { return get_address<const T>(arrays).load(); }
  __device__ void store(GateUpArrays<void*> arrays, const GateUp<T>& values) const {
    get_address<T>(arrays).store(values);
  }

 private:
  __device__ int64_t get_offset() const { return row_ * input_.width + column_; }
  __device__ int get_valid_count() const { return clamp_valid_count(input_.width - column_); }

  template <class Element, class Arrays>
  __device__ GateUpAddress<Element> get_address(Arrays arrays) const {
    return {arrays.gate, arrays.up, input_.gate.layout, input_.width, row_, column_};
  }

  const GateInput& input_;
  int64_t row_;
  int64_t column_;
};

template <class T>
__global__ __launch_bounds__(kThreads) void swiglu_kernel(const Swiglu problem) {
  grid_dependency_sync();
  const ThreadChunk<T> thread_chunk(problem.input);
  if (!thread_chunk.is_in_bounds()) return;
  const GateEvaluator<T> evaluator(problem.input.gate, thread_chunk.load(problem.input.values));
  thread_chunk.store(problem.result, Chunk<T>::downcast(evaluator.compute_value()));
}

template <class T>
__global__ __launch_bounds__(kThreads) void swiglu_backward_kernel(const SwigluBackward problem) {
  grid_dependency_sync();
  const ThreadChunk<T> thread_chunk(problem.input);
  if (!thread_chunk.is_in_bounds()) return;
  const Chunk<T> cotangent = thread_chunk.load(problem.cotangent);
  const GateEvaluator<T> evaluator(problem.input.gate, thread_chunk.load(problem.input.values));
  thread_chunk.store(problem.gradient, evaluator.compute_gradients(cotangent.upcast()));
}

// Calls launch(T{}, grid), unless the input is empty.
template <class Launch>
void launch_over_chunks(const GateInput& input, Launch launch) {
  const int64_t chunk_count = input.row_count * ceil_div(input.width, get_chunk_length(input.dtype));
  if (chunk_count == 0) return;
  const Grid grid = {ceil_div(chunk_count, kThreads), kThreads};
  dispatch_type(input.dtype, [&](auto element) { launch(element, grid); });
}

}  // namespace

void launch_swiglu(const Swiglu& swiglu, cudaStream_t stream) {
  launch_over_chunks(swiglu.input, [&](auto element, const Grid& grid) {
    using T = decltype(element);
    launch_kernel<swiglu_kernel<T>>(grid, stream, swiglu);
  });
}

void launch_swiglu_backward(const SwigluBackward& backward, cudaStream_t stream) {
  launch_over_chunks(backward.input, [&](auto element, const Grid& grid) {
    using T = decltype(element);
    launch_kernel<swiglu_backward_kernel<T>>(grid, stream, backward);
  });
}

}  // namespace jaxgemm::cuda
