import copy
import gc
import pickle
import queue
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor, wait
from datetime import timedelta

import numpy as np
import pytest
import torch

import peerheap
from arrays import full
from ranks import gather, hear_of


def quiet(error):
    pass


def test_splits_by_colour_and_orders_by_key(ranks):
    def work(comm):
        sub = comm.split(None if comm.rank == 3 else comm.rank % 2, key=-comm.rank)
        return sub and (sub.rank, sub.size, sub.all_reduce(full(sub, (), 10**comm.rank)).item())

    assert ranks(4, work) == [(1, 2, 101), (0, 1, 10), (0, 2, 101), None]


def test_a_mismatch_shows_both_calls_and_is_raised_again(ranks):
    def work(comm):
        x = full(comm, (1024 + comm.rank,), 1)
        comm.barrier()
        with pytest.raises(peerheap.Mismatch, match="1024 float32") as caught:
            comm.all_reduce(x)
            comm.synchronize()
        assert "1025 float32" in str(caught.value)
        assert (caught.value.operation, caught.value.sequence) == ("all_reduce", 2)
        with pytest.raises(peerheap.Mismatch):
            comm.empty(1, "int8")

    ranks(2, work, on_error=quiet)


def test_a_timeout_names_the_late_rank_and_shrink_drops_it(ranks):
    def work(comm):
        x = full(comm, (8,), 1)
        comm.synchronize()
        gather()
        if comm.rank == 0:
            gather()
            return hear_of(peerheap.Timeout, comm)
        with pytest.raises(peerheap.Timeout) as caught:
            comm.all_reduce(x)
            comm.synchronize()
        assert x.isnan().all()
        survivors = comm.shrink(timedelta(seconds=2))
        result = survivors.all_reduce(x.fill_(1)).unique().tolist()
        assert (caught.value.rank, survivors.rank, result) == (0, comm.rank - 1, [2])
        return gather()

    ranks(3, lambda comm: full(comm, (8,), 1).isnan().all().item())  # starts CUDA, which a short deadline cannot cover
    ranks(3, work, timeout=3, on_error=quiet)


def test_a_rank_that_has_left_is_lost_to_whoever_waits_for_it(ranks):
    def work(comm):
        if comm.rank == 0:
            with pytest.raises(peerheap.PeerLost, match="rank 1 left") as caught:
                comm.wait_signal(1)
                comm.synchronize()
            return caught.value

    error = ranks(2, work, on_error=quiet)[0]  # it has been pickled on its way here
    assert (type(error), error.rank, error.operation, error.sequence) == (peerheap.PeerLost, 1, "wait_signal", 1)


def test_the_handler_is_called_unasked_and_may_close_the_communicator():
    reports = queue.Queue()

    def handler(error):
        if error.rank == 1:
            comms[0].close()
        reports.put(error)

    before = set(threading.enumerate())
    comms = peerheap.init_threads(2, "cpu", timeout=0.5, on_error=handler)
    reporters = set(threading.enumerate()) - before
    with pytest.raises(peerheap.Timeout):
        comms[0].barrier()
    assert [type(reports.get(timeout=30)) for _ in comms] == [peerheap.Timeout] * 2
    assert "closed" in repr(comms[0])

    with pytest.raises(peerheap.Timeout):
        comms[1].close()
    for thread in reporters:
        thread.join(30)
    assert reports.empty()
    assert [thread.is_alive() for thread in reporters] == [False, False]


def test_the_default_handler_prints(capfd):
    comm = peerheap.init("cpu", timeout=0.2)
    with pytest.raises(peerheap.Timeout):
        comm.wait_signal(0, 7)
    comm.close()
    assert "peerheap: rank 0: error: rank 0 timed out after 0.2 s" in capfd.readouterr().err


def test_calls_that_block_release_the_gil():
    """Each of these waits for the other threads, which can only make theirs if it has."""

    def work(comm):
        x = np.asarray(comm.empty(100_000, "int64"))
        x[:] = comm.rank
        comm.barrier()
        comm.signal((comm.rank + 1) % 8)
        comm.wait_signal((comm.rank - 1) % 8)
        return comm.split(0).shrink().all_reduce(x)[-1]

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, peerheap.init_threads(8, "cpu", timeout=30))) == [28] * 8


def test_close_waits_for_another_threads_call():
    first, second = peerheap.init_threads(2, "cpu", timeout=30)
    x = np.ones(10)
    reducing = threading.Thread(target=first.all_reduce, args=(x,))
    reducing.start()
    for _ in range(2):  # it runs no Python code any more
        while sys._current_frames()[reducing.ident].f_code.co_name != "all_reduce":
            time.sleep(0.01)
        time.sleep(0.2)

    with ThreadPoolExecutor(1) as pool:
        closing = pool.submit(first.close)
        assert not wait([closing], timeout=0.2).done
        second.all_reduce(np.ones(10))
    reducing.join()
    assert x.tolist() == [2] * 10


def test_code_that_runs_while_an_argument_is_read_may_close_the_communicator():
    comm = peerheap.init("cpu")

    class Closes:
        def __dlpack__(self, **options):
            comm.close()  # as a signal handler or a finaliser might
            return np.ones(1).__dlpack__(**options)

    with pytest.raises(peerheap.InvalidArgument, match="the communicator is closed"):
        comm.all_reduce(Closes())


def test_close_lets_the_handler_finish():
    reports = []
    comm = peerheap.init("cpu", timeout=0.2, on_error=lambda error: (time.sleep(0.3), reports.append(error)))
    with comm, pytest.raises(peerheap.Timeout):
        comm.wait_signal(0)
    assert len(reports) == 1


def test_a_handler_that_refers_to_its_communicator_does_not_keep_it_alive():
    class Trainer:
        def __init__(self):
            self.comm = peerheap.init("cpu", on_error=self.report)

        def report(self, error):
            pass

    comm = weakref.ref(Trainer().comm)
    gc.collect()
    assert comm() is None


def test_dropping_a_communicator_is_leaving():
    first, second = peerheap.init_threads(2, "cpu", timeout=30, on_error=quiet)
    second.cycle = second
    del second
    gc.collect()
    with pytest.raises(peerheap.PeerLost, match="rank 1 left"):
        first.barrier()


def test_a_model_that_holds_one_can_be_copied_and_not_pickled():
    model = torch.nn.Linear(1, 1)
    model.comm = peerheap.init("cpu")
    assert copy.deepcopy(model).comm is model.comm
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(model)
    with pytest.raises(TypeError, match=r"comes from peerheap\.init"):
        peerheap.Communicator(None)


@pytest.mark.parametrize("size", [0, 65, -1])
def test_threads_refuse_a_size_out_of_range(size):
    with pytest.raises(peerheap.InvalidArgument, match="1 to 64 ranks"):
        peerheap.init_threads(size, "cpu")
