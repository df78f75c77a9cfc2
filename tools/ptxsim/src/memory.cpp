// Address spaces, their bounds and hazards, and the instructions ld, st, atom, red and cvta.
#include <algorithm>
#include <cstring>
#include <span>

#include "machine.h"

u64 Device::map(void* host, u64 bytes, bool read_only, const std::string& name, u64 address) {
  if (!address) address = next_address + 256, next_address += (bytes / kGlobalGap + 2) * kGlobalGap;
  memory[address] = {address, address + bytes, static_cast<u8*>(host), read_only, name};
  cached_allocation = {};
  return address;
}

void* Device::unmap(u64 address) {
  if (!memory.contains(address)) throw_fault("0x", std::hex, address, " is not an allocation");
  cached_allocation = {};
  return memory.extract(address).mapped().host;
}

u8* Device::translate_global(u64 address, u64 bytes, bool write) {
  if (address < cached_allocation.begin || address >= cached_allocation.end ||
      bytes > cached_allocation.end - address) {
    auto next_allocation = memory.upper_bound(address + kGlobalGap / 2);
    const char* access_name = write ? "write" : "read";
    if (next_allocation == memory.begin() || address > std::prev(next_allocation)->second.end + 2 * kGlobalGap)
      throw_fault("global ", access_name, " out of bounds, at 0x", std::hex, address, ": not device memory");
    const Allocation& a = std::prev(next_allocation)->second;
    if (address < a.begin || address >= a.end || bytes > a.end - address)
      throw_fault("global ", access_name, " out of bounds: ", bytes, " bytes at offset ", s64(address - a.begin),
                  " of ", a.name, ", which has ", a.end - a.begin);
    cached_allocation = a;
  }
  if (is_before_grid_dependency && cached_allocation.begin != kParamStart)
    throw_fault(cached_allocation.name, " is used before griddepcontrol.wait");
  if (write && cached_allocation.read_only) throw_fault("write to read-only ", cached_allocation.name);
  return cached_allocation.host + (address - cached_allocation.begin);
}

Block& Block::get_owner_block(u32 address) {
  const bool is_remote = address >> 24 != rank;
  if (is_remote && address >> 24 >= cluster->blocks.size())
    throw_fault("shared address 0x", std::hex, address, " is outside the cluster");
  Block& b = is_remote ? cluster->blocks[address >> 24] : *this;
  if (!b.active_warp_count) throw_fault("access to the shared memory of block rank ", b.rank, ", which has exited");
  return b;
}

u8* Block::access(u32 address, u32 bytes, bool write) {
  Block& b = get_owner_block(address);
  const u32 offset = address & 0xFFFFFF;
  if (offset < kSharedStart || offset + bytes > b.shared.size())
    throw_fault("shared access out of bounds: offset ", s64(offset) - kSharedStart, " of ",
                b.shared.size() - kSharedStart);
  for (u32 i = offset / 4; i < (offset + bytes + 3) / 4; ++i) {
    Word& word = b.words[i];
    if (word.writers) throw_fault("shared offset ", 4 * i - kSharedStart, " is used while a copy into it is in flight");
    if (!write) continue;
    if (word.readers)
      throw_fault("shared offset ", 4 * i - kSharedStart, " is overwritten while a wgmma or bulk store reads it");
    word.write_epoch = b.epoch, word.writer_warp = running_warp;
  }
  return &b.shared[offset];
}

u8* Block::lock_shared(u32 address, u32 bytes, bool write, SharedLocks& locks) {
  u8* data = access(address, bytes, write);
  Block& b = get_owner_block(address);
  const u32 offset = address & 0xFFFFFF;
  for (u32 i = offset / 4; i < (offset + bytes) / 4; ++i) {
    Word& word = b.words[i];
    if (write) ++word.writers, word.write_epoch = 0;
    else if (++word.readers,
             word.write_epoch > b.fence_epoch && word.write_epoch > b.warps[word.writer_warp].fence_epoch)
      throw_fault("shared offset ", 4 * i - kSharedStart, " was stored without a fence.proxy.async since");
  }
  SharedLock* last = locks.empty() ? nullptr : &locks.back();
  if (last && last->block == &b && last->write == write && last->offset + last->bytes == offset) last->bytes += bytes;
  else locks.push_back({&b, offset, bytes, write});
  return data;
}

void release_locks(SharedLocks& locks) {
  for (const SharedLock& c : locks)
    for (u32 i = c.offset / 4; i < (c.offset + c.bytes) / 4; ++i)
      c.write ? --c.block->words[i].writers : --c.block->words[i].readers;
  locks.clear();
}

Space get_space(const Instruction& instruction) {
  for (const std::string& modifier : instruction.modifiers) {
    if (modifier.starts_with("shared")) return modifier == "shared::cluster" ? Space::cluster : Space::shared;
    if (modifier.starts_with("param")) return Space::param;
    if (modifier == "global" || modifier == "const") return Space::global;
    if (modifier == "local") return Space::local;
  }
  return Space::generic;
}

