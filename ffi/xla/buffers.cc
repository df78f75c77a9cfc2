#include "xla/buffers.h"

namespace jaxgemm {
namespace {

template <class Enum>
Enum get_enum_attribute(const ffi::Dictionary& attributes, std::string_view name, Enum max_value) {
  const int32_t value = get_attribute<int32_t>(attributes, name);
  require(value >= 0 && value <= int32_t(max_value), "attribute ", name, " must be 0 to ", int32_t(max_value), ", got ",
          value);
  return Enum(value);
}

}  // namespace

std::ostream& operator<<(std::ostream& stream, ShapeOf shape) {
  stream << shape.buffer.element_type() << "[";
  const char* separator = "";
  for (const int64_t extent : shape.buffer.dimensions()) {
    stream << separator << extent;
    separator = ", ";
  }
  return stream << "]";
}

std::optional<DType> find_dtype(const Buffer& buffer) {
  switch (buffer.element_type()) {
#define JAXGEMM_ENTRY(name, value, xla_name, roles) \
  case ffi::xla_name: return DType::name;
    JAXGEMM_DTYPES(JAXGEMM_ENTRY)
#undef JAXGEMM_ENTRY
    default: return std::nullopt;
  }
}

DType unpack_dtype(const Buffer& buffer, unsigned role_mask, const char* name) {
  const std::optional<DType> dtype = find_dtype(buffer);
  if (dtype && has_role(*dtype, role_mask)) return *dtype;
  throw_invalid_argument(name, " must be one of ", format_dtype_names(role_mask), ", got ", ShapeOf{buffer});
}

int get_extent(const Buffer& buffer, size_t axis_from_end, const char* name) {
  require(get_rank(buffer) >= axis_from_end, name, " must have at least ", axis_from_end, " axes, got ",
          ShapeOf{buffer});
  const int64_t extent = buffer.dimensions()[get_rank(buffer) - axis_from_end];
  require(extent <= kMaxExtent, "the extent of each axis of ", name, " must be at most 2^31 - 2^16, got ",
          ShapeOf{buffer});
  return int(extent);
}

void* get_data(const Buffer& buffer, DType dtype, int64_t element_count, const char* name) {
  const bool is_valid = find_dtype(buffer) == dtype && get_element_count(buffer) == element_count;
  require(is_valid, name, " must have ", element_count, " elements of ", dtype, ", got ", ShapeOf{buffer});
  return buffer.untyped_data();
}

int* get_int32_data(const Buffer& buffer, int64_t element_count, const char* name) {
  return static_cast<int*>(get_data(buffer, DType::int32, element_count, name));
}

void* get_optional_data(const Buffer& buffer, DType dtype, int64_t element_count, const char* name) {
  return is_present(buffer) ? get_data(buffer, dtype, element_count, name) : nullptr;
}

Gate unpack_gate(const ffi::Dictionary& attributes) {
  Gate gate{};
  gate.activation = get_enum_attribute(attributes, "activation", Activation::relu2);
  gate.layout = get_enum_attribute(attributes, "gate_layout", GateLayout::separate);
  gate.alpha = get_attribute<double>(attributes, "alpha");
  gate.limit = get_attribute<double>(attributes, "limit");
  gate.up_offset = get_attribute<double>(attributes, "up_offset");
  gate.limit_after_activation = get_attribute<bool>(attributes, "limit_after_activation");
  return gate;
}

}  // namespace jaxgemm
