// The border that each of NCCL's functions crosses: to peerheap or to NVIDIA's library, and from exceptions to results.
#pragma once

#include <tuple>
#include <type_traits>

#include "group.hpp"
#include "real.hpp"

namespace peerheap_nccl {

inline std::string only_real(const char* function) {
  return text("peerheap: ", function,
              " needs a communicator of NVIDIA's library. Set PEERHEAP_NCCL_PASS_ON=1 where the "
              "communicator's id is made");
}

/// `body` returns a Result, or nothing for success.
template <class Body>
Result guarded(const Body& body) noexcept {
  try {
    if constexpr (std::is_void_v<decltype(body())>) {
      body();
      return Result::success;
    } else {
      return body();
    }
  } catch (...) {
    return record_exception();
  }
}

/// The same for a call that is a part of the thread's group, if that has one.
template <class Body>
Result grouped(const Body& body) noexcept {
  return guarded([&] {
    try {
      return body();
    } catch (...) {
      fail_group(std::current_exception());
      throw;
    }
  });
}

/// A call of `function`, whose arguments have one Handle among them.
template <auto& function, class... Arguments>
class Entry {
 public:
  explicit Entry(const char* name, Arguments... arguments) : name_(name), arguments_(arguments...) {}

  /// Calls `ours` with the communicator, unless NVIDIA's library serves that and gets the call instead.
  template <class Ours>
  Result query(const Ours& ours) const noexcept {
    return guarded([&] { return dispatch(ours); });
  }

  template <class Ours>
  Result run(const Ours& ours) const noexcept {
    return grouped([&] { return dispatch(ours); });
  }

  [[nodiscard]] Result needs_real() const noexcept {
    return run([this](Comm& /*comm*/) { throw Error(Result::invalid_usage, only_real(name_)); });
  }

 private:
  template <class Ours>
  Result dispatch(const Ours& ours) const {
    const Handle handle = std::get<Handle>(arguments_);
    if (handle != nullptr && !is_ours(handle)) return pass_on(handle);
    const auto comm = Comm::find(handle);
    if (comm->real() != nullptr) return pass_on(comm->real());
    if constexpr (std::is_void_v<decltype(ours(*comm))>) {
      ours(*comm);
      return Result::success;
    } else {
      return ours(*comm);
    }
  }

  Result pass_on(Handle real) const {
    static auto* const target = reinterpret_cast<decltype(&function)>(real_function(name_));
    auto arguments = arguments_;
    std::get<Handle>(arguments) = real;
    open_real_groups();
    return check_real(std::apply(target, arguments));
  }

  const char* name_;
  std::tuple<Arguments...> arguments_;
};

template <auto& function, class... Arguments>
Entry<function, Arguments...> entry(const char* name, Arguments... arguments) {
  return Entry<function, Arguments...>(name, arguments...);
}

}  // namespace peerheap_nccl
