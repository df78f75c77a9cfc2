// PTX's number formats.
#include <algorithm>
#include <cmath>

#include "ptx.h"

Type Type::from_name(const std::string& name) {
  static const std::map<std::string, Type> table = [] {
    std::map<std::string, Type> t{{"pred", {'p', 1}},         {"f16", {'f', 16, 5, 10}}, {"bf16", {'f', 16, 8, 7}},
                                  {"tf32", {'f', 32, 8, 10}}, {"f32", {'f', 32, 8, 23}}, {"f64", {'f', 64, 11, 52}},
                                  {"e4m3", {'f', 8, 4, 3}},   {"e5m2", {'f', 8, 5, 2}}};
    for (char kind : {'b', 'u', 's'})
      for (int bits : {8, 16, 32, 64}) t[kind + std::to_string(bits)] = {kind, bits};
    for (std::string scalar_name : {"f16", "bf16", "e4m3", "e5m2"})
      (t[scalar_name + "x2"] = t[scalar_name]).vector_length = 2;
    return t;
  }();
  auto found = table.find(name);
  return found == table.end() ? Type{} : found->second;
}

u64 Type::encode(double v, RoundingMode round, bool saturates) const {
  if (bits == 64) return std::bit_cast<u64>(v);
  if (mantissa == 23 && round == RoundingMode::nearest) return std::bit_cast<u32>(float(v));
  const int bias = (1 << (exponent - 1)) - 1, padding_bits = bits - 1 - exponent - mantissa;
  const u64 nan = (1ull << (exponent + mantissa)) - 1, infinity = nan >> mantissa << mantissa;
  const u64 max_finite = (exponent == 4 ? nan : infinity) - 1, sign = std::signbit(v) ? nan + 1 : 0;
  if (std::isnan(v)) return nan << padding_bits;
  if (std::isinf(v)) return (sign | (saturates ? max_finite : infinity)) << padding_bits;
  const bool rounds_toward_zero =
      round == RoundingMode::zero || round == (sign ? RoundingMode::up : RoundingMode::down);
  const int e = std::max(int(std::bit_cast<u64>(v) >> 52 & 0x7FF) - 1023, 1 - bias);
  const double scaled = std::fabs(v) * make_power_of_two(mantissa - e);
  const double rounded = round == RoundingMode::nearest ? std::nearbyint(scaled)
                         : round == RoundingMode::away  ? std::round(scaled)
                         : rounds_toward_zero           ? std::floor(scaled)
                                                        : std::ceil(scaled);
  u64 magnitude = (u64(e + bias - 1) << mantissa) + u64(rounded);
  if (magnitude > max_finite) magnitude = saturates || rounds_toward_zero ? max_finite : infinity;
  return (sign | magnitude) << padding_bits;
}

bool Instruction::has_modifier(const std::string& modifier) const {
  return std::ranges::find(modifiers, modifier) != modifiers.end();
}
