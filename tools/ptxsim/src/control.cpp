// Branches, calls, barriers, fences and warp-wide exchanges.
#include <cstring>
#include <numeric>
#include <set>

#include "machine.h"

void Block::complete_barrier_phase(Barrier& b) {
  if (!b.arrived || b.arrived < (b.expected ? b.expected : active_warp_count * 32)) return;
  b = {.phase = b.phase + 1, .result = b.votes, .result_voter_count = b.voter_count};
}

namespace {

void exit_lanes(Warp& warp, u32 lanes) {
  Block& b = *warp.block;
  warp.active_lanes &= ~lanes;
  ++get_grid(warp).progress;
  FOR_LANES(lane, lanes) {
    Thread& t = warp.threads[lane];
    t.copies.commit(), t.copies.complete(t.copies.committed);
    b.cluster->arrived -= t.cluster_phase > b.cluster->phase;
  }
  b.cluster->active_thread_count -= std::popcount(lanes);
  b.cluster->complete_barrier_phase();
  if (warp.active_lanes) return;
  if (--b.active_warp_count) {
    for (auto& barrier : b.barriers) b.complete_barrier_phase(barrier);
    return;
  }
  for (const Block::Word& word : b.words)
    if (word.writers) throw_fault("the block exits while a copy into it is in flight");
  for (const Warp& other : b.warps)
    if (other.max_regs != b.warps[other.index & ~3].max_regs)
      throw_fault("only a part of a warpgroup ran a setmaxnreg");
}

// Copies between a caller's parameter slots and the callee's (offset, bytes) pairs.
void copy_call_parameters(Warp& warp, int lane, const Operand& outer, const Operand& inner, bool is_call) {
  u8* local = warp.threads[lane].local.data();
  for (size_t i = 0; i < outer.regs.size(); ++i) {
    u8 *a = local + warp.reg(outer.regs[i])[lane], *b = local + warp.reg(inner.regs[2 * i])[lane];
    memcpy(is_call ? b : a, is_call ? a : b, warp.reg(inner.regs[2 * i + 1])[lane]);
  }
}

const char* read_string(u64 address) {
  return reinterpret_cast<const char*>(get_device().translate_global(address, 1, false));
}

void device_printf(const char* format, const u8* arguments) {
  for (const char* p = format; *p; ++p) {
    if (*p != '%' || *++p == '%') {
      putchar(*p);
      continue;
    }
    const std::string spec = "%" + std::string(p, strcspn(p, "cdiouxXeEfgGaAps") + 1);
    p += spec.size() - 2;
    const bool is_float = strchr("eEfgGaA", *p),
               is_64_bit = is_float || strchr("ps", *p) || spec.find('l') != spec.npos;
    arguments += -u64(arguments) % (is_64_bit ? 8 : 4);
    u64 value = 0;
    memcpy(&value, arguments, is_64_bit ? 8 : 4), arguments += is_64_bit ? 8 : 4;
    if (*p == 's') value = u64(read_string(value));
    is_float ? printf(spec.c_str(), std::bit_cast<double>(value)) : printf(spec.c_str(), value);
  }
  fflush(stdout);
}

Executor compile_call(const Instruction& instruction) {
  return [instruction](Warp& warp, u32 lanes) {
    FOR_LANES(lane, lanes) {
      u8* local = warp.threads[lane].local.data();
      auto argument = [&](int i) { return local + warp.reg(instruction.operands[1].regs[i])[lane]; };
      auto text = [&](int i) { return read_string(*reinterpret_cast<u64*>(argument(i))); };
      auto word = [&](int i) { return *reinterpret_cast<u32*>(argument(i)); };
      if (instruction.callee == "__assertfail")
        throw_fault("device assert failed: ", text(0), " in ", text(1), ":", word(2));
      if (instruction.callee == "vprintf") {
        device_printf(text(0), local + word(1));
        continue;
      }
      if (instruction.targets.empty()) throw_fault("not modelled: call of ", instruction.callee);
      copy_call_parameters(warp, lane, instruction.operands[1], instruction.operands[3], true);
      warp.threads[lane].calls.push_back(warp.at), warp.pc[lane] = instruction.targets[0];
    }
  };
}

void return_lanes(Warp& warp, u32 lanes) {
  FOR_LANES(lane, lanes) {
    std::vector<int>& calls = warp.threads[lane].calls;
    if (calls.empty()) continue;
    const Instruction& site = get_grid(warp).kernel.code[calls.back()];
    copy_call_parameters(warp, lane, site.operands[0], site.operands[2], false);
    warp.pc[lane] = calls.back() + 1, calls.pop_back(), lanes &= ~(1u << lane);
  }
  if (lanes) exit_lanes(warp, lanes);
}

// Resumes the lanes in `waiting`, which are blocked at the same kind of instruction, possibly at different pcs.
void unblock_lanes(Warp& warp, u32 waiting) {
  FOR_LANES(lane, waiting)++ warp.pc[lane];
  warp.blocked_lanes &= ~waiting;
}

Executor compile_warp_barrier(const Instruction& instruction) {
  return [members = instruction.reg(0)](Warp& warp, u32 lanes) {
    const u32 group = warp.reg(members)[__builtin_ctz(lanes)] & warp.active_lanes;
    warp.at_warp_sync |= lanes;
    if (group & ~warp.at_warp_sync) return warp.retry(lanes);
    unblock_lanes(warp, group & ~lanes), warp.at_warp_sync &= ~(group | lanes);
  };
}

Executor compile_block_barrier(const Instruction& instruction) {
  const bool reduces = instruction.has_modifier("red"), waits = !instruction.has_modifier("arrive"),
             all = instruction.has_modifier("and"), is_popc = instruction.has_modifier("popc");
  const bool has_thread_count = instruction.operands.size() == (reduces ? 4 : 2);
  return [=, id = instruction.reg(reduces), size = instruction.reg(reduces + 1), vote = instruction.operands.back(),
          d = instruction.reg(0)](Warp& warp, u32 lanes) {
    const int first = __builtin_ctz(lanes);
    if (u32(warp.reg(id)[first]) > 15) throw_fault("a barrier id must be at most 15, got ", u32(warp.reg(id)[first]));
    Block::Barrier& b = warp.block->barriers[u32(warp.reg(id)[first])];
    if (warp.barrier_phase < 0) {
      if (warp.active_lanes & ~(warp.at_barrier |= lanes)) return warp.retry(lanes);
      const u32 expected = has_thread_count ? warp.reg(size)[first] : 0;
      if (expected % 32 || (b.arrived && b.expected != expected))
        throw_fault("a barrier's thread count must be a multiple of 32, and the same in every warp, got ", expected);
      warp.barrier_phase = b.phase, b.expected = expected, b.arrived += 32;
      if (reduces) FOR_LANES(lane, warp.active_lanes)
      ++b.voter_count, b.votes += (warp.reg(vote.regs[0])[lane] & 1) ^ vote.negated;
      warp.block->complete_barrier_phase(b);
    }
    if (waits && warp.barrier_phase == b.phase) return warp.retry(lanes);
    if (reduces) FOR_LANES(lane, warp.active_lanes)
    warp.reg(d)[lane] = is_popc ? b.result : all ? b.result == b.result_voter_count : b.result > 0;
    unblock_lanes(warp, warp.at_barrier & ~lanes), warp.at_barrier = 0, warp.barrier_phase = -1;
  };
}

Executor compile_cluster_barrier(const Instruction& instruction) {
  return [arrives = instruction.has_modifier("arrive")](Warp& warp, u32 lanes) {
    Cluster& c = *warp.block->cluster;
    FOR_LANES(lane, lanes) {
      u32& phase = warp.threads[lane].cluster_phase;
      if (arrives && phase > c.phase) throw_fault("a second cluster arrive without a wait");
      if (arrives) phase = c.phase + 1, ++c.arrived, ++c.grid->progress;
      else if (phase > c.phase) warp.retry(1u << lane);
    }
    c.complete_barrier_phase();
  };
}

// An exchange among the lanes named by the last operand, which may reach the same kind of instruction at
// different pcs; `f` gives one lane's value and predicate.
template <class F>
Executor compile_exchange(const Instruction& instruction, F f) {
  const u64 kind = std::hash<std::string>()(
      std::accumulate(instruction.modifiers.begin(), instruction.modifiers.end(), instruction.name));
  return [f, kind, d = instruction.operands[0].regs, a = instruction.reg(1), negates = instruction.operands[1].negated,
          members = instruction.reg(instruction.operands.size() - 1)](Warp& warp, u32 lanes) {
    if (!warp.matched_lanes) {
      FOR_LANES(lane, lanes)
      warp.exchange_values[lane] = warp.reg(a)[lane] ^ negates,
      warp.exchange_keys[lane] = kind + u32(warp.reg(members)[lane]);
      warp.arrived_lanes |= lanes, warp.active_lanes_at_match = warp.active_lanes;
      FOR_LANES(lane, lanes) {
        const u32 group = warp.reg(members)[lane] & warp.active_lanes;
        if (!(group >> lane & 1)) throw_fault("lane ", lane, " is not in its own member mask");
        bool complete = !(group & ~warp.arrived_lanes);
        FOR_LANES(other, complete ? group : 0) complete &= warp.exchange_keys[other] == warp.exchange_keys[lane];
        if (complete) warp.matched_lanes |= group, warp.arrived_lanes &= ~group, warp.blocked_lanes &= ~group;
      }
    }
    warp.retry(lanes & ~warp.matched_lanes);
    FOR_LANES(lane, lanes & warp.matched_lanes) {
      const auto [value, predicate] = f(warp, lane, warp.reg(members)[lane] & warp.active_lanes_at_match);
      warp.reg(d[0])[lane] = value;
      if (d.size() > 1) warp.reg(d[1])[lane] = predicate;
    }
    warp.matched_lanes &= ~lanes;
  };
}

Executor compile_warp_collective(const Instruction& instruction) {
  using Result = std::pair<u64, bool>;
  const int b = instruction.reg(2), c = instruction.reg(3);
  const bool up = instruction.has_modifier("up"), down = instruction.has_modifier("down"),
             butterfly = instruction.has_modifier("bfly"), all = instruction.has_modifier("all"),
             any = instruction.has_modifier("any");
  if (instruction.name == "elect")
    return compile_exchange(instruction, [](Warp&, int lane, u32 group) {
      return Result(__builtin_ctz(group), lane == __builtin_ctz(group));
    });
  if (instruction.name == "shfl")
    return compile_exchange(instruction, [=](Warp& warp, int lane, u32 group) {
      const int delta = warp.reg(b)[lane] & 31, segment = warp.reg(c)[lane] >> 8 & 31,
                bound = (lane & segment) | (warp.reg(c)[lane] & 31 & ~segment);
      const int source = up          ? lane - delta
                         : down      ? lane + delta
                         : butterfly ? lane ^ delta
                                     : (lane & segment) | (delta & ~segment);
      const bool valid = up ? source >= bound : source <= bound;
      return Result(!valid                ? warp.exchange_values[lane]
                    : group >> source & 1 ? warp.exchange_values[source]
                                          : ~0ull,
                    valid);
    });
  if (instruction.name == "vote")
    return compile_exchange(instruction, [=, uni = instruction.has_modifier("uni")](Warp& warp, int, u32 group) {
      u32 votes = 0;
      FOR_LANES(lane, group) votes |= u32(warp.exchange_values[lane] & 1) << lane;
      return Result(all ? votes == group : any ? votes != 0 : uni ? !votes || votes == group : votes, false);
    });
  const Type t = instruction.types[0];
  if (instruction.name == "match")
    return compile_exchange(instruction, [=](Warp& warp, int own_lane, u32 group) {
      u32 matching_lanes = 0;
      FOR_LANES(lane, group)
      matching_lanes |= u32(t.truncate(warp.exchange_values[lane]) == t.truncate(warp.exchange_values[own_lane]))
                        << lane;
      return Result(all && matching_lanes != group ? 0 : matching_lanes, matching_lanes == group);
    });
  return compile_exchange(instruction, [=, op = instruction.modifiers[1]](Warp& warp, int, u32 group) {
    u64 total = warp.exchange_values[__builtin_ctz(group)];
    FOR_LANES(lane, group & (group - 1)) total = apply_atomic_op(op, t, total, warp.exchange_values[lane]);
    return Result(total, false);
  });
}

// setmaxnreg.inc waits, on hardware too, until other warps of the block have released enough registers.
Executor compile_setmaxnreg(const Instruction& instruction) {
  return [is_increase = instruction.has_modifier("inc"), count = instruction.reg(0)](Warp& warp, u32 lanes) {
    if (!warp.wait_for_convergence(lanes) || !warp.max_regs) return;
    const int change = int(warp.reg(count)[0]) - warp.max_regs;
    if (is_increase && change > warp.block->free_regs) return warp.retry(lanes);
    if (is_increase ? change < 0 : change > 0)
      throw_fault("setmaxnreg goes the wrong way: the warp has ", warp.max_regs, " registers");
    warp.block->free_regs -= change, warp.max_regs += change, ++get_grid(warp).progress;
  };
}

}  // namespace

