#include <algorithm>
#include <cstring>

#include "bench/race.hpp"
#include "ops/all_reduce/all_reduce.hpp"
#include "ops/exchange/exchange.hpp"
#include "ops/reduce_scatter/reduce_scatter.hpp"

namespace peerheap::tool {
namespace {

using support::Bytes;
using support::Sample;
using support::Workload;

constexpr int root = 0;

class CollectiveRace {
 public:
  CollectiveRace(const Track& track, Operation operation)
      : track_(track), operation_(operation), me_(track.comm.rank()), ranks_(track.comm.size()) {}

  void add_rows(std::vector<Row>& rows, std::size_t bytes, const Arenas& arenas) const {
    const std::size_t count = bytes / size_of(track_.type);
    const auto sample = [&](std::uint64_t seed) { return make_sample(bytes, seed); };
    std::optional<double> nccl;
    std::optional<double> nccl_ordinary;
    if (track_.nccl != nullptr) {
      for (const Workload& theirs :
           track_.nccl->ways_to(operation_, {track_.type, nullptr, nullptr, sample, {}}, count)) {
        nccl = std::min(nccl.value_or(1e300), track_.stopwatch.measure(theirs));
        if (!nccl_ordinary) nccl_ordinary = nccl;
      }
    }
    for (const Buffers buffers : track_.options.buffers) {
      const auto [input, output] = arenas.of(buffers);
      for (const Algorithm algorithm : track_.options.algorithms) {
        for (const int max_blocks : track_.options.max_blocks) {
          ops::Choice choice{};
          Workload ours{track_.type, input, output, sample, {}, track_.tolerance(algorithm)};
          ours.call = [&] { choice = run(ours, count, algorithm, max_blocks); };
          const double microseconds = track_.stopwatch.measure(ours);
          rows.push_back({bytes, to_string(buffers), to_string(choice.algorithm), choice.blocks, choice.bytes_sent,
                          microseconds, nccl, std::nullopt, nccl_ordinary});
        }
      }
    }
  }

 private:
  [[nodiscard]] ops::Choice run(const Workload& arrays, std::size_t count, Algorithm algorithm, int max_blocks) const {
    ops::CollectiveCall call(operation_, track_.comm, track_.processor.stream());
    const auto shard = [&](void* data) { return ArrayRef(data, count, track_.type); };
    const auto whole = [&](void* data) { return ArrayRef(data, count * call.ranks(), track_.type); };
    switch (operation_) {
      case Operation::all_gather:
        return ops::all_gather(call, shard(arrays.input), whole(arrays.output),
                               {.algorithm = algorithm, .max_blocks = max_blocks});
      case Operation::reduce_scatter:
        return ops::reduce_scatter(call, whole(arrays.input), shard(arrays.output),
                                   {.algorithm = algorithm, .max_blocks = max_blocks});
      case Operation::all_to_all:
        return ops::all_to_all(call, whole(arrays.input), whole(arrays.output),
                               {.algorithm = algorithm, .max_blocks = max_blocks});
      case Operation::broadcast:
        return ops::broadcast(call, shard(arrays.output), root, {algorithm, max_blocks, shard(arrays.input)});
      default:
        return ops::reduce(call, shard(arrays.input), shard(arrays.output), root,
                           {.order = order_of(algorithm), .algorithm = algorithm, .max_blocks = max_blocks});
    }
  }

  [[nodiscard]] Sample make_sample(std::size_t bytes, std::uint64_t seed) const {
    const auto reduction = [&](int owner) {
      return Sample::make(track_.type, ReduceOp::sum, bytes / size_of(track_.type), track_.comm, seed_of(seed, owner));
    };
    const auto segment = [&](int sender, int receiver) {
      return track_.values(bytes, sender, seed_of(seed, receiver));
    };
    switch (operation_) {
      case Operation::all_gather: return {segment(me_, 0), joined(bytes, [&](int rank) { return segment(rank, 0); })};
      case Operation::reduce_scatter:
        return {joined(bytes, [&](int rank) { return reduction(rank).input; }), reduction(me_).expected};
      case Operation::all_to_all:
        return {joined(bytes, [&](int rank) { return segment(me_, rank); }),
                joined(bytes, [&](int rank) { return segment(rank, me_); })};
      case Operation::broadcast: return {segment(me_, 0), segment(root, 0)};
      default: return me_ == root ? reduction(root) : Sample{reduction(root).input, {}};
    }
  }

  static std::uint64_t seed_of(std::uint64_t seed, int rank) {
    return (seed * rank_limit) + static_cast<unsigned>(rank);
  }

  template <class Part>
  [[nodiscard]] Bytes joined(std::size_t bytes, Part part_of) const {
    Bytes all;
    all.reserve(bytes * static_cast<unsigned>(ranks_));
    for (int rank = 0; rank < ranks_; ++rank) {
      const Bytes part = part_of(rank);
      all.insert(all.end(), part.begin(), part.end());
    }
    return all;
  }

  const Track& track_;
  Operation operation_;
  int me_;
  int ranks_;
};

}  // namespace

std::optional<Operation> collective_named(std::string name) {
  std::ranges::replace(name, '-', '_');
  for (const Operation operation : {Operation::all_gather, Operation::reduce_scatter, Operation::all_to_all,
                                    Operation::broadcast, Operation::reduce}) {
    if (name == peerheap::to_string(operation)) return operation;
  }
  return std::nullopt;
}

std::vector<Row> race_collective(const Track& track, Operation operation, const Arenas& arenas) {
  const CollectiveRace race(track, operation);
  std::vector<Row> rows;
  for (const std::size_t bytes : track.options.sizes) race.add_rows(rows, bytes, arenas);
  return rows;
}

}  // namespace peerheap::tool
