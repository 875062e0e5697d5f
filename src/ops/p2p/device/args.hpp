// What the host tells the kernels that deliver messages.
#pragma once

#include "kernel/layout_code.hpp"
#include "kernel/message_call.hpp"
#include "kernel/workspace.hpp"
#include "ops/p2p/device/state.hpp"

namespace peerheap::kernel::p2p {

using device::detail::accumulate;
using device::detail::add;
using device::detail::Reason;

/// What is the same for all of a communicator's launches.
struct Endpoint {
  Handle comm;
  EngineState* state;
  HostWords* host;
  std::uint32_t control_blocks;  // where in a workspace they start, with one for each peer
  std::uint32_t channels;
  std::uint32_t chunk_bytes;   // at most
  std::uint32_t buffer_bytes;  // in each of a pair's two buffers

  [[nodiscard]] PEERHEAP_HOST_DEVICE ControlBlock& from(int peer) const {
    return comm.here<ControlBlock>(control_blocks)[peer];
  }
  [[nodiscard]] PEERHEAP_HOST_DEVICE ControlBlock& to(int peer) const {
    return comm.at<ControlBlock>(peer, control_blocks)[comm.rank];
  }
};

/// Why a kernel is launched, and so when it ends. progress.hpp has more.
enum class Role : std::uint8_t {
  post,           ///< once it has done what needs no waiting
  post_in_graph,  ///< the same, or as `wait` if its Outcome says so
  wait,           ///< once its call's messages are complete
  poller,         ///< follows a post on a side stream, until another relieves it
  graph_poller,   ///< until its call's messages are complete, or their peers prove to be late
  relaunch,       ///< a poller that the host starts, and that relieves the others
  finish,         ///< once no message is pending
  close,          ///< the same, but cancels receives that are not matched, and then looks for unread messages
};

struct Call {
  Endpoint at;
  Op* ops = nullptr;
  Outcome* outcomes = nullptr;  // null in a blocking call
  std::uint32_t total = 0;
  std::uint32_t first = 0;  // of those that this launch posts
  std::uint32_t count = 0;
  std::int32_t by_engine = -1;  // the message that copies between the launches move
  Role role = Role::post;
  bool has_poller = false;  // a poller follows this post
  bool on_call = false;     // it stays even while no message is pending
  bool is_alone = false;    // the launch's other blocks have left
  bool resident = false;    // a poller stays while its peers are late, for as long as the host's heart beats
  Word launch_number = 0;   // a poller's number, among those of its role
  Word message_blocks = 0;  // for the eager and buffered kernels: 16 bits for each message
};

template <std::uint32_t n>
struct CallWith : Call {
  static constexpr std::uint32_t limit = n;
  Descriptor messages[n]{};
};

/// As runtime::Call has it, with bytes for its count.
PEERHEAP_HOST_DEVICE PackedCall pack_message(bool sends, MessageHeader header, Word flags = 0) {
  const auto operation = static_cast<Word>(sends ? Operation::send : Operation::recv);
  return {
      {operation | (Word{header.element()} << 8), header.bytes() | (Word{header.layout()} << 41), flags, header.tag()}};
}

PEERHEAP_HOST_DEVICE PackedCall pack_message(const Descriptor& message) {
  return pack_message(message.sends, message.header().as(MessageHeader::Kind::announcement, 0),
                      (message.up_to ? up_to_flag : 0) | (message.peer == any_peer ? any_peer_flag : 0));
}

/// Whether a receive may take a message that has its tag.
PEERHEAP_HOST_DEVICE bool agrees(const Descriptor& receive, MessageHeader sent) {
  return (receive.up_to ? sent.bytes() <= receive.bytes : sent.bytes() == receive.bytes) &&
         sent.element() == receive.element && layouts_match(sent.layout(), receive.layout);
}

PEERHEAP_HOST_DEVICE int lowest(Word set) {
#if defined(__CUDA_ARCH__)
  return __ffsll(static_cast<long long>(set)) - 1;
#else
  return __builtin_ctzll(set);
#endif
}

/// Takes out the member that follows `last`, or else the first.
PEERHEAP_HOST_DEVICE int take_next(Word& set, int last) {
  const Word later = set >> last >> 1 << 1 << last;
  const int member = lowest(later != 0 ? later : set);
  set &= ~(Word{1} << member);
  return member;
}

/// A word as it was when the lock was taken, or as its holder has written it since. A GPU may have that in its L1
/// cache.
PEERHEAP_HOST_DEVICE Word held(const Word& word) {
#if defined(__CUDA_ARCH__)
  return word;
#else
  return load<Order::cpu_only>(&word);
#endif
}

/// For a word that only the lock's holder writes.
PEERHEAP_HOST_DEVICE void change(Word& word, Word by) { store<Order::relaxed>(&word, held(word) + by); }

inline constexpr Word minus_one = ~Word{0};

}  // namespace peerheap::kernel::p2p
