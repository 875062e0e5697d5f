#pragma once

#include <nanobind/stl/optional.h>

#include "array.hpp"
#include "base/data_types.hpp"
#include "dtype.hpp"
#include "ops/common/collective_call.hpp"
#include "rank.hpp"

namespace peerheap::python {

/// Its handle, or None on the CPU.
using Stream = std::optional<std::uintptr_t>;

inline StreamRef to_stream(Stream stream) { return reinterpret_cast<CUstream_st*>(stream.value_or(0)); }

/// A call that goes on a stream.
class Operation {
 public:
  Operation(const char* name, Rank& rank, Stream stream) : rank_(rank), site_{name, rank.gpu(), stream} {}

  [[nodiscard]] const char* name() const { return site_.operation; }
  [[nodiscard]] std::size_t ranks() const { return static_cast<std::size_t>(rank_.open(name())->size()); }
  [[nodiscard]] std::size_t self() const { return static_cast<std::size_t>(rank_.open(name())->rank()); }

  [[nodiscard]] Array array(const char* argument, nb::handle value, Use use) const {
    return {site_, argument, value, use};
  }

  [[nodiscard]] std::optional<Array> array_unless_none(const char* argument, nb::handle value, Use use) const {
    return value.is_none() ? std::nullopt : std::optional(array(argument, value, use));
  }

  template <class Integer = int>
  [[nodiscard]] Integer integer(const char* argument, nb::handle value) const {
    return to_integer<Integer>(name(), argument, value);
  }

  template <class Enum>
  [[nodiscard]] Enum choice(const char* argument, nb::handle value) const {
    return to_choice<Enum>(name(), argument, value);
  }

  [[nodiscard]] ReduceOp op(nb::handle value) const { return choice<ReduceOp>("op", value); }
  [[nodiscard]] Algorithm algorithm(nb::handle value) const { return choice<Algorithm>("algorithm", value); }

  /// Calls `function(communicator, arguments..., stream)`.
  template <class Function, class... Arguments>
  void run(const Function& function, const Arguments&... arguments) const {
    rank_.use(
        name(), [&](Communicator& comm) { function(comm, arguments..., to_stream(site_.stream)); }, Interrupted::fails);
  }

  /// Calls `function(collective_call, arguments...)`. Ranks must agree on the dtype of `typical`, and on `layout`.
  template <class Function, class... Arguments>
  void run_collective(peerheap::Operation operation, const Array& typical, std::uint32_t layout,
                      const Function& function, const Arguments&... arguments) const {
    const std::uint8_t element = element_for(typical.tensor().dtype);
    run([&](Communicator& comm, StreamRef stream) {
      ops::CollectiveCall call(operation, comm, stream, layout);
      call.element = element;
      function(call, arguments...);
    });
  }

 private:
  Rank& rank_;
  CallSite site_;
};

}  // namespace peerheap::python
