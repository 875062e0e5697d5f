// The table of dtypes. The Python package can copy and compare more of them than DataType names.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "peerheap/data_type.hpp"
#include "peerheap/device/detail/config.hpp"
#include "peerheap/reduce_op.hpp"

namespace peerheap {

struct ElementType {
  enum class Use : std::uint8_t {
    copy,
    reduce,  // by the collectives
    basic,   // by kernels of its own, and also in halos and `sum_reduce_to_one`
    model,   // also in the fused operations, and in the faster forms of each reduction
  };

  const char* name;  // as in NumPy and PyTorch
  std::uint8_t bytes;
  bool has_nan;              // which every bit set then is
  std::uint8_t dlpack_code;  // its DLDataTypeCode
  Use use = Use::copy;
  DataType type = DataType::byte;
  int nccl_code = -1;  // its ncclDataType_t, for the benchmarks of those that are reduced
};

/// Calls and messages name a dtype by its index here. The first stands for all that are not listed.
inline constexpr auto element_types = std::to_array<ElementType>({
    {"byte", 1, false, 0xFF},
    {"float16", 2, true, 2, ElementType::Use::model, DataType::float16, 6},
    {"bfloat16", 2, true, 4, ElementType::Use::model, DataType::bfloat16, 9},
    {"float32", 4, true, 2, ElementType::Use::model, DataType::float32, 7},
    {"float64", 8, true, 2, ElementType::Use::basic, DataType::float64, 8},
    {"int8", 1, false, 0, ElementType::Use::reduce, DataType::int8, 0},
    {"int16", 2, false, 0, ElementType::Use::reduce, DataType::int16},
    {"int32", 4, false, 0, ElementType::Use::basic, DataType::int32, 2},
    {"int64", 8, false, 0, ElementType::Use::basic, DataType::int64, 4},
    {"uint8", 1, false, 1, ElementType::Use::reduce, DataType::uint8, 1},
    {"uint16", 2, false, 1, ElementType::Use::reduce, DataType::uint16},
    {"uint32", 4, false, 1, ElementType::Use::reduce, DataType::uint32, 3},
    {"uint64", 8, false, 1, ElementType::Use::reduce, DataType::uint64, 5},
    {"bool", 1, false, 6},
    {"complex32", 4, true, 5},
    {"complex64", 8, true, 5, ElementType::Use::reduce, DataType::complex64},
    {"complex128", 16, true, 5, ElementType::Use::reduce, DataType::complex128},
    {"float8_e4m3fn", 1, true, 10, ElementType::Use::reduce, DataType::float8_e4m3fn, 10},
    {"float8_e4m3fnuz", 1, false, 11},
    {"float8_e5m2", 1, true, 12, ElementType::Use::reduce, DataType::float8_e5m2, 11},
    {"float8_e5m2fnuz", 1, false, 13},
    {"float8_e8m0fnu", 1, true, 14},
});

/// 0 for `byte`, and for a value that is no DataType.
constexpr std::uint8_t element_of(DataType type) {
  for (std::size_t index = 0; index < element_types.size(); ++index) {
    if (element_types[index].type == type) return static_cast<std::uint8_t>(index);
  }
  return 0;
}

constexpr const ElementType& info_of(DataType type) { return element_types[element_of(type)]; }
constexpr bool is_known(DataType type) { return info_of(type).type == type; }
constexpr bool is_floating(DataType type) { return info_of(type).has_nan; }
constexpr bool is_model_type(DataType type) { return info_of(type).use == ElementType::Use::model; }

constexpr bool is_basic_type(DataType type) {
  return is_model_type(type) || info_of(type).use == ElementType::Use::basic;
}

/// Complex numbers are added as twice as many real ones.
constexpr DataType real_type(DataType type) {
  if (type == DataType::complex64) return DataType::float32;
  return type == DataType::complex128 ? DataType::float64 : type;
}

constexpr bool has_op(DataType type, ReduceOp op) {
  return real_type(type) == type || op == ReduceOp::sum || op == ReduceOp::average;
}

std::vector<DataType> reducible_types();
std::vector<DataType> basic_types();

/// For errors, such as "float16, bfloat16 or float32".
std::string reducible_type_names();
std::string basic_type_names();
std::string model_type_names();

template <class... Rows>
constexpr bool agrees_with_table(detail::DataTypeList<Rows...> /*rows*/) {
  std::size_t reducible = 0;
  for (const ElementType& element : element_types) reducible += element.use != ElementType::Use::copy ? 1 : 0;
  return reducible == sizeof...(Rows) &&
         ((is_known(Rows::type) && info_of(Rows::type).bytes == size_of(Rows::type)) && ...);
}
static_assert(agrees_with_table(detail::AllTypes{}), "a dtype that is reduced needs its C++ type in data_type.hpp");

template <class Function, class Row, class... Rest>
PEERHEAP_HOST_DEVICE auto visit_among(detail::DataTypeList<Row, Rest...> /*rows*/, DataType type,
                                      const Function& function) {
  if constexpr (sizeof...(Rest) != 0) {
    if (type != Row::type) return visit_among(detail::DataTypeList<Rest...>{}, type, function);
  }
  return function.template operator()<typename Row::Type>();
}

/// These call `function.template operator()<T>()` with the C++ type of a DataType, which must be of their kind.
template <class Function>
PEERHEAP_HOST_DEVICE auto visit_basic(DataType type, const Function& function) {
  return visit_among(detail::BasicTypes{}, type, function);
}

template <class Function>
PEERHEAP_HOST_DEVICE auto visit_real(DataType type, const Function& function) {
  return visit_among(detail::RealTypes{}, type, function);
}

}  // namespace peerheap
