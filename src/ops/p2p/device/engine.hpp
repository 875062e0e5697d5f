// The progress engine: under a rank's lock, one lane goes round all pending messages and does what needs no waiting.
//
// Nobody waits for a peer under the lock. So whichever kernel of a rank is running completes every message that can be
// completed, whoever posted it, and matching does not depend on how many kernels CUDA lets run at once.
#pragma once

#include "ops/p2p/device/receiver.hpp"
#include "ops/p2p/device/sender.hpp"

namespace peerheap::kernel::p2p {

class Engine {
 public:
  PEERHEAP_HOST_DEVICE Engine(const Endpoint& at, Job& job) : at_(at), state_(*at.state), job_(job) {}

  /// Holders take turns, and only running threads ask, so the wait is short.
  PEERHEAP_HOST_DEVICE void lock() {
    if (locked_) return;
    turn_ = add<Order::relaxed>(&state_.next_turn, 1);
    for (device::detail::Backoff backoff; load<Order::synchronizing>(&state_.turn) != turn_;) backoff.pause();
    locked_ = true;
  }

  PEERHEAP_HOST_DEVICE void unlock() {
    if (!locked_) return;
    device::detail::flush_within_gpu();
    store<Order::cpu_only>(&state_.turn, turn_ + 1);
    locked_ = false;
  }

  /// Before a pause. On a GPU that is short, and giving up the lock costs a fence.
  PEERHEAP_HOST_DEVICE void yield() {
#if defined(__CUDA_ARCH__)
    if (load<Order::relaxed>(&state_.next_turn) == turn_ + 1) return;
#endif
    unlock();
  }

  PEERHEAP_HOST_DEVICE void post(const Call& call, std::uint32_t index, Descriptor message, bool in_background) {
    const bool abandoned = state_.abandoned;
    Op& op = enter(call, index, message, in_background);
    if (abandoned) return;
    message.sends ? Sender(at_, message.peer, job_).post(op, message) : Receiver::post(at_, op, message, job_);
  }

  /// Returns whether it has done anything, which may be to set the job. Peers and directions take turns.
  PEERHEAP_HOST_DEVICE bool advance() {
    const EngineState::Totals totals = state_.totals;
    Word senders = totals.from_any != 0 ? ~Word{0} >> (64 - at_.comm.size) : totals.receiving;
    Word receivers = totals.sending;
    PEERHEAP_NO_UNROLL
    while ((senders | receivers) != 0) {
      const bool sends = sends_ = senders == 0 || (receivers != 0 && !sends_);
      const int peer = sends ? last_receiver_ = take_next(receivers, last_receiver_)
                             : last_sender_ = take_next(senders, last_sender_);
      if (sends ? Sender(at_, peer, job_).advance() : Receiver(at_, peer, job_).advance(!has(stalled_, peer)))
        return true;
    }
    stalled_ = 0;
    return false;
  }

  /// `ok` is whether all lanes have done their part of the job.
  PEERHEAP_HOST_DEVICE void finish_job(bool ok) {
    if (job_.kind == Job::Kind::pack) complete(at_, *job_.op);
    if (job_.kind == Job::Kind::fill_with_nan) complete(at_, *job_.op, Outcome::failed);
    if (job_.kind != Job::Kind::unpack) return;
    if (!ok) stalled_ |= Word{1} << job_.op->peer;
    Receiver(at_, job_.op->peer, job_).finish(*job_.op, ok);
  }

  /// After a failure: sets the job that ends one pending message. Returns false if there is none.
  PEERHEAP_HOST_DEVICE bool abandon_one() {
    state_.abandoned = true;
    Op* const op = state_.all.front();
    if (op == nullptr) return false;
    const Descriptor& message = op->message;
    if (op->peer != any_peer) {
      if (const Ring ring(at_, op->peer, message.sends); ring.op() == op) ring.abandon();
    }
    const Word spoilt = message.floating && !message.sends ? message.bytes : 0;
    job_ = {Job::Kind::fill_with_nan, op, message.data, spoilt, {}, {}, {}, {}};
    return true;
  }

  /// Cancels the receives that are pending, if none is matched and no send is left. Returns whether it has.
  PEERHEAP_HOST_DEVICE bool cancel_receives() {
    if (state_.totals.sending != 0) return false;
    PEERHEAP_NO_UNROLL
    for (int peer = 0; peer < at_.comm.size; ++peer) {
      const ReceiveState& from = state_.with(peer).receiving;
      if (from.cleared != nullptr || from.arriving.front() != nullptr) return false;
    }
    while (Op* op = state_.all.front()) Receiver::cancel(at_, *op);
    return true;
  }

  /// Each end first says that it has closed, or has sent, and then looks. So at least one of them finds a message that
  /// crosses the receiver's closing.
  PEERHEAP_HOST_DEVICE void report_unread() {
    PEERHEAP_NO_UNROLL
    for (int peer = 0; peer < at_.comm.size; ++peer) {
      device::detail::flush_gpu_writes();
      device::detail::store_and_flush(&at_.to(peer).closed, 1);
    }
    device::detail::order_gpu_stores_before_loads();
    PEERHEAP_NO_UNROLL
    for (int peer = 0; peer < at_.comm.size; ++peer) {
      MessageHeader header{};
      if (Receiver(at_, peer, job_).find_unread(header))
        report(at_.comm, {Reason::unread, peer, 0, pack_message(false, header), pack_message(true, header)});
      if (Sender(at_, peer, job_).find_unread(header))
        report(at_.comm, {Reason::unread, peer, 0, pack_message(true, header), {}});
    }
  }

 private:
  const Endpoint& at_;
  EngineState& state_;
  Job& job_;
  Word turn_ = 0;
  Word stalled_ = 0;  // senders whose packets stopped coming in this round
  int last_sender_ = 0;
  int last_receiver_ = 0;
  bool sends_ = false;
  bool locked_ = false;
};

}  // namespace peerheap::kernel::p2p
