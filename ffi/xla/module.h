// The functions and attributes that every backend's Python module exports. handlers.h defines the backend interface.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "xla/handlers.h"

namespace jaxgemm {

// The handlers of one custom call, in the form that jax.ffi.register_ffi_target accepts.
template <class Backend>
nanobind::object make_registration(XLA_FFI_Handler* execute) {
  const nanobind::capsule execute_capsule(reinterpret_cast<void*>(execute));
  if constexpr (Backend::kHasInitializer) {
    nanobind::dict stages;
    stages["initialize"] = nanobind::capsule(reinterpret_cast<void*>(call_initializer<Backend::initialize>));
    stages["execute"] = execute_capsule;
    return stages;
  } else {
    return execute_capsule;
  }
}

template <class Backend>
void define_module(nanobind::module_& module) {
  using nanobind::arg;

  module.def("handlers", [] {
    nanobind::dict capsules;
    for (const auto& [name, handler] : Handlers<Backend>::list_handlers()) {
      capsules[name.c_str()] = make_registration<Backend>(handler);
    }
    return capsules;
  });

  module.def("take_launches", [] {
    nanobind::list records;
    for (const LaunchRecord& record : take_launches()) {
      records.append(nanobind::make_tuple(record.label, record.config, record.candidates));
    }
    return records;
  });

  module.attr("max_extent") = kMaxExtent;
  module.attr("max_batch_rank") = BatchAxes::kMaxRank;
  module.attr("strip_columns") = Backend::kSubtileColumns;
  module.attr("max_routing_runs") = Backend::kMaxRoutingPartitions;
  module.def("routing_runs", &Backend::get_routing_partition_count, arg("slots"));

  auto get_workspace_bytes = [](int64_t matrix_count, int64_t m, int64_t n, int64_t k, int64_t group_count,
                                bool is_k_grouped, int accumulator_bytes) {
    const WorkspaceQuery query{matrix_count, m, n, k, group_count, is_k_grouped, accumulator_bytes};
    return Backend::get_workspace_bytes(query);
  };
  module.def("scratch_bytes", get_workspace_bytes, arg("matrices"), arg("rows"), arg("columns"), arg("depth"),
             arg("groups"), arg("ragged_reduction"), arg("accumulator_bytes"));
  module.def("max_scratch_bytes", &Backend::get_max_workspace_bytes, arg("ragged_reduction"));
}

}  // namespace jaxgemm