Executor compile_control(Instruction& instruction) {
  static const std::set<std::string> no_op_instructions{"membar",         "fence",        "prefetch",     "prefetchu",
                                                        "griddepcontrol", "createpolicy", "applypriority"};
  static const std::set<std::string> collectives{"shfl", "vote", "match", "redux", "elect"};
  const std::string& op = instruction.name;
  // A proxy fence covers the warp's own stores, and those of others from before it last waited.
  if (op == "fence" && instruction.has_modifier("async"))
    return [](Warp& warp, u32) {
      warp.fence_epoch = warp.block->epoch++,
      warp.block->fence_epoch = std::max(warp.block->fence_epoch, warp.sync_epoch);
    };
  if (op == "fence" && instruction.has_modifier("tensormap::generic") && instruction.has_modifier("acquire"))
    return [address_operand = instruction.operands[0]](Warp& warp, u32 lanes) {
      FOR_LANES(lane, lanes) {
        const u64 address = warp.reg(address_operand.regs[0])[lane] + address_operand.offset;
        if (address)
          memcpy(&warp.block->tensor_maps[address], get_device().translate_global(address, 128, false),
                 sizeof(TensorMap));
      }
    };
  if (op == "griddepcontrol" && instruction.has_modifier("wait"))
    return [](Warp& warp, u32) {
      warp.block->has_waited_for_grid = true;
      get_device().is_before_grid_dependency = false;
    };
  if (no_op_instructions.contains(op)) return [](Warp&, u32) {};
  if (op == "activemask")
    return [d = instruction.reg(0)](Warp& warp, u32 lanes) { FOR_LANES(lane, lanes) warp.reg(d)[lane] = lanes; };
  Executor exec;
  if (op == "bra" || op == "brx")
    exec = [targets = instruction.targets, index = instruction.reg(0)](Warp& warp, u32 lanes) {
      FOR_LANES(lane, lanes) warp.pc[lane] = targets.at(u32(warp.reg(index)[lane]));
    };
  if (op == "call") exec = compile_call(instruction);
  if (op == "ret") exec = return_lanes;
  if (op == "exit") exec = exit_lanes;
  if (op == "trap" || op == "brkpt") exec = [](Warp&, u32) { throw_fault("the kernel trapped"); };
  if (op == "nanosleep") exec = [](Warp& warp, u32 lanes) { warp.block_lanes(lanes); };
  if (op == "setmaxnreg") exec = compile_setmaxnreg(instruction);
  if (op == "bar" || op == "barrier")
    exec = instruction.has_modifier("warp")      ? compile_warp_barrier(instruction)
           : instruction.has_modifier("cluster") ? compile_cluster_barrier(instruction)
                                                 : compile_block_barrier(instruction);
  if (collectives.contains(op)) exec = compile_warp_collective(instruction);
  instruction.may_yield = bool(exec), instruction.synchronizes = op.starts_with("bar") &&
                                                                 !instruction.has_modifier("warp") &&
                                                                 !instruction.has_modifier("arrive");
  return exec;
}
