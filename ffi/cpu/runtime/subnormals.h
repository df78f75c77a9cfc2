// XLA's threads treat subnormal operands as zero. The smallest e8m0 scale is subnormal in f32, although most weights
// that it produces are normal.
#pragma once

#include <cstdint>

namespace jaxgemm::cpu {

// Disables denormals-are-zero on this thread for the lifetime of the object.
class ScopedSubnormalOperands {
 public:
  ScopedSubnormalOperands() : saved_control_(get_control_register()) {
    set_control_register(saved_control_ & ~kDenormalsAreZero);
  }
  ~ScopedSubnormalOperands() { set_control_register(saved_control_); }
  ScopedSubnormalOperands(const ScopedSubnormalOperands&) = delete;
  ScopedSubnormalOperands& operator=(const ScopedSubnormalOperands&) = delete;

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kDenormalsAreZero = 1 << 6;  // MXCSR.DAZ

  static uint64_t get_control_register() { return __builtin_ia32_stmxcsr(); }
  static void set_control_register(uint64_t bits) { __builtin_ia32_ldmxcsr(uint32_t(bits)); }
#elif defined(__aarch64__)
  static constexpr uint64_t kDenormalsAreZero = 1 << 24;  // FPCR.FZ

  static uint64_t get_control_register() {
    uint64_t bits;
    asm volatile("mrs %0, fpcr" : "=r"(bits));
    return bits;
  }
  static void set_control_register(uint64_t bits) { asm volatile("msr fpcr, %0" : : "r"(bits) : "memory"); }
#else  // XLA flushes subnormals on no other architecture
  static constexpr uint64_t kDenormalsAreZero = 0;

  static uint64_t get_control_register() { return 0; }
  static void set_control_register(uint64_t) {}
#endif

  const uint64_t saved_control_;
};

}  // namespace jaxgemm::cpu
