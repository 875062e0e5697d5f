"""A Triton kernel that passes an array round a ring of ranks and adds what it gets to its own.

    peerheap launch -n 2 -- python examples/triton_ring.py

Without a GPU, set TRITON_INTERPRET=1.
"""

import torch
import triton
import triton.language as tl

import peerheap
from peerheap.triton import device_view, peer_offsets, peer_pointer, signal, wait_signal

BLOCK = 1024
PROGRAMS = 4  # each uses the channel of its own number, of which there are 256


@triton.jit
def add_neighbour(
    comm: tl.tensor,
    mine: tl.tensor,
    inbox: tl.tensor,
    offsets: tl.tensor,
    to: tl.tensor,
    sender: tl.tensor,
    block: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    index = program * block + tl.arange(0, block)
    values = tl.load(mine + index)
    tl.store(peer_pointer(inbox, offsets, to) + index, values)
    signal(comm, to, program)
    if wait_signal(comm, sender, program):  # false after a timeout, or a rank's death
        tl.store(mine + index, values + tl.load(inbox + index))


def main() -> None:
    comm = peerheap.init("cpu" if triton.knobs.runtime.interpret else "cuda", timeout=60)
    to, sender = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    inbox = torch.from_dlpack(comm.empty(PROGRAMS * BLOCK, torch.float32))
    view, offsets = device_view(comm), peer_offsets(comm, inbox)

    mine = torch.full_like(inbox, comm.rank + 1)
    add_neighbour[(PROGRAMS,)](view, mine, inbox, offsets, to, sender, BLOCK)
    comm.synchronize()  # before another round, a barrier would have to say that the inbox has been read
    torch.testing.assert_close(mine, torch.full_like(mine, comm.rank + sender + 2))
    print(f"rank {comm.rank} has {mine[0]:g} everywhere")


if __name__ == "__main__":
    main()
