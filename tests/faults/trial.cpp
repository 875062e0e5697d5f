#include "faults/trial.hpp"

#include <unistd.h>

#include <csignal>
#include <thread>

#include "base/text.hpp"
#include "bootstrap/bytes.hpp"
#include "faults/worker.hpp"
#include "footprint.hpp"
#include "join_group.hpp"

namespace peerheap::test {
namespace {

using namespace std::chrono_literals;

void demand(bool holds, const auto&... otherwise) {
  if (!holds) throw Broken(text(otherwise...));
}

class Life {
 public:
  Life(const Trial& trial, int rank, Notes& notes)
      : trial_(trial), notes_(notes), is_victim_(rank == trial.victim), rng_(~trial.seed) {}

  void run() {
    // Joining may take longer than a short deadline, if it is the first use of the GPU.
    Communicator world = join(60s);
    const auto processor = support::Processor::make(world.gpu());
    processor_ = processor.get();
    word_ = reinterpret_cast<int*>(processor->allocate(sizeof(int)));
    Worker(world, *processor, rng_.seed()).warm_up();
    world = join(trial_.deadline);
    const auto kept = world.allocate<int>(1000);

    if (trial_.fault == Fault::unread) {
      leave_unread(world);
    } else {
      trial_.fault == Fault::shortage ? go_short(world) : fail(world);
    }
    if (is_victim_ && trial_.fault == Fault::stop) return scribble_on(kept);

    const bool loses_one = trial_.fault == Fault::death || trial_.fault == Fault::stop;
    Communicator survivors = world.shrink();
    demand(survivors.size() == trial_.ranks - (loses_one ? 1 : 0), "shrink kept ", survivors.size(), " ranks");
    if (trial_.fault == Fault::stop) outlast_scribbling(survivors, kept);
    if (rng_.one_in(2)) world.close();
    play(survivors, 8);
  }

 private:
  [[nodiscard]] Communicator join(std::chrono::milliseconds timeout) {
    const auto note = [this](const Error& error) {
      Clock::time_point never;
      if (error.rank() == trial_.victim) told_.compare_exchange_strong(never, Clock::now());
    };
    return Communicator::from_env({.timeout = timeout,
                                   .memory = trial_.memory,
                                   .workspace_bytes = trial_.seed % 2 == 0 ? 0 : std::size_t{1} << 20,
                                   .on_error = note,
                                   .on_warning = [](const std::string&) {}});
  }

  void play(Communicator& comm, int rounds) {
    Worker worker(comm, *processor_, rng_.seed());
    for (int round = 0; round < rounds; ++round) worker.play_round();
  }

  /// As a dropped rank's kernels might, once it wakes.
  void scribble_on(const Buffer<int>& kept) const {
    for (int rank = 0; rank < trial_.ranks; ++rank) processor_->write(kept.peer(rank), std::vector(kept.size(), -1));
    notes_.scribbled = true;
  }

  void outlast_scribbling(Communicator& survivors, const Buffer<int>& kept) const {
    const std::vector values(kept.size(), 7);
    processor_->write(kept.data(), values);
    (void)combine(survivors, 0);
    ::kill(notes_.victim, SIGCONT);
    demand(os::poll_for(30s, [this] { return notes_.scribbled.load(); }), "the dropped rank never woke");
    demand(processor_->read(kept.data(), kept.size()) == values, "a dropped rank has changed a survivor's buffer");
  }

  /// On a communicator of its own, all ranks leave a receive that nothing matches, and one a message that nobody wants.
  void leave_unread(Communicator& world) {
    Communicator comm = join_group(world, 0);
    play(comm, trial_.quiet_rounds);
    const int receiver = rng_.below(comm.size());
    const int tag = rng_.below(1 << rng_.below(31));
    connect(comm, receiver);
    (void)irecv(comm, {word_, 1}, rng_.one_in(2) ? any_source : receiver, tag + 1, processor_->stream());
    (void)combine(world, 0);
    int reports = 0;
    try {
      std::this_thread::sleep_for(
          std::chrono::microseconds(Rng(trial_.seed + static_cast<unsigned>(comm.rank())).below(500)));
      if (is_victim_) send(comm, {word_, 1}, receiver, tag, processor_->stream());
      comm.close();
    } catch (const Mismatch& error) {
      const std::string_view words = error.what();
      reports = words.ends_with(text("rank ", trial_.victim, "'s send(1 int32 to rank ", receiver, ", tag ", tag, ')'))
                    ? 1
                    : -9;
      comm.close();
    }
    demand(combine(world, reports) > 0, "an unread message passed in silence, or under another name");
  }

