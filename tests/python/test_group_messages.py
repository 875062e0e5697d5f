"""Sends and receives through the "peerheap" back end of torch.distributed."""

import gc
import time
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import peerheap
from groups import values
from ranks import gather

LAST_TAG = 2**31 - 1


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def test_messages_tags_and_batches(in_group):
    def work(rank, device):
        after, before = (rank + 1) % 3, (rank - 1) % 3
        x, column = values(rank, 300, 300).to(device), torch.zeros(300, 2, device=device)
        if rank == 0:
            works = [dist.isend(x[:, tag % 7], 1, tag=tag) for tag in (1, 1 << 20)]
            assert all(each.wait() for each in works)
        elif rank == 1:
            assert [dist.recv(column[:, place], 0, tag=tag) for place, tag in enumerate((1 << 20, 1))] == [0, 0]
            assert torch.equal(column.cpu(), values(0, 300, 300)[:, [4, 1]])

        # More large messages than a GPU has streams for, in orders that cross.
        ins = [torch.empty_like(x) for _ in range(12)]
        batch = [dist.P2POp(dist.irecv, y, before, tag=tag) for tag, y in enumerate(ins)]
        batch += [dist.P2POp(dist.isend, x + tag, after, tag=tag) for tag in reversed(range(12))]
        works = dist.batch_isend_irecv(batch)
        assert len(works) == 1
        assert all(each.wait() and each.is_completed() | (device.type == "cuda") for each in works)
        assert_close(ins, [values(before, 300, 300).to(device) + tag for tag in range(12)])

    in_group(3, work)


def test_a_batch_may_use_a_tensor_twice(in_group):
    def work(rank, device):
        x, twice = torch.full((50_000,), rank + 1.0, device=device), torch.zeros(50_000, device=device)
        batch = [dist.P2POp(dist.isend, y, 1 - rank) for y in (x, x + 10, x + 20)]
        batch += [dist.P2POp(dist.irecv, y, 1 - rank) for y in (x, twice, twice)]
        assert all(each.wait() for each in dist.batch_isend_irecv(batch))
        return x.unique().tolist(), twice.unique().tolist()

    assert in_group(2, work) == [([2], [22]), ([1], [21])]


def test_every_tag_is_its_own(in_group):
    def work(rank, device):
        tags = [0, 5, 32772, LAST_TAG - 1, LAST_TAG]
        xs = [torch.full((3,), float(place * (rank == 0)), device=device) for place in range(5)]
        if rank == 0:
            works = [dist.isend(x, 1, tag=tag) for x, tag in zip(xs, tags, strict=True)]
            assert all(each.wait() for each in works)
        else:
            for x, tag in reversed(list(zip(xs, tags, strict=True))):
                dist.recv(x, 0, tag=tag)
        return [x.unique().item() for x in xs]

    assert in_group(2, work) == [[0, 1, 2, 3, 4]] * 2


def test_a_message_with_the_last_tag_is_never_taken_for_a_gathers(in_group):
    def work(rank, device):
        x = torch.ones(4, dtype=torch.int32, device=device)
        with pytest.raises(peerheap.Mismatch):
            if rank == 1:
                dist.send(x, 0, tag=LAST_TAG)
            dist.gather(x, [x.clone(), x.clone()] if rank == 0 else None, 0)
            dist.barrier()

    in_group(2, work)


def test_a_receive_from_any_rank_tells_its_source(in_group):
    def work(rank, device):
        group, x = dist.new_group([1, 2, 3]), torch.full((2,), float(rank), device=device)
        if rank in (1, 3):
            dist.send(x, 2, group, tag=7)
        return sorted((dist.recv(x, group=group, tag=7), x[0].item()) for _ in range(2 * (rank == 2)))

    assert in_group(4, work)[2] == [(1, 1), (3, 3)]


def test_a_strided_receive_that_is_complete_can_be_read_on_any_stream(in_group):
    def work(rank, device):
        x = values(0, 500, 500).to(device)
        if rank == 0:
            gather()
            return dist.send(x, 1)
        out = torch.zeros_like(x).T
        request = dist.irecv(out, 0)
        assert not request.is_completed()
        gather()
        if device.type == "cpu":
            eventually(request.is_completed)
        else:
            with torch.cuda.stream(torch.cuda.Stream()):
                torch.cuda._sleep(200_000_000)  # a copy that went behind this would come too late
                eventually(request.is_completed)
        assert torch.equal(out, x)

    in_group(2, work)


