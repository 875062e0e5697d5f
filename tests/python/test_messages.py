import gc
import time

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.multiprocessing.reductions import StorageWeakRef

import peerheap
from arrays import BASIC, OTHERS, Guarded, full, layouts, native, placements
from peerheap import Recv, Send
from programs import lines_of
from ranks import gather, hear_of

letters = st.tuples(
    st.integers(0, 3), st.integers(0, 3), st.integers(0, 2), layouts(), st.sampled_from(BASIC + OTHERS), placements
)


@given(size=st.integers(1, 4), mail=st.lists(letters, max_size=6), seed=st.integers(0, 2**32))
def test_a_batch_copies_every_bit_whatever_order_each_side_lists_it_in(ranks, size, mail, seed):
    def work(comm):
        messages, checks = [], []
        for number, (sender, receiver, tag, layout, dtype, placement) in enumerate(mail):
            out, into = Guarded(comm, layout, dtype, placement), Guarded(comm, layout, dtype, placement)
            values = np.random.default_rng([seed, number]).integers(0, 256, len(out.bytes), np.uint8)
            out.bytes.copy_(torch.tensor(values))
            if sender % size == comm.rank:
                messages.append(Send(out.argument, receiver % size, tag))
            if receiver % size == comm.rank:
                messages.append(Recv(into.argument, sender % size, tag))
                checks.append((into, values))
        places = np.random.default_rng([seed, comm.rank]).random((2, size, 3))
        comm.batch(sorted(messages, key=lambda it: places[int(isinstance(it, Send)), it.peer, it.tag])).wait()
        comm.synchronize()
        for into, values in checks:
            np.testing.assert_array_equal(into.bytes.cpu(), values)
            into.check_guards()

    ranks(size, work, workspace_bytes=1 << 20)


def test_separate_calls_match_by_tag_and_in_order_within_one(ranks):
    def work(comm):
        xp, peer = native(comm), 1 - comm.rank
        for value, tag in enumerate([5, 6, 5, 6]):
            comm.send(xp.full(3, 10.0 * comm.rank + value), peer, tag)
        got = [float(comm.recv(xp.zeros(3), peer, tag)[2]) for tag in (6, 6, 5, 5)]
        assert got == [10 * peer + value for value in (1, 3, 0, 2)]

    ranks(2, work)


