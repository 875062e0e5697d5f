// Transfers and signals that one rank issues by itself, and the barrier that orders them.
//
// Each call enqueues on `stream` and returns, and can be captured in a CUDA graph. It throws InvalidArgument before
// anything is written, or the communicator's failure if there has been one.
#pragma once

#include "peerheap/array_ref.hpp"
#include "peerheap/communicator.hpp"
#include "peerheap/stream.hpp"

namespace peerheap {

/// Copies `src` into `peer`'s copy of `dst`, which is a symmetric buffer or a slice of one.
/// The peer may read the data after a signal or a barrier that follows in the stream.
void put(Communicator& comm, ArrayRef dst, ConstArrayRef src, int peer, StreamRef stream = {});

/// Copies `peer`'s copy of the symmetric `src` into `dst`.
void get(Communicator& comm, ArrayRef dst, ConstArrayRef src, int peer, StreamRef stream = {});

/// `put`, then `signal`.
void put_signal(Communicator& comm, ArrayRef dst, ConstArrayRef src, int peer, int channel = 0, StreamRef stream = {});

/// Adds one to this rank's counter on `peer`, once all earlier writes of the stream are visible there. It never waits,
/// so a sender may run any distance ahead. Signals to one peer on one channel must not run at the same time.
void signal(Communicator& comm, int peer, int channel = 0, StreamRef stream = {});

/// Holds the stream until `peer`'s next signal on `channel` has come: the n-th wait takes the n-th signal.
/// Waits for one peer on one channel must not run at the same time.
void wait_signal(Communicator& comm, int peer, int channel = 0, StreamRef stream = {});

/// Holds the stream until every rank's stream has reached its barrier, and makes their earlier writes visible.
/// Collective.
void barrier(Communicator& comm, StreamRef stream = {});

}  // namespace peerheap
