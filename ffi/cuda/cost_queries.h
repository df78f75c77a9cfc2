// Queries of the Hopper cost model that Python makes at trace time, before any buffer exists.
#pragma once

#include <nanobind/nanobind.h>

namespace jaxgemm::cuda {

// Adds `should_sort_rows`, and `estimate_h100_times` with its `cost_constants`, to the module.
void define_cost_queries(nanobind::module_& module);

}  // namespace jaxgemm::cuda
