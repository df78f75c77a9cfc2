#include "cpu/instruction_sets.h"

#include <cstdlib>

#include "problem/errors.h"

namespace jaxgemm::cpu {

namespace baseline {
extern const KernelTable kKernelTable;
}
namespace avx2 {
extern const KernelTable kKernelTable;
}
namespace avx512 {
extern const KernelTable kKernelTable;
}
namespace avx512_bf16 {
extern const KernelTable kKernelTable;
}

namespace {

InstructionSet select_instruction_set() {
  const std::vector<InstructionSet> available_sets = list_available_instruction_sets();
  const char* requested_name = std::getenv("JAXGEMM_CPU_ISA");
  if (!requested_name || !*requested_name) return available_sets.front();

  std::string available_names;
  for (const InstructionSet& set : available_sets) {
    if (set.name == std::string(requested_name)) return set;
    available_names += concatenate(available_names.empty() ? "" : ", ", set.name);
  }
  throw_invalid_argument("JAXGEMM_CPU_ISA must be an instruction set that this CPU runs (", available_names, "), got '",
                         requested_name, "'");
}

}  // namespace

// The features tested here are those that CMakeLists.txt compiles each set for.
std::vector<InstructionSet> list_available_instruction_sets() {
  std::vector<InstructionSet> sets;
#if JAXGEMM_X86
  // Every CPU with AVX2 and FMA also has F16C, which older compilers cannot query.
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#if JAXGEMM_EMULATE
  const bool has_avx512 = has_avx2;
  const bool has_bf16 = has_avx2;
#else
  const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
                          __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq");
  const bool has_bf16 = has_avx512 && __builtin_cpu_supports("avx512bf16");
#endif
  if (has_bf16) sets.push_back({"avx512_bf16", &avx512_bf16::kKernelTable});
  if (has_avx512) sets.push_back({"avx512", &avx512::kKernelTable});
  if (has_avx2) sets.push_back({"avx2", &avx2::kKernelTable});
#endif
  sets.push_back({"baseline", &baseline::kKernelTable});
  return sets;
}

const InstructionSet& get_instruction_set() {
  static const InstructionSet selected_set = select_instruction_set();
  return selected_set;
}

}  // namespace jaxgemm::cpu
