// The two kernels around a group of NCCL's sends and receives between machines. They give it what NCCL lacks.
//
// Call headers. `Prologue` writes a call header for each peer, which NCCL carries with the data, and `Epilogue` checks
// those that have come. A call header has the sender's call, and says whether the sender has failed: a GPU cannot leave
// out a send, so what a failed rank sends must be disowned. Its sequence number counts the pair's call headers, which
// tells it from what was there before.
//
// The deadline. The progress flag counts steps, and is odd between the two kernels. The host's watchdog times that, in
// graphs too. When it gives up, or NCCL reports an error, it writes a verdict and then stops NCCL's kernel, and
// `Epilogue` works out from the call headers whom to name. A progress flag and its sequence numbers have one inter-node
// transfer at a time, by the order of streams.
#pragma once

#include "kernel/layout_code.hpp"
#include "kernel/subgroups.hpp"
#include "kernel/workspace.hpp"

namespace peerheap::kernel {

struct alignas(64) CallHeader {
  PackedCall call;
  Word stamp;
  Word failed;
};

/// In host memory.
struct ProgressFlag {
  Word steps;
  Word verdict;  // a Reason
};

/// Of one peer, in the rank's private memory.
struct SequenceNumbers {
  Word sent;
  Word received;
};

/// For one launch. A transfer with more has several of each kernel.
inline constexpr std::uint32_t peer_transfer_limit = 64;

/// What an inter-node transfer has to do with one peer, or one message.
struct PeerTransfer {
  PackedCall call;
  CallHeader* out;  // either may be null
  CallHeader* in;
  std::uint16_t peer;
  std::uint8_t earlier = 0;    // how many transfers before it have the same peer and direction
  bool last = true;            // of those
  bool shares_header = false;  // all peers get the first transfer's, which so has no sequence number
};

struct InterNodeTransferArgs {
  Handle comm;
  ProgressFlag* flag;
  Word* steps;                        // the flag's, in the rank's private memory, which is quicker to read
  SequenceNumbers* sequence_numbers;  // by rank
  const Progress* progress;           // null for messages
  const std::byte* payload;           // to go behind each call header that is sent
  std::uint32_t payload_bytes;
  bool is_last;               // of its kernel's launches
  PeerTransfer first_of_all;  // which takes the blame for a verdict if every header has come
  std::uint32_t count;
  PeerTransfer peer_transfers[peer_transfer_limit];

  template <Group G, class Function>
  PEERHEAP_HOST_DEVICE void for_own_transfers(const G& group, Function function) const {
    PEERHEAP_NO_UNROLL
    for (auto i = static_cast<std::uint32_t>(group.lane()); i < count; i += static_cast<std::uint32_t>(group.size()))
      function(peer_transfers[i]);
  }

  /// Unlike a count, it is no value that data is likely to have.
  [[nodiscard]] PEERHEAP_HOST_DEVICE static Word stamp(const PeerTransfer& transfer, Word count) {
    return (transfer.shares_header ? ~Word{0} : count + transfer.earlier + 1) * 0x9E3779B97F4A7C15;
  }

  PEERHEAP_HOST_DEVICE void advance_flag() const { store<Order::cpu_only>(&flag->steps, ++*steps); }
};

struct Prologue {
  using Args = InterNodeTransferArgs;

  template <Group G>
  PEERHEAP_HOST_DEVICE static void run(const G& group, Grid /*grid*/, const Args& args) {
    wait_for_stream();
    const Word failed = has_failed(args.comm) ? 1 : 0;
    args.for_own_transfers(group, [&](const PeerTransfer& transfer) {
      if (transfer.out != nullptr)
        *transfer.out = {transfer.call, Args::stamp(transfer, args.sequence_numbers[transfer.peer].sent), failed};
      if (transfer.in != nullptr) transfer.in->stamp = 0;
    });
    const int copies = args.payload_bytes != 0 ? static_cast<int>(args.count) : 0;
    const Assignment mine = Assignment::of(lanes_of(group), copies);
    PEERHEAP_NO_UNROLL
    for (int i = mine.first; i < copies; i += mine.step)
      copy(mine.lanes, args.peer_transfers[i].out + 1, args.payload, args.payload_bytes);
    if (args.is_last && group.lane() == 0) args.advance_flag();
  }
};

struct Epilogue {
  using Args = InterNodeTransferArgs;
  using Reason = device::detail::Reason;

  template <Group G>
  PEERHEAP_HOST_DEVICE static void run(const G& group, Grid /*grid*/, const Args& args) {
    wait_for_stream();
    // Warps that read one word of host memory take turns, for a microsecond each. So only one lane always does.
    const Reason verdict = args.is_last && group.lane() == 0 ? verdict_or(args, Reason::none) : Reason::none;
    // The first report counts, so the most telling causes go first.
    args.for_own_transfers(group, [&](const PeerTransfer& transfer) {
      if (has_come(args, transfer) && !agrees(transfer)) blame(args, transfer, Reason::inter_node_mismatch);
    });
    group.sync();
    args.for_own_transfers(group, [&](const PeerTransfer& transfer) {
      if (transfer.in == nullptr) return;
      if (!has_come(args, transfer)) return blame(args, transfer, verdict_or(args, Reason::inter_node_loss));
      if (transfer.in->failed != 0) blame(args, transfer, Reason::inter_node_failure);
    });
    group.sync();
    if (verdict != Reason::none) blame(args, args.first_of_all, verdict);
    group.sync();
    args.for_own_transfers(group, [&](const PeerTransfer& transfer) {
      if (transfer.shares_header) return;
      if (transfer.last && transfer.out != nullptr) args.sequence_numbers[transfer.peer].sent += transfer.earlier + 1U;
      if (transfer.last && transfer.in != nullptr)
        args.sequence_numbers[transfer.peer].received += transfer.earlier + 1U;
    });
    if (args.is_last && group.lane() == 0) args.advance_flag();
  }

 private:
  PEERHEAP_HOST_DEVICE static Reason verdict_or(const Args& args, Reason otherwise) {
    const auto verdict = static_cast<Reason>(load<Order::cpu_only>(&args.flag->verdict));
    return verdict != Reason::none ? verdict : otherwise;
  }

  PEERHEAP_HOST_DEVICE static bool has_come(const Args& args, const PeerTransfer& transfer) {
    return transfer.in != nullptr &&
           transfer.in->stamp == Args::stamp(transfer, args.sequence_numbers[transfer.peer].received);
  }

  /// A receive's call header is that of a send.
  PEERHEAP_HOST_DEVICE static bool agrees(const PeerTransfer& transfer) {
    constexpr Word send_or_recv = static_cast<Word>(Operation::send) ^ static_cast<Word>(Operation::recv);
    PackedCall expected = transfer.call;
    expected.word[0] ^= transfer.out == nullptr && !transfer.shares_header ? send_or_recv : 0;
    return calls_match(expected, transfer.in->call);
  }

  PEERHEAP_COLD static void blame(const Args& args, const PeerTransfer& transfer, Reason reason) {
    const SequenceNumbers& numbers = args.sequence_numbers[transfer.peer];
    const Word messages = transfer.out != nullptr ? numbers.sent : numbers.received;
    const Word before = args.progress != nullptr ? load<Order::relaxed>(&args.progress->step_and_sequence[0]).second
                                                 : messages + transfer.earlier;
    report(args.comm, {reason, transfer.peer, before + 1, transfer.call,
                       reason == Reason::inter_node_mismatch ? transfer.in->call : PackedCall{}});
  }
};

}  // namespace peerheap::kernel
