"""What the "peerheap" back end does when the program ends."""

import pytest

from programs import START, launch, lines_of, said

# `linger` asks for the GIL again and again, for a second. The interpreter's shutdown lasts as long.
LINGER = """
        lingers = threading.Event()
        def linger(*_, sleep=time.sleep):
            lingers.set()
            for _ in range(100):
                sleep(0.01)
            say("has lingered")

        class SlowShutdown:
            def __del__(self, sleep=time.sleep):
                sleep(1)
        sys.slow_shutdown = SlowShutdown()
"""


def test_a_program_ends_with_its_group_open_and_other_back_ends_still_work(tmp_path):
    program = f"""
        import torch, torch.distributed as dist, peerheap.torch
        rank = int(os.environ["PEERHEAP_RANK"])
        for number, backend in enumerate(["cpu:gloo", "cpu:gloo,cuda:peerheap", "peerheap"]):
            if number:
                dist.destroy_process_group()
            dist.init_process_group(backend, f"file://{tmp_path}/{{number}}", rank=rank, world_size=2)
            x = torch.ones(3)
            dist.all_reduce(x, async_op=True).wait()
            dist.barrier()
            say("has", x.sum().item())
    """
    assert [line for line in lines_of(2, program) if line.startswith("has")] == ["has 6.0"] * 6


@pytest.mark.parametrize("ending", ["pass", "dist.destroy_process_group()"])
@pytest.mark.parametrize(("count", "status"), [(3, 0), (4, 1)])
def test_a_call_that_nobody_waits_for_finishes_and_its_failure_sets_the_exit_status(tmp_path, ending, count, status):
    program = f"""
        import torch, torch.distributed as dist, peerheap.torch
        rank = int(os.environ["PEERHEAP_RANK"])
        dist.init_process_group("peerheap", "file://{tmp_path}/store", rank=rank, world_size=2)
        if rank == 0:
            dist.all_reduce(torch.ones(3), async_op=True)
            {ending}
        else:
            time.sleep(1)
            try:
                dist.all_reduce(torch.ones({count}))
            except peerheap.Mismatch:
                pass
    """
    outcome, output = launch(2, program)
    assert (outcome, "no call raised this failure: ranks disagree" in output) == (status, bool(status)), output


def test_exit_handlers_may_make_calls_and_the_last_callbacks_run():
    program = """
        import atexit
        atexit.register(lambda: say("has", dist.all_reduce(torch.ones(1), async_op=True).get_future().wait()[0].item()))
        dist.init_process_group("peerheap")
        if rank == 0:
            dist.irecv(torch.ones(1), 1).get_future().then(lambda _: say("has come"))
        else:
            time.sleep(0.5)
            dist.send(torch.ones(1), 0)
        dist.barrier()
    """
    assert said(lines_of(2, START + program)) == ["has 2.0", "has 2.0", "has come"]


def test_a_crash_does_not_wait_for_asynchronous_calls():
    program = """
        dist.init_process_group("peerheap")
        if rank == 0:
            dist.all_reduce(torch.ones(2), async_op=True).get_future().then(print)
            dist.irecv(torch.ones(2), 1)
            raise ZeroDivisionError
        try:
            dist.recv(torch.ones(2), 0)
        except peerheap.PeerLost:
            say("has heard")
    """
    status, output = launch(2, START + program, "--keep-going")
    assert (status, "has heard" in output, "signal" in output) == (1, True, False), output


def test_the_exit_waits_for_a_thread_that_frees_a_python_object():
    program = """
        class Lingers(torch.Tensor):
            __del__ = linger
        dist.init_process_group("peerheap")
        store = dist.group.WORLD.get_group_store()
        if rank == 0:
            dist.all_reduce(torch.ones(2).as_subclass(Lingers), async_op=True)
            store.set("dropped", "")
            lingers.wait()
            raise ZeroDivisionError
        store.wait(["dropped"])
        dist.all_reduce(torch.ones(2))
    """
    status, output = launch(2, START + LINGER + program, "--keep-going")
    assert (status, "has lingered" in output, "signal" in output) == (1, True, False), output


def test_the_exit_waits_for_a_thread_that_frees_a_destroyed_group():
    program = """
        from pathlib import Path
        class Lingers:
            __del__ = linger
        dist.init_process_group("peerheap")
        dist.group.WORLD._get_backend(torch.device("cpu")).members.lingers = Lingers()
        dist.all_reduce(torch.ones(2), async_op=True)
        for task in Path("/proc/self/task").iterdir():
            if (task / "comm").read_text() == "peerheap-group\\n":  # so that it is the last to let go
                os.sched_setaffinity(int(task.name), {min(os.sched_getaffinity(0))})
                os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
                os.setpriority(os.PRIO_PROCESS, int(task.name), 19)
        dist.destroy_process_group()
        gc.collect()
        lingers.wait()
    """
    assert said(lines_of(1, START + LINGER + program)) == ["has lingered"]


@pytest.mark.parametrize(
    "call", ["dist.all_reduce(x, async_op=True)", "(dist.isend if rank else dist.irecv)(x, 1 - rank)"]
)
def test_a_crash_waits_for_a_callback_that_has_begun(call):
    program = f"""
        dist.init_process_group("peerheap")
        x = torch.ones(2)
        store = dist.group.WORLD.get_group_store()
        if rank == 0:
            {call}.get_future().then(linger)
            store.set("chained", "")
            lingers.wait()
            raise ZeroDivisionError
        store.wait(["chained"])
        {call}.wait()
    """
    status, output = launch(2, START + LINGER + program, "--keep-going")
    assert (status, "has lingered" in output, "signal" in output) == (1, True, False), output
