#include "dtype.hpp"

#include <algorithm>
#include <span>

#include "arguments.hpp"

namespace peerheap::python {
namespace {

dlpack::DType dtype_of(const ElementType& element) {
  return {element.dlpack_code, static_cast<std::uint8_t>(8 * element.bytes), 1};
}

}  // namespace

dlpack::DType dtype_named(const char* operation, std::string_view name) {
  std::string names;
  for (const ElementType& element : std::span(element_types).subspan(1)) {
    if (element.name == name) return dtype_of(element);
    names += text(names.empty() ? "" : ", ", element.name);
  }
  refuse(operation, "dtype is '", name, "', and must be one of ", names);
}

std::uint8_t element_for(dlpack::DType dtype) {
  const auto* found = std::ranges::find(element_types, dtype, dtype_of);
  return found != element_types.end() ? static_cast<std::uint8_t>(found - element_types.begin()) : 0;
}

std::string name_of(dlpack::DType dtype) {
  if (const std::uint8_t element = element_for(dtype)) return element_types[element].name;
  return text("dlpack(code=", int{dtype.code}, ", bits=", int{dtype.bits}, ", lanes=", dtype.lanes, ')');
}

}  // namespace peerheap::python
