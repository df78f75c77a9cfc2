// mbarrier, cp.async and the TMA engine. Data is copied immediately, but its shared memory stays locked until the copy
// is known to be complete, so that a missing wait faults deterministically.
#include <algorithm>
#include <cstring>

#include "machine.h"

Type TensorMap::type() const {
  static const char* names[] = {"u8",  "u16", "u32",  "s32", "u64",  "s64", "f16",
                                "f32", "f64", "bf16", "f32", "tf32", "tf32"};
  return Type::from_name(names[format]);
}

void TensorMap::validate() const {
  auto require = [](bool condition, const char* rule) {
    if (!condition) throw_fault("tensor map: ", rule);
  };
  require(magic == kMagic, "the operand is not an encoded tensor map");
  require(format <= 12 && span <= 128, "this format or swizzle is not modelled");
  require(rank >= 1 && rank <= 5, "the rank must be 1 to 5");
  require(base % 16 == 0, "the address must be 16-byte aligned");
  for (u32 d = 0; d < rank; ++d) {
    require(dims[d] && dims[d] <= 1ull << 32, "each dimension must be 1 to 2^32");
    require(box[d] && box[d] <= 256, "each box dimension must be 1 to 256");
    require(!d || (strides[d - 1] % 16 == 0 && strides[d - 1] < 1ull << 40),
            "strides must be multiples of 16 below 2^40");
  }
  require(box[0] * type().bytes() % 16 == 0, "the inner box dimension must be a multiple of 16 bytes");
  require(!span || box[0] * type().bytes() <= span, "the inner box dimension exceeds the swizzle span");
  require(!nan_fill || type().is_float(), "only floats can be filled with NaN");
}

MBarrier& Block::mbarrier(u32 address) {
  Block& b = get_owner_block(address);
  auto found = b.mbarriers.find(address & 0xFFFFFF);
  if (found == b.mbarriers.end()) throw_fault("no initialised mbarrier at shared address 0x", std::hex, address);
  if (memcmp(&b.shared[found->first], &MBarrier::kSentinel, 8))
    throw_fault("the mbarrier at shared offset ", found->first - kSharedStart, " was overwritten");
  return found->second;
}

void Block::signal(u32 address, int arrivals, s64 bytes) {
  MBarrier& m = mbarrier(address);
  m.pending -= arrivals, m.bytes += bytes;
  ++cluster->grid->progress;
  if (m.pending < 0) throw_fault("more arrivals on an mbarrier than its count of ", m.expected);
  if (std::abs(m.bytes) >= 1 << 20) throw_fault("an mbarrier's byte count overflows");
  if (!m.pending && !m.bytes) m.pending = m.expected, ++m.phase;
}

