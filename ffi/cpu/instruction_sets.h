// Selects the instruction set, once per process.
#pragma once

#include <vector>

#include "cpu/kernel_table.h"

namespace jaxgemm::cpu {

struct InstructionSet {
  const char* name;
  const KernelTable* kernel_table;
};

// The instruction sets that this CPU supports, fastest first.
std::vector<InstructionSet> list_available_instruction_sets();

// The instruction set that JAXGEMM_CPU_ISA names, or by default the fastest. Throws if this CPU does not support it.
const InstructionSet& get_instruction_set();

inline const KernelTable& get_kernel_table() { return *get_instruction_set().kernel_table; }

}  // namespace jaxgemm::cpu
