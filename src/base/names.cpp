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

std::string type_names(bool only_for_models) {
  std::vector<std::string> names;
  for (const ElementType& element : element_types) {
    if (only_for_models ? element.use == ElementType::Use::model : element.use != ElementType::Use::copy)
      names.emplace_back(element.name);
  }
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

std::string reducible_type_names() { return type_names(/*only_for_models=*/false); }
std::string model_type_names() { return type_names(/*only_for_models=*/true); }

}  // namespace peerheap
