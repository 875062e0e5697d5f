"""The calls inside a kernel.

Triton cannot include a header, so this follows peerheap/device/signal.hpp, value.hpp and detail/wait.hpp on the same
words, and signals pass between the two. The protocol is described there. One thread of the program does the work.
"""

import triton
import triton.language as tl

from peerheap import _core
from peerheap.triton._arguments import FIELDS
from peerheap.triton._primitives import (
    INTERPRETED,
    POLLS_A_LOOK,
    acquire,
    all_threads,
    exchange,
    leads,
    load,
    nanoseconds,
    pause,
    store,
)

_CONSTANTS = _core.kernel_constants()


def _constants(*names: str) -> list[tl.constexpr]:
    return [tl.constexpr(_CONSTANTS[name]) for name in names]


FIRST, STRIDE, COUNTERS, STATUS, POLL_PAUSE_NS, RANK, SIZE = map(tl.constexpr, range(len(FIELDS)))
ABORT, LEFT, FAULT_POSTED, FAULT, FAULT_SEQUENCE, FAULT_CALL = _constants(
    "abort", "left", "fault_posted", "fault", "fault_sequence", "fault_call"
)
FAILED, SENT, TAKEN, COUNT, CHANNELS = _constants("failed", "sent", "taken", "count", "channels")
FAILED_PEERS, FAILED_PEER_STRIDE, FAILED_PEER_COPIES = _constants(
    "failed_peers", "failed_peer_stride", "failed_peer_copies"
)
WAITS, TIMEOUT_NS, LAST_TIMEOUT_NS, STATUS_READ_AT, TICK_BITS = _constants(
    "waits", "timeout_ns", "last_timeout_ns", "status_read_at", "tick_bits"
)
SIGNAL, WAIT_SIGNAL, WAIT_VALUE, ONE_CHANNEL = _constants("signal", "wait_signal", "wait_value", "one_channel")
ABORTED, TIMEOUT, PEER_LEFT, BAD_PEER, BAD_CHANNEL = _constants(
    "aborted", "timeout", "peer_left", "bad_peer", "bad_channel"
)


@triton.jit
def _word(comm: tl.tensor, block: tl.constexpr, index: tl.tensor) -> tl.tensor:
    return tl.load(comm + block) + index * 8


@triton.jit
def _signal_word(comm: tl.tensor, owner: tl.tensor, sender: tl.tensor, channel: tl.tensor) -> tl.tensor:
    return _word(comm, FIRST, COUNT + sender * CHANNELS + channel) + owner * tl.load(comm + STRIDE)


@triton.jit
def _increment(address: tl.tensor) -> tl.tensor:
    count = load(address, "relaxed") + 1
    store(address, count, "relaxed")
    return count


@triton.jit
def _has_failed(comm: tl.tensor, ask_host: tl.constexpr) -> tl.tensor:
    failed = load(_word(comm, COUNTERS, FAILED), "relaxed") != 0
    if ask_host:
        failed = failed | (load(_word(comm, STATUS, ABORT), "acquire") != 0)
    return failed


@triton.jit
def _report(comm: tl.tensor, reason: tl.tensor, peer: tl.tensor, sequence: tl.tensor, call: tl.tensor) -> None:
    """For `wait_value`, the value takes the place of the sequence number."""
    if exchange(_word(comm, COUNTERS, FAILED), 1) == 0:
        store(_word(comm, STATUS, FAULT), (peer << 32) + reason, "relaxed")
        store(_word(comm, STATUS, FAULT_SEQUENCE), sequence, "relaxed")
        store(_word(comm, STATUS, FAULT_CALL), call, "relaxed")
        store(_word(comm, STATUS, FAULT_CALL + 2), sequence, "relaxed")
        store(_word(comm, STATUS, FAULT_POSTED), 1, "release")


@triton.jit
def _admit(comm: tl.tensor, operation: tl.constexpr, peer: tl.tensor, channel: tl.tensor) -> tl.tensor:
    good_peer = (peer >= 0) & (peer < tl.load(comm + SIZE))
    good = good_peer & (channel >= 0) & (channel < CHANNELS)
    if good == 0:
        _report(comm, tl.where(good_peer, BAD_CHANNEL, BAD_PEER), tl.where(good_peer, channel, peer), 0, operation)
    return good & (_has_failed(comm, INTERPRETED) == 0)


@triton.jit
def _has_reached(address: tl.tensor, count: tl.tensor, bits: tl.constexpr) -> tl.tensor:
    return (acquire(address, bits) - count) << (64 - bits) >= 0


@triton.jit
def _must_read_status(comm: tl.tensor, peer: tl.tensor, now: tl.tensor, start: tl.tensor) -> tl.tensor:
    must = now - start > load(_word(comm, COUNTERS, LAST_TIMEOUT_NS), "relaxed")
    read_at, tick = _word(comm, COUNTERS, STATUS_READ_AT + peer), now >> TICK_BITS
    if load(read_at, "relaxed") != tick:
        must = must | (exchange(read_at, tick) != tick)
    return must


