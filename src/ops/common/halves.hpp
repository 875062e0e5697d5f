// The rules for a plan whose calls come in two halves.
#pragma once

#include "ops/common/invocation.hpp"

namespace peerheap::ops {

enum class Half : std::uint8_t { both, begin, end };

class Halves {
 public:
  /// Refuses a call that is out of turn. `what` is such as "an exchange".
  void check_turn(const Invocation& call, Half half, const char* what) const {
    if (!begun_) {
      if (half == Half::end) call.refuse("this plan has not begun ", what);
      return;
    }
    const bool same_capture = call.context().executor().capture_of(call.stream()) == capture_;
    if (half == Half::end && !same_capture) call.refuse("a graph must capture both begin and end, or neither");
    // A capture that was given up between the two has sent nothing.
    if (half != Half::end && (same_capture || !capture_))
      call.refuse("this plan has begun ", what, ", and needs its end first");
  }

  /// Once the call has been launched.
  void note(const Invocation& call, Half half) {
    begun_ = half == Half::begin;
    if (begun_) capture_ = call.context().executor().capture_of(call.stream());
  }

 private:
  bool begun_ = false;
  std::optional<std::uint64_t> capture_;
};

}  // namespace peerheap::ops
