// Delivers up to 32 sends and receives, in whatever order their peers allow, through slots (route.hpp) and rings
// (pipe.hpp).
//
// One block steers: it goes round the messages, and does for each what can be done without waiting. It moves short ones
// itself. For a longer one whose other end has come, it leaves an order and ends. The next launch follows the orders on
// all its blocks, the last of which steers on. So a grid never waits for a late peer, and the host knows how many
// launches will be enough, since each completes a message or more. Those that are left over return at once.
//
// Failure. A copy engine runs on regardless, and may overwrite a ring that is being read. So a rank that gives up first
// sets `failed_peer` on the receiver, which looks at that word after each large message.
#pragma once

#include "protocol/message/strand.hpp"

namespace peerheap::protocol {

template <Group G>
class Courier {
 public:
  PEERHEAP_HOST_DEVICE Courier(const G& group, Grid grid, const DeliveryArgs& args, MessageSet done = 0)
      : group_(group), grid_(grid), args_(args), lanes_(lanes_of(group)), standing_{done, 0, 0, 0, args.spare_rounds} {}

  PEERHEAP_HOST_DEVICE void run() {
    if (grid_.piece != 0) {
      standing_ = first_state().standing;
      if (standing_.done == args_.all()) return admit_next_kernel();
      if (!follow_orders()) return;
    }
    if (!steer()) return;
    admit_next_kernel();
    if (grid_.pieces > 1 && lanes_.lane == 0) first_state().standing = standing_;
    if (failed_) abandon(args_, lanes_, is_last());
  }

 private:
  // Rounds in vain, of about a microsecond on a GPU, before all warps but one give their place to other kernels.
  static constexpr std::uint32_t patience = 20;

  [[nodiscard]] PEERHEAP_HOST_DEVICE TagState& first_state() const { return args_.messages[0].state(); }
  [[nodiscard]] PEERHEAP_HOST_DEVICE bool is_last() const { return grid_.piece + 1 == grid_.pieces; }
  [[nodiscard]] PEERHEAP_HOST_DEVICE MessageSet pending() const {
    return args_.all() & ~standing_.done & ~standing_.ordered;
  }
  [[nodiscard]] PEERHEAP_HOST_DEVICE Parcel first(Parcel offer) const {
    return Parcel(group_.first(offer.bits(), lanes_.size));
  }

  /// Returns true in the block that finishes last.
  PEERHEAP_HOST_DEVICE bool follow_orders() {
    const Lanes everyone{(grid_.block * lanes_.size) + lanes_.lane, grid_.blocks * lanes_.size};
    bool ok = true;
    MessageSet streams = 0;  // those that have a ring, or may get one meanwhile
    PEERHEAP_NO_UNROLL
    for (MessageSet rest = standing_.ordered | (standing_.announced & ~standing_.done); rest != 0; rest &= rest - 1) {
      const MessageSet bit = rest & -rest;
      const Envelope& message = args_.messages[lowest(rest)];
      const Route route(args_, message);
      if ((standing_.announced & bit) != 0) {
        if (!message.by_engine && (message.sends || (standing_.ordered & bit) != 0)) streams |= bit;
      } else if (message.sends) {
        route.pack(everyone, message.state().parcel, route.head(everyone));
      } else {
        ok = ok && route.unpack(everyone, message.state().parcel);
      }
    }
    if (standing_.ordered == 0) streams = 0;  // after a failure, a send that was given up must not begin again
    if (streams != 0 && !Strand<G>(group_, grid_, args_, streams & standing_.ordered, streams).run()) ok = false;
    if (!arrive(ok, streams != 0)) return false;
    if ((standing_.done | (streams & standing_.ordered)) == args_.all()) admit_next_kernel();  // no peer is awaited

    PEERHEAP_NO_UNROLL
    for (MessageSet rest = ok ? standing_.ordered | streams : 0; rest != 0; rest &= rest - 1) {
      if (hand_over(args_.messages[lowest(rest)], (standing_.announced & rest & -rest) != 0, ok))
        standing_.done |= rest & -rest;
    }
    standing_.ordered = 0;
    failed_ = !group_.all(ok);
    return true;
  }

  /// Whether this block is the last. If so, `ok` becomes that of them all.
  PEERHEAP_HOST_DEVICE bool arrive(bool& ok, bool releases) const {
    constexpr Word failure = Word{1} << 32;
    Word arrivals = group_.all(ok) ? 1 : 1 + failure;
    if (lanes_.lane == 0 && grid_.blocks > 1) {
      Word* counter = &first_state().arrivals;
      arrivals += releases ? device::detail::add<Order::synchronizing>(counter, arrivals)
                           : device::detail::add<Order::cpu_only>(counter, arrivals);
      if (arrivals % failure == static_cast<unsigned>(grid_.blocks)) store<Order::relaxed>(counter, 0);
    }
    arrivals = group_.first(arrivals, lanes_.size);
    ok = arrivals < failure;
    return arrivals % failure == static_cast<unsigned>(grid_.blocks);
  }

