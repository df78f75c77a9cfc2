// Lets a caller force a GEMM's kernel config by name, and log which config was launched.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "problem/errors.h"

namespace jaxgemm {

struct KernelRequest {
  std::string_view config;  // the name of the config to force; empty for the default
  std::string_view label;   // the launch is logged under this label; empty for no logging
};

struct LaunchRecord {
  std::string label;
  std::string config;
  std::vector<std::string> candidates;
};

// All threads share one log. take_launches returns its records and clears it.
void log_launch(LaunchRecord record);
std::vector<LaunchRecord> take_launches();

// Returns the candidate named `request.config`, or `default_config` if that is empty, and logs the launch if `request`
// has a label. A config's name is the output of its operator<<.
template <class Config, class ListCandidates>
Config resolve_config(const KernelRequest& request, const Config& default_config, ListCandidates list_candidates) {
  if (request.config.empty() && request.label.empty()) return default_config;

  Config config = default_config;
  LaunchRecord record{std::string(request.label), concatenate(default_config), {}};
  std::string candidate_names;
  for (const Config& candidate : list_candidates()) {
    const std::string name = concatenate(candidate);
    if (name == request.config) {
      config = candidate;
      record.config = name;
    }
    record.candidates.push_back(name);
    candidate_names += " " + name;
  }
  require(request.config.empty() || request.config == record.config, "config = ", request.config,
          " cannot implement this GEMM. The candidates are:", candidate_names);
  if (!request.label.empty()) log_launch(std::move(record));
  return config;
}

}  // namespace jaxgemm