namespace {

Space resolve_space(Space space, u64 address) {
  if (space == Space::param) return address >> 20 ? Space::global : Space::local;  // a call's parameters are local
  if (space != Space::generic) return space == Space::cluster ? Space::shared : space;
  const u64 window = address >> 48 << 48;
  return window == kSharedWindow ? Space::shared : window == kLocalWindow ? Space::local : Space::global;
}

template <u32 kElementBytes>
Executor compile_sized_load_store(Instruction& instruction) {
  const bool store = instruction.name == "st";
  const Type type = instruction.types[0];
  const Operand address_operand = instruction.operands[!store], values = instruction.operands[store];
  const Space space = get_space(instruction);
  const bool is_polling = instruction.may_yield = instruction.synchronizes =
      !store && (instruction.has_modifier("volatile") || instruction.has_modifier("acquire") ||
                 instruction.has_modifier("relaxed") || instruction.has_modifier("cv"));
  const u32 bytes = kElementBytes * values.regs.size();
  return [=](Warp& warp, u32 lanes) {
    u64 addresses[32];
    for (int lane = 0; lane < 32; ++lane)
      addresses[lane] = warp.reg(address_operand.regs[0])[lane] + address_operand.offset;
    u32 global = 0, shared = 0;
    u8* pointers[32];
    int previous_lane = -1;
    FOR_LANES(lane, lanes) {
      const u64 address = addresses[lane];
      const Space s = resolve_space(space, address);
      const bool is_repeated = previous_lane >= 0 && address == addresses[previous_lane] && s != Space::local;
      pointers[lane] = is_repeated ? pointers[previous_lane] : resolve(warp, lane, space, address, bytes, store);
      const bool is_parameter = address >= kParamStart && address < kGlobalStart;  // through any kind of pointer
      global |= u32(s == Space::global && !is_parameter) << lane, shared |= u32(s == Space::shared) << lane;
      previous_lane = lane;
    }
    for (size_t i = 0; i < values.regs.size(); ++i) {
      u64* reg = warp.reg(values.regs[i]);
      FOR_LANES(lane, lanes) {
        u8* data = pointers[lane] + i * kElementBytes;
        u64 value = 0;
        if (store) memcpy(data, &reg[lane], kElementBytes);
        else memcpy(&value, data, kElementBytes), reg[lane] = type.kind == 's' ? type.extend(value) : value;
      }
    }
    Grid& grid = get_grid(warp);
    (store ? grid.stats.stored : grid.stats.loaded) += std::popcount(global) * bytes;
    count_global(warp, global, addresses, bytes), count_shared(warp, shared, addresses, bytes);
    grid.progress += store;
    if (is_polling) warp.block_lanes(lanes);
  };
}

Executor compile_load_store(Instruction& instruction) {
  if (instruction.has_modifier("async") || instruction.has_modifier("bulk") || instruction.types.empty()) return {};
  switch (instruction.types[0].bytes()) {
    case 1: return compile_sized_load_store<1>(instruction);
    case 2: return compile_sized_load_store<2>(instruction);
    case 4: return compile_sized_load_store<4>(instruction);
    case 8: return compile_sized_load_store<8>(instruction);
    default: return {};
  }
}

Executor compile_atomic(Instruction& instruction) {
  if (instruction.has_modifier("async") || instruction.types.empty()) return {};
  const int first = instruction.name == "atom";
  std::string op;
  for (const char* name : {"add", "min", "max", "and", "or", "xor", "inc", "dec", "exch", "cas"})
    if (instruction.has_modifier(name)) op = name;
  const Type type = instruction.types[0];
  const Operand address_operand = instruction.operands[first], values = instruction.operands[first + 1];
  const std::vector<int> results = first ? instruction.operands[0].regs : std::vector<int>(values.regs.size(), 1);
  const int c = instruction.reg(first + 2);
  const Space space = get_space(instruction);
  instruction.may_yield = instruction.synchronizes = true;
  return [=](Warp& warp, u32 lanes) {
    FOR_LANES(lane, lanes) {
      u8* data = resolve(warp, lane, space, warp.reg(address_operand.regs[0])[lane] + address_operand.offset,
                         type.bytes() * results.size(), true);
      for (size_t i = 0; i < results.size(); ++i, data += type.bytes()) {
        u64 old = 0;
        memcpy(&old, data, type.bytes());
        const u64 updated = apply_atomic_op(op, type, old, warp.reg(values.regs[i])[lane], warp.reg(c)[lane]);
        get_grid(warp).progress += memcmp(data, &updated, type.bytes()) != 0;
        memcpy(data, &updated, type.bytes());
        warp.reg(results[i])[lane] = old;
      }
    }
    if (first) warp.block_lanes(lanes);
  };
}

Executor compile_address_conversion(const Instruction& instruction) {
  const int d = instruction.reg(0), a = instruction.reg(1), b = instruction.reg(2);
  const s64 offset = instruction.operands[1].offset;
  const Space space = instruction.has_modifier("shared::cluster") ? Space::shared : get_space(instruction);
  const u64 window = space == Space::shared ? kSharedWindow : space == Space::local ? kLocalWindow : 0;
  const bool is_from_generic = instruction.has_modifier("to");
  const char op = instruction.name[0];
  return [=](Warp& warp, u32 lanes) {
    FOR_LANES(lane, lanes) {
      const u64 x = warp.reg(a)[lane] + offset, rank = u32(warp.reg(b)[lane]);
      warp.reg(d)[lane] = op == 'c'   ? (!window           ? x
                                         : is_from_generic ? u32(x)
                                                           : window | u32(x))
                          : op == 'm' ? (x & ~0xFF000000ull) | rank << 24
                          : op == 'g' ? u32(x) >> 24
                                      : resolve_space(Space::generic, x) == space;
    }
  };
}

}  // namespace

