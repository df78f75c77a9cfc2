// The multistage mainloop and the epilogue's driver. `Math` multiplies the stages, and holds a thread's accumulators.
#pragma once

#include <cute/arch/copy_sm80.hpp>

#include "cuda/gemm/sm80/epilogue.cuh"
#include "cuda/scheduler/scheduler.cuh"
#include "cuda/scheduler/split_k.cuh"

namespace jaxgemm::cuda::sm80 {

template <bool kAKMajor, bool kBKMajor, bool kAsync, class Loader, class Stage, int kStages, class Math>
__device__ __forceinline__ void accumulate(Loader& loader, Stage (&stages)[kStages], Math& math) {
  static_assert(kStages >= 2, "one stage is filled while another is multiplied");
  __syncthreads();  // the previous tile's epilogue has finished with the memory that aliases the stages

  // Prologue: start loading all stages but one.
  int pending_k_tiles = 0;
#pragma unroll 1
  for (int i = 0; i < kStages - 1; ++i) pending_k_tiles += loader.start_load(stages[i]);

  // Each iteration multiplies the oldest stage, and refills the one that the previous iteration read.
  int read_stage = 0;
  int write_stage = kStages - 1;
  typename Math::Operands operands{};
#pragma unroll 1
  for (; pending_k_tiles > 0; --pending_k_tiles) {
    auto& read_buffer = stages[read_stage];
    auto& write_buffer = stages[write_stage];
    if constexpr (kAsync) cute::cp_async_wait<kStages - 2>();
    loader.finish_load(read_buffer);
    // Loads into registers do not touch the write stage, so they need not wait for its readers.
    if constexpr (!kAsync) pending_k_tiles += loader.start_load(write_buffer);
    __syncthreads();

    math.template begin_k_tile<kAKMajor, kBKMajor>(read_buffer.a, read_buffer.b, operands);
    if constexpr (kAsync) pending_k_tiles += loader.start_load(write_buffer);
    math.template end_k_tile<kAKMajor, kBKMajor>(read_buffer.a, read_buffer.b, operands);

    write_stage = read_stage;
    read_stage = read_stage + 1 == kStages ? 0 : read_stage + 1;
  }
  math.end_reduction(operands);
  if constexpr (kAsync) cute::cp_async_wait<0>();  // zero-fills are still in flight to the epilogue's memory
}

template <class Math>
__device__ __forceinline__ void run_epilogue(const Plan& plan, const OutputTile& tile,
                                             Staging<typename Math::T>& staging, Math& math) {
  if (tile.split_count > 1) {
    constexpr int kThreadGroupIndex = 0;
    auto get_coord = [&](int i) { return Math::get_coord(plan, i); };
    if (!reduce_splits<Math>(plan, tile, kThreadGroupIndex, math.accumulators, get_coord)) return;
  }

  Range rows = tile.rows;
  if constexpr (Math::kTile.rows < kPassRows) rows.end = min(rows.end, rows.begin + Math::kTile.rows);
#pragma unroll 1
  for (int pass = 0; pass < Math::kPassCount && rows.size() > 0; ++pass) {
    __syncthreads();
    // Registers cannot be indexed at run time; unrolling the outer loop would copy the whole epilogue.
#pragma unroll
    for (int constant_pass = 0; constant_pass < Math::kPassCount; ++constant_pass) {
      if (constant_pass == pass) math.write_staging(plan, constant_pass, staging);
    }
    __syncthreads();
    BlockEpilogue<typename Math::T>(plan, tile, staging).run(rows);
    rows.begin += kPassRows;
  }
}

// Not inlined, so that the scheduler's state occupies no registers during the mainloop.
template <class Math>
__device__ __noinline__ bool get_next_work(Scheduler<Math>& scheduler, WorkTile& work) {
  return scheduler.get_next_work(work);
}

}  // namespace jaxgemm::cuda::sm80
