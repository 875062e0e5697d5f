// The kernel that posts messages, waits for them, or keeps them moving meanwhile.
//
// Its first block leads: one lane runs the engine, and the block does that lane's jobs. The other blocks only move the
// chunks of large messages, and leave when there are none, so a grid never waits for a late peer. A wait therefore has
// a few launches: its leader makes way for the next when a large message begins after the others have left.
//
// A request holds no stream. Between its post and its wait, pollers on side streams run the engine, with no deadline.
// Nothing is queued behind a poller but the next, since that would block every stream in the same CUDA work queue. It
// stays on a GPU so that a blocked queue cannot keep it from starting, and the host keeps relieving it by relaunches so
// that a synchronisation of the device can return.
#pragma once

#include <new>

#include "ops/p2p/device/deadline.hpp"
#include "ops/p2p/device/engine.hpp"
#include "ops/p2p/device/slot.hpp"

namespace peerheap::kernel::p2p {

/// How long blocks stay with nothing to do, in nanoseconds.
struct IdleLimit {
  static constexpr Word helper = 100'000;
  static constexpr Word poller = 200'000;
  static constexpr Word in_transfer = 2'000'000;  // a helper whose peer has stalled
  static constexpr Word without_heartbeat = 40'000'000;
};

class Stopwatch {
 public:
  PEERHEAP_HOST_DEVICE void restart() { clock_ = {}; }
  [[nodiscard]] PEERHEAP_HOST_DEVICE bool exceeds(Word nanoseconds) { return clock_.waited_ns() > nanoseconds; }

 private:
  device::detail::Backoff clock_;
};

/// Tells a block of a poller that the next is ready.
class Handover {
 public:
  PEERHEAP_HOST_DEVICE explicit Handover(const Call& call)
      : call_(call),
        relaunch_(call.role == Role::poller ? load<Order::relaxed>(&call.at.state->latest_relaunch)
                                            : call.launch_number) {}

  [[nodiscard]] PEERHEAP_HOST_DEVICE bool has_come() const {
    const EngineState& state = *call_.at.state;
    if (call_.role == Role::poller && load<Order::relaxed>(&state.posts_with_poller) > call_.launch_number) return true;
    return (call_.role == Role::poller || call_.role == Role::relaunch) &&
           load<Order::relaxed>(&state.latest_relaunch) > relaunch_;
  }

 private:
  const Call& call_;
  Word relaunch_;
};

/// The first lane of the first block.
class Leader {
 public:
  /// `skipped` has a bit for each message that is not to be posted.
  PEERHEAP_HOST_DEVICE Leader(const Call& call, const Descriptor* messages, std::uint32_t skipped, Grid grid, Job& job)
      : call_(call),
        messages_(messages),
        job_(job),
        engine_(call.at, job),
        handover_(call),
        grid_(grid),
        unposted_(grid.piece == 0 ? static_cast<std::uint32_t>((Word{1} << call.count) - 1) & ~skipped : 0),
        role_(call.role) {}

  /// Sets the block's next job. `ok` is whether all lanes have done their part of the last.
  PEERHEAP_COLD void choose_job(bool ok) {
    if (job_.kind == Job::Kind::none) start();
    const bool segment_is_ready = job_.kind == Job::Kind::check_segment && ok;
    bool paused = job_.kind != Job::Kind::check_segment;
    engine_.finish_job(ok);
    job_.kind = Job::Kind::none;
    PEERHEAP_NO_UNROLL
    while (!segment_is_ready && job_.kind == Job::Kind::none) {
      if (paused) engine_.lock();
      if (!(paused ? take_a_step() : rest())) break;
      paused = true;
    }
    if (job_.kind != Job::Kind::none) return;
    if (role_ == Role::post && grid_.blocks > 1) accumulate(&call_.ops->departures, 1);
    engine_.unlock();
    job_.kind = Job::Kind::leave;
  }

  /// For the job of moving chunks: a few, from any channels, in case no other block does.
  PEERHEAP_COLD bool claim(RingChunk& chunk) {
    PEERHEAP_NO_UNROLL
    for (int tries = 0; tries < 2 && chunks_left_ != 0; ++tries) {
      channel_ = channel_ + 1 < call_.at.channels ? channel_ + 1 : 0;
      if (!finder_.claim(call_.at, channel_, chunk)) continue;
      --chunks_left_;
      note_work();
      sweeps_next_ = true;
      return true;
    }
    return false;
  }

