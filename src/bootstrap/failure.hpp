#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "peerheap/errors.hpp"

namespace peerheap::bootstrap {

/// An error as data, which can be kept, sent to peers, and thrown any number of times.
struct Failure {
  enum class Kind : std::uint8_t { other, timeout, peer_lost, mismatch, invalid_argument, out_of_memory };

  Kind kind = Kind::other;
  std::string message;  // names ranks by number, so that it reads the same on all of them
  int rank = -1;
  std::string operation{};
  std::uint64_t sequence = 0;
  bool awaits_cause = false;  // another machine is lost, and may yet say why

  static Failure of(const Error& error);

  /// The exception that is being handled.
  static Failure current();
  static Failure decode(std::string_view bytes);

  [[nodiscard]] std::string encode() const;
  [[noreturn]] void raise() const;
};

}  // namespace peerheap::bootstrap