namespace {

u64 get_address(Warp& warp, const Operand& op, int lane) { return warp.reg(op.regs[0])[lane] + op.offset; }

Executor compile_mbarrier(Instruction& instruction) {
  const std::string op = instruction.modifiers[0];
  const bool is_wait = op == "try_wait" || op == "test_wait", arrives = op == "arrive" || op == "arrive_drop";
  const bool has_expect_tx = instruction.has_modifier("expect_tx"),
             has_count = instruction.operands.size() > 2 && !has_expect_tx;
  const int first = is_wait || arrives;
  instruction.may_yield = instruction.synchronizes = is_wait;
  return [=, space = get_space(instruction), address_operand = instruction.operands[first], d = instruction.reg(0),
          operand = instruction.reg(first + 1)](Warp& warp, u32 lanes) {
    Block& b = *warp.block;
    FOR_LANES(lane, lanes) {
      const u32 address = get_shared_address(warp, space, get_address(warp, address_operand, lane)),
                value = warp.reg(operand)[lane];
      if (address % 8) throw_fault("misaligned mbarrier");
      if (is_wait) {
        if (&b.get_owner_block(address) != &b) throw_fault("wait on another block's mbarrier");
        if (!(warp.reg(d)[lane] = (b.mbarrier(address).phase ^ value) & 1)) warp.block_lanes(1u << lane);
      } else if (arrives) {
        warp.reg(d)[lane] = b.mbarrier(address).phase;
        if (op == "arrive_drop") b.mbarrier(address).expected -= has_count ? value : 1;
        b.signal(address, has_count ? value : 1, has_expect_tx ? value : 0);
      } else if (op == "init") {
        if (!value || value >> 20) throw_fault("an mbarrier's count must be 1 to 2^20 - 1, not ", value);
        memcpy(b.access(get_shared_address(warp, Space::shared, address), 8, true), &MBarrier::kSentinel, 8);
        b.mbarriers[address & 0xFFFFFF] = {int(value), int(value)};
      } else if (op == "inval") {
        b.mbarriers.erase(address & 0xFFFFFF);
      } else if (op == "expect_tx" || op == "complete_tx") {
        b.signal(address, 0, has_expect_tx ? value : -s64(value));
      } else {
        throw_fault("not modelled");
      }
    }
  };
}

Executor compile_cp_async(const Instruction& instruction) {
  const bool has_source_size = instruction.operands.size() > 3 + instruction.has_modifier("L2::cache_hint");
  const bool by_predicate = has_source_size && instruction.operands[3].is_predicate;
  return [=, destination = instruction.operands[0], source = instruction.operands[1], size = instruction.reg(2),
          limit = instruction.operands.size() > 3 ? instruction.operands[3] : Operand{}](Warp& warp, u32 lanes) {
    u64 sources[32], targets[32];
    const u32 bytes = warp.reg(size)[0];
    u32 reading_lanes = 0;
    FOR_LANES(lane, lanes) {
      const u32 source_size = has_source_size ? warp.reg(limit.regs[0])[lane] : bytes,
                valid = !by_predicate                       ? source_size
                        : (source_size & 1) ^ limit.negated ? 0
                                                            : bytes;
      sources[lane] = get_address(warp, source, lane), targets[lane] = u32(get_address(warp, destination, lane));
      if (valid > bytes) throw_fault("cp.async source size ", valid, " is above its copy size");
      if (targets[lane] % bytes || (valid && sources[lane] % bytes))
        throw_fault("misaligned ", bytes, "-byte cp.async");
      u8* data = warp.block->lock_shared(targets[lane], bytes, true, warp.threads[lane].copies.open);
      memset(data, 0, bytes);
      if (valid)
        memcpy(data, get_device().translate_global(sources[lane], valid, false), valid), reading_lanes |= 1u << lane;
      get_grid(warp).stats.loaded += valid;
    }
    count_global(warp, reading_lanes, sources, bytes), count_shared(warp, lanes, targets, bytes);
  };
}

// cp.async.mbarrier.arrive: an arrival once all of this thread's earlier copies have completed. It counts as
// a proxy fence for the warp's own stores, because CUTLASS passes its zero fill to wgmma with no other fence.
Executor compile_cp_async_arrive(const Instruction& instruction) {
  return [space = get_space(instruction), address_operand = instruction.operands[0],
          has_count = instruction.has_modifier("noinc")](Warp& warp, u32 lanes) {
    warp.fence_epoch = warp.block->epoch++;
    FOR_LANES(lane, lanes) {
      const u32 address = get_shared_address(warp, space, get_address(warp, address_operand, lane));
      warp.block->mbarrier(address).pending += !has_count;
      AsyncGroups& copies = warp.threads[lane].copies;
      auto locks = std::make_shared<SharedLocks>(std::move(copies.open));
      copies.open.clear();
      for (SharedLocks& group : copies.closed) locks->insert(locks->end(), group.begin(), group.end()), group.clear();
      copies.mbarrier_tracked.push_back(locks);
      get_grid(warp).in_flight.emplace_back(warp.block->cluster, [block = warp.block, address, locks, &copies] {
        copies.complete_tracked(locks);
        if (block->active_warp_count) block->signal(address, 1, 0);
      });
    }
  };
}

// One contiguous segment of a bulk copy, of which the first `valid` bytes lie inside the tensor.
struct CopySegment {
  u64 global;
  u32 shared, bytes, valid;
  bool operator==(const CopySegment&) const = default;
};

std::vector<CopySegment> list_tile_segments(const TensorMap& map, const std::vector<s64>& coordinates, u32 shared,
                                            bool store) {
  map.validate();
  const int size = map.type().bytes();
  if (map.rank != coordinates.size())
    throw_fault("a ", coordinates.size(), "d copy through a tensor map of rank ", int(map.rank));
  if (shared % 128) throw_fault("a tensor copy's shared address must be 128-byte aligned");
  if (coordinates[0] * size % 16)
    throw_fault("a tensor copy's innermost coordinate ", coordinates[0], " is not 16-byte aligned");
  if (store && std::ranges::min(coordinates) < 0) throw_fault("a tensor store may not start at a negative coordinate");
  const u32 row_bytes = map.box[0] * size;
  if (map.span && row_bytes != map.span) throw_fault("not modelled: a box narrower than its swizzle span");
  u32 rows = 1;
  for (int d = 1; d < map.rank; ++d) rows *= map.box[d];
  std::vector<CopySegment> segments;
  for (u32 row = 0; row < rows; ++row) {
    u64 global = map.base;
    bool is_in_bounds = true;
    for (u32 d = 1, rest = row; d < map.rank; rest /= map.box[d++]) {
      const s64 coordinate = coordinates[d] + rest % map.box[d];
      is_in_bounds &= coordinate >= 0 && u64(coordinate) < map.dims[d];
      global += u64(coordinate) * map.strides[d - 1];
    }
    for (u32 column = 0; column < row_bytes; column += 16) {
      const s64 coordinate = coordinates[0] * size + column;
      const u32 valid = is_in_bounds && coordinate >= 0 ? std::clamp<s64>(map.dims[0] * size - coordinate, 0, 16) : 0;
      // Hardware stores whole chunks, even where a row ends inside one.
      segments.push_back(
          {global + coordinate, swizzle(shared + row * row_bytes + column, map.span), 16, store && valid ? 16 : valid});
    }
  }
  return segments;
}

// Holds `locks` until the copy completes, and then signals `bytes` to `barrier`, which is in the block of `target`.
void enqueue_completion(Warp& warp, SharedLocks locks, u32 target, u32 barrier, s64 bytes) {
  if (target >> 24 != barrier >> 24) throw_fault("a copy's mbarrier is not in the block that receives the data");
  warp.block->mbarrier(barrier);
  get_grid(warp).in_flight.emplace_back(warp.block->cluster, [=, block = warp.block]() mutable {
    release_locks(locks), block->signal(barrier, 0, -bytes);
  });
  ++get_grid(warp).progress;
}

void load_segments(Warp& warp, const std::vector<CopySegment>& segments, u32 barrier, u32 multicast, Type type,
                   bool nan_fill) {
  const u32 origin = segments[0].shared >> 24;
  FOR_LANES(rank, multicast) {
    auto map_to_target = [&](u32 address) { return address + ((rank - origin) << 24); };
    SharedLocks locks;
    for (const CopySegment& segment : segments) {
      u8* data = warp.block->lock_shared(map_to_target(segment.shared), segment.bytes, true, locks);
      memset(data, nan_fill ? 0xFF : 0, segment.bytes);
      if (segment.valid)
        memcpy(data, get_device().translate_global(segment.global, segment.valid, false), segment.valid);
      if (type.bits == 32 && type.mantissa == 10)
        for (u32* x = reinterpret_cast<u32*>(data); x < reinterpret_cast<u32*>(data + segment.valid); ++x)
          *x = type.encode(std::bit_cast<float>(*x));
    }
    enqueue_completion(warp, locks, map_to_target(segments[0].shared), map_to_target(barrier),
                       segments.size() * segments[0].bytes);
  }
}

// st.async, and bulk copies from shared memory to the shared memory of the cluster.
Executor compile_cluster_copy(const Instruction& instruction) {
  return [instruction, space = get_space(instruction), bulk = instruction.name == "cp"](Warp& warp, u32 lanes) {
    FOR_LANES(lane, lanes) {
      const u32 element_bytes = bulk ? 0 : instruction.types[0].bytes(),
                bytes = bulk ? warp.reg(instruction.reg(2))[lane] : element_bytes * instruction.operands[1].regs.size();
      const u32 destination = get_shared_address(warp, space, get_address(warp, instruction.operands[0], lane)),
                source = bulk ? get_address(warp, instruction.operands[1], lane) : 0;
      if ((destination | source | bytes) % (bulk ? 16 : bytes)) throw_fault("misaligned copy within the cluster");
      SharedLocks locks;
      u8* data = warp.block->lock_shared(destination, bytes, true, locks);
      if (bulk) memcpy(data, warp.block->lock_shared(source, bytes, false, locks), bytes);
      else
        for (int r : instruction.operands[1].regs)
          memcpy(data, &warp.reg(r)[lane], element_bytes), data += element_bytes;
      enqueue_completion(warp, locks, destination,
                         get_shared_address(warp, space, get_address(warp, instruction.operands[2 + bulk], lane)),
                         bytes);
    }
  };
}

void store_segments(Warp& warp, int lane, const std::vector<CopySegment>& segments, const std::string& reduction,
                    Type type) {
  for (const CopySegment& segment : segments) {
    const u8* data = warp.block->lock_shared(segment.shared, segment.bytes, false, warp.threads[lane].stores.open);
    if (!segment.valid) continue;
    u8* target = get_device().translate_global(segment.global, segment.valid, true);
    if (reduction.empty()) memcpy(target, data, segment.valid);
    else
      for (u32 i = 0, n = type.bytes(); i < segment.valid; i += n) {
        u64 x = 0, y = 0;
        memcpy(&x, target + i, n), memcpy(&y, data + i, n);
        x = apply_atomic_op(reduction, type, x, y), memcpy(target + i, &x, n);
      }
  }
}

Executor compile_bulk_copy(const Instruction& instruction) {
  const bool tensor = instruction.has_modifier("tensor"), store = instruction.has_modifier("bulk_group"),
             multicast = instruction.has_modifier("multicast::cluster");
  std::string reduction;
  for (const char* name : {"add", "min", "max", "and", "or", "xor", "inc", "dec"})
    if (instruction.has_modifier(name)) reduction = name;
  if (!instruction.has_modifier("global")) return reduction.empty() ? compile_cluster_copy(instruction) : Executor{};
  for (const std::string& modifier : instruction.modifiers)
    if (modifier.starts_with("im2col") || modifier.starts_with("tile::") || modifier == "cp_mask") return {};
  return [=](Warp& warp, u32 lanes) {
    const Operand& global = instruction.operands[!store];
    std::vector<CopySegment> previous;
    FOR_LANES(lane, lanes) {
      const u32 shared = get_address(warp, instruction.operands[store], lane);
      const u64 address = get_address(warp, global, lane);
      Type type = instruction.types.empty() ? Type{} : instruction.types[0];
      TensorMap map{};
      std::vector<CopySegment> segments;
      if (tensor) {
        if (address % 64) throw_fault("a tensor map must be 64-byte aligned");
        if (address >= kLocalWindow)
          throw_fault("a tensor map must be in global memory or a __grid_constant__ parameter");
        memcpy(&map, get_device().translate_global(address, 128, false), sizeof map);
        if (!get_device().cached_allocation.read_only && map != warp.block->tensor_maps[address])
          throw_fault("this block has not run fence.proxy.tensormap::generic.acquire since the tensor map was written");
        std::vector<s64> coordinates;
        for (size_t d = 1; d < global.regs.size(); ++d) coordinates.push_back(int32_t(warp.reg(global.regs[d])[lane]));
        segments = list_tile_segments(map, coordinates, shared, store), type = map.type();
      } else {
        const u32 bytes = warp.reg(instruction.reg(2))[lane];
        if ((bytes | shared | address) % 16) throw_fault("a bulk copy's size and addresses must be multiples of 16");
        segments = {{address, shared, bytes, bytes}};
      }
      if (store) store_segments(warp, lane, segments, reduction, type);
      else
        load_segments(warp, segments, get_address(warp, instruction.operands[3 - tensor], lane),
                      multicast ? u16(warp.reg(instruction.reg(4 - tensor))[lane]) : 1u << (shared >> 24), type,
                      map.nan_fill);
      if (segments != previous)
        for (const CopySegment& segment : segments)
          (store ? get_grid(warp).stats.stored : get_grid(warp).stats.loaded) += segment.valid;
      previous = std::move(segments);
    }
    ++get_grid(warp).progress;
  };
}

Executor compile_tensor_map_update(Instruction& instruction) {
  if (instruction.has_modifier("cp_fenceproxy"))
    return instruction.may_yield = true,
           [destination = instruction.operands[0], source = instruction.operands[1]](Warp& warp, u32 lanes) {
             if (!warp.wait_for_convergence(lanes)) return;
             const int lane = __builtin_ctz(lanes);
             memcpy(resolve(warp, lane, Space::global, get_address(warp, destination, lane), 128, true),
                    warp.block->access(get_address(warp, source, lane), 128, false), 128);
           };
  return [instruction](Warp& warp, u32 lanes) {
    FOR_LANES(lane, lanes) {
      auto& map = *reinterpret_cast<TensorMap*>(
          resolve(warp, lane, get_space(instruction), get_address(warp, instruction.operands[0], lane), 128, true));
      const u64 axis = u32(warp.reg(instruction.reg(1))[lane]),
                value = instruction.types[0].truncate(warp.reg(instruction.reg(instruction.operands.size() - 1))[lane]);
      if (instruction.has_modifier("global_address")) map.base = value;
      else if (instruction.has_modifier("global_dim") && axis < 5)
        map.dims[axis] = value ? value : 1ull << 32;  // stored minus one
      else if (instruction.has_modifier("global_stride") && axis < 4) map.strides[axis] = value;
      else if (instruction.has_modifier("box_dim") && axis < 5) map.box[axis] = value;
      else if (instruction.has_modifier("rank"))
        map.rank = value + 1, map.magic = TensorMap::kMagic;  // a map may be built from zeros
      else if (instruction.has_modifier("elemtype"))
        map.format = value == 8 ? 10 : value == 9 || value == 10 ? value - 1 : value;
      else if (instruction.has_modifier("swizzle_mode") && value < 4) map.span = value ? 16 << value : 0;
      else if (instruction.has_modifier("fill_mode")) map.nan_fill = value;
      else if (value != instruction.has_modifier("element_stride")) throw_fault("not modelled");
    }
  };
}

}  // namespace

