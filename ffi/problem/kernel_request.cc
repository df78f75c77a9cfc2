#include "problem/kernel_request.h"

#include <mutex>
#include <utility>

namespace jaxgemm {
namespace {

std::mutex log_mutex;
std::vector<LaunchRecord> launch_log;

}  // namespace

void log_launch(LaunchRecord record) {
  const std::lock_guard lock(log_mutex);
  launch_log.push_back(std::move(record));
}

std::vector<LaunchRecord> take_launches() {
  const std::lock_guard lock(log_mutex);
  return std::exchange(launch_log, {});
}

}  // namespace jaxgemm
