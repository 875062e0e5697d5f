// Sends and receives as the library's faces hand them in.
#pragma once

#include "ops/p2p/messenger.hpp"
#include "peerheap/messages.hpp"

namespace peerheap::ops {

struct P2pOp {
  /// The element is that of the array's type, and the layout row-major.
  explicit P2pOp(const Send& send);
  explicit P2pOp(const Recv& recv);

  ConstArrayRef data;
  int peer;
  int tag;
  bool sends;
  RecvOptions options;
  std::uint8_t element;      // an index into `element_types`
  std::uint32_t layout = 0;  // as in Call
};

/// `operation` is a literal.
Request post(const char* operation, Communicator& comm, std::span<const P2pOp> p2p_ops, StreamRef stream, Flow flow);

}  // namespace peerheap::ops
