// Per-lane integer and floating-point instructions.
#include <algorithm>
#include <cmath>

#include "machine.h"

namespace {

using s128 = __int128;

template <class F>
Executor compile_lanewise(const Instruction& instruction, F f) {
  return [f, d = instruction.reg(0), a = instruction.reg(1), b = instruction.reg(2), c = instruction.reg(3),
          e = instruction.reg(4)](Warp& warp, u32 lanes) {
    u64 *D = warp.reg(d), *A = warp.reg(a), *B = warp.reg(b), *C = warp.reg(c), *E = warp.reg(e);
    const F operation = f;  // a copy, which the stores cannot alias
    if (lanes == kAllLanes) {
#pragma GCC ivdep
      for (int lane = 0; lane < 32; ++lane) D[lane] = operation(A[lane], B[lane], C[lane], E[lane]);
    } else {
      FOR_LANES(lane, lanes) D[lane] = operation(A[lane], B[lane], C[lane], E[lane]);
    }
  };
}
#define LANEWISE(expression) \
  compile_lanewise(instruction, [=](u64 a, u64 b, u64 c, u64 d) -> u64 { return expression; })

RoundingMode get_rounding_mode(const Instruction& instruction) {
  return instruction.has_modifier("rz") || instruction.has_modifier("rzi")   ? RoundingMode::zero
         : instruction.has_modifier("rm") || instruction.has_modifier("rmi") ? RoundingMode::down
         : instruction.has_modifier("rp") || instruction.has_modifier("rpi") ? RoundingMode::up
         : instruction.has_modifier("rna")                                   ? RoundingMode::away
                                                                             : RoundingMode::nearest;
}

double flush_subnormal(double x) { return std::fabs(x) < 0x1p-126 ? std::copysign(0, x) : x; }

// The rounding, flushing and saturation modifiers of a floating-point instruction.
struct FloatModifiers {
  RoundingMode round;
  bool ftz, sat, relu, satfinite;
  explicit FloatModifiers(const Instruction& instruction)
      : round(get_rounding_mode(instruction)),
        ftz(instruction.has_modifier("ftz") && !instruction.has_modifier("f64")),
        sat(instruction.has_modifier("sat")),
        relu(instruction.has_modifier("relu")),
        satfinite(instruction.has_modifier("satfinite")) {}
  double read(Type t, u64 v) const { return ftz ? flush_subnormal(t.decode(v)) : t.decode(v); }
  u64 write(Type t, double x) const {
    if (sat) x = fmin(fmax(x, 0), 1);
    if (relu && x < 0) x = 0;
    return t.encode(ftz ? flush_subnormal(x) : x, round, satfinite);
  }
};

template <class F>
Executor compile_floatwise(const Instruction& instruction, F f) {
  return compile_lanewise(instruction,
                          [f, t = instruction.types[0], m = FloatModifiers(instruction)](u64 a, u64 b, u64 c, u64) {
                            u64 out = 0;
                            for (int s = 0; s < t.vector_length * t.bits; s += t.bits)
                              out |= m.write(t, f(m.read(t, a >> s), m.read(t, b >> s), m.read(t, c >> s))) << s;
                            return out;
                          });
}
#define FLOATWISE(expression) \
  compile_floatwise(instruction, [=](double a, double b, double c) -> double { return expression; })

Executor compile_float(const Instruction& instruction) {
  const std::string& op = instruction.name;
  const bool nan = instruction.has_modifier("NaN"), approx = instruction.has_modifier("approx");
  if ((op == "min" || op == "max") && instruction.operands.size() > 3) return {};
  if (op == "fma" && instruction.has_modifier("rn") && instruction.has_modifier("f32") &&
      !instruction.has_modifier("sat"))
    return compile_lanewise(
        instruction, [subnormal_mask = instruction.has_modifier("ftz") ? 1u << 31 : ~0u](u64 a, u64 b, u64 c, u64) {
          auto flush_bits = [=](u32 x) { return x & 0x7F800000 ? x : x & subnormal_mask; };
          auto to_float = [=](u32 x) { return std::bit_cast<float>(flush_bits(x)); };
          return flush_bits(std::bit_cast<u32>(fmaf(to_float(a), to_float(b), to_float(c))));
        });
  if (op == "add") return FLOATWISE(a + b);
  if (op == "sub") return FLOATWISE(a - b);
  if (op == "mul") return FLOATWISE(a * b);
  if (op == "fma" || op == "mad") return FLOATWISE(std::fma(a, b, c));
  if (op == "div") return FLOATWISE(approx && std::fabs(b) > 0x1p126 ? a * flush_subnormal(1 / b) : a / b);
  if (op == "neg") return FLOATWISE(-a);
  if (op == "abs") return FLOATWISE(std::fabs(a));
  if (op == "min" || op == "max")
    return compile_floatwise(instruction, [nan, is_min = op == "min", xorsign = instruction.has_modifier("xorsign")](
                                              double a, double b, double) {
      if (std::isunordered(a, b) && nan) return double(NAN);
      if (xorsign)
        return std::copysign(is_min ? fmin(fabs(a), fabs(b)) : fmax(fabs(a), fabs(b)),
                             std::signbit(a) != std::signbit(b) ? -1 : 1);
      return a == b ? (std::signbit(a) == is_min ? a : b) : is_min ? fmin(a, b) : fmax(a, b);  // -0 is below +0
    });
  if (op == "copysign") return FLOATWISE(std::copysign(b, a));
  if (op == "rcp") return FLOATWISE(1 / a);
  if (op == "sqrt") return FLOATWISE(std::sqrt(a));
  if (op == "rsqrt") return FLOATWISE(1 / std::sqrt(a));
  if (op == "ex2") return FLOATWISE(std::exp2(a));
  if (op == "lg2") return FLOATWISE(std::log2(a));
  if (op == "sin") return FLOATWISE(std::sin(a));
  if (op == "cos") return FLOATWISE(std::cos(a));
  const Type t = instruction.types[0], tf32 = Type::from_name("tf32");  // tanh.approx guarantees only 2^-11
  if (op == "tanh") return FLOATWISE(tf32.decode(tf32.encode(std::tanh(a))));
  if (op != "testp") return {};
  if (instruction.has_modifier("finite")) return LANEWISE(std::isfinite(t.decode(a)));
  if (instruction.has_modifier("infinite")) return LANEWISE(std::isinf(t.decode(a)));
  if (instruction.has_modifier("number")) return LANEWISE(!std::isnan(t.decode(a)));
  if (instruction.has_modifier("notanumber")) return LANEWISE(std::isnan(t.decode(a)));
  return {};
}

u64 make_low_mask(u64 n) { return n >= 64 ? ~0ull : (1ull << n) - 1; }

u64 extract_bit_field(Type t, u64 a, u32 position, u32 length) {
  const u64 field = (t.kind == 's'   ? u64(s64(t.extend(a)) >> std::min(position, 63u))
                     : position > 63 ? 0
                                     : t.truncate(a) >> position) &
                    make_low_mask(length);
  return t.kind == 's' && length && length < 64 && field >> (length - 1) ? field | ~make_low_mask(length) : field;
}

u64 permute_bytes(u64 a, u64 b, u64 selectors) {
  u64 out = 0;
  for (int i = 0; i < 4; ++i, selectors >>= 4) {
    const u8 byte = (b << 32 | u32(a)) >> 8 * (selectors & 7);
    out |= u64(selectors & 8 ? (byte & 0x80 ? 0xFF : 0) : byte) << 8 * i;
  }
  return out;
}

u64 apply_truth_table(u64 a, u64 b, u64 c, u64 table) {
  u64 out = 0;
  for (int i = 0; i < 8; ++i)
    if (table >> i & 1) out |= (i & 4 ? a : ~a) & (i & 2 ? b : ~b) & (i & 1 ? c : ~c);
  return out;
}

u64 reverse_bits(u64 a, int bits) {
  u64 out = 0;
  for (int i = 0; i < bits; ++i) out |= (a >> i & 1) << (bits - 1 - i);
  return out;
}

u64 find_nth_set_bit(u32 mask, u32 base, int offset) {
  for (int left = std::max(std::abs(offset), 1); base < 32; base += offset > 0 ? 1 : offset ? -1 : 32)
    if (mask >> base & 1 && !--left) return base;
  return ~0ull;
}

// dp4a and dp2a: a dot product of the parts of `a` with bytes of `b`.
Executor compile_dot(const Instruction& instruction) {
  const int count = instruction.name == "dp4a" ? 4 : 2, first = instruction.has_modifier("hi") ? 2 : 0;
  return compile_lanewise(instruction, [=, x = Type{instruction.types[0].kind, 32 / count},
                                        y = Type{instruction.types[1].kind, 8}](u64 a, u64 b, u64 c, u64) {
    for (int i = 0; i < count; ++i) c += x.extend(a >> i * x.bits) * y.extend(b >> (first + i) * 8);
    return c;
  });
}

Executor compile_carry_arithmetic(const Instruction& instruction) {
  const bool subtract = instruction.name.starts_with("sub"), multiply = instruction.name.starts_with("mad"),
             high = instruction.has_modifier("hi");
  const bool carry_in = instruction.name.back() == 'c', carry_out = instruction.has_modifier("cc");
  return [=, t = instruction.types[0], d = instruction.reg(0), a = instruction.reg(1), b = instruction.reg(2),
          c = instruction.reg(3)](Warp& warp, u32 lanes) {
    FOR_LANES(lane, lanes) {
      s128 x = t.truncate(warp.reg(a)[lane]), y = t.truncate(warp.reg(b)[lane]);
      if (multiply) x = t.truncate((unsigned __int128)(x)*y >> (high ? t.bits : 0)), y = t.truncate(warp.reg(c)[lane]);
      y += carry_in && warp.threads[lane].carry;
      const s128 sum = subtract ? x - y : x + y;
      warp.reg(d)[lane] = sum;
      if (carry_out) warp.threads[lane].carry = sum >> t.bits;
    }
  };
}

Executor compile_integer(const Instruction& instruction) {
  const std::string& op = instruction.name;
  const Type t = instruction.types[0];
  const bool is_signed = t.kind == 's', clamp = instruction.has_modifier("clamp"), left = instruction.has_modifier("l"),
             relu = instruction.has_modifier("relu");
  auto value = [=](u64 v) { return is_signed ? s128(s64(t.extend(v))) : s128(t.truncate(v)); };
  if (instruction.has_modifier("cc") || op == "addc" || op == "subc" || op == "madc")
    return compile_carry_arithmetic(instruction);
  if (instruction.has_modifier("sat")) return {};
  if (op == "add") return LANEWISE(a + b);
  if (op == "sub") return LANEWISE(a - b);
  if (op == "mul" || op == "mad")
    return instruction.has_modifier("hi") ? LANEWISE(u64((unsigned __int128)(value(a)) * value(b) >> t.bits) + c)
                                          : LANEWISE(t.extend(a) * t.extend(b) + c);
  if (op == "mul24" || op == "mad24")
    return compile_lanewise(
        instruction, [x = Type{t.kind, 24}, shift = instruction.has_modifier("hi") * 16](u64 a, u64 b, u64 c, u64) {
          return (x.extend(a) * x.extend(b) >> shift) + c;
        });
  if (op == "div") return LANEWISE(value(b) ? u64(value(a) / value(b)) : ~0ull);
  if (op == "rem") return LANEWISE(value(b) ? u64(value(a) % value(b)) : a);
  if (op == "neg") return LANEWISE(-a);
  if (op == "abs") return LANEWISE(value(a) < 0 ? -a : a);
  if (op == "min") return LANEWISE(relu && std::min(value(a), value(b)) < 0 ? 0 : value(a) < value(b) ? a : b);
  if (op == "max") return LANEWISE(relu && std::max(value(a), value(b)) < 0 ? 0 : value(a) < value(b) ? b : a);
  if (op == "and" || op == "or" || op == "xor") {
    const u64 p = -u64(instruction.operands[1].negated), q = -u64(instruction.operands[2].negated);
    return op == "and"  ? LANEWISE((a ^ p) & (b ^ q))
           : op == "or" ? LANEWISE((a ^ p) | (b ^ q))
                        : LANEWISE(a ^ p ^ b ^ q);
  }
  if (op == "not") return LANEWISE(~a);
  if (op == "cnot") return LANEWISE(!t.truncate(a));
  if (op == "shl") return LANEWISE(u32(b) > 63 ? 0 : a << u32(b));
  if (op == "shr") return LANEWISE(u64(value(a) >> std::min(u32(b), 64u)));
  if (op == "shf")
    return compile_lanewise(instruction, [=](u64 a, u64 b, u64 c, u64) {
      const u64 both = b << 32 | u32(a), n = clamp ? std::min(u32(c), 32u) : c & 31;
      return left ? both << n >> 32 : both >> n;
    });
  if (op == "bfe") return LANEWISE(extract_bit_field(t, a, u8(b), u8(c)));
  if (op == "bfi")
    return LANEWISE(u8(c) > 63 ? b : (b & ~(make_low_mask(u8(d)) << u8(c))) | (a & make_low_mask(u8(d))) << u8(c));
  if (op == "bmsk")
    return clamp ? LANEWISE(u32(a) > 31 ? 0 : make_low_mask(u32(b)) << u32(a))
                 : LANEWISE(make_low_mask(b & 31) << (a & 31));
  if (op == "szext") return LANEWISE(extract_bit_field(t, a, 0, clamp ? std::min(u32(b), 32u) : b & 31));
  if (op == "prmt" && instruction.modifiers.size() == 1) return LANEWISE(permute_bytes(a, b, c));
  if (op == "lop3" && instruction.modifiers.size() == 1) return LANEWISE(apply_truth_table(a, b, c, d));
  if (op == "popc") return LANEWISE(std::popcount(t.truncate(a)));
  if (op == "clz") return LANEWISE(t.bits - std::bit_width(t.truncate(a)));
  if (op == "fns") return LANEWISE(find_nth_set_bit(a, b, c));
  if (op == "brev") return LANEWISE(reverse_bits(a, t.bits));
  if (op == "bfind")
    return compile_lanewise(instruction,
                            [=, shift = instruction.has_modifier("shiftamt")](u64 a, u64, u64, u64) -> u64 {
                              const int width = std::bit_width(t.truncate(value(a) < 0 ? ~a : a));
                              return !width ? -1 : shift ? t.bits - width : width - 1;
                            });
  return {};
}

Executor compile_compare(const Instruction& instruction) {
  const Type t = instruction.types.back(), out = instruction.types[0];
  static const std::map<std::string, int> ordering_masks{
      // bits: less, equal, greater, unordered
      {"lt", 1}, {"lo", 1},  {"eq", 2},  {"le", 3},  {"ls", 3},   {"gt", 4},   {"hi", 4},   {"ne", 5},   {"ge", 6},
      {"hs", 6}, {"num", 7}, {"nan", 8}, {"ltu", 9}, {"equ", 10}, {"leu", 11}, {"gtu", 12}, {"neu", 13}, {"geu", 14}};
  int accepted_orderings = 0;
  for (const std::string& modifier : instruction.modifiers)
    if (ordering_masks.contains(modifier)) accepted_orderings = ordering_masks.at(modifier);
  const char logic = instruction.has_modifier("and") ? '&' : instruction.has_modifier("xor") ? '^' : '|';
  const bool negates = instruction.operands.size() > 3 && instruction.operands[3].negated,
             is_set = instruction.name == "set";
  if (!t.is_float() && !is_set && instruction.operands.size() == 3 && instruction.operands[0].regs.size() == 1) {
    // The common case, vectorised. Flipping the sign bit gives signed values the order of unsigned ones.
    const u64 sign = u64(t.kind == 's') << 63, shift = 64 - t.bits;
    return compile_lanewise(instruction, [=](u64 a, u64 b, u64, u64) -> u64 {
      const u64 x = a << shift ^ sign, y = b << shift ^ sign;
      return u64(accepted_orderings) >> (u64(x >= y) + u64(x > y)) & 1;
    });
  }
  const Type scalar_type = out.vector_length == 2 ? Type{'f', out.bits, out.exponent, out.mantissa} : out;
  const u64 true_value = !is_set          ? 1
                         : out.is_float() ? scalar_type.encode(1)
                                          : make_low_mask(t.vector_length == 2 ? 16 : 32);
  return [=, m = FloatModifiers(instruction), d = instruction.operands[0].regs, a = instruction.reg(1),
          b = instruction.reg(2), c = instruction.reg(3)](Warp& warp, u32 lanes) {
    FOR_LANES(lane, lanes) {
      auto test = [&](int shift) -> bool {
        const u64 x = warp.reg(a)[lane] >> shift, y = warp.reg(b)[lane] >> shift;
        const std::partial_ordering order = t.is_float()    ? m.read(t, x) <=> m.read(t, y)
                                            : t.kind == 's' ? s64(t.extend(x)) <=> s64(t.extend(y))
                                                            : t.truncate(x) <=> t.truncate(y);
        return accepted_orderings & (order < 0 ? 1 : order == 0 ? 2 : order > 0 ? 4 : 8);
      };
      const bool other = (warp.reg(c)[lane] & 1) ^ negates, first = test(0),
                 second = t.vector_length == 2 ? test(16) : !first;
      auto join = [&](bool p) {
        return (logic == '&' ? p && other : logic == '^' ? p != other : p || other) ? true_value : 0;
      };
      warp.reg(d[0])[lane] = join(first) | (is_set && t.vector_length == 2 ? join(second) << 16 : 0);
      if (d.size() > 1) warp.reg(d[1])[lane] = join(second);
    }
  };
}

Executor compile_convert(const Instruction& instruction) {
  if (instruction.types.size() != 2 || instruction.has_modifier("pack")) return {};
  const Type to = instruction.types[0], from = instruction.types[1];
  const FloatModifiers m(instruction);
  const bool rounds_to_integer = instruction.has_modifier("rni") || instruction.has_modifier("rzi") ||
                                 instruction.has_modifier("rmi") || instruction.has_modifier("rpi");
  auto read = [=](u64 v) {
    const double x = m.read(from, v);
    return !rounds_to_integer              ? x
           : m.round == RoundingMode::zero ? trunc(x)
           : m.round == RoundingMode::down ? floor(x)
           : m.round == RoundingMode::up   ? ceil(x)
                                           : nearbyint(x);
  };
  if (to.vector_length == 2)
    return LANEWISE(from.vector_length == 2 ? m.write(to, read(a >> from.bits)) << to.bits | m.write(to, read(a))
                                            : m.write(to, read(a)) << to.bits | m.write(to, read(b)));
  if (to.is_float()) return LANEWISE(m.write(to, read(a)));
  if (!from.is_float() && !m.sat) return LANEWISE(to.extend(from.extend(a)));
  const s128 max_value = make_low_mask(to.bits - (to.kind == 's')), min_value = to.kind == 's' ? -max_value - 1 : 0;
  return compile_lanewise(instruction, [=](u64 a, u64, u64, u64) -> u64 {
    if (!from.is_float())
      return std::clamp(from.kind == 's' ? s128(s64(from.extend(a))) : s128(from.truncate(a)), min_value, max_value);
    return std::isnan(read(a)) ? 0 : std::clamp(s128(std::clamp(read(a), -0x1p100, 0x1p100)), min_value, max_value);
  });
}

Executor compile_move(const Instruction& instruction) {
  const std::vector<int> to = instruction.operands[0].regs, from = instruction.operands[1].regs;
  const u64 offset = instruction.operands[1].offset, negates = instruction.operands[1].negated;
  if (to.size() == 1 && from.size() == 1) return LANEWISE((a ^ negates) + offset);
  return [=, bits = instruction.types[0].bytes() * 8](Warp& warp, u32 lanes) {
    FOR_LANES(lane, lanes) {
      u64 value = 0;
      for (size_t i = 0, n = bits / from.size(); i < from.size(); ++i)
        value |= (warp.reg(from[i])[lane] & make_low_mask(n)) << i * n;
      for (size_t i = 0, n = bits / to.size(); i < to.size(); ++i)
        warp.reg(to[i])[lane] = value >> i * n & make_low_mask(n);
    }
  };
}

}  // namespace

Executor compile_arithmetic(Instruction& instruction) {
  if (instruction.types.empty() || instruction.operands.size() < 2) return {};
  if (instruction.name == "mov") return compile_move(instruction);
  if (instruction.name == "cvt") return compile_convert(instruction);
  if (instruction.name == "setp" || instruction.name == "set") return compile_compare(instruction);
  if (instruction.name == "selp")
    return compile_lanewise(instruction, [negates = instruction.operands[3].negated](u64 a, u64 b, u64 c, u64) {
      return (c & 1) ^ negates ? a : b;
    });
  if (instruction.name == "dp4a" || instruction.name == "dp2a") return compile_dot(instruction);
  if (instruction.types.size() != 1) return {};
  return instruction.types[0].is_float() ? compile_float(instruction) : compile_integer(instruction);
}
