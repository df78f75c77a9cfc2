#pragma once

#include "cpu/runtime/threads.h"
#include "problem/gemm_problem.h"
#include "problem/kernel_request.h"

namespace jaxgemm::cpu {

void run_gemm(const GemmProblem& problem, const KernelRequest& request, const ThreadPool& pool);

}  // namespace jaxgemm::cpu