  /// Tells the other end what has been moved. Returns whether the message is done; all lanes get the same answer.
  PEERHEAP_HOST_DEVICE bool hand_over(const Envelope& message, bool large, bool& ok) const {
    const Route route(args_, message);
    TagState& state = message.state();
    const Word number = lanes_.lane == 0 ? route.number() : 0;
    if (large) {
      const Pipe pipe(args_, message);
      device::detail::finish_cpu_loads();
      const Word failed_peer =
          message.sends ? 0 : load<Order::cpu_only>(&args_.comm.template here<Header>()->signals.failed_peer);
      bool whole = load<Order::relaxed>(&state.strands) == ~Word{0} >> (64 - args_.strands);
      if (message.by_engine) {
        const Word grant = pipe.granted();
        const std::uint32_t row = last_row_of_segment(pipe, state.segment);
        whole = !pipe.rows().has(row + 1);
        group_.sync();  // the last count lets the receiver revoke the grant
        for_strands([&](std::uint32_t strand) { pipe.pass_on(grant, strand, row); });
        if (lanes_.lane == 0) ++state.segment;
      }
      if (!whole) return false;
      if (!group_.all(failed_peer == 0)) return ok = lanes_.lane == 0 && await_abort(args_, message);
      if (lanes_.lane == 0 && !message.sends) pipe.revoke();
    } else if (lanes_.lane == 0 && !message.sends) {
      route.write_receipt(state.parcel);
    }
    if (lanes_.lane == 0) route.complete(state.parcel, number);
    return true;
  }

  PEERHEAP_HOST_DEVICE static std::uint32_t last_row_of_segment(const Pipe& pipe, std::uint32_t segment) {
    std::uint32_t row = ((segment + 1) * Rows::in_segment) - 1;
    while (!pipe.rows().has(row)) --row;
    return row;
  }

  template <class Function>
  PEERHEAP_HOST_DEVICE void for_strands(Function function) const {
    PEERHEAP_NO_UNROLL
    for (auto strand = static_cast<unsigned>(lanes_.lane); strand < args_.strands;
         strand += static_cast<unsigned>(lanes_.size))
      function(strand);
  }

  /// Until all is done, there are orders, or the communicator has failed. Returns false in warps that are to leave.
  PEERHEAP_HOST_DEVICE bool steer() {
    device::detail::Vigil vigil;
    [[maybe_unused]] std::uint32_t in_vain = 0;
    bool stop = failed_;
    PEERHEAP_NO_UNROLL
    while (!stop && pending() != 0 && standing_.ordered == 0) {
      bool advanced = false;
      MessageSet awaited = 0;
      PEERHEAP_NO_UNROLL
      for (MessageSet rest = pending(); rest != 0; rest &= rest - 1) {
        const MessageSet bit = rest & -rest;
        const Envelope& message = args_.messages[lowest(rest)];
        if ((message.after & ~standing_.done) != 0) continue;
        awaited |= bit;
        if ((standing_.announced & bit) != 0 ? get_ring(message, bit) : advance(message, bit)) advanced = true;
      }
      if (advanced) {
        vigil = {};
        in_vain = 0;
        continue;
      }
      if (lanes_.lane == 0 && !failed_) failed_ = !keep_waiting(args_, vigil, awaited);
      stop = failed_ = !group_.all(!failed_);
#if defined(__CUDA_ARCH__)
      if (++in_vain == patience) {
        if (lanes_.lane >= warp_size) return false;
        lanes_.size = warp_size;
      }
#endif
    }
    failed_ = stop;
    if ((standing_.ordered & ~standing_.announced) != 0) --standing_.spare_rounds;
    return true;
  }

