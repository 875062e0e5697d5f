// The border between C and C++: exceptions become statuses, and C's arguments the types of the C++ API.
#pragma once

#include <cstdint>
#include <span>

#include "capi/handles.hpp"

namespace peerheap::capi {

/// It points into `error`.
peerheap_error view_of(const Error& error) noexcept;

/// Makes the exception that is being handled this thread's last error.
peerheap_status record_exception() noexcept;

/// A value that the enum cannot hold becomes one that the C++ API refuses.
template <class Enum>
Enum enum_of(int value) {
  return static_cast<Enum>(value < 0 || value > UINT8_MAX ? UINT8_MAX : value);
}

template <class Options>
Options or_default(const Options* options) {
  return options != nullptr ? *options : Options{};
}

inline ConstArrayRef array_of(const void* data, std::size_t count, peerheap_dtype dtype) {
  return {data, count, enum_of<DataType>(dtype)};
}

inline ArrayRef array_of(void* data, std::size_t count, peerheap_dtype dtype) {
  return {data, count, enum_of<DataType>(dtype)};
}

/// A CPU stream's handle is its address plus one. CUDA's are aligned, except that its legacy stream is 1.
inline CpuStream* cpu_stream_of(peerheap_stream stream) {
  const auto address = reinterpret_cast<std::uintptr_t>(stream);
  return address % 2 == 1 ? reinterpret_cast<CpuStream*>(address - 1) : nullptr;
}

inline peerheap_stream handle_of(CpuStream* stream) {
  return reinterpret_cast<peerheap_stream>(reinterpret_cast<std::uintptr_t>(stream) + 1);
}

inline StreamRef stream_of(peerheap_stream stream) {
  CpuStream* on_cpu = cpu_stream_of(stream);
  return on_cpu != nullptr ? StreamRef(*on_cpu) : StreamRef(stream);
}

/// One call of the function that it is named for.
class Call {
 public:
  explicit Call(const char* function) noexcept : function_(function) {}

  template <class Body>
  [[nodiscard]] peerheap_status run(const Body& body) const noexcept {
    try {
      body();
      return PEERHEAP_SUCCESS;
    } catch (...) {
      return record_exception();
    }
  }

  /// Stores what `body` returns, or else zeros.
  template <class Result, class Body>
  peerheap_status give(Result* result, const Body& body) const noexcept {
    return run([&] {
      need(result, "the last argument") = {};
      *result = body();
    });
  }

  /// Throws InvalidArgument.
  [[noreturn]] void refuse(const char* argument, const char* fault) const;

  template <class T>
  T& need(T* pointer, const char* argument) const {
    if (pointer == nullptr) refuse(argument, "is NULL");
    return *pointer;
  }

  template <class T>
  std::span<T> need(T* items, std::size_t count, const char* argument) const {
    return {count != 0 ? &need(items, argument) : nullptr, count};
  }

  template <class Handle>
  auto& communicator(Handle* comm) const {
    return need(comm, "comm").communicator;
  }

 private:
  const char* function_;
};

}  // namespace peerheap::capi
