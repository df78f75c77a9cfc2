#pragma once

#include "cpu/runtime/threads.h"
#include "problem/swiglu.h"

namespace jaxgemm::cpu {

void run_swiglu(const Swiglu& swiglu, const ThreadPool& pool);
void run_swiglu_backward(const SwigluBackward& backward, const ThreadPool& pool);

}  // namespace jaxgemm::cpu
