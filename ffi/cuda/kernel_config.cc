#include "cuda/kernel_config.h"

#include <tuple>

namespace jaxgemm::cuda {
namespace {

const char* get_name(Arithmetic arithmetic) {
  switch (arithmetic) {
    case Arithmetic::fma: return "fma";
    case Arithmetic::mma: return "mma";
    case Arithmetic::wgmma: return "wgmma";
  }
  return "";
}

const char* get_name(LoadMethod load_method) {
  switch (load_method) {
    case LoadMethod::registers: return "registers";
    case LoadMethod::cp_async: return "cp_async";
    case LoadMethod::tma: return "tma";
    case LoadMethod::mixed: return "mixed";
  }
  return "";
}

const char* get_name(ClusterShape cluster_shape) {
  switch (cluster_shape) {
    case ClusterShape::m1n1: return "unpaired";
    case ClusterShape::m2n1: return "paired_rows";
    case ClusterShape::m1n2: return "paired_columns";
  }
  return "";
}

auto get_fields(const KernelConfig& config) {
  return std::tie(config.arithmetic, config.load_method, config.tile_rows, config.tile_columns, config.ping_pong,
                  config.cluster_shape, config.split_k, config.stage_count, config.has_tma_gate);
}

}  // namespace

bool operator==(const KernelConfig& x, const KernelConfig& y) { return get_fields(x) == get_fields(y); }

std::ostream& operator<<(std::ostream& stream, const KernelConfig& config) {
  stream << get_name(config.arithmetic) << "-" << get_name(config.load_method);
  if (config.tile_rows > 0) stream << "-" << config.tile_rows << "x" << config.tile_columns;
  if (config.ping_pong) stream << "-ping_pong";
  if (config.has_tma_gate) stream << "-tma_gate";
  if (config.cluster_shape != ClusterShape::m1n1) stream << "-" << get_name(config.cluster_shape);
  if (config.split_k > 0) stream << "-split_k" << config.split_k << "-stages" << config.stage_count;
  return stream;
}

}  // namespace jaxgemm::cuda
