#pragma once

#include "peer/machine.hpp"

namespace peerheap::test {

void stand_in_on_this_thread(peer::Machine* machine);

/// Makes the library use `driver` for what this thread does.
class StandIn {
 public:
  explicit StandIn(peer::Driver& driver) : machine(driver) { stand_in_on_this_thread(&machine); }
  StandIn(const StandIn&) = delete;
  StandIn& operator=(const StandIn&) = delete;
  ~StandIn() { stand_in_on_this_thread(nullptr); }

  peer::Machine machine;
};

}  // namespace peerheap::test