Executor compile_async(Instruction& instruction) {
  if (instruction.name == "mbarrier") return compile_mbarrier(instruction);
  if (instruction.name == "tensormap") return compile_tensor_map_update(instruction);
  if (instruction.name == "st" && instruction.has_modifier("mbarrier::complete_tx::bytes"))
    return compile_cluster_copy(instruction);
  if (instruction.name != "cp") return {};
  const bool commits = instruction.has_modifier("commit_group") || instruction.has_modifier("wait_all"),
             waits = instruction.has_modifier("wait_group") || instruction.has_modifier("wait_all");
  if (commits || waits)
    return
        [=, bulk = instruction.has_modifier("bulk"), pending_group_count = instruction.reg(0)](Warp& warp, u32 lanes) {
          FOR_LANES(lane, lanes) {
            AsyncGroups& groups = bulk ? warp.threads[lane].stores : warp.threads[lane].copies;
            if (commits) groups.commit();
            if (waits) groups.complete(s64(groups.committed) - u32(warp.reg(pending_group_count)[lane]));
            if (waits && !warp.reg(pending_group_count)[lane]) groups.complete_tracked(nullptr);
          }
        };
  if (instruction.has_modifier("prefetch")) return [](Warp&, u32) {};
  if (instruction.has_modifier("bulk")) return compile_bulk_copy(instruction);
  return instruction.has_modifier("mbarrier") ? compile_cp_async_arrive(instruction) : compile_cp_async(instruction);
}
