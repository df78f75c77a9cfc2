#include "cuda/gemm/small/packing.h"

#include <algorithm>
#include <cstring>

namespace jaxgemm::cuda::small {
namespace {

constexpr int kTargetBlocksPerSm = 4;

// A block that transfers fewer bytes is dominated by its setup time.
constexpr int kMinBytesPerBlock = 32 * 1024;

// The minimum FMA thread count per matrix, if the matrix has that many micro-tiles. Matrices with padded rows may all
// start in the same bank.
constexpr int kMinThreadsPerMatrix = 16;

constexpr int kMinSliceK = 32;
constexpr int kMinKPerSplit = 64;
constexpr int kMaxSplits = 64;  // one thread reduces the splits serially

// Several blocks on an SM hide each other's load latency, so they divide its shared memory equally.
int get_target_shared_bytes(const Device& device) {
  constexpr int kReservedBytes = 1024;  // the driver reserves this for each block
  const int block_count = std::max(2, ceil_div(device.sm_shared_bytes, kMaxSharedBytes));
  return device.sm_shared_bytes / block_count - kReservedBytes;
}

// The extents of a block's portion of one array, in its global memory layout.
struct Matrices {
  int count;
  int rows;
  int row_bytes;
};

enum class Padding { none, rows, matrices };

// A bump allocator for a block's shared memory.
class SharedMemoryAllocator {
 public:
  // The guard bytes allow any start offset within a chunk, and reads past the end.
  int allocate(int bytes) {
    constexpr int kGuardBytes = 8 * kChunkBytes;
    const int start = used_bytes_;
    used_bytes_ += round_up(bytes + kGuardBytes, kChunkBytes);
    return start;
  }

  // Padding makes each segment an odd multiple of `unit_bytes`, so that eight consecutive segments start in different
  // banks.
  Layout allocate(const Matrices& matrices, Padding padding_mode, int unit_bytes = kChunkBytes) {
    const int segment_bytes =
        padding_mode == Padding::matrices ? matrices.rows * matrices.row_bytes : matrices.row_bytes;
    const int padded_segment_bytes = (ceil_div(segment_bytes, unit_bytes) | 1) * unit_bytes;

    Layout layout{};
    layout.segment_bytes = FastDivisor::make(segment_bytes);
    layout.padding = padding_mode == Padding::none ? 0 : padded_segment_bytes - segment_bytes;
    layout.row_pitch = padding_mode == Padding::rows ? padded_segment_bytes : matrices.row_bytes;
    const int matrix_bytes =
        padding_mode == Padding::matrices ? padded_segment_bytes : matrices.rows * layout.row_pitch;
    layout.batch_pitch = matrices.count > 1 ? matrix_bytes : 0;
    layout.start = allocate(matrices.count * matrix_bytes);
    return layout;
  }

  int get_used_bytes() const { return used_bytes_; }

 private:
  int used_bytes_ = kDummyEnd;
};

class Packer {
 public:
  Packer(const GemmProblem& problem, Arithmetic arithmetic, const Device& device)
      : problem_(problem),
        uses_mma_(arithmetic == Arithmetic::mma),
        target_block_count_(get_target_block_count(problem, device.sm_count)),
        target_bytes_(get_target_shared_bytes(device)) {
    // Only the outer axis of a matrix can be tiled into contiguous ranges.
    const bool can_tile_m = problem.a.k_major;
    const bool can_tile_k = !problem.a.k_major && !problem.b.k_major;
    packing_.batch_count = 1;
    packing_.rows = can_tile_m ? std::min(problem.shape.m, kMmaMicroTile.extent) : problem.shape.m;
    packing_.block_k = can_tile_k ? std::min(problem.shape.k, kKAlignment) : problem.shape.k;
    packing_.k_per_split = can_tile_k ? compute_k_per_split() : problem.shape.k;
    packing_.split_count = ceil_div(int64_t{problem.shape.k}, packing_.k_per_split);
    packing_ = derive_fields(packing_);
  }

  // Increases `field` towards `max_extent`, while the block fits in shared memory and the grid keeps
  // target_block_count_ blocks. Returns true if it reaches `max_extent`.
  bool increase_extent(int Packing::* field, int max_extent, int alignment) {
    // Each iteration tries to divide `max_extent` into fewer tiles of equal size.
    while (packing_.*field < max_extent) {
      const int tile_count = ceil_div(int64_t{max_extent}, packing_.*field);
      const int next_tile_count = tile_count - ceil_div(tile_count, 8);
      Packing candidate = packing_;
      candidate.*field =
          std::min<int64_t>(max_extent, round_up(ceil_div(int64_t{max_extent}, next_tile_count), alignment));
      candidate = derive_fields(candidate);

      const bool underfills_gpu = field != &Packing::block_k && candidate.count_blocks(problem_) < target_block_count_;
      if (candidate.shared_bytes > target_bytes_ || underfills_gpu) return false;
      packing_ = candidate;
    }
    return true;
  }

