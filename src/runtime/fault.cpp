#include "runtime/fault.hpp"

#include <bit>

#include "base/text.hpp"
#include "runtime/call.hpp"

namespace peerheap::runtime {
namespace {

using bootstrap::Failure;
using device::detail::Fault;
using device::detail::Reason;

bool is_between_machines(Reason reason) {
  using enum Reason;
  return std::ranges::count(
             std::array{inter_node_abort, inter_node_timeout, inter_node_mismatch, inter_node_failure, inter_node_loss},
             reason) != 0;
}

/// Whether the fault's peer is a local rank. Otherwise it is a rank of the whole communicator, or a bad argument.
bool names_a_local_rank(Reason reason) {
  using enum Reason;
  return std::ranges::count(std::array{aborted, timeout, peer_left, mismatch, unread, posted_again}, reason) != 0;
}

bool is_fused_matmul(Operation operation) {
  return operation == Operation::all_gather_matmul || operation == Operation::matmul_reduce_scatter;
}

std::string hint_on_room(const Call& late, const TimeoutHint& hint) {
  const auto room = hint.blocks_that_leave_room;
  if (!room || late.blocks <= *room) return "";
  return text("; the ranks that wait may leave it no room on their GPU for a matmul, which a max_blocks of ", *room,
              " prevents, or where none is given PEERHEAP_MAX_BLOCKS=", *room);
}

const char* hint_on(const Call& late, const TimeoutHint& hint) {
  if (late.operation == Operation::recv) return hint.on_receive;
  if (is_fused_matmul(late.operation)) return hint.on_matmul;
  if (late.operation != Operation::send) return "";
  return late.count > eager_limit
             ? "; a send this large waits for its receive, so ranks that both send first need a batch"
             : "; that rank has no room for more messages until it receives some";
}

const char* hint_between_machines(const Call& call, Reason reason) {
  if (!is_message(call.operation) || !is_between_machines(reason)) return "";
  return reason == Reason::inter_node_mismatch
             ? "; between machines, both ends must post a pair's messages in one order"
             : "; between machines, a rank's calls run one after another and a send may "
               "wait for its receive, so ranks that both "
               "send first, or both receive first, need a batch";
}

}  // namespace

Failure explain(const Fault& fault, const bootstrap::HostGroup& host_group, bootstrap::RankSet dead,
                const TimeoutHint& hint, const std::optional<std::string>& network_error) {
  const int self = host_group.name();
  const bool is_local_rank = names_a_local_rank(fault.reason) && fault.peer >= 0 && fault.peer < host_group.size();
  const int peer = is_local_rank ? host_group.name(fault.peer) : fault.peer;
  const Call call = Call::unpack(fault.mine);
  const char* operation = to_string(call.operation);
  const std::string step = name_step(call.operation, fault.sequence);
  const bool on_a_word = call.operation == Operation::wait_value;
  const bool on_a_pad = call.operation == Operation::signal_pad;
  const std::string where = on_a_word || on_a_pad ? call.describe(peer) : text(call.describe(peer), ", ", step);
  const auto failure = [&](Failure::Kind kind, int rank, const auto&... parts) {
    return Failure{kind, text(parts...), rank, operation, fault.sequence};
  };
  const auto refusal = [&](const auto&... parts) {
    return failure(Failure::Kind::invalid_argument, self, "a kernel of rank ", self, " called ", operation, " with ",
                   parts...);
  };

  switch (fault.reason) {
    case Reason::mismatch:
    case Reason::inter_node_mismatch:
      return failure(Failure::Kind::mismatch, peer, "ranks disagree in ", step, ": rank ", self, " called ",
                     call.describe(peer), ", and rank ", peer, " called ", Call::unpack(fault.theirs).describe(self),
                     is_fused_matmul(call.operation) && call.operation == Call::unpack(fault.theirs).operation
                         ? "; ranks whose rows differ must all be given the sizes, and chunk_rows must be the same"
                         : hint_between_machines(call, fault.reason));
    case Reason::unread: {
      const bool sent = call.operation == Operation::send;
      return failure(Failure::Kind::mismatch, peer, "rank ", sent ? peer : self, " closed without receiving rank ",
                     sent ? self : peer, "'s ", sent ? call.describe(peer) : Call::unpack(fault.theirs).describe(self));
    }
    case Reason::posted_again:
      return failure(Failure::Kind::invalid_argument, self, "a graph of rank ", self, " was replayed while its ", where,
                     " was still pending; a graph must capture both a request and its wait");
    case Reason::bad_peer: return refusal("peer ", peer, ", which is out of range for ", host_group.size(), " ranks");
    case Reason::bad_channel: return refusal("channel ", peer, "; channels run from 0 to ", channel_limit - 1);
    case Reason::bad_range: return refusal("a slice that does not fit its buffer");
    case Reason::bad_splits: {
      const auto rows = static_cast<std::int64_t>(fault.theirs.word[0]);
      return failure(Failure::Kind::invalid_argument, self, "in ", where, ", rank ", self,
                     rows < 0
                         ? text(" has a split of ", rows)
                         : text("'s splits take ", rows, " rows or more, and its input has ", fault.theirs.word[1]));
    }
    case Reason::overflow:
      return failure(Failure::Kind::invalid_argument, self, "in ", where, ", rank ", self, " would receive ",
                     fault.theirs.word[0], " rows, and its output has room for ", fault.theirs.word[1]);
    case Reason::bad_expert:
      return failure(Failure::Kind::invalid_argument, self, "in ", where, ", token ", fault.theirs.word[0], " of rank ",
                     self, " names expert ", static_cast<std::int64_t>(fault.theirs.word[1]),
                     ", which is neither one of the plan's nor -1");
    case Reason::bad_route: {
      const auto other = static_cast<int>(fault.theirs.word[0]);
      return failure(Failure::Kind::invalid_argument, self, "in ", where, ", rank ", self,
                     other == self ? " was given a route that is not from a dispatch of so many tokens by this plan"
                                   : text(" and rank ", other, " were given the routes of different dispatches"));
    }
    default: break;
  }
  if (dead != 0) {
    return failure(Failure::Kind::peer_lost, host_group.name(std::countr_zero(dead)), "rank ",
                   host_group.name(std::countr_zero(dead)), " died while rank ", self, " was in ", where);
  }
  if (fault.reason == Reason::inter_node_failure || fault.reason == Reason::inter_node_loss) {
    Failure loss =
        failure(Failure::Kind::peer_lost, peer, "rank ", self, " lost rank ", peer, " in ", where,
                ". That rank is on another machine, ",
                fault.reason == Reason::inter_node_failure ? "which has failed; its own error says why"
                                                           : "and has died, left or failed, or cannot be reached",
                network_error ? "; NCCL says " + *network_error : "");
    loss.awaits_cause = true;
    return loss;
  }
  if (fault.reason == Reason::timeout || fault.reason == Reason::inter_node_timeout) {
    return failure(
        Failure::Kind::timeout, call.is_from_any() ? -1 : peer, "rank ", self, " timed out after ",
        on_a_pad && call.output != 0 ? seconds(std::chrono::nanoseconds(call.output)) : seconds(host_group.timeout()),
        (on_a_word && peer == self) || call.is_from_any() ? "" : text(" waiting for rank ", peer), " in ", where,
        is_local_rank ? hint_on(call, hint) + hint_on_room(call, hint) : hint_between_machines(call, fault.reason));
  }
  if (fault.reason == Reason::peer_left) {
    const bool died = is_local_rank && bootstrap::contains(host_group.peer_status().vanished, fault.peer);
    return failure(Failure::Kind::peer_lost, peer, "rank ", peer, died ? " died while rank " : " left while rank ",
                   self, " was waiting for it in ", where);
  }
  return failure(Failure::Kind::peer_lost, self, "rank ", self, " exited before it had finished ", where);
}

}  // namespace peerheap::runtime