 private:
  PEERHEAP_HOST_DEVICE void start() {
    const Endpoint& at = call_.at;
    const bool failed = has_failed(at.comm);
    const Word departed = grid_.pieces > 1 ? departures() : 0;
    const bool is_awaited = role_ == Role::post_in_graph && load<Order::cpu_only>(&call_.outcomes->awaited) != 0;
    engine_.lock();
    departed_ = departed;
    if (failed) at.state->abandoned = true;
    if (role_ == Role::post_in_graph) role_ = is_awaited ? Role::wait : Role::post;
    if (role_ != Role::relaunch) return;
    store<Order::relaxed>(&at.state->latest_relaunch, call_.launch_number);
    store<Order::cpu_only>(&at.host->latest_relaunch, call_.launch_number);
  }

  [[nodiscard]] PEERHEAP_HOST_DEVICE Word departures() const { return load<Order::relaxed>(&call_.ops->departures); }

  PEERHEAP_HOST_DEVICE void note_work() {
    pace_ = {};
    idle_.restart();
  }

  [[nodiscard]] PEERHEAP_HOST_DEVICE bool waits() const {
    return role_ == Role::wait || role_ == Role::finish || role_ == Role::close;
  }

  /// These two return false when it is time to leave.
  PEERHEAP_HOST_DEVICE bool take_a_step() {
    EngineState& state = *call_.at.state;
    if (unposted_ != 0) {
      const auto index = static_cast<std::uint32_t>(lowest(unposted_));
      if (const Op& op = call_.ops[call_.first + index]; op.pending) {
        give_up(call_.at, op, op.peer == any_peer ? call_.at.comm.rank : op.peer, Reason::posted_again);
        return engine_.abandon_one();
      }
      unposted_ &= unposted_ - 1;
      engine_.post(call_, call_.first + index, messages_[index], role_ != Role::wait);
      return true;
    }
    const Word remaining = held(call_.ops != nullptr ? call_.ops->remaining : state.remaining);
    // What lies beyond the L1 cache is looked at only now and then.
    const bool looks_out = ++steps_ % 8 == 0;
    if (state.abandoned || (looks_out && has_failed(call_.at.comm))) {
      if (remaining != 0) look_around();  // the CPU learns of an abort here, before it has said what it was doing
      return engine_.abandon_one();
    }
    if (remaining == 0 && !call_.on_call) {
      if (role_ == Role::close) engine_.report_unread();
      return false;
    }
    // A poller has the blocks for a large message, and does not hold up the stream.
    if (role_ == Role::post && (call_.has_poller || grid_.blocks > 1 || steps_ > 4 * (call_.count + 2))) return false;
    if (looks_out) {
      if (handover_.has_come()) return false;
      engine_.yield();
      return true;
    }
    if (engine_.advance()) {
      note_work();
      return true;
    }
    if (role_ == Role::post) return false;
    if (role_ == Role::close && engine_.cancel_receives()) return true;
    if (is_time_to_check_segment()) return true;
    return rest();
  }

  /// After a round in vain, still under the lock.
  PEERHEAP_HOST_DEVICE bool rest() {
    const Endpoint& at = call_.at;
    if (++rests_ % 256 == 0 || checks_next_) {
#if !defined(__CUDA_ARCH__)
      // A wait for what is posted already can end at an interruption, and leave the messages as they are.
      if (waits() && call_.count == 0 && at.comm.status->while_waiting()) return false;
#endif
      look_around();
      const bool is_orphan = last_beat_ == HostWords::stopped || heartbeat_.exceeds(IdleLimit::without_heartbeat);
      if (call_.resident && is_orphan) return false;
    }
    if (!waits() && !call_.resident && idle_.exceeds(IdleLimit::poller)) return false;

    const bool streams = (held(at.state->streaming[0]) | held(at.state->streaming[1])) != 0;
    if (streams && grid_.piece + 1 < grid_.pieces && grid_.blocks > 1) {
      admit_next_kernel();  // which is of the same kind
      if (call_.is_alone || (rests_ % 4 == 0 && departures() != departed_)) return false;
    }

    const bool has_own_channel = static_cast<std::uint32_t>(grid_.blocks) <= at.channels;
    const bool sweeps = streams && (has_own_channel || sweeps_next_ || rests_ % 64 == 0);
#if !defined(__CUDA_ARCH__)
    engine_.unlock();
#endif
    if (sweeps) engine_.yield();
    checks_next_ = !sweeps_next_ && pace_.pause(at.comm.poll_pause_ns);
    sweeps_next_ = false;
    if (sweeps) {
      chunks_left_ = has_own_channel ? 16 : 4;
      job_.kind = Job::Kind::move_chunks;
    }
    return true;
  }