  const Packing& get_packing() const { return packing_; }

 private:
  static int get_target_block_count(const GemmProblem& problem, int sm_count) {
    const auto [m, n, k] = problem.shape;
    const double elements_per_gemm = double(m) * k + double(k) * n + double(m) * n;
    const double bytes =
        elements_per_gemm * problem.batch.parallel.count * get_dtype_bytes(problem.get_compute_dtype());
    return int(std::clamp<double>(bytes / kMinBytesPerBlock, sm_count, kTargetBlocksPerSm * sm_count));
  }

  // K is split only if the batch alone gives too few blocks, and only as far as the workspace allows.
  int compute_k_per_split() const {
    const int k = problem_.shape.k;
    const int target_split_count = ceil_div(target_block_count_, problem_.batch.parallel.count);
    const int64_t split_bytes = count_results(problem_) * get_dtype_bytes(problem_.get_accumulator_dtype());
    const int max_split_count = std::min<int64_t>(problem_.workspace.bytes / split_bytes, kMaxSplits);
    if (target_split_count < 2 || max_split_count < 2) return k;
    const int balanced_k = ceil_div(k, std::min(target_split_count, max_split_count));
    return std::min(std::max(balanced_k, kMinKPerSplit), k);
  }

  // True if a warp's threads cover many batch elements, and few rows of each.
  bool spreads_warps_over_batch(const Packing& packing) const {
    constexpr int kMaxMicroTileCount = kMinThreadsPerMatrix / 2;
    const int micro_tile_count =
        ceil_div(packing.rows, kFmaMicroTile.extent) * ceil_div(problem_.shape.n, kFmaMicroTile.extent);
    return !uses_mma_ && packing.batch_count > 1 && micro_tile_count <= kMaxMicroTileCount;
  }

  // Only segments that are a multiple of `alignment_bytes`, the size of one access, can be padded.
  Padding select_padding(const Matrices& matrices, int alignment_bytes, const Packing& packing) const {
    const bool pads_matrices = spreads_warps_over_batch(packing);
    const int segment_bytes = pads_matrices ? matrices.rows * matrices.row_bytes : matrices.row_bytes;
    if (segment_bytes % alignment_bytes != 0) return Padding::none;
    return pads_matrices ? Padding::matrices : Padding::rows;
  }

  static Matrices get_matrices(const Operand& operand, int stride, int mn_extent, const Packing& packing) {
    return {stride != 0 ? packing.batch_count : 1, operand.k_major ? mn_extent : packing.block_k,
            operand.columns * get_dtype_bytes(operand.dtype)};
  }

  // If the operand needs realignment, allocate_shared_memory allocates `copied` afterwards.
  OperandLayout allocate_operand(const Operand& operand, int stride, const Matrices& matrices, const Packing& packing,
                                 SharedMemoryAllocator& allocator) const {
    const int64_t matrix_bytes = int64_t{operand.rows} * matrices.row_bytes;
    OperandLayout layout{};
    layout.batch_stride_bytes = stride * matrix_bytes;
    layout.aligned_bytes = operand.matrix_count * matrix_bytes / kChunkBytes * kChunkBytes;
    layout.row_bytes = matrices.row_bytes;
    layout.multiplied =
        allocator.allocate(matrices, uses_mma_ ? Padding::rows : select_padding(matrices, kChunkBytes, packing));
    layout.copied = layout.multiplied;
    std::memset(layout.last_chunk_mask, 0xff, matrices.row_bytes % kChunkBytes);
    return layout;
  }

  void allocate_accumulators(Packing& packing, SharedMemoryAllocator& allocator) const {
    const int accumulator_bytes = get_dtype_bytes(problem_.get_accumulator_dtype());
    const Matrices accumulators = {packing.batch_count, packing.rows, problem_.shape.n * accumulator_bytes};
    // No chunk of results, of any type, may span two segments. The lanes of a quad write two chunks of a row.
    const Padding padding_mode = select_padding(accumulators, kMaxChunkLength * accumulator_bytes, packing);
    packing.accumulators = allocator.allocate(accumulators, padding_mode, uses_mma_ ? 2 * kChunkBytes : kChunkBytes);
    packing.slice_bytes = allocator.get_used_bytes() - packing.accumulators.start;
    allocator.allocate((packing.slice_count - 1) * packing.slice_bytes);
  }

