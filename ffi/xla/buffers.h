// Validated access to XLA's buffers and attributes. Each `name` identifies the buffer or attribute in error messages.
#pragma once

#include <optional>

#include "problem/dtype.h"
#include "problem/errors.h"
#include "problem/gate.h"
#include "xla/ffi/api/ffi.h"

namespace jaxgemm {

namespace ffi = xla::ffi;
using Buffer = ffi::AnyBuffer;
using Result = ffi::Result<Buffer>;

// Prints a buffer's dtype and shape, as in BF16[4, 8].
struct ShapeOf {
  const Buffer& buffer;
};
std::ostream& operator<<(std::ostream& stream, ShapeOf shape);

// An absent optional operand or result is passed as an empty boolean array.
inline bool is_present(const Buffer& buffer) { return buffer.element_type() != ffi::PRED; }

inline size_t get_rank(const Buffer& buffer) { return buffer.dimensions().size(); }
inline int64_t get_element_count(const Buffer& buffer) { return int64_t(buffer.element_count()); }

// The DType of `buffer`, or nullopt if its element type has no entry in dtype.h.
std::optional<DType> find_dtype(const Buffer& buffer);

// The dtype of `buffer`, which must have one of the dtype_role flags in `role_mask`.
DType unpack_dtype(const Buffer& buffer, unsigned role_mask, const char* name);

// Returns buffer.shape[-axis_from_end], in NumPy's notation: axis_from_end = 1 is the last axis.
int get_extent(const Buffer& buffer, size_t axis_from_end, const char* name);

// The data of `buffer`, which must have `element_count` elements of `dtype`, or of int32.
void* get_data(const Buffer& buffer, DType dtype, int64_t element_count, const char* name);
int* get_int32_data(const Buffer& buffer, int64_t element_count, const char* name);

// As get_data, but null if `buffer` is absent.
void* get_optional_data(const Buffer& buffer, DType dtype, int64_t element_count, const char* name);

template <class T>
T get_attribute(const ffi::Dictionary& attributes, std::string_view name) {
  auto value = attributes.get<T>(name);
  if (!value.has_value()) throw_invalid_argument("attribute ", name, ": ", value.error().message());
  return *value;
}

Gate unpack_gate(const ffi::Dictionary& attributes);

}  // namespace jaxgemm
