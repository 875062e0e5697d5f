// Every operation of the library, with random arguments and its plain reference.
#pragma once

#include <functional>

#include "faults/fixture.hpp"
#include "faults/rng.hpp"

namespace peerheap::test {

/// Those before `barrier` are one collective, in which every argument below that it uses is compared.
enum class Kind : std::uint8_t {
  all_reduce,
  reduce,
  all_gather,
  reduce_scatter,
  all_to_all,
  broadcast,
  barrier,
  all_to_all_with_splits,
  gather_with_progress,
  rms_norm,
  gather_matmul,
  matmul_scatter,
  halo,
  put_and_get,
  stream_word,
  messages,
  requests,
  end
};

/// The same on all ranks, unless one is to disagree.
struct Op {
  Kind kind;
  DataType type;
  std::size_t count;
  ReduceOp op;
  Algorithm algorithm;
  bool symmetric;
  bool in_place;
  std::size_t shift;
  int root;
  std::uint64_t seed;

  static Op draw(Rng& rng, int ranks, Kind end = Kind::end);

  /// One that peers must refuse. For a kind before `barrier`.
  [[nodiscard]] Op twisted(Rng& rng) const;
  [[nodiscard]] std::string name() const;

  /// Lays out its arrays, of which there are at most four, and does its set-up, which may be collective.
  /// Moves that run at the same time need different values of `lane`.
  [[nodiscard]] std::function<void(StreamRef)> prepare(Communicator& comm, Fixture& fixture, int lane) const;
};

}  // namespace peerheap::test
