#include "faults/worker.hpp"

#include <algorithm>
#include <thread>

namespace peerheap::test {

Worker::Worker(Communicator& world, support::Processor& processor, std::uint64_t seed)
    : world_(world),
      processor_(processor),
      shared_(seed),
      own_(seed + 1 + static_cast<unsigned>(world.rank())),
      streams_{processor.stream(), processor.new_stream(), processor.new_stream()},
      ordinary_(processor.allocate(Fixture::room)),
      fixture_(world, processor, ordinary_) {}

// After a failure the ranks stop in different rounds. So the subgroup may have failed too, or hold an unread message.
Worker::~Worker() {
  try {
    if (subgroup_ && std::uncaught_exceptions() != 0) subgroup_->comm.close();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the trial judges the first error
  }
}

void Worker::regroup() {
  Rng colours(shared_.seed() + static_cast<unsigned>(world_.rank()));
  const int colour = colours.below(5);
  auto comm = world_.split(colour == 0 ? std::nullopt : std::optional(colour % 2), colours.below(9));
  subgroup_ = comm ? std::make_unique<Subgroup>(Subgroup{std::move(*comm)}) : nullptr;
  if (subgroup_) subgroup_->fixture = std::make_unique<Fixture>(subgroup_->comm, processor_, ordinary_);
}

void Worker::play_round() {
  if (shared_.one_in(20)) return regroup();
  if (shared_.one_in(20)) {
    ballast_ = world_.allocate<std::byte>(shared_.below(std::size_t{4} << 20));
    return;
  }
  const bool in_subgroup = shared_.one_in(4);
  Rng rng(shared_.seed());
  if (in_subgroup && !subgroup_) return;
  Communicator& comm = in_subgroup ? subgroup_->comm : world_;
  std::vector<Op> ops(1 + rng.below(3U));
  for (Op& move : ops) move = Op::draw(rng, comm.size());
  play(comm, in_subgroup ? *subgroup_->fixture : fixture_, ops, own_.one_in(3));
}

void Worker::warm_up() {
  Op move = Op::draw(shared_, world_.size());
  move.kind = Kind::gather_matmul;
  play(world_, fixture_, {move}, false);
}

void Worker::disagree(int odd) {
  const Op move = Op::draw(shared_, world_.size(), Kind::barrier);
  play(world_, fixture_, {world_.rank() == odd ? move.twisted(own_) : move}, own_.one_in(3));
}

void Worker::play(Communicator& comm, Fixture& fixture, const std::vector<Op>& ops, bool in_graph) {
  std::exception_ptr failure;
  const auto attempt = [&](const support::Work& work) {
    try {
      work();
    } catch (const Error&) {
      if (!failure) failure = std::current_exception();
    }
  };
  std::vector<std::function<void(StreamRef)>> calls;
  support::Work graph;
  attempt([&] {
    for (const Op& move : ops) calls.push_back(move.prepare(comm, fixture, static_cast<int>(calls.size())));
    if (in_graph) {
      const StreamRef stream = streams_[comm.gpu() ? 0 : 1];  // the CPU has no graphs, and runs them back to back
      graph = processor_.capture([&] { std::ranges::for_each(calls, [&](auto& call) { call(stream); }); });
    }
    if (before_launch) std::exchange(before_launch, nullptr)();
    if (in_graph) graph();
    for (std::size_t index = 0; index < calls.size(); ++index) {
      if (own_.one_in(8)) std::this_thread::sleep_for(std::chrono::microseconds(own_.below(2000)));
      if (!in_graph) calls[index](streams_.at(own_.below(streams_.size())));
      fixture.queued(index);
    }
  });
  for (const StreamRef stream : streams_) attempt([&] { comm.synchronize(stream); });
  attempt([&] { comm.synchronize(); });
  fixture.check(failure != nullptr);
  if (failure) std::rethrow_exception(failure);
}

}  // namespace peerheap::test
