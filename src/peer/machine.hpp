#pragma once

#include "peer/access.hpp"
#include "peer/gatherer.hpp"

namespace peerheap::peer {

/// A process's GPUs, and what has been set up between them.
class Machine {
 public:
  explicit Machine(Driver& given) : driver(given), access(given), gatherer(given, access) {}

  /// The process's own. Starts CUDA, and throws in a build without it.
  static Machine& own();

  /// The one that the library uses, which is `own` unless another definition is linked in.
  static Machine& current();

  Driver& driver;
  Access access;
  Gatherer gatherer;
};

}  // namespace peerheap::peer
