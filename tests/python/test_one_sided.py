import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import peerheap
from arrays import BASIC, OTHERS, Guarded, full, layouts, native, placements, symmetric
from ranks import gather


@given(
    size=st.sampled_from([1, 2, 3, 4]),
    layout=layouts(),
    dtype=st.sampled_from(BASIC + OTHERS),
    remote=placements,
    local=placements,
    shift=st.integers(0, 3),
    seed=st.integers(0, 2**32),
)
def test_put_and_get_copy_every_bit(ranks, size, layout, dtype, remote, local, shift, seed):
    def work(comm):
        inbox = Guarded(comm, layout, dtype, dataclasses.replace(remote, symmetric=True))
        sent, fetched = Guarded(comm, layout, dtype, local), Guarded(comm, layout, dtype, local)
        values = np.random.default_rng(seed).integers(0, 256, (size, len(sent.bytes)), np.uint8)
        sent.bytes.copy_(torch.tensor(values[comm.rank]))
        to, sender = (comm.rank + shift) % size, (comm.rank - shift) % size

        comm.barrier()
        comm.put_signal(inbox.argument, sent.argument, to, channel=255)
        comm.wait_signal(sender, channel=255)
        comm.get(fetched.argument, inbox.argument, to)
        comm.synchronize()
        np.testing.assert_array_equal(inbox.bytes.cpu(), values[sender])
        np.testing.assert_array_equal(fetched.bytes.cpu(), values[comm.rank])
        for array in (inbox, sent, fetched):
            array.check_guards()

    ranks(size, work, workspace_bytes=1 << 20)


def test_a_sender_may_run_ahead(ranks):
    def work(comm):
        slots = symmetric(comm, (50, 3), fill=-1)
        comm.barrier()
        if comm.rank == 0:
            for step in range(50):
                comm.put(slots[step], full(comm, (3,), step), peer=1)
                comm.signal(1)
            comm.synchronize()
        gather()
        if comm.rank == 1:
            for step in range(50):
                comm.wait_signal(0)
                assert slots[step].tolist() == [step] * 3

    ranks(2, work)


def test_a_peers_copy_is_an_array_of_the_same_framework(ranks):
    def work(comm):
        buffer = comm.empty((4, 6), "int32")
        tensor, array = torch.from_dlpack(buffer).zero_(), native(comm).asarray(buffer)
        other = 1 - comm.rank
        comm.barrier()
        comm.peer(tensor[1:3, ::2], other).fill_(comm.rank + 1)
        comm.peer(array[::-1, 1], other)[0] = comm.rank + 3
        comm.barrier()

        expected = torch.zeros(4, 6, dtype=torch.int32)
        expected[1:3, ::2], expected[3, 1] = other + 1, other + 3
        assert torch.equal(tensor.cpu(), expected)
        assert type(comm.peer(array, other)) is type(array)
        assert type(comm.peer(buffer, other)) is peerheap.Buffer
        assert comm.peer(comm.peer(tensor, other), comm.rank).data_ptr() == tensor.data_ptr()
        assert comm.peer(tensor[:0], other).shape == (0, 6)
        with pytest.raises(peerheap.InvalidArgument, match="dst must lie in this rank's copy"):
            comm.put(comm.peer(tensor, other), tensor, other)

    ranks(2, work)


def test_a_peers_copy_outlives_that_peers_interest_and_the_communicator(ranks):
    def work(comm):
        x = symmetric(comm, 1 << 20, fill=comm.rank)
        theirs = comm.peer(x, 1) if comm.rank == 0 else None
        del x
        others = [symmetric(comm, 1 << 20, fill=-1) for _ in range(3)]
        comm.barrier()
        comm.close()
        del others
        gather()
        return theirs is not None and theirs.unique().tolist()

    assert ranks(2, work) == [[1], False]