  /// From another thread, so that it may come at any instruction. Processes on a GPU take milliseconds for a hop.
  void strike_soon(int signal) const {
    const std::chrono::microseconds delay(Rng(trial_.seed + 1).below(trial_.memory == Memory::host ? 3000 : 30'000));
    std::thread([&notes = notes_, signal, delay] {
      std::this_thread::sleep_for(delay);
      notes.struck = Clock::now();
      notes.victim = ::getpid();
      ::kill(::getpid(), signal);
    }).detach();
  }

  void fail(Communicator& world) {
    try {
      Worker worker(world, *processor_, rng_.seed());
      for (int round = 0; round < trial_.quiet_rounds; ++round) worker.play_round();
      if (trial_.fault == Fault::disagreement) {
        if (is_victim_) notes_.struck = Clock::now();
        worker.disagree(trial_.victim);
        throw Broken("the ranks disagreed, and this one got no error");
      }
      if (is_victim_) worker.before_launch = [this] { strike_soon(trial_.fault == Fault::death ? SIGKILL : SIGSTOP); };
      for (;;) worker.play_round();
    } catch (const Error& error) {
      judge(error, world);
    }
  }

  void judge(const Error& error, Communicator& world) const {
    const Clock::time_point struck = notes_.struck;
    demand(struck != Clock::time_point(), "an error came before the fault: ", error.what());
    const Clock::duration delay = Clock::now() - struck;
    const bool lost = dynamic_cast<const PeerLost*>(&error) != nullptr;
    if (trial_.fault == Fault::stop) {
      // A rank that has timed out leaves its subgroup, which may be the first that the others there hear of it.
      demand(lost || dynamic_cast<const Timeout*>(&error) != nullptr, "the wrong error: ", error.what());
      demand(blames_no_other(world) || is_victim_, "a rank that was only waiting is blamed: ", error.what());
      demand(is_victim_ || delay < 2 * trial_.deadline, "the error came after ", seconds(delay), ": ", error.what());
      return;
    }
    // For that reason too, it is the whole communicator that must know the cause.
    demand(lost || trial_.fault == Fault::disagreement, "the wrong error: ", error.what());
    const bool known = os::poll_for(1s, [&] { return knows_cause(world); });
    demand(known, "the communicator has not failed, after: ", error.what());
    if (trial_.fault != Fault::death) return;
    demand(os::poll_for(1s, [this] { return told_.load() != Clock::time_point(); }), "the handler was not called");
    const Clock::duration whole = told_.load() - struck;
    for (auto slowest = notes_.slowest_report.load(); slowest < whole;)
      notes_.slowest_report.compare_exchange_weak(slowest, whole);
    demand(whole < 1s, "the death was reported after ", seconds(whole));
  }

  [[nodiscard]] bool blames_no_other(Communicator& world) const {
    try {
      world.synchronize();
    } catch (const Error& cause) {
      // A rank whose subgroup has timed out first may be waiting no more.
      const bool followed = std::string_view(cause.what()).find("does not answer") != std::string_view::npos;
      return !followed || cause.rank() == trial_.victim;
    }
    return true;
  }

  [[nodiscard]] bool knows_cause(Communicator& world) const {
    try {
      world.synchronize();
      return false;
    } catch (const Error& cause) {
      const bool right = trial_.fault == Fault::death
                             ? dynamic_cast<const PeerLost*>(&cause) != nullptr && cause.rank() == trial_.victim
                             : dynamic_cast<const Mismatch*>(&cause) != nullptr;
      demand(right, "the wrong cause: ", cause.what());
      return true;
    }
  }

  /// Set-up of one sort on a new communicator, until one of its calls has failed.
  void go_short(Communicator& world) {
    play(world, trial_.quiet_rounds);
    if (trial_.resource == Resource::threads) return go_without_threads(world);
    for (int tries = 0; tries < 100; ++tries) {
      Communicator comm = join_group(world, 0);
      const int sort = rng_.below(4);
      const int spared = rng_.below(rng_.among({1, 3, 9}));
      const auto set_up = [&] {
        if (sort == 0) (void)comm.split(0);
        if (sort == 1) (void)comm.allocate<std::byte>(std::size_t{9} << 20);
        if (sort == 2) (void)Halo(comm, {{DataType::int32, {100}}}, {{comm.size(), 1}});
        for (int peer = 0; sort == 3 && peer < comm.size(); ++peer) connect(comm, peer);
      };
      if (is_victim_) run_short_of(trial_.resource, spared);
      std::string refusal;
      try {
        set_up();
      } catch (const Error& error) {
        refusal = error.what();
      }
      const int refused = combine(world, refusal.empty() ? 0 : 1);
      const bool struck = combine(world, end_shortage() ? 1 : 0) != 0;
      demand(struck || refused == 0, "set-up failed with no cause: ", refusal);
      demand(sort == 3 || refused % comm.size() == 0, "set-up ", sort, " failed on ", refused, " ranks: ", refusal);
      if (refused == 0) continue;
      const auto words = static_cast<int>(bootstrap::fingerprint(refusal));
      demand(sort == 3 || combine(world, words, ReduceOp::max) == words, "ranks got different errors: ", refusal);
      set_up();
      return play(comm, 8);
    }
    throw Broken("no shortage was ever noticed");
  }

  /// Communicators share their threads, and only requests need more. One is then refused, or does without.
  void go_without_threads(Communicator& world) const {
    Communicator comm = join_group(world, 0);
    constexpr std::size_t count = 100'000;
    auto* array = reinterpret_cast<int*>(processor_->allocate(2 * count * sizeof(int)));
    processor_->write(array, std::vector(count, comm.rank()));
    const int peer = (comm.rank() + 1) % comm.size();
    const int previous = (comm.rank() + comm.size() - 1) % comm.size();
    const auto exchange = [&] {
      batch(comm, {Send{{array, count}, peer}, Recv{{array + count, count}, previous}}).wait();
    };
    if (is_victim_) run_short_of(Resource::threads, 0);
    try {
      exchange();
    } catch (const Error&) {
      exchange();
    }
    demand(end_shortage() == is_victim_, "no shortage was ever noticed");
    demand(processor_->read(array + count, count) == std::vector(count, previous), "a message is wrong");
  }

  [[nodiscard]] int combine(Communicator& comm, int value, ReduceOp op = ReduceOp::sum) const {
    processor_->write(word_, std::vector{value});
    all_reduce(comm, {word_, 1}, {word_, 1}, processor_->stream(), {.op = op});
    comm.synchronize(processor_->stream());
    return processor_->read(word_, 1)[0];
  }

  const Trial& trial_;
  Notes& notes_;
  bool is_victim_;
  Rng rng_;
  support::Processor* processor_ = nullptr;
  int* word_ = nullptr;
  std::atomic<Clock::time_point> told_{};
};

}  // namespace

Trial::Trial(std::uint64_t trial_seed, Memory kind) : seed(trial_seed), memory(kind) {
  Rng rng(seed);
  ranks = rng.among({2, 3, 3, 4, 5});
  victim = rng.below(ranks);
  quiet_rounds = rng.below(25);
  fault = rng.among(
      {Fault::death, Fault::death, Fault::stop, Fault::disagreement, Fault::shortage, Fault::shortage, Fault::unread});
  resource = rng.among({Resource::memory, Resource::descriptors, Resource::threads});
  if (memory != Memory::host && resource == Resource::threads) resource = Resource::memory;
  if (memory == Memory::cuda && resource == Resource::memory) resource = Resource::driver;
  if (fault == Fault::stop) deadline = memory == Memory::host ? 2s : 5s;
}

void Trial::run_rank(int rank, Notes& notes) const {
  const Footprint before;
  Life(*this, rank, notes).run();
  if (memory != Memory::host) return;  // CUDA keeps threads and descriptors of its own; the test of cycles covers it
  const std::string growth = before.growth();
  demand(growth.empty(), "it has leaked ", growth);
}

std::string Trial::name() const {
  constexpr std::array shortages{"", "a failed allocation", "a lack of descriptors", "a lack of threads",
                                 "a failed driver call"};
  constexpr std::array others{"a death", "a stop", "a disagreement", "an unread message"};
  return fault == Fault::shortage ? shortages.at(static_cast<std::size_t>(resource))
                                  : others.at(static_cast<std::size_t>(fault));
}

}  // namespace peerheap::test
