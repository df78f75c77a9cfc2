// Tensor-core instructions: ldmatrix, stmatrix, movmatrix, mma and wgmma.
#include <cstring>

#include "machine.h"

namespace {

struct Shape {
  int m = 0, n = 0, k = 0;
  explicit Shape(const Instruction& instruction) {
    for (const std::string& modifier : instruction.modifiers)
      if (sscanf(modifier.c_str(), "m%dn%dk%d", &m, &n, &k) >= 2) break;
  }
};

bool wait_for_full_warp(Warp& warp, u32 lanes) {
  if (warp.active_lanes != kAllLanes) throw_fault("a tensor-core instruction in a warp with inactive lanes");
  return warp.wait_for_convergence(lanes);
}

// Lane l holds elements (l / 4, 2 * (l % 4)) and the next of each 8 x 8 matrix.
Executor compile_matrix_move(const Instruction& instruction) {
  if (!instruction.has_modifier("m8n8") || !instruction.has_modifier("b16")) return {};
  const bool load = instruction.name == "ldmatrix", store = instruction.name == "stmatrix",
             transposed = instruction.has_modifier("trans");
  return [=, space = get_space(instruction), values = instruction.operands[store].regs,
          other = instruction.operands[!store]](Warp& warp, u32 lanes) {
    if (!wait_for_full_warp(warp, lanes)) return;
    u64 addresses[32];
    for (int lane = 0; lane < 32; ++lane) addresses[lane] = warp.reg(other.regs[0])[lane] + other.offset;
    if (load && get_device().arch == 75)
      for (int lane = 0; lane < 32; ++lane) resolve(warp, lane, space, addresses[lane], 16, false);  // unused lanes too
    for (size_t i = 0; i < values.size(); ++i) {
      u16 register_matrix[8][8], *rows[8];
      for (int r = 0; r < 8; ++r) {
        const int lane = 8 * i + r;
        rows[r] = load || store
                      ? reinterpret_cast<u16*>(resolve(warp, lane, Space::shared,
                                                       get_shared_address(warp, space, addresses[lane]), 16, store))
                      : register_matrix[r];
      }
      if (!load && !store)
        for (int e = 0; e < 64; ++e) register_matrix[e / 8][e % 8] = addresses[e / 2] >> 16 * (e % 2);
      for (int e = 0; e < 64; ++e) {
        u16& element = transposed ? rows[e % 8][e / 8] : rows[e / 8][e % 8];
        u64& reg = warp.reg(values[i])[e / 2];
        if (store) element = reg >> 16 * (e % 2);
        else reg = e % 2 ? reg | u64(element) << 16 : element;
      }
    }
    if (load || store) count_shared(warp, kAllLanes >> (32 - 8 * values.size()), addresses, 16);
    get_grid(warp).progress += store;
  };
}

template <class T>
struct MmaState {
  static constexpr int kPitch = 256 + 8;  // a power of two would map a column to one cache set
  using RowChunk [[gnu::vector_size(8 * sizeof(T)), gnu::may_alias]] = T;
  alignas(RowChunk) T a[16][32], b[32][kPitch], d[16][kPitch];

  // A is `rows` x k; B is k x 8 and is read with rows == 0.
  void read_fragment(Warp& warp, const std::vector<int>& regs, Type t, int rows) {
    const int packed = std::max(1, 32 / t.bits), halves = rows == 16 ? 2 : 1;
    for (size_t i = 0; i < regs.size(); ++i)
      for (int j = 0; j < packed; ++j) {
        const u64* source = warp.reg(regs[i]);
        const int first_k = i / halves * 4 * packed + j, first_row = 8 * (i % halves);
        for (int lane = 0; lane < 32; ++lane) {
          const int k = first_k + lane % 4 * packed;
          (rows ? a[first_row + lane / 4][k] : b[k][lane / 4]) = t.decode(source[lane] >> j * t.bits);
        }
      }
  }

