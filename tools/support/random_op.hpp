// Every operation of the library, with random arguments and its plain reference.
#pragma once

#include <algorithm>
#include <functional>

#include "base/operations.hpp"
#include "support/fixture.hpp"
#include "support/rng.hpp"

namespace peerheap::support {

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
  experts,
  put_and_get,
  stream_word,
  messages,
  requests,
  end
};

struct KindInfo {
  Kind kind;
  const char* name;
  Operation algorithms_of = Operation::none;
  bool spans_machines = true;
};

inline constexpr auto kinds = std::to_array<KindInfo>({
    {Kind::all_reduce, "all_reduce", Operation::all_reduce},
    {Kind::reduce, "reduce", Operation::all_reduce},
    {Kind::all_gather, "all_gather", Operation::all_gather},
    {Kind::reduce_scatter, "reduce_scatter", Operation::reduce_scatter},
    {Kind::all_to_all, "all_to_all", Operation::all_to_all},
    {Kind::broadcast, "broadcast", Operation::broadcast},
    {Kind::barrier, "barrier"},
    {Kind::all_to_all_with_splits, "all_to_all with splits", Operation::none, false},
    {Kind::gather_with_progress, "all_gather_with_progress"},
    {Kind::rms_norm, "all_reduce_rms_norm", Operation::all_reduce},
    {Kind::gather_matmul, "all_gather_matmul"},
    {Kind::matmul_scatter, "matmul_reduce_scatter"},
    {Kind::halo, "halo exchange", Operation::halo_exchange},
    {Kind::experts, "dispatch and combine"},
    {Kind::put_and_get, "put and get", Operation::none, false},
    {Kind::stream_word, "stream_write_value32", Operation::none, false},
    {Kind::messages, "a batch of messages"},
    {Kind::requests, "requests", Operation::none, false},
});
static_assert(kinds.size() == static_cast<std::size_t>(Kind::end));

inline const KindInfo& kind_info(Kind kind) { return *std::ranges::find(kinds, kind, &KindInfo::kind); }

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
  /// Calls that run at the same time need different values of `lane`.
  [[nodiscard]] std::function<void(StreamRef)> prepare(Communicator& comm, Fixture& fixture, int lane) const;
};

}  // namespace peerheap::support
