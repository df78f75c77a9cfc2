// Parsed PTX: types, instructions, kernels and modules.
#pragma once
#include <bit>
#include <cmath>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using s64 = int64_t;

struct Fault : std::runtime_error {
  using runtime_error::runtime_error;
};

template <class... Args>
[[noreturn, gnu::noinline, gnu::cold]] void throw_fault(const Args&... args) {
  std::ostringstream text;
  (text << ... << args);
  throw Fault(text.str());
}

enum class RoundingMode { nearest, away, zero, down, up };

struct Type {
  char kind = 0;  // b, u, s, f or p
  int bits = 0, exponent = 0, mantissa = 0, vector_length = 1;

  static Type from_name(const std::string& name);
  bool is_float() const { return kind == 'f'; }
  int bytes() const { return bits * vector_length / 8; }
  u64 truncate(u64 v) const { return v << (64 - bits) >> (64 - bits); }
  u64 extend(u64 v) const { return kind == 's' ? s64(v << (64 - bits)) >> (64 - bits) : truncate(v); }
  double decode(u64 v) const;
  u64 encode(double v, RoundingMode round = RoundingMode::nearest, bool saturates = false) const;
};

// For exponents of normal doubles.
inline double make_power_of_two(int exponent) { return std::bit_cast<double>(u64(1023 + exponent) << 52); }

inline double Type::decode(u64 v) const {
  if (kind != 'f') return kind == 's' ? double(s64(extend(v))) : double(truncate(v));
  if (bits == 64) return std::bit_cast<double>(v);
  if (bits == 32) return std::bit_cast<float>(u32(v) & ~0u << (23 - mantissa));
  if (exponent == 8) return std::bit_cast<float>(u32(v) << 16);
  const int max_exponent = (1 << exponent) - 1, e = v >> mantissa & max_exponent, m = v & ((1 << mantissa) - 1);
  const double sign = v >> (bits - 1) & 1 ? -1 : 1;
  if (e == max_exponent && (exponent != 4 || m == 7)) return m ? NAN : sign * INFINITY;  // e4m3 has no infinity
  const double ulp = make_power_of_two(std::max(e, 1) - max_exponent / 2 - mantissa);
  return sign * (e ? m + (1 << mantissa) : m) * ulp;
}

// Every value is held in a register. Those of immediates, special registers and symbols are preset at warp start.
struct Operand {
  std::vector<int> regs;  // one register, the members of {a, b} or a|b, or an address and its coordinates
  s64 offset = 0;
  bool negated = false, is_predicate = false;
};

struct Warp;
using Executor = std::function<void(Warp&, u32 lanes)>;

struct Instruction {
  std::string name, text, source;
  std::vector<std::string> modifiers;
  std::vector<Type> types;
  std::vector<Operand> operands;
  std::vector<int> targets;  // of a branch or call
  std::string callee;
  int guard = -1;
  bool guard_negated = false;
  bool may_yield = false;     // may jump, block or yield
  bool synchronizes = false;  // may make the stores of other warps visible
  Executor exec;

  bool has_modifier(const std::string& modifier) const;
  int reg(size_t op) const { return op < operands.size() && !operands[op].regs.empty() ? operands[op].regs[0] : 0; }
};

struct Preset {
  enum Kind { constant, special, shared, dynamic_shared } kind;
  int reg;
  u64 value;
  std::string name;
};

struct ParamSlot {
  u32 offset, size;
};

struct Kernel {
  std::string name;
  std::vector<Instruction> code;
  std::vector<Preset> presets;
  std::vector<ParamSlot> params;
  std::map<std::string, std::vector<u32>> directives;  // maxntid, reqnctapercluster, ...
  int regs = 2;                                        // 0 reads as zero, 1 is the sink "_"
  u32 param_bytes = 0, static_shared = 0, dynamic_align = 16, local_bytes = 0;
  u32 hardware_register_count = 0;  // per thread, in multiples of 8; known where the binary also holds machine code
};

class Module {
 public:
  explicit Module(const std::string& ptx);
  ~Module();
  Kernel& kernel(const std::string& name);
  struct Source;

 private:
  std::unique_ptr<Source> source_;
  std::map<std::string, Kernel> kernels_;
};