  void multiply(Warp& warp, Shape s, Type t, const std::vector<int>& source_registers,
                const std::vector<int>& destination_registers, bool accumulate, T sign = 1) {
    auto element = [&](int i, int lane) -> T& {
      return d[lane / 4 + 8 * (i / 2 % 2)][i / 4 * 8 + lane % 4 * 2 + i % 2];
    };
    const size_t packed = t.bits == 16 ? 2 : 1;
    const bool f32 = t.is_float() && t.bits == 32;
    for (size_t i = 0; i < source_registers.size() * packed; ++i)
      for (int lane = 0; lane < 32; ++lane) {
        const u64 raw = warp.reg(source_registers[i / packed])[lane] >> i % packed * 16;
        element(i, lane) = !accumulate ? 0 : f32 ? std::bit_cast<float>(u32(raw)) : t.decode(raw);
      }
    for (int n = 0; n < s.n; n += 8)
      for (int m = 0; m < s.m; m += 8) {
        RowChunk sums[8];
        for (int i = 0; i < 8; ++i) sums[i] = reinterpret_cast<RowChunk&>(d[m + i][n]);
        for (int k = 0; k < s.k; ++k) {
          const RowChunk b_chunk = sign * reinterpret_cast<RowChunk&>(b[k][n]);
          for (int i = 0; i < 8; ++i) sums[i] += a[m + i][k] * b_chunk;
        }
        for (int i = 0; i < 8; ++i) reinterpret_cast<RowChunk&>(d[m + i][n]) = sums[i];
      }
    for (size_t i = 0; i < destination_registers.size() * packed; ++i)
      for (int lane = 0; lane < 32; ++lane) {
        const u64 raw = f32            ? std::bit_cast<u32>(float(element(i, lane)))
                        : t.is_float() ? t.encode(element(i, lane))
                                       : u64(s64(element(i, lane)));
        u64& reg = warp.reg(destination_registers[i / packed])[lane];
        reg = i % packed ? reg | raw << 16 : raw;
      }
    warp.block->flops += 2 * s.m * s.n * s.k;
    ++get_grid(warp).progress;
  }
};
MmaState<double> mma_state;

Executor compile_mma(const Instruction& instruction) {
  const Shape s(instruction);
  if (instruction.types.size() != 4 || instruction.types[0].bits != instruction.types[3].bits || s.k > 32 ||
      instruction.has_modifier("sp") || (s.k == 4 && instruction.has_modifier("f16")))
    return {};
  return [=](Warp& warp, u32 lanes) {
    if (!wait_for_full_warp(warp, lanes)) return;
    mma_state.read_fragment(warp, instruction.operands[1].regs, instruction.types[1], s.m);
    mma_state.read_fragment(warp, instruction.operands[2].regs, instruction.types[2], 0);
    mma_state.multiply(warp, s, instruction.types[0], instruction.operands[3].regs, instruction.operands[0].regs, true);
  };
}

// Calls store_element(mn, k, value) for `count` rows of the operand that a wgmma descriptor describes.
template <class Store>
void read_shared_operand(Warp& warp, u64 descriptor, Type t, bool mn_major, int first, int count, int k_extent,
                         Store store_element) {
  const u32 start = (descriptor & 0x3FFF) << 4, leading = (descriptor >> 16 & 0x3FFF) << 4,
            stride = (descriptor >> 32 & 0x3FFF) << 4;
  const u32 span = descriptor >> 62 ? 256 >> (descriptor >> 62) : 0;
  if (descriptor >> 49 & 7) throw_fault("not modelled: a descriptor with a base offset");
  warp.descriptors.back() = warp.descriptors.back() * 0x9E3779B97F4A7C15 + descriptor;
  const int size = t.bytes(), elements_per_chunk = 16 / size;
  for (int mn = first; mn < first + count; mn += mn_major ? elements_per_chunk : 1)
    for (int k = 0; k < k_extent; k += mn_major ? 1 : elements_per_chunk) {
      const u32 offset =
          mn_major
              ? (span ? mn * size / span * leading + mn * size % span + k % 8 * span + k / 8 * stride
                      : mn / elements_per_chunk * stride + k % 8 * 16 + k / 8 * leading)
              : mn / 8 * stride + (span ? mn % 8 * span + k * size : mn % 8 * 16 + k / elements_per_chunk * leading);
      const u8* chunk =
          warp.block->lock_shared(warp.block->rank << 24 | swizzle(start + offset, span), 16, false, warp.wgmmas.open);
      for (int i = 0; i < elements_per_chunk; ++i) {
        const u64 raw = size == 1   ? chunk[i]
                        : size == 2 ? reinterpret_cast<const u16*>(chunk)[i]
                                    : reinterpret_cast<const u32*>(chunk)[i];
        store_element(mn - first + (mn_major ? i : 0), k + (mn_major ? 0 : i), t.decode(raw));
      }
    }
}

Executor compile_wgmma(const Instruction& instruction) {
  Shape s(instruction);
  s.m = 16;  // each warp of the warpgroup computes 16 of the 64 rows
  if (instruction.has_modifier("sp") || instruction.types.size() != 3) return {};
  const bool a_in_registers = instruction.operands[1].regs.size() > 1, may_transpose = instruction.types[1].bits == 16;
  return [=](Warp& warp, u32 lanes) {
    if (!wait_for_full_warp(warp, lanes)) return;
    if (!warp.wgmma_fenced) throw_fault("wgmma before any wgmma.fence");
    auto operand = [&](size_t i) {
      for (int lane = 1; lane < 32; ++lane)
        if (i < 3 && warp.reg(instruction.reg(i))[lane] != warp.reg(instruction.reg(i))[0])
          throw_fault("a wgmma descriptor differs between lanes");
      return warp.reg(instruction.reg(i))[0];
    };
    if (a_in_registers) mma_state.read_fragment(warp, instruction.operands[1].regs, instruction.types[1], 16);
    else
      read_shared_operand(warp, operand(1), instruction.types[1], may_transpose && operand(6), warp.index % 4 * 16, 16,
                          s.k, [](int m, int k, double v) { mma_state.a[m][k] = v; });
    read_shared_operand(warp, operand(2), instruction.types[2],
                        may_transpose && operand(instruction.operands.size() - 1), 0, s.n, s.k,
                        [](int n, int k, double v) { mma_state.b[k][n] = v; });
    const double sign = instruction.types[0].is_float() ? int(operand(4)) * int(operand(5)) : 1;
    mma_state.multiply(warp, s, instruction.types[0], instruction.operands[0].regs, instruction.operands[0].regs,
                       operand(3) & 1, sign);
    for (int r : instruction.operands[0].regs) warp.pending_wgmma[r] = warp.wgmmas.committed + 1;
  };
}

// The four warps of a warpgroup finish a wgmma together, so one warp's wait frees the operands of all.
Executor compile_wgmma_wait(const Instruction& instruction) {
  return [pending_group_count = instruction.reg(0)](Warp& warp, u32 lanes) {
    if (!wait_for_full_warp(warp, lanes)) return;
    if (size_t(warp.index | 3) >= warp.block->warps.size()) throw_fault("wgmma needs a whole warpgroup");
    Warp* group = &warp.block->warps[warp.index & ~3];
    const s64 required_group_count = s64(warp.wgmmas.committed) - u32(warp.reg(pending_group_count)[0]);
    for (int i = 0; i < 4; ++i)
      if (group[i].wgmmas.committed < required_group_count) return warp.retry(lanes);
    for (int i = 0; i < 4 && required_group_count > 0; ++i) {
      if (group[i].descriptors[required_group_count - 1] != warp.descriptors[required_group_count - 1])
        throw_fault("a wgmma descriptor differs between the warps of a warpgroup");
      group[i].wgmmas.complete(required_group_count);
    }
    warp.completed_wgmma_groups = std::max<s64>(warp.completed_wgmma_groups, required_group_count);
  };
}

Executor compile_tensor_core_instruction(const Instruction& instruction) {
  if (instruction.name == "ldmatrix" || instruction.name == "stmatrix" || instruction.name == "movmatrix")
    return compile_matrix_move(instruction);
  if (instruction.name == "mma") return compile_mma(instruction);
  if (instruction.name != "wgmma") return {};
  if (instruction.has_modifier("mma_async")) return compile_wgmma(instruction);
  if (instruction.has_modifier("wait_group")) return compile_wgmma_wait(instruction);
  return [fence = instruction.has_modifier("fence")](Warp& warp, u32 lanes) {
    if (!wait_for_full_warp(warp, lanes)) return;
    if (fence) warp.wgmma_fenced = true;
    else warp.wgmmas.commit(), warp.descriptors.push_back(warp.descriptors.back()), ++get_grid(warp).progress;
  };
}

}  // namespace

Executor compile_matrix(Instruction& instruction) {
  Executor exec = compile_tensor_core_instruction(instruction);
  instruction.may_yield = bool(exec);
  return exec;
}