u32 get_shared_address(Warp& warp, Space space, u64 address) {
  if (resolve_space(space, address) != Space::shared)
    throw_fault("expected a shared address, found 0x", std::hex, address);
  if (space == Space::shared && u32(address) >> 24 != warp.block->rank)
    throw_fault("shared address 0x", std::hex, u32(address),
                " is out of bounds of this block; another block's needs .shared::cluster");
  return address;
}

u8* resolve(Warp& warp, int lane, Space space, u64 address, u32 bytes, bool write) {
  if (address & (bytes - 1)) throw_fault("misaligned ", bytes, "-byte access at 0x", std::hex, address);
  switch (resolve_space(space, address)) {
    case Space::shared: return warp.block->access(get_shared_address(warp, space, address), bytes, write);
    case Space::local:
      if (u64(u32(address)) + bytes > warp.threads[lane].local.size()) throw_fault("local access out of bounds");
      return &warp.threads[lane].local[u32(address)];
    default: return get_device().translate_global(address, bytes, write);
  }
}

u64 apply_atomic_op(const std::string& op, Type t, u64 old, u64 b, u64 c) {
  if (t.is_float()) {
    u64 out = 0;
    for (int shift = 0; shift < t.vector_length * t.bits; shift += t.bits) {
      const double x = t.decode(old >> shift), y = t.decode(b >> shift);
      out |= t.encode(op == "add" ? x + y : op == "min" ? fmin(x, y) : fmax(x, y)) << shift;
    }
    return out;
  }
  old = t.extend(old), b = t.extend(b);
  const bool less = t.kind == 's' ? s64(old) < s64(b) : old < b;
  if (op == "add") return old + b;
  if (op == "min") return less ? old : b;
  if (op == "max") return less ? b : old;
  if (op == "and") return old & b;
  if (op == "or") return old | b;
  if (op == "xor") return old ^ b;
  if (op == "inc") return less ? old + 1 : 0;
  if (op == "dec") return old == 0 || old > b ? b : old - 1;
  if (op == "exch") return b;
  if (op == "cas") return old == b ? c : old;
  throw_fault("not modelled");
}

namespace {

// Returns the distinct elements of `values`, in order, at its start.
std::span<u64> sort_unique(std::span<u64> values) {
  std::ranges::sort(values);
  return {values.begin(), std::unique(values.begin(), values.end())};
}

}  // namespace

// A request is served 128 bytes at a time, and each bank gives one word per wavefront.
void count_shared(Warp& warp, u32 lanes, const u64* addresses, u32 bytes) {
  if (!get_device().stats_path || !lanes) return;
  const u32 width = std::min(32u, 128 / bytes);
  for (u32 first = 0; first < 32; first += width) {
    u64 words[32];
    size_t word_count = 0;
    FOR_LANES(lane, lanes & (kAllLanes >> (32 - width)) << first)
    for (u32 b = 0; b < bytes; b += 4) words[word_count++] = u32(addresses[lane] + b) / 4;
    int banks[32] = {};
    for (u64 word : sort_unique({words, word_count})) ++banks[word % 32];
    get_grid(warp).stats.wavefronts += std::ranges::max(banks);
    get_grid(warp).stats.ideal_wavefronts += word_count > 0;
  }
}

void count_global(Warp& warp, u32 lanes, const u64* addresses, u32 bytes) {
  if (!get_device().stats_path) return;
  u64 active_addresses[32];
  size_t address_count = 0;
  FOR_LANES(lane, lanes) active_addresses[address_count++] = addresses[lane];
  const std::span<u64> distinct = sort_unique({active_addresses, address_count});
  for (size_t i = 0; i < distinct.size(); ++i)
    get_grid(warp).stats.sectors += i == 0 || distinct[i] / 32 != distinct[i - 1] / 32;
  get_grid(warp).stats.sector_bytes_used += distinct.size() * bytes;
}

Executor compile_memory(Instruction& instruction) {
  if (instruction.name == "ld" || instruction.name == "ldu" || instruction.name == "st")
    return compile_load_store(instruction);
  if (instruction.name == "atom" || instruction.name == "red") return compile_atomic(instruction);
  if (instruction.name == "cvta" || instruction.name == "mapa" || instruction.name == "getctarank" ||
      instruction.name == "isspacep")
    return compile_address_conversion(instruction);
  return {};
}