  void allocate_shared_memory(Packing& packing) const {
    const BatchOffsets stride = get_batch_stride(problem_);
    const Matrices a = get_matrices(problem_.a, stride.a, packing.rows, packing);
    const Matrices b = get_matrices(problem_.b, stride.b, problem_.shape.n, packing);

    SharedMemoryAllocator allocator;
    packing.a = allocate_operand(problem_.a, stride.a, a, packing, allocator);
    packing.b = allocate_operand(problem_.b, stride.b, b, packing, allocator);
    if (problem_.bias.data) {
      packing.bias_start = allocator.allocate(packing.batch_count * problem_.shape.n *
                                              get_dtype_bytes(problem_.get_accumulator_dtype()));
    }

    SharedMemoryAllocator copy_allocator = allocator;
    if (uses_mma_ && !has_aligned_rows(problem_.a)) packing.a.copied = copy_allocator.allocate(a, Padding::none);
    if (uses_mma_ && !has_aligned_rows(problem_.b)) packing.b.copied = copy_allocator.allocate(b, Padding::none);

    // With only one K tile, the copies are dead before the first accumulator is written, so the accumulators alias
    // them.
    const bool has_one_k_tile = packing.block_k == packing.k_per_split;
    SharedMemoryAllocator accumulator_allocator = has_one_k_tile ? allocator : copy_allocator;
    allocate_accumulators(packing, accumulator_allocator);
    packing.shared_bytes = std::max(copy_allocator.get_used_bytes(), accumulator_allocator.get_used_bytes());
  }

  // Partitions the work first by columns of micro-tiles, then within those columns, and then by K slices.
  void partition_tasks(Packing& packing) const {
    const MicroTileShape micro_tile = uses_mma_ ? kMmaMicroTile : kFmaMicroTile;
    const int worker_count = kThreads / micro_tile.worker_threads;
    const int micro_tiles_n = ceil_div(problem_.shape.n, micro_tile.extent);
    const int micro_tiles_m = ceil_div(packing.rows, micro_tile.extent);
    const int micro_tile_column_count = packing.batch_count * micro_tiles_n;
    const bool keeps_warps_in_matrix = !uses_mma_ && !spreads_warps_over_batch(packing);
    const int min_column_tasks = keeps_warps_in_matrix ? ceil_div(kMinThreadsPerMatrix, micro_tiles_n) : 1;
    const int column_tasks =
        std::min(std::max(worker_count / micro_tile_column_count, min_column_tasks), micro_tiles_m);

    packing.slice_count =
        std::max(1, std::min(worker_count / (micro_tile_column_count * column_tasks), packing.block_k / kMinSliceK));
    packing.slice_k = round_up(ceil_div(packing.block_k, packing.slice_count), kKAlignment);
    packing.task_count = packing.slice_count * micro_tile_column_count * column_tasks;
    packing.micro_tiles_n = FastDivisor::make(micro_tiles_n);
    packing.column_tasks = FastDivisor::make(column_tasks);
    packing.matrices_per_slice = FastDivisor::make(packing.batch_count);
  }

  // Computes the fields that depend on batch_count, rows, block_k and split_count.
  Packing derive_fields(Packing packing) const {
    packing.blocks_per_matrix = ceil_div(int64_t{problem_.shape.m}, packing.rows) * packing.split_count;
    partition_tasks(packing);
    allocate_shared_memory(packing);
    return packing;
  }

  const GemmProblem& problem_;
  bool uses_mma_;
  int target_block_count_;
  int target_bytes_;
  Packing packing_{};
};

}  // namespace

Packing make_packing(const GemmProblem& problem, Arithmetic arithmetic, const Device& device) {
  Packer packer(problem, arithmetic, device);
  // To keep its data contiguous, a block takes more rows only if it has all of K, and more batch elements only if it
  // has full matrices.
  packer.increase_extent(&Packing::block_k, packer.get_packing().k_per_split, kKAlignment);
  const bool has_full_k = packer.get_packing().block_k == problem.shape.k;
  const bool has_full_matrix =
      has_full_k && packer.increase_extent(&Packing::rows, problem.shape.m, kMmaMicroTile.extent);
  if (has_full_matrix) packer.increase_extent(&Packing::batch_count, problem.batch.parallel.count, 1);
  return packer.get_packing();
}

}  // namespace jaxgemm::cuda::small
