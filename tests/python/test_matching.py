"""Any set of sends and receives that can be matched completes, and none is lost in silence."""

import time

import pytest
import torch

import peerheap
from peerheap import Recv, Send
from programs import launch, lines_of
from ranks import gather


def test_a_hundred_tagged_sends_arrive_in_either_order(ranks):
    def work(comm):
        x = torch.arange(100.0, device=comm.device).repeat_interleave(4096).view(100, -1)
        y = torch.zeros_like(x)
        for tags in (range(100), range(99, -1, -1)):
            if comm.rank == 0:
                for request in [comm.isend(x[tag], 1, tag) for tag in range(100)]:
                    request.wait()
            else:
                time.sleep(0.2)
                y.zero_()
                for tag in tags:
                    comm.recv(y[tag], 0, tag)
                assert torch.equal(x, y)

    ranks(2, work)


def test_tags_have_31_bits(ranks):
    def work(comm):
        tags = [5, 5 + 2**15, 5 + 2**30, 2**31 - 1]
        x, y = torch.arange(4.0, device=comm.device), torch.zeros(4, device=comm.device)
        sends = [Send(x[i : i + 1], 0, tag) for i, tag in enumerate(tags)]
        comm.batch([*sends, *(Recv(y[i : i + 1], 0, tag) for i, tag in enumerate(tags[::-1]))]).wait()
        with pytest.raises(peerheap.InvalidArgument, match="tag"):
            comm.send(x, 0, 2**31)
        return y.tolist()

    assert ranks(1, work) == [[3, 2, 1, 0]]


def test_a_receive_from_any_rank_tells_its_source_and_length(ranks):
    def work(comm):
        x = torch.full((5,), float(comm.rank), device=comm.device)
        if comm.rank != 0:
            with pytest.raises(TypeError, match="peer"):
                comm.send(x, None)
            return comm.send(x[: comm.rank], 0, 7)
        found = []
        for _ in range(2):
            request = comm.irecv(x, None, 7, up_to=True)
            request.wait()
            found.append((request.source(), x[: request.length()].tolist()))
        return sorted(found)

    assert ranks(3, work)[0] == [(1, [1]), (2, [2, 2])]


def test_the_request_after_the_limit_is_refused_and_the_others_complete(ranks):
    def work(comm):
        x = torch.zeros(20_000, 1, dtype=torch.int32, device=comm.device)
        request = comm.batch([Recv(row, 0, tag) for tag, row in enumerate(x)])
        with pytest.raises(peerheap.InvalidArgument, match="more than 20000 receives from rank 0"):
            comm.irecv(torch.zeros(1, device=comm.device), 0)
        values = torch.arange(20_000, dtype=torch.int32, device=comm.device).view(-1, 1)
        comm.batch([Send(row, 0, tag) for tag, row in enumerate(values)][::-1]).wait()
        request.wait()
        assert torch.equal(x, values)

    ranks(1, work)


def test_a_stop_message_may_come_long_after_the_timeout(ranks):
    def work(comm):
        x = torch.full((1,), float(comm.rank), device=comm.device)
        comm.connect(1 - comm.rank)
        stop = comm.irecv(x, 1, 9) if comm.rank == 0 else None
        time.sleep(4.5)
        gather()
        stop.wait() if stop else comm.send(x, 0, 9)
        return x.item()

    ranks(2, lambda comm: torch.ones(1, device=comm.device).item())  # starts CUDA, which a short deadline cannot cover
    assert ranks(2, work, timeout=3) == [1, 1]


@pytest.mark.parametrize(
    ("ending", "status"), [("pass", 0), ("comm.close()", 0), ("del comm; gc.collect()", 0), ("sys.exit(3)", 3)]
)
def test_a_receive_that_is_never_matched_does_not_hold_up_the_end(ending, status):
    program = f"""
        comm = peerheap.init("cpu", 3600)
        comm.irecv(np.zeros(3), 1 - comm.rank, 9)
        comm.barrier()
        {ending}
    """
    assert launch(2, program) == (0, "") if status == 0 else launch(2, program)[0] == status


def test_a_send_that_nobody_waits_for_finishes_at_exit():
    program = """
        comm = peerheap.init("cpu", 60)
        if comm.rank == 0:
            comm.isend(np.ones(1 << 20), 1)
        else:
            time.sleep(0.5)
            say(comm.recv(np.zeros(1 << 20), 0).sum())
    """
    assert lines_of(2, program) == ["1048576.0"]


def test_a_message_that_nobody_receives_sets_the_exit_status():
    program = """
        comm = peerheap.init("cpu", 60)
        if comm.rank == 0:
            comm.send(np.ones(2), 1, 77)
        comm.barrier()
    """
    status, output = launch(2, program)
    assert status == 1 and "rank 1 closed without receiving rank 0's send(2 float64 to rank 1, tag 77)" in output, (
        output
    )