  /// A launch between a copy engine's copies ends when the next of them can begin.
  PEERHEAP_HOST_DEVICE bool is_time_to_check_segment() {
    if (call_.by_engine < 0 || grid_.piece + 1 == grid_.pieces) return false;
    Op& op = call_.ops[call_.by_engine];
    if (Ring(call_.at, op.peer, op.message.sends).op() != &op) return false;
    job_ = {Job::Kind::check_segment, &op, {}, {}, {}, {}, {}, {}};
    return true;
  }

  PEERHEAP_COLD void look_around() {
    if (waits()) return deadline_.check(call_);
    const Endpoint& at = call_.at;
    const Word beat = load<Order::relaxed>(&at.host->heartbeat);
    if (beat != last_beat_) heartbeat_.restart();
    last_beat_ = beat;
    if (load<Order::synchronizing>(&at.comm.status->abort) == 0) return;
    const Op* const op = at.state->all.front();
    if (op != nullptr) give_up(at, *op, op->peer == any_peer ? at.comm.rank : op->peer, Reason::aborted);
    at.state->abandoned = true;
  }

  const Call& call_;
  const Descriptor* messages_;
  Job& job_;
  Engine engine_;
  Deadline deadline_;
  Handover handover_;
  ChunkFinder finder_;
  device::detail::Backoff pace_;
  Stopwatch idle_;
  Stopwatch heartbeat_;
  Word last_beat_ = 0;
  Word departed_ = 0;
  Grid grid_;
  std::uint32_t unposted_;
  std::uint32_t steps_ = 0;
  std::uint32_t rests_ = 0;
  std::uint32_t channel_ = 0;
  std::uint32_t chunks_left_ = 0;
  Role role_;
  bool checks_next_ = false;
  bool sweeps_next_ = false;
};

/// The first lane of any other block.
class Helper {
 public:
  PEERHEAP_HOST_DEVICE Helper(const Call& call, Grid grid)
      : call_(call),
        handover_(call),
        channel_(static_cast<std::uint32_t>(grid.blocks - 1 - grid.block)),
        posted_(grid.piece != 0 || call.count == 0),
        has_successor_(grid.piece + 1 < grid.pieces),
        departed_(has_successor_ ? load<Order::relaxed>(&call.ops->departures) : 0) {}

  PEERHEAP_COLD bool claim(bool idle, RingChunk& chunk) {
    if (leaves_) return false;
    const Endpoint& at = call_.at;
    const bool in_stream = call_.role == Role::wait || call_.role == Role::post_in_graph;
    Stopwatch waited;
    std::uint32_t polls = 0;
    PEERHEAP_NO_UNROLL
    for (device::detail::Backoff backoff;; backoff.pause(at.comm.poll_pause_ns)) {
      const Word large =
          load<Order::relaxed>(call_.ops != nullptr ? &call_.ops->remaining_large : &at.state->remaining_large);
      if (finder_.claim(at, channel_, chunk)) {
        if (has_successor_) admit_next_kernel();
        leaves_ = is_over(large);
        return true;
      }
      const Word wait_limit = in_stream ? IdleLimit::helper : IdleLimit::poller;
      if (!idle || is_over(large)) return false;
      if (++polls % 4 == 0 && has_successor_ && load<Order::relaxed>(&call_.ops->departures) != departed_) return false;
      if (polls % 8 == 0 && waited.exceeds(finder_.has_prospects() ? IdleLimit::in_transfer : wait_limit)) break;
    }
    if (has_successor_) accumulate(&call_.ops->departures, 1);
    return false;
  }

 private:
  PEERHEAP_HOST_DEVICE bool is_over(Word large_messages) {
    posted_ = posted_ || large_messages != 0;
    return (posted_ && large_messages == 0) || handover_.has_come();
  }

