// The simulated GPU: device, clusters, blocks, warps and the hazards that they track.
#pragma once
#include <algorithm>
#include <array>
#include <deque>
#include <list>
#include <mutex>
#include <random>

#include "ptx.h"

#define FOR_LANES(lane, mask) \
  for (u32 rest_ = (mask), lane; rest_ && (lane = __builtin_ctz(rest_), 1); rest_ &= rest_ - 1)

constexpr u32 kAllLanes = ~0u;

// The lanes for which predicate(lane) holds. It is evaluated for all of them, so that the loop is vectorised.
template <class Predicate>
u32 select_lanes(Predicate predicate) {
  u32 lanes = 0;
  for (int lane = 0; lane < 32; ++lane) lanes |= u32(predicate(lane)) << lane;
  return lanes;
}

constexpr u32 kSharedStart = 1024;    // hardware reserves the first KiB
constexpr u64 kParamStart = 7 << 28;  // kernels may keep a parameter's address in 32 bits
constexpr u64 kGlobalStart = 1ull << 45, kGlobalGap = 1 << 26;
constexpr u64 kSharedWindow = 0xFFF0ull << 48, kLocalWindow = 0xFFE0ull << 48;
using Dim3 = std::array<u32, 3>;
inline u64 count_elements(Dim3 d) { return u64(d[0]) * d[1] * d[2]; }

// Allocations are separated by unmapped gaps, and a device address is invalid on the host, as on a GPU.
struct Allocation {
  u64 begin = 0, end = 0;
  u8* host = nullptr;
  bool read_only = false;
  std::string name;
};

// This simulator's layout of the opaque CUtensorMap.
struct TensorMap {
  static constexpr u32 kMagic = 0x7e9507a9;
  u64 base, unused;
  u64 dims[5], strides[4];
  u16 box[5];
  u8 rank, span, format, nan_fill;  // format: a CUtensorMapDataType
  u32 magic;

  Type type() const;
  void validate() const;
  bool operator==(const TensorMap&) const = default;
};
static_assert(sizeof(TensorMap) <= 128);

struct Device {
  int arch, sm_count;
  u32 max_shared;
  std::mt19937_64 random;
  std::recursive_mutex mutex;
  std::map<u64, Allocation> memory;
  Allocation cached_allocation;
  std::string last_fault;
  const char* stats_path;
  int memset_count = 0;  // since the last launch
  u64 next_address = kGlobalStart;
  bool is_before_grid_dependency = false;  // the previous kernel may still be running

  u64 map(void* host, u64 bytes, bool read_only, const std::string& name, u64 address = 0);
  void* unmap(u64 address);
  u8* translate_global(u64 address, u64 bytes, bool write);
  int get_max_threads() const { return arch == 75 ? 1024 : max_shared == 99 * 1024 ? 1536 : 2048; }
  int compute_occupancy(const Kernel& kernel, u32 threads, u32 dynamic_shared) const;
};
Device& get_device();
Dim3 get_directive(const Kernel& kernel, const char* name, Dim3 fallback);

struct Block;
struct Cluster;
struct Grid;

// Shared memory that an asynchronous operation locks until it is known to be complete.
struct SharedLock {
  Block* block;
  u32 offset, bytes;
  bool write;
};
using SharedLocks = std::vector<SharedLock>;
void release_locks(SharedLocks& locks);

// Asynchronous operations that one thread or warp commits, and waits for, in groups.
struct AsyncGroups {
  SharedLocks open;
  std::list<SharedLocks> closed;
  std::list<std::shared_ptr<SharedLocks>> mbarrier_tracked;  // by cp.async.mbarrier.arrive, oldest first
  u32 committed = 0, completed = 0;

  // Completes the mbarrier-tracked copies up to `last`, or all of them if it is null.
  void complete_tracked(const std::shared_ptr<SharedLocks>& last) {
    if (last && std::ranges::find(mbarrier_tracked, last) == mbarrier_tracked.end()) return;
    for (bool done = false; !done && !mbarrier_tracked.empty(); mbarrier_tracked.pop_front())
      done = mbarrier_tracked.front() == last, release_locks(*mbarrier_tracked.front());
  }

  void commit() { closed.push_back(std::move(open)), open.clear(), ++committed; }
  void complete(s64 up_to) {
    for (; completed < up_to; ++completed) release_locks(closed.front()), closed.pop_front();
  }
};

struct Thread {
  AsyncGroups copies, stores;  // cp.async, and bulk copies to global memory
  std::vector<u8> local;
  std::vector<int> calls;
  u32 cluster_phase = 0;
  bool carry = false;
};

