// Sends and receives between two ranks, on any memory.
//
// A receive takes the earliest message from its peer that has its tag. Sends and receives that can be matched complete,
// whatever their number, sizes, tags and order. A call is posted after the earlier ones that share a peer, direction
// and tag with it, whatever their streams; you order graph launches with those yourself. A send of up to `eager_limit`
// bytes does not wait for its receive while the peer has room; a larger one may. docs/messages.md has more.
//
// Each call enqueues and returns, and can be captured in a CUDA graph. It throws InvalidArgument before anything is
// sent, or the communicator's failure if there has been one.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <limits>
#include <span>
#include <variant>

#include "peerheap/array_ref.hpp"
#include "peerheap/communicator.hpp"
#include "peerheap/request.hpp"
#include "peerheap/stream.hpp"

namespace peerheap {

/// As the peer of a receive: it takes a message with its tag from any rank. `Request::source` tells which.
inline constexpr int any_source = std::numeric_limits<int>::min();

struct SendOptions {
  /// Leaves this end's copying to a copy engine, if the message is over `eager_limit`. Each end chooses for itself.
  /// In a batch, it must be the only message that large.
  bool copy_engine = false;
};

struct RecvOptions {
  /// Takes a message of any length that fits the array, and leaves the rest of it as it is.
  bool up_to = false;

  /// With `up_to`: gets the number of elements that came, or -1 after a failure, in stream order. It must lie in memory
  /// that the communicator's processor can write.
  std::int64_t* length = nullptr;

  /// As for a send, but only above 8 MiB. It does not go with `up_to` or `any_source`.
  bool copy_engine = false;
};

struct Send {
  ConstArrayRef data;
  int peer = 0;
  int tag = 0;
  SendOptions options{};
};

struct Recv {
  ArrayRef data;
  int peer = 0;
  int tag = 0;
  RecvOptions options{};
};

using Message = std::variant<Send, Recv>;

/// Sets up the buffers for messages of all sizes to and from `peer`, which may be this rank. It blocks the host, but
/// not until the peer calls anything. Without it, a call sets up what its own size needs. Calling it again is harmless.
void connect(Communicator& comm, int peer);

/// Holds the stream until `data` may be overwritten.
void send(Communicator& comm, ConstArrayRef data, int peer, int tag = 0, StreamRef stream = {},
          const SendOptions& options = {});

/// Holds the stream until the message is in `data`. Another size or type than the sender's is a Mismatch.
void recv(Communicator& comm, ArrayRef data, int peer, int tag = 0, StreamRef stream = {},
          const RecvOptions& options = {});

/// The same, after the earlier work of `stream` and beside its later work. Refused past `request_limit`.
[[nodiscard]] Request isend(Communicator& comm, ConstArrayRef data, int peer, int tag = 0, StreamRef stream = {},
                            const SendOptions& options = {});
[[nodiscard]] Request irecv(Communicator& comm, ArrayRef data, int peer, int tag = 0, StreamRef stream = {},
                            const RecvOptions& options = {});

/// Any number of them as one request, which completes whatever order each side lists different tags and peers in.
/// No array that it receives into may overlap another of its arrays.
[[nodiscard]] Request batch(Communicator& comm, std::span<const Message> messages, StreamRef stream = {});

[[nodiscard]] inline Request batch(Communicator& comm, std::initializer_list<Message> messages, StreamRef stream = {}) {
  return batch(comm, std::span(messages.begin(), messages.size()), stream);
}

}  // namespace peerheap