@pytest.mark.parametrize("memory", ["host", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_both_sides_may_post_their_receives_first(memory, request):
    def work(comm):
        peer = 1 - comm.rank
        out, into = full(comm, (10, 100_000), comm.rank + 1.0), full(comm, (10, 100_000), 0.0)
        requests = [comm.irecv(row, peer, tag) for tag, row in enumerate(into)]
        for tag, row in enumerate(out):
            comm.isend(row, peer, tag) if tag % 2 else comm.send(row, peer, tag)
        for request in requests:
            request.wait()
        assert into.eq(peer + 1).all()

    request.getfixturevalue("cpu_ranks" if memory == "host" else "gpu_ranks")(2, work, timeout=20)


@pytest.mark.parametrize("copy_engine", [False, True])
def test_a_tensor_dropped_right_after_isend_arrives_intact(ranks, copy_engine):
    def work(comm):
        count = 16 << 20
        comm.connect(1 - comm.rank)
        if comm.rank == 0:
            x = full(comm, (count,), 7.0)
            alive = StorageWeakRef(x.untyped_storage())
            comm.isend(x, 1, copy_engine=copy_engine)
            x.data = torch.empty(1, device=comm.device)
            del x
            gc.collect()
            others = [full(comm, (count,), float("nan")) for _ in range(2)]
            gather()
            comm.synchronize()
            assert alive.expired() and len(others) == 2
        else:
            x = full(comm, (count,), 0.0)
            gather()
            time.sleep(0.1)
            assert comm.recv(x, 0, copy_engine=copy_engine).eq(7).all()

    ranks(2, work)


def test_a_wait_lets_go_of_the_arrays(ranks):
    def work(comm):
        x, y = full(comm, (4,), 1.0), full(comm, (4,), 0.0)
        alive = StorageWeakRef(x.untyped_storage())
        request = comm.batch([Send(x, 0), Recv(y, 0)])
        del x
        request.wait()
        assert alive.expired()
        assert (request.length(1), y.tolist()) == (4, [1] * 4)
        comm.close()
        request.wait()
        assert request.done()

    ranks(1, work)


def test_a_receive_of_any_length_reports_it_in_elements(ranks):
    def work(comm):
        length = full(comm, (1,), -5, torch.int64)
        for count in (3, 0, 70_000, 100_000):
            if comm.rank == 0:
                comm.send(full(comm, (count,), 2, torch.int16), 1)
                continue
            room = full(comm, (100_000,), 9, torch.int16)
            request = comm.irecv(room, 0, up_to=True, length=length)
            request.wait()
            assert (request.length(), length.item()) == (count, count)
            assert room[:count].eq(2).all() and room[count:].eq(9).all()
        comm.synchronize()

    ranks(2, work)


@pytest.mark.parametrize(
    ("sent", "expected", "phrases"),
    [
        (lambda x: x[0, 0, 0, :3], lambda x: x[0, 0, 0, :4], r"recv\(4 float32 from rank 0, tag 2\).*send\(3 float32"),
        (lambda x: x.to(torch.int8), lambda x: x.to(torch.uint8), r"120 uint8.*120 int8"),
        (lambda x: x.to(torch.float8_e4m3fnuz), lambda x: x.to(torch.float8_e5m2fnuz), r"e5m2fnuz.*e4m3fnuz"),
        (lambda x: x[0, 0].T, lambda x: x[0, 0].T.contiguous(), r"send\(20 float32 with permuted strides"),
        (lambda x: x, lambda x: x.contiguous(memory_format=torch.channels_last), r"recv\(120 float32 with permuted"),
    ],
    ids=["size", "dtype", "float8", "transposed", "channels_last"],
)
def test_ends_that_differ_get_a_mismatch_that_shows_both(ranks, sent, expected, phrases):
    def work(comm):
        x = full(comm, (2, 3, 4, 5), 1.0)
        with pytest.raises(peerheap.Mismatch, match=phrases):
            comm.recv(expected(x), 0, 2) if comm.rank else comm.send(sent(x), 1, 2)
            comm.wait_signal(1 - comm.rank)
            comm.synchronize()

    ranks(2, work, on_error=lambda error: None)


def test_a_request_that_nobody_answers_times_out(ranks):
    def work(comm):
        x = full(comm, (3,), 0.0)
        gather()
        if comm.rank == 0:
            with pytest.raises(peerheap.Timeout, match="from rank 1, tag 41") as caught:
                comm.irecv(x, 1, 41).wait()
                comm.synchronize()
            assert caught.value.rank == 1 and x.isnan().all()
        else:
            hear_of(peerheap.Timeout, comm)
        gather()

    ranks(2, work, timeout=2, on_error=lambda error: None)


def test_bad_arguments_are_refused_by_name_before_anything_is_sent(ranks):
    def work(comm):
        x, length = full(comm, (4, 4), 1.0), full(comm, (1,), 0, torch.int64)
        good = Send(x[3], 0)
        for kind, phrase, call in [
            (ValueError, "send: peer 1 is out of range", lambda: comm.send(x, 1)),
            (ValueError, "irecv: tag -1", lambda: comm.irecv(x, 0, -1)),
            (ValueError, "tag is out of range", lambda: comm.isend(x, 0, 2**40)),
            (TypeError, "message 1's peer must be an integer", lambda: comm.batch([good, Recv(x, 0.0)])),
            (TypeError, "message 1 must be a Send or a Recv", lambda: comm.batch([good, (x, 0)])),
            (TypeError, "messages must be a list", lambda: comm.batch(good)),
            (TypeError, "x must", lambda: comm.send(None, 0)),
            (ValueError, "message 1's x has shape", lambda: comm.batch([good, Send(x[:, 0], 0)])),
            (ValueError, "messages 1 and 2 overlap", lambda: comm.batch([good, Recv(x[:2], 0), Recv(x[1], 0, 1)])),
            (ValueError, "one int64", lambda: comm.recv(x, 0, up_to=True, length=length.int())),
            (ValueError, "only for a receive with up_to", lambda: comm.recv(x, 0, length=length)),
            (ValueError, "row-major", lambda: comm.recv(x.T, 0, up_to=True)),
            (ValueError, "connect: peer 3", lambda: comm.connect(3)),
            (ValueError, "no message 0", lambda: comm.batch([]).length()),
        ]:
            with pytest.raises(kind, match=phrase):
                call()
        comm.send(x[0, :2] + 1, 0)
        assert comm.recv(x[1, :2], 0).tolist() == [2, 2]

    ranks(1, work)


@pytest.mark.parametrize("memory", ["host", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_send_that_nobody_waited_for_is_finished_at_exit(memory):
    program = """
        import warnings; warnings.simplefilter("ignore")
        def main():
            comm = peerheap.init(timeout=60)
            xp = np if comm.device == "cpu" else __import__("cupy")
            x = xp.full(1 << 20, 3.0 - comm.rank)
            if comm.rank == 0:
                comm.isend(x, 1)
            else:
                time.sleep(0.5)
                say(comm.recv(x, 0).min())
        main()
    """
    assert lines_of(2, program, PEERHEAP_MEMORY=memory) == ["3.0"]


def test_a_forked_child_cannot_wait_for_its_parents_request():
    program = """
        import warnings; warnings.simplefilter("ignore")
        comm = peerheap.init("cpu", timeout=60)
        request = comm.irecv(np.zeros(3), 0)
        if os.fork() == 0:
            for _ in range(2):
                try:
                    request.wait()
                except peerheap.InvalidArgument as error:
                    say("forked from" in str(error))
                comm.close()
            sys.exit()
        os.wait()
        comm.send(np.ones(3), 0)
    """
    assert lines_of(1, program) == ["True", "True"]


def test_ctrl_c_ends_a_wait_and_the_request_goes_on():
    program = """
        comm = peerheap.init("cpu", timeout=60)
        x = np.zeros(3)
        request = comm.irecv(x, 0)
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            request.wait()
        except KeyboardInterrupt:
            say(request.done())
        comm.send(np.ones(3), 0)
        request.wait()
        say(x.sum())
    """
    assert lines_of(1, program) == ["3.0", "False"]


@pytest.mark.gpu
def test_a_graph_replays_an_exchange_that_is_the_pairs_first(gpu_ranks):
    def work(comm):
        peer, stream = 1 - comm.rank, torch.cuda.Stream()
        x, y = (full(comm, (300_000,), 0.0) for _ in range(2))
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream):
            request = comm.batch([Send(x + 1, peer), Recv(y, peer)])
            beside = x * 2
            request.wait()
            total = y + beside
        for step in range(5):
            x.fill_(10 * step + comm.rank)
            graph.replay()
            assert total.eq(10 * step + peer + 1 + 2 * (10 * step + comm.rank)).all()

    gpu_ranks(2, work)
