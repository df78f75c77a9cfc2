// Argument validation. The FFI handlers convert std::invalid_argument to XLA's INVALID_ARGUMENT.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

#include "problem/common.h"

namespace jaxgemm {

template <class... Args>
std::string concatenate(const Args&... args) {
  std::ostringstream stream;
  (stream << ... << args);
  return stream.str();
}

template <class... Args>
[[noreturn]] void throw_invalid_argument(const Args&... message) {
  throw std::invalid_argument(concatenate(message...));
}

// `message` is formatted only if `condition` is false, so pass values unformatted.
template <class... Args>
void require(bool condition, const Args&... message) {
  if (!condition) throw_invalid_argument(message...);
}

// Converts `value` to int, or throws if it exceeds kMaxExtent. `name` identifies `value` in the error message.
inline int cast_extent(int64_t value, const char* name) {
  require(value <= kMaxExtent, name, " must be at most 2^31 - 2^16, got ", value);
  return int(value);
}

}  // namespace jaxgemm
