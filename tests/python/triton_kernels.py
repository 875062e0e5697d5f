"""Triton kernels for the tests. Only ranks import this, since Triton chooses between GPU and interpreter at import."""

import triton
import triton.language as tl

from peerheap.triton import peer_pointer, signal, wait_signal, wait_value


@triton.jit
def send(comm, source, inbox, offsets, peer, channel, outcome, block: tl.constexpr):
    index = tl.arange(0, block)
    tl.store(peer_pointer(inbox + index, offsets, peer), tl.load(source + index))
    tl.store(outcome + index, signal(comm, peer, channel))


@triton.jit
def receive(comm, target, inbox, peer, channel, outcome, block: tl.constexpr):
    index = tl.arange(0, block)
    arrived = wait_signal(comm, peer, channel)
    if arrived:
        tl.store(target + index, tl.load(inbox + index))
    tl.store(outcome + index, arrived)


@triton.jit
def ping_pong(comm, inbox, offsets, rank, rounds: tl.constexpr, wrong, block: tl.constexpr):
    """Each round's data must be there after its signal, and is overwritten only after the answer."""
    index = tl.arange(0, block)
    count = tl.zeros((block,), tl.int32)
    for step in range(rounds):
        if step % 2 == rank:
            tl.store(peer_pointer(inbox, offsets, 1 - rank) + index, index + step)
            signal(comm, 1 - rank)
        else:
            wait_signal(comm, 1 - rank, 0)
            count += tl.load(inbox + block - 1 - index) != block - 1 - index + step
    tl.store(wrong + index, count)


@triton.jit
def only_signal(comm, peer, times: tl.constexpr, sent):
    count = 0
    for _ in range(times):
        count += signal(comm, peer, 5).to(tl.int32)
    tl.store(sent, count)


@triton.jit
def await_word(comm, word, value, outcome, block: tl.constexpr):
    tl.store(outcome + tl.program_id(0) * block + tl.arange(0, block), wait_value(comm, word, value))