  /// Takes a message through its slot, if that needs no waiting. All lanes get the same answer.
  PEERHEAP_HOST_DEVICE bool advance(const Envelope& message, MessageSet bit) {
    const Route route(args_, message);
    const Word number = route.number();
    bool failed = false;
    const Parcel parcel = message.sends ? take_slot(route, message, number, failed) : first(route.find(lanes_, failed));
    failed_ = failed_ || failed;
    if (!parcel) return false;

    if (message.sends) announce(route, parcel, number);
    if (parcel.large() || (parcel.bytes() > one_block_limit && standing_.spare_rounds != 0)) {
      if (lanes_.lane == 0) {
        message.state().parcel = parcel;
        message.state().segment = 0;
        store<Order::relaxed>(&message.state().strands, 0);
        if (parcel.large() && !message.sends) route.write_receipt(parcel);
      }
      (parcel.large() ? standing_.announced : standing_.ordered) |= bit;
    } else {
      // Only of so short a message is it known that its sender's kernel has started.
      if (pending() == bit && parcel.bytes() <= one_block_limit) admit_next_kernel();
      if (message.sends) {
        route.pack(lanes_, parcel, route.head(lanes_));
      } else if (!group_.all(route.unpack(lanes_, parcel))) {
        failed_ = true;
        return false;
      }
      if (lanes_.lane == 0) {
        if (!message.sends) route.write_receipt(parcel);
        route.complete(parcel, number);
      }
      standing_.done |= bit;
    }
    group_.sync();
    return true;
  }

  /// Orders a large message once it has the ring; or for a copy engine, once its next segment can go.
  PEERHEAP_HOST_DEVICE bool get_ring(const Envelope& message, MessageSet bit) {
    const Pipe pipe(args_, message);
    if (lanes_.lane == 0) failed_ = failed_ || has_failed(args_.comm);
    if ((standing_.granted & bit) == 0) {
      const bool granted = lanes_.lane == 0 && (message.sends ? pipe.granted() != 0 && !failed_ : pipe.grant(failed_));
      if (group_.all(!granted)) return false;
      standing_.granted |= bit;
    }
    bool ready = !failed_;
    if (message.by_engine) {
      const std::uint32_t row = last_row_of_segment(pipe, message.state().segment);
      for_strands([&](std::uint32_t strand) { ready = ready && pipe.allowance(pipe.granted(), strand) > row; });
    }
    if (!group_.all(ready)) return false;
    standing_.ordered |= bit;
    return true;
  }

  [[nodiscard]] PEERHEAP_HOST_DEVICE Parcel take_slot(const Route& route, const Envelope& message, Word number,
                                                      bool& failed) const {
    const std::uint32_t express = message.express + static_cast<std::uint32_t>(number % 2);
    PEERHEAP_NO_UNROLL
    for (bool any = message.express == 0;; any = true) {  // more than twice only when another call has got ahead
      Word count = 0;
      const Parcel mine =
          route.vacancy(lanes_, any ? Slots::for_message(message.bytes) : Slots{express, express + 1}, count, failed);
      const Parcel chosen = first(mine);
      if (chosen ? group_.all(mine.bits() != chosen.bits() || route.take(chosen, count)) : any) return chosen;
    }
  }

  PEERHEAP_HOST_DEVICE void announce(const Route& route, Parcel parcel, Word number) const {
    if (Route::begins_clean(parcel.use())) {
      route.clear(lanes_, parcel);
      group_.sync();
      if (lanes_.lane == 0) route.write_label<Order::synchronizing>(parcel, number);
    } else if (lanes_.lane == 0) {
      route.write_label<Order::cpu_only>(parcel, number);
    }
  }

  /// The reason for a peer's failure travels between the hosts.
  PEERHEAP_COLD static bool await_abort(const DeliveryArgs& args, const Envelope& message) {
    device::detail::Vigil vigil;
    Reason reason = Reason::none;
    while (reason == Reason::none) reason = Route::pause(vigil, args, message);
    Route::give_up(args, message, reason, Label({}));
    return false;
  }

  PEERHEAP_COLD static void abandon(const DeliveryArgs& args, Lanes lanes, bool last_launch) {
    for (std::uint32_t index = 0; index < args.count; ++index) {
      const Envelope& message = args.messages[index];
      if (message.sends && message.by_engine && lanes.lane == 0) {
        device::detail::store_and_flush(&args.comm.at<Header>(message.peer)->signals.failed_peer,
                                        static_cast<Word>(args.comm.rank) + 1);
      }
      if (message.sends || !last_launch) continue;
      if (message.floating) fill_with_nan(lanes, message.data, message.bytes);
      if (lanes.lane == 0) Route::report_length(message, -1);
    }
  }

  const G& group_;
  Grid grid_;
  const DeliveryArgs& args_;
  Lanes lanes_;
  Standing standing_;
  bool failed_ = false;  // lanes agree on it after a round that was in vain
};

/// Its first launch has one block.
struct Deliver {
  using Args = DeliveryArgs;

  template <Group G>
  PEERHEAP_HOST_DEVICE static void run(const G& group, Grid grid, const Args& args) {
    wait_for_stream();
    Courier<G>(group, grid, args).run();
  }
};

}  // namespace peerheap::protocol
