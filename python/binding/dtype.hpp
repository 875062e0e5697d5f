#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "dlpack.hpp"
#include "peerheap/data_type.hpp"

namespace peerheap::python {

/// Throws InvalidArgument, with the names that there are.
dlpack::DType dtype_named(const char* operation, std::string_view name);

std::string name_of(dlpack::DType dtype);

/// `byte` for the types that can be copied and not reduced.
DataType data_type_for(dlpack::DType dtype);

inline std::size_t item_bytes(dlpack::DType dtype) { return std::size_t{dtype.bits} * dtype.lanes / 8; }

}  // namespace peerheap::python
