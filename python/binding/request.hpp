#pragma once

#include "ops/p2p/request.hpp"
#include "peerheap/request.hpp"
#include "rank.hpp"

namespace peerheap::python {

/// A Request as Python needs it.
class PyRequest {
 public:
  explicit PyRequest(Request request) : request_(std::move(request)) {}

  /// Runs `work(request)` without the GIL.
  template <class Work>
  void use(Rank& rank, const char* operation, const Work& work) const {
    if (!rank.closed()) return rank.use(operation, [&](Communicator& /*comm*/) { work(request_); });
    if (fork_generation_ != os::fork_generation())
      refuse(operation, "the request belongs to the process that this one was forked from");
    // Another thread may be in the middle of closing it.
    Request orphan;
    if (const auto* state = detail::state_of(request_)) {
      orphan = detail::make_request(std::make_shared<detail::RequestState>(detail::RequestState{
          std::make_shared<detail::Context*>(), state->end, state->posted_batch, state->messages}));
    }
    run_without_gil([&] { work(orphan); });
  }

  /// Whether the library has done with the arrays, or in a graph, has been waited for. It never throws.
  [[nodiscard]] bool over() const {
    const auto* state = detail::state_of(request_);
    if (state == nullptr || fork_generation_ != os::fork_generation()) return true;
    return state->end->captured() ? state->end->holds != 0 : state->end->passed();
  }

 private:
  Request request_;
  unsigned fork_generation_ = os::fork_generation();
};

}  // namespace peerheap::python
