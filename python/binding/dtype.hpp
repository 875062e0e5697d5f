#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "base/data_types.hpp"
#include "dlpack.hpp"

namespace peerheap::python {

/// Throws InvalidArgument, with the names that there are.
dlpack::DType dtype_named(const char* operation, std::string_view name);

std::string name_of(dlpack::DType dtype);

/// An index into `element_types`.
std::uint8_t element_for(dlpack::DType dtype);

/// `byte` for the types that can be copied and not reduced.
inline DataType data_type_for(dlpack::DType dtype) { return element_types[element_for(dtype)].type; }

inline std::size_t item_bytes(dlpack::DType dtype) { return std::size_t{dtype.bits} * dtype.lanes / 8; }

}  // namespace peerheap::python
