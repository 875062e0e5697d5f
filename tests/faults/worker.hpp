#pragma once

#include <array>
#include <memory>

#include "support/random_op.hpp"

namespace peerheap::test {

using support::Broken;
using support::Fixture;
using support::Kind;
using support::Op;
using support::Rng;

/// One rank's part in a random program, on a communicator and its subgroups. All ranks have the same seed.
/// Its calls are collective. They throw the library's errors, or Broken.
class Worker {
 public:
  Worker(Communicator& world, support::Processor& processor, std::uint64_t seed);
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;
  ~Worker();

  /// Up to three operations in flight, on three streams or in a graph; or some set-up.
  void play_round();

  /// One collective, in which rank `odd` makes another call than the rest.
  void disagree(int odd);

  /// Loads what a first matmul does, which a short deadline could not cover.
  void warm_up();

  /// Called once, when the next operations are about to be queued.
  std::function<void()> before_launch;

 private:
  struct Subgroup {
    Communicator comm;
    std::unique_ptr<Fixture> fixture{};
  };

  void regroup();
  void play(Communicator& comm, Fixture& fixture, const std::vector<Op>& ops, bool in_graph);

  Communicator& world_;
  support::Processor& processor_;
  Rng shared_;
  Rng own_;
  std::array<StreamRef, 3> streams_;
  std::byte* ordinary_;
  Fixture fixture_;
  std::unique_ptr<Subgroup> subgroup_;
  Buffer<std::byte> ballast_;
};

}  // namespace peerheap::test