struct Warp {
  Block* block;
  int index;
  u64* regs;
  u32* pending_wgmma;  // per register: the wgmma group that will write it
  u32 active_lanes, blocked_lanes = 0, at_warp_sync = 0, at_barrier = 0;
  int at = 0, pc[32] = {}, max_regs;
  s64 barrier_phase = -1;
  u32 sync_epoch = 0, fence_epoch = 0;         // epochs of the block
  u64 exchange_values[32], exchange_keys[32];  // operands of shfl, vote and other warp collectives
  u32 arrived_lanes = 0, matched_lanes = 0, active_lanes_at_match = 0;
  AsyncGroups wgmmas;
  std::vector<u64> descriptors{0};  // a running hash of them, for each wgmma group
  u32 completed_wgmma_groups = 0;
  bool wgmma_fenced = false;
  std::vector<bool>
      has_pending_load;  // for the statistics, by register: it is the destination of an outstanding global load
  u64 load_rounds = 0;
  Thread threads[32];

  u64* reg(int r) { return regs + size_t(r) * 32; }
  void set_pc(u32 lanes, int target) {
    for (int lane = 0; lane < 32; ++lane) pc[lane] = lanes >> lane & 1 ? target : pc[lane];
  }
  void block_lanes(u32 lanes) { blocked_lanes |= lanes; }
  void retry(u32 lanes) {
    set_pc(lanes, at);
    block_lanes(lanes);
  }
  // Returns whether all active lanes of `members` are in `lanes`. If not, blocks `lanes` at this instruction.
  bool wait_for_convergence(u32 lanes, u32 members = kAllLanes) {
    if (!(members & active_lanes & ~lanes)) return true;
    return retry(lanes), false;
  }
  bool run(int budget);
};

struct MBarrier {
  static constexpr u64 kSentinel = 0xFFFFA55AFFFF5AA5;  // stored in its shared memory, to detect overwrites
  int expected, pending;
  s64 bytes = 0;
  u32 phase = 0;
};

struct Block {
  struct Word {
    u16 readers;
    u8 writers, writer_warp;  // the warp of the last generic-proxy store
    u32 write_epoch;          // the epoch of that store
  };
  struct Barrier {
    u32 arrived = 0, phase = 0, expected = 0, votes = 0, voter_count = 0, result = 0, result_voter_count = 0;
  };

  Cluster* cluster;
  Dim3 id;
  u32 rank, active_warp_count, running_warp = 0;
  u32 epoch = 1, fence_epoch = 0;  // a proxy fence has covered every warp's stores up to this epoch
  int free_regs = 0;
  std::vector<u8> shared;
  std::vector<Word> words;
  std::vector<Warp> warps;
  Barrier barriers[16];
  std::map<u32, MBarrier> mbarriers;
  std::map<u64, TensorMap> tensor_maps;  // as last acquired
  u64 flops = 0;
  bool has_waited_for_grid = false;  // with griddepcontrol.wait

  Block& get_owner_block(u32 address);
  u8* access(u32 address, u32 bytes, bool write);
  u8* lock_shared(u32 address, u32 bytes, bool write, SharedLocks& locks);
  MBarrier& mbarrier(u32 address);
  void signal(u32 address, int arrivals, s64 bytes);
  void complete_barrier_phase(Barrier& barrier);
};

struct Cluster {
  Grid* grid;
  std::deque<Block> blocks;
  u32 active_thread_count = 0, arrived = 0, phase = 0;

  void complete_barrier_phase() {
    if (arrived && arrived >= active_thread_count) arrived = 0, ++phase;
  }
};

struct Stats {
  u64 instructions = 0, flops = 0, max_block_flops = 0, loaded = 0, stored = 0;
  u64 load_rounds = 0;  // the maximum over all warps
  u64 sectors = 0, sector_bytes_used = 0, wavefronts = 0, ideal_wavefronts = 0;
};

struct Grid {
  Kernel& kernel;
  Dim3 size, block, cluster;
  u32 dynamic_shared;
  u64 workspace = 0;                 // of a cooperative launch
  bool is_dependent_launch = false;  // a programmatic dependent launch
  u64 progress = 0;
  std::deque<std::pair<Cluster*, std::function<void()>>> in_flight;  // completions of copies into shared memory
  Stats stats;
  std::vector<u8> is_executed;  // by instruction

  void run(void** arguments);
};

inline Grid& get_grid(Warp& warp) { return *warp.block->cluster->grid; }

// Each returns an empty Executor for an instruction that it does not implement.
Executor compile_arithmetic(Instruction& instruction);
Executor compile_memory(Instruction& instruction);
Executor compile_control(Instruction& instruction);
Executor compile_async(Instruction& instruction);
Executor compile_matrix(Instruction& instruction);

enum class Space { generic, global, shared, cluster, local, param };
Space get_space(const Instruction& instruction);
u8* resolve(Warp& warp, int lane, Space space, u64 address, u32 bytes, bool write);
u32 get_shared_address(Warp& warp, Space space, u64 address);
u64 apply_atomic_op(const std::string& op, Type type, u64 old, u64 b, u64 c = 0);
void count_shared(Warp& warp, u32 lanes, const u64* addresses, u32 bytes);
void count_global(Warp& warp, u32 lanes, const u64* addresses, u32 bytes);

// XOR swizzle of 16-byte chunks, as TMA and wgmma apply it; `span` is 0, 32, 64 or 128 bytes.
inline u32 swizzle(u32 address, u32 span) { return span ? address ^ (address >> 3 & (span - 16)) : address; }