@triton.jit
def _wait_for_count(
    comm: tl.tensor, address: tl.tensor, bits: tl.constexpr, count: tl.tensor, peer: tl.tensor, call: tl.tensor
) -> tl.tensor:
    pause_ns = tl.load(comm + POLL_PAUSE_NS)
    start = tl.zeros_like(count)
    polls = 0
    reason = 0
    arrived = _has_reached(address, count, bits)
    while (arrived == 0) & (reason == 0):
        pause(pause_ns + tl.where(start == 0, 0, 256))
        polls = (polls + 1) % POLLS_A_LOOK
        if polls == 0:
            now = nanoseconds()
            start = tl.where((start == 0) | (now < start), now, start)  # a GPU's timer can be set back
            reason = tl.where(_has_failed(comm, INTERPRETED), ABORTED, reason)
            if _must_read_status(comm, peer, now, start):
                timeout = load(_word(comm, STATUS, TIMEOUT_NS), "relaxed")
                store(_word(comm, COUNTERS, LAST_TIMEOUT_NS), timeout, "relaxed")
                reason = tl.where(now - start > timeout, TIMEOUT, reason)
                reason = tl.where(((load(_word(comm, STATUS, LEFT), "acquire") >> peer) & 1) != 0, PEER_LEFT, reason)
                reason = tl.where(_has_failed(comm, True), ABORTED, reason)
                store(_word(comm, STATUS, WAITS + peer), ((count & (2**40 - 1)) << 8) | call, "relaxed")
        # This poll comes after the look, and so sees everything that a rank which has left ever wrote.
        arrived = _has_reached(address, count, bits)
    if arrived == 0:
        _report(comm, reason, peer, count, call)
    return arrived


@triton.jit
def peer_pointer(pointer: tl.tensor, offsets: tl.tensor, rank: tl.tensor) -> tl.tensor:
    """`rank`'s copy of a pointer, or a block of them, into the array that `offsets` is for. The rank is not checked."""
    item_bytes: tl.constexpr = (pointer.dtype.element_ty.primitive_bitwidth + 7) // 8
    return pointer + tl.multiple_of(tl.load(offsets + rank) // item_bytes, 16)


@triton.jit
def signal(comm: tl.tensor, peer: tl.tensor, channel: tl.tensor = 0) -> tl.tensor:
    """Counts one signal on `peer`, once the program's earlier stores are visible there. It never waits.

    Only one program at a time may signal one peer on one channel. Returns false once the communicator has failed, which
    a bad peer or channel makes it do.
    """
    to, on = tl.cast(peer, tl.int64), tl.cast(channel, tl.int64)
    ok = all_threads(tl.full((), 1, tl.int1))  # gathers the program's stores, for the release to cover
    if leads():
        ok = _admit(comm, SIGNAL, to, on)
        if ok:
            count = _increment(_word(comm, COUNTERS, SENT + to * CHANNELS + on))
            store(_signal_word(comm, to, tl.load(comm + RANK), on), count, "release")
            if count % 256 == 0:  # noqa: SIM102 - a producer that never waits must hear of a failure too, but not at every call
                if _has_failed(comm, True):
                    _report(comm, ABORTED, to, count, on * ONE_CHANNEL + SIGNAL)
    return all_threads(ok)


@triton.jit
def wait_signal(comm: tl.tensor, peer: tl.tensor, channel: tl.tensor = 0) -> tl.tensor:
    """Waits for `peer`'s next signal on `channel`. Afterwards the program's loads see what the sender stored before it.

    Only one program at a time may wait for one peer on one channel. Returns false at the communicator's deadline, or
    once it has failed. The kernel should then end; `Communicator.synchronize` raises the error.
    """
    sender, on = tl.cast(peer, tl.int64), tl.cast(channel, tl.int64)
    ok = tl.full((), 1, tl.int1)
    if leads():
        ok = _admit(comm, WAIT_SIGNAL, sender, on)
        if ok:
            count = _increment(_word(comm, COUNTERS, TAKEN + sender * CHANNELS + on))
            address = _signal_word(comm, tl.load(comm + RANK), sender, on)
            ok = _wait_for_count(comm, address, 64, count, sender, on * ONE_CHANNEL + WAIT_SIGNAL)
    return all_threads(ok)


@triton.jit
def wait_value(comm: tl.tensor, word: tl.tensor, value: tl.tensor) -> tl.tensor:
    """Waits until the integer of 32 or 64 bits that `word` points to is at least `value`, across wraparound.

    Afterwards the program's loads see what the writer's stream did before. Any number of programs may wait for one
    word, and the kernel must leave the multiprocessors free that the writer's work needs. Returns false at the
    communicator's deadline, or once it has failed. The data must then not be used.
    """
    bits: tl.constexpr = word.dtype.element_ty.primitive_bitwidth
    tl.static_assert(bits == 32 or bits == 64, "wait_value needs a word of 32 or 64 bits")
    address, wanted, rank = word.to(tl.int64), tl.cast(value, tl.int64), tl.load(comm + RANK)
    ok = tl.full((), 1, tl.int1)
    if leads():
        ok = _has_failed(comm, INTERPRETED) == 0
        if ok:
            ok = _wait_for_count(comm, address, bits, wanted, rank, WAIT_VALUE)
            # The copies that follow a failure, here or on a peer, still set their words.
            copy = FAILED_PEERS + (tl.program_id(0) + tl.program_id(1)) % FAILED_PEER_COPIES * FAILED_PEER_STRIDE
            failed_peer = load(_word(comm, FIRST, copy) + rank * tl.load(comm + STRIDE), "relaxed")
            ok = ok & (_has_failed(comm, INTERPRETED) == 0) & (failed_peer == 0)
    return all_threads(ok)
