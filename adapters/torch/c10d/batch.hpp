// Sends and receives of tensors with any strides and overlaps, as one request.
#pragma once

#include <limits>

#include "transport.hpp"

namespace peerheap_torch {

/// The tag of the collectives that are made of messages, such as `gather`.
inline constexpr int collective_tag = std::numeric_limits<int>::max();

/// A receive that cannot go straight into its tensor takes a detour through a buffer.
class Batch {
 public:
  enum class From : std::uint8_t { user, collective };

  /// Posts them. A collective has at most one message to this rank itself, and then one from it.
  Batch(Transport& transport, std::span<const Message> messages, From from);

  [[nodiscard]] Request& request() const { return *request_; }
  [[nodiscard]] bool has_detours() const { return !detours_.empty(); }

  /// Call it once, after the request's wait.
  void unpack() const;

  /// What the request and `unpack` use.
  [[nodiscard]] std::vector<c10::Storage> memory() const;

  /// Lets go of all tensors, and gives them to a caller who may hold a lock that their destructors must not run under.
  [[nodiscard]] Tensors release();

 private:
  struct Detour {
    Tensor x;
    Tensor buffer;
    bool widened;
  };

  std::vector<Message> moved_;
  std::vector<Detour> detours_;
  std::unique_ptr<Request> request_;
};

}  // namespace peerheap_torch
