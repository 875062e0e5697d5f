#include "base/names.hpp"

#include "base/algorithms.hpp"
#include "base/data_types.hpp"
#include "base/text.hpp"
#include "peerheap/version.hpp"

namespace peerheap {
namespace {

template <class Enum>
const char* name_in_table(Enum value) {
  return is_known(value) ? row_of(value)->name : "unknown";
}

std::string names_of(const std::vector<DataType>& types) {
  std::vector<const char*> names(types.size());
  std::ranges::transform(types, names.begin(), [](DataType type) { return info_of(type).name; });
  return alternatives(names);
}

}  // namespace

const char* version() noexcept { return PEERHEAP_VERSION; }

const char* to_string(DataType type) noexcept { return is_known(type) ? info_of(type).name : "unknown"; }
const char* to_string(Boundary boundary) noexcept { return name_in_table(boundary); }
const char* to_string(Memory memory) noexcept { return name_in_table(memory); }
const char* to_string(ReduceOp op) noexcept { return name_in_table(op); }
const char* to_string(Until until) noexcept { return name_in_table(until); }
const char* to_string(Algorithm algorithm) noexcept { return name_in_table(algorithm); }

std::vector<DataType> reducible_types() {
  std::vector<DataType> types;
  for (const ElementType& element : element_types) {
    if (element.use != ElementType::Use::copy) types.push_back(element.type);
  }
  return types;
}

std::vector<DataType> basic_types() {
  std::vector<DataType> types = reducible_types();
  std::erase_if(types, std::not_fn(is_basic_type));
  return types;
}

std::string reducible_type_names() { return names_of(reducible_types()); }
std::string basic_type_names() { return names_of(basic_types()); }

std::string model_type_names() {
  std::vector<DataType> types = reducible_types();
  std::erase_if(types, std::not_fn(is_model_type));
  return names_of(types);
}

}  // namespace peerheap