  const Call& call_;
  Handover handover_;
  ChunkFinder finder_;
  std::uint32_t channel_;
  bool posted_;
  bool has_successor_;
  bool leaves_ = false;
  Word departed_;
};

template <Group G>
PEERHEAP_HOST_DEVICE bool do_job(const G& group, Grid grid, const Endpoint& at, const Job& job) {
  const Lanes lanes = lanes_of(group);
  if (job.kind == Job::Kind::check_segment)
    return Ring(at, job.op->peer, job.op->message.sends).can_move_segment(lanes, grid.piece);
  if (job.kind == Job::Kind::fill_with_nan) {
    fill_with_nan(lanes, job.data, job.bytes);
    return true;
  }
  const Slot slot(job.slots, job.bytes, job.place);
  if (job.kind == Job::Kind::unpack) return slot.unpack(lanes, job.data);
  const Item head = Slot::head(lanes, job.data, job.bytes);
  if (job.place.cleared) {
    slot.clear(lanes);
    group.sync();
    if (lanes.lane == 0) store<Order::synchronizing>(job.header_at, job.header);
  } else if (lanes.lane == 0) {
    store<Order::cpu_only>(job.header_at, job.header);
  }
  slot.pack(lanes, job.data, head);
  return true;
}

/// What comes before and after the engine in a launch between a copy engine's copies, which run on after a failure.
struct CopyEngineStep {
  template <Group G>
  PEERHEAP_HOST_DEVICE static void pass_on(const G& group, Grid grid, const Call& call, const Descriptor& message) {
    if (grid.piece != 0 && group.all(!has_failed(call.at.comm)))
      Ring(call.at, message.peer, message.sends).pass_on_segment(lanes_of(group), grid.piece - 1);
    group.sync();
  }

  template <Group G>
  PEERHEAP_HOST_DEVICE static void disown(const G& group, Grid grid, const Call& call, const Descriptor& message) {
    const Handle& comm = call.at.comm;
    if (group.all(!has_failed(comm))) return;
    if (message.sends && group.lane() == 0) comm.at<Header>(message.peer)->signals.set_failed_peer(comm.rank);
    if (!message.sends && message.floating && grid.piece + 1 == grid.pieces)
      fill_with_nan(lanes_of(group), message.data, message.bytes);
  }
};

/// What a block's threads share.
struct Shared {
  alignas(Call) std::byte call[sizeof(Call)];  // a copy, since a GPU's fences put a kernel's arguments out of its cache
  Job job;
  RingChunk chunks[2];
  alignas(Leader) std::byte first_lane[sizeof(Leader)];  // its Leader or Helper
};

static_assert(sizeof(Helper) <= sizeof(Leader));

/// Out of line, so that its needs take no registers from the eager kernel.
template <Group G>
PEERHEAP_COLD void run_block(G group, Grid grid, const Call& call, const Descriptor* messages, std::uint32_t skipped,
                             bool is_alone = false) {
  auto& shared = group.template shared<Shared>();
  Leader* leader = nullptr;
  Helper* helper = nullptr;
  if (group.lane() == 0) {
    shared.job.kind = grid.block == 0 ? Job::Kind::none : Job::Kind::move_chunks;
    Call& near = *new (shared.call) Call(call);
    near.is_alone = is_alone;
    if (grid.block == 0) leader = new (shared.first_lane) Leader(near, messages, skipped, grid, shared.job);
    if (grid.block != 0) helper = new (shared.first_lane) Helper(near, grid);
  }
  PEERHEAP_NO_UNROLL
  for (bool ok = true;;) {
    if (leader != nullptr) leader->choose_job(ok);
    group.sync();
    if (shared.job.kind == Job::Kind::leave) return;
    if (shared.job.kind == Job::Kind::move_chunks) {
      move_chunks(group, shared.chunks, [&](bool idle, RingChunk& chunk) {
        return leader != nullptr ? leader->claim(chunk) : helper->claim(idle, chunk);
      });
      if (grid.block != 0) return;
    } else {
      ok = group.all(do_job(group, grid, call.at, shared.job));
    }
  }
}

struct ProgressKernel {
  using Args = CallWith<32>;

  template <Group G>
  PEERHEAP_HOST_DEVICE static void run(const G& group, Grid grid, const Args& args) {
    wait_for_stream();
    if (args.has_poller && group.lane() == 0) accumulate(&args.at.state->posts_with_poller, 1);
    if (args.by_engine >= 0) {
      const Descriptor& message = args.ops[args.by_engine].message;  // once the first launch has posted it
      CopyEngineStep::pass_on(group, grid, args, message);
      run_block(group, grid, args, args.messages, 0);
      return CopyEngineStep::disown(group, grid, args, message);
    }
    const bool only_waits = args.ops != nullptr && (grid.piece != 0 || args.count == 0);
    if (only_waits && !group.all(group.lane() != 0 || load<Order::synchronizing>(&args.ops->remaining) != 0)) return;
    run_block(group, grid, args, args.messages, 0);
  }
};

}  // namespace peerheap::kernel::p2p
