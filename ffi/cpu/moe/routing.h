#pragma once

#include "cpu/runtime/threads.h"
#include "problem/routing.h"

namespace jaxgemm::cpu {

// Sorting an assignment takes nanoseconds and multiplying its row microseconds, so one thread sorts all of them.
constexpr int kRoutingPartitionCount = 1;

void run_route(const RoutingProblem& routing);
void run_combine(const CombineProblem& combination, const ThreadPool& pool);

}  // namespace jaxgemm::cpu
