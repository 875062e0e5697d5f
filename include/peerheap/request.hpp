#pragma once

#include <cstddef>
#include <memory>

#include "peerheap/stream.hpp"

namespace peerheap {

class Request;

namespace detail {
class RequestState;
Request make_request(std::shared_ptr<RequestState> state) noexcept;
const RequestState* state_of(const Request& request) noexcept;
}  // namespace detail

/// Sends and receives, or a gather, that run beside their stream. Leave their arrays alone, and alive, until a `wait`
/// has passed. Dropping a request neither waits nor cancels. Copies stand for the same request. The deadline of
/// messages runs from when they are waited for.
class Request {
 public:
  /// One that has nothing to do.
  Request() noexcept = default;

  /// Makes the later work of `stream` wait for the request. On a GPU it never blocks the host; on the CPU without a
  /// stream, it returns once the request is complete. A graph must capture both a request and its wait, or neither.
  void wait(StreamRef stream = {}) const;

  /// Whether the request is complete, without waiting. Not for one that a graph has captured.
  [[nodiscard]] bool done() const;

  /// The number of elements of the request's message `index`, for which an `up_to` receive blocks the host.
  /// For a captured request it is that of the last replay, which you must have synchronised with.
  [[nodiscard]] std::size_t length(std::size_t index = 0) const;

  /// The rank that sends that message. For a receive from `any_source`, the same holds as for such a length.
  [[nodiscard]] int source(std::size_t index = 0) const;

 private:
  friend Request detail::make_request(std::shared_ptr<detail::RequestState> state) noexcept;
  friend const detail::RequestState* detail::state_of(const Request& request) noexcept;
  std::shared_ptr<detail::RequestState> state_;
};

}  // namespace peerheap