@pytest.mark.parametrize("sender", ["torch.distributed", "the communicator"])
@pytest.mark.parametrize("waits", [True, False])
def test_a_sent_tensor_may_be_dropped_whatever_stream_it_came_from(in_group, sender, waits):
    def work(rank, device):
        comm = peerheap.torch.communicator_of(None, device)
        comm.connect(1 - rank)
        x = torch.full((1 << 20,), 7.0 * (rank == 0), device=device)
        if rank == 1:
            time.sleep(0.5)
            dist.recv(x, 0)
            return x.unique().tolist()
        side = torch.cuda.Stream() if x.is_cuda else None
        if side:
            side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            request = dist.isend(x, 1) if sender == "torch.distributed" else comm.isend(x, 1)
            if waits:
                request.wait()
        del x, request
        return len([torch.full((1 << 20,), 9.0, device=device) for _ in range(4)])

    assert in_group(2, work) == [4, [7.0]]


def test_a_send_that_nobody_waits_for_lets_go_of_its_tensor(in_group):
    def work(rank, device):
        x = torch.ones(100_000, device=device)
        if rank == 1:
            return dist.recv(x, 0)
        dist.isend(x, 1)
        alive = weakref.ref(x.untyped_storage())
        del x
        eventually(lambda: gc.collect() >= 0 and alive() is None)

    in_group(2, work)


def test_a_messages_future_does_not_hold_its_caller(in_group):
    def work(rank, device):
        x = torch.full((4,), 5.0 * (rank == 0), device=device)
        request = dist.irecv(x, 0) if rank else None
        futures = (request.get_future(), request.get_future_result()) if rank else None
        gather()
        if rank == 0:
            return dist.send(x, 1)
        return futures[0].wait()[0].tolist(), futures[1].wait()

    assert in_group(2, work)[1] == ([5.0] * 4, 0)


def test_a_future_whose_message_never_comes_has_a_deadline(in_group):
    def work(rank, device):
        group = dist.new_group(timeout=timedelta(seconds=5))
        group.set_timeout(timedelta(seconds=0.5))
        if rank == 1:
            with pytest.raises(RuntimeError, match=r"after 0\.5 s"):
                dist.irecv(torch.ones(1, device=device), 0, group).get_future().wait()
                dist.barrier(group)
            with pytest.raises(peerheap.Error):  # or the receive would take the next message
                dist.recv(torch.ones(1, device=device), 0, group)
        gather()
        dist.distributed_c10d._abort_process_group(group)

    in_group(2, work)


def test_a_batch_that_an_exception_cut_short_swallows_no_later_message(in_group):
    def work(rank, device):
        x = torch.full((2,), float(rank), device=device)
        with pytest.raises(peerheap.InvalidArgument, match="tag is -1"):
            dist.batch_isend_irecv([dist.P2POp(dist.isend, x + 5, 1 - rank, tag=tag) for tag in (0, -1)])
        (dist.recv if rank else dist.send)(x, 1 - rank)

        dist.group.WORLD._start_coalescing(device)
        with pytest.raises(peerheap.InvalidArgument, match="has not been posted"):
            dist.send(x + 5, 1 - rank)
        (dist.recv if rank else dist.send)(x.add_(1 - rank), 1 - rank)
        return x.tolist()

    assert in_group(2, work) == [[1, 1]] * 2


def test_a_callback_may_wait_for_another_messages_future(in_group):
    def work(rank, device):
        x = torch.full((2,), 3.0 * rank, device=device)
        if rank == 1:
            gather()
            dist.send(x, 0)
            dist.recv(x, 0)
            return x.tolist()
        reply = dist.irecv(x, 1).get_future().then(lambda _: dist.isend(x * 2, 1).get_future().wait())
        gather()
        return reply.wait()[0].tolist()

    assert in_group(2, work) == [[6, 6]] * 2


def test_a_future_does_not_wait_for_an_earlier_messages(in_group):
    def work(rank, device):
        reply, question = torch.zeros(2, device=device), torch.full((2,), 4.0 * rank, device=device)
        if rank == 1:
            dist.send(question, 0, tag=1)
            dist.recv(reply, 0)
            return dist.send(reply + 1, 0)
        last, first = dist.irecv(reply, 1).get_future(), dist.irecv(question, 1, tag=1).get_future()
        dist.send(first.wait()[0] * 2, 1)
        return last.wait()[0].tolist()

    assert in_group(2, work)[0] == [9, 9]
