"""Garbage collection, fork, exit and death."""

import itertools
import os

import pytest
import torch

import peerheap
from arrays import symmetric
from programs import launch, lines_of
from ranks import gather


def test_objects_may_be_dropped_in_another_order_on_each_rank(ranks):
    orders = list(itertools.permutations(["child", "buffer", "tensor", "peer"]))

    def work(comm):
        for number in range(len(orders)):
            held = {"child": comm.split(0)}
            held["buffer"] = held["child"].empty(1000, "float32")
            held["tensor"] = torch.from_dlpack(held["buffer"]).fill_(1)
            held["peer"] = held["child"].peer(held["tensor"], 1 - comm.rank)
            held["child"].all_reduce(held["buffer"])
            held["child"].barrier()  # on a GPU both may still be queued
            for name in orders[(number + 7 * comm.rank) % len(orders)]:
                del held[name]
                assert all(torch.from_dlpack(held[left]).sum() == 2000 for left in held if left != "child")
        return comm.all_reduce(symmetric(comm, 1, fill=1)).item()

    assert ranks(2, work, workspace_bytes=1 << 20) == [2, 2]


def test_nothing_is_left_of_communicators_that_were_dropped(cpu_ranks):
    def usage():
        with open("/proc/self/maps") as maps:
            return (
                len(os.listdir("/proc/self/fd")),
                len(os.listdir("/proc/self/task")),
                maps.read().count("memfd:peerheap"),
            )

    def work(comm):
        def cycle():
            again = peerheap.init("cpu", rank=comm.rank, size=2, all_gather=gather)
            x = symmetric(again, 1000, fill=1)
            again.all_reduce(x, again.peer(x, comm.rank).numpy())
            x.__dlpack__()

        before = usage()
        for _ in range(20):
            cycle()
        assert all(now <= then for now, then in zip(usage(), before, strict=True))

    cpu_ranks(2, work)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_exit_with_live_objects_is_quiet_and_finishes_queued_work(device):
    program = f"""
        comm = peerheap.init("{device}", on_error=say)
        comm.cycle = comm, comm.split(0), comm.empty(10, "int32").__dlpack__()
        x = comm.empty(10, "int32")
        if comm.rank == 0:
            time.sleep(0.5)
        comm.all_reduce(x)
        if comm.rank == 0:
            comm.synchronize()
            say("done")
    """
    assert lines_of(2, program, PYTHONWARNINGS="ignore") == ["done"]


def test_exit_is_quiet_while_daemon_threads_are_inside_calls():
    program = """
        comm = peerheap.init("cpu", on_error=lambda error: None)  # the exit ends the wait, which may be reported
        threading.Thread(target=comm.wait_signal, args=(0,), daemon=True).start()

        def spin(comm, x):
            while True:
                comm.all_reduce(x)

        for _ in range(2):
            threading.Thread(target=spin, args=(comm.split(0), np.zeros(100_000)), daemon=True).start()

        class Sleeps:
            def __dlpack__(self, **options):
                time.sleep(0.001)
                return np.ones(1).__dlpack__(**options)

        threading.Thread(target=spin, args=(comm.split(0), Sleeps()), daemon=True).start()

        class Slow:
            def __del__(self, sleep=time.sleep):
                sleep(0.2)

        sys.keeps_the_interpreter_shutting_down = Slow()
        time.sleep(0.1)
    """
    assert lines_of(1, program) == []


def test_exit_lets_the_handler_finish():
    program = """
        comm = peerheap.init("cpu", timeout=0.2, on_error=lambda error: (time.sleep(0.3), say(type(error).__name__)))
        try:
            comm.wait_signal(0)
        except peerheap.Timeout:
            pass
    """
    assert lines_of(1, program) == ["Timeout"]


NEVER_COLLECTED = "import ctypes; ctypes.pythonapi.Py_IncRef(ctypes.py_object(comm))"


@pytest.mark.parametrize(
    ("ending", "verb"),
    [
        ("1 / 0", "left"),
        (NEVER_COLLECTED + "; raise KeyboardInterrupt", "left"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "died"),
    ],
)
def test_survivors_are_told_and_go_on(ending, verb):
    program = f"""
        comm = peerheap.init("cpu", timeout=1000, on_error=lambda error: None)
        if comm.rank == 0:
            {ending}
        try:
            comm.all_reduce(np.ones(1))
        except peerheap.PeerLost as error:
            say("lost", error.rank, str(error).split()[2], comm.shrink().all_reduce(np.ones(1)))
    """
    status, output = launch(3, program, "--keep-going")
    assert status != 0
    assert output.count(f"lost 0 {verb} [2.]") == 2, output


def test_a_forked_child_is_refused_and_does_no_harm():
    program = """
        comm = peerheap.init("cpu", timeout=60, on_error=say)
        x = np.asarray(comm.empty(10, "int32"))
        waiting = threading.Thread(target=comm.wait_signal, args=(comm.rank,))
        waiting.start()
        time.sleep(0.1)
        for ending in (comm.close, gc.collect):
            if os.fork() == 0:
                try:
                    comm.barrier()
                except peerheap.InvalidArgument as error:
                    say(error)
                assert peerheap.init_threads(1, "cpu")[0].all_reduce(x) is x
                ending()
                del comm, x
                sys.exit()
            assert os.wait()[1] == 0
        comm.signal(comm.rank)
        waiting.join()
        x[:] = 1
        say(comm.all_reduce(x)[0])
    """
    refusal = "the communicator belongs to the process that this one was forked from"
    assert lines_of(2, program, PYTHONWARNINGS="ignore") == ["2"] * 2 + [refusal] * 4


def test_a_data_loaders_workers_do_no_harm(ranks):
    def work(comm):
        x = symmetric(comm, 4)
        loader = torch.utils.data.DataLoader(torch.arange(16.0), 4, num_workers=2, multiprocessing_context="fork")
        return [comm.all_reduce(x.copy_(batch))[0].item() for _ in range(2) for batch in loader]

    assert ranks(2, work) == [[0, 8, 16, 24] * 2] * 2
