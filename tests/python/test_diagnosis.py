"""Ranks that disagree or wait are told who and why, and no failure passes in silence."""

import time

import numpy as np
import pytest
import torch

import peerheap
from peerheap import pipeline
from programs import launch, lines_of
from ranks import gather

CALLS = {
    "all_reduce": lambda comm, x: comm.all_reduce(x),
    "broadcast": lambda comm, x: comm.broadcast(x, 0),
    "all_gather": lambda comm, x: comm.all_gather(x, x.new_empty(2 * len(x), *x.shape[1:])),
    "stacked all_gather": lambda comm, x: comm.all_gather(x, x.new_empty(2, *x.shape)),
    "recv": lambda comm, x: (comm.recv(x, 0) if comm.rank else comm.send(x, 1), comm.barrier()),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("shapes", [((2, 3), (3, 2)), ((2, 3, 4), (2, 4, 3)), ((2, 3, 4, 5), (2, 3, 5, 4))], ids=str)
def test_shapes_of_one_size_are_a_mismatch(ranks, name, shapes):
    def work(comm):
        with pytest.raises(peerheap.Mismatch) as caught:
            CALLS[name](comm, torch.ones(shapes[comm.rank], device=comm.device))
            comm.synchronize()
        return str(caught.value)

    for message in ranks(2, work, on_error=lambda _: None):
        assert len(shapes[0]) > 3 or "gather" in name or all(f"shape {shape}" in message for shape in shapes), message


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("shapes", [((6,), (3, 2)), ((2, 3), (1, 6)), ((2, 1, 3), (2, 3))], ids=str)
def test_a_flat_array_matches_any_shape_of_its_size(ranks, name, shapes):
    if "gather" in name and shapes[1] == (1, 6):
        shapes = ((2, 3), (6,))  # rows of 6 are not flat once they are gathered

    def work(comm):
        CALLS[name](comm, torch.ones(shapes[comm.rank], device=comm.device))
        comm.synchronize()

    ranks(2, work)


@pytest.mark.parametrize("forward_only", [True, False])
def test_stages_with_different_numbers_of_microbatches_are_a_mismatch(ranks, forward_only):
    def work(comm):
        stage, weight = pipeline.Stage(comm), torch.ones(1, device=comm.device, requires_grad=True)

        def forward(x, _):
            return weight * (2 if x is None else x)

        with pytest.raises(peerheap.Mismatch, match=r"3 microbatches.*4 microbatches"):
            pipeline.one_f_one_b(stage, forward, 4 - comm.rank, (1,), forward_only=forward_only)
            comm.barrier()
            comm.synchronize()

    ranks(2, work, on_error=lambda _: None)


def test_a_halo_of_no_width_is_refused():
    with peerheap.init("cpu") as comm, pytest.raises(peerheap.InvalidArgument, match="width is 0 on every axis"):
        comm.halo(np.zeros((4, 4)), (1, 1), (0, 0))


FAILING_REQUEST = """
    comm = peerheap.init("cpu", 30)
    if comm.rank == 0:
        comm.irecv(np.zeros(3), 1)
        time.sleep(1)
        {ending}
    else:
        comm.send(np.zeros(4), 0)
        try:
            comm.barrier()
        except peerheap.Mismatch:
            pass
"""


@pytest.mark.parametrize("ending", ["pass", "sys.exit(0)", "del comm; gc.collect()"])
def test_a_failure_that_nobody_waits_for_sets_the_exit_status(ending):
    status, output = launch(2, FAILING_REQUEST.format(ending=ending))
    assert status == 1 and "no call raised this failure: ranks disagree" in output, output


def test_close_raises_it_once_and_a_programs_own_status_stands():
    ending = """
        try:
            comm.close()
        except peerheap.Mismatch:
            say("raised")
            comm.close()
    """
    assert "raised" in lines_of(2, FAILING_REQUEST.format(ending=ending))
    assert launch(2, FAILING_REQUEST.format(ending="sys.exit(7)"))[0] == 7


def test_a_long_wait_is_reported_once_with_the_refusal_behind_it():
    program = """
        comm = peerheap.init("cpu", 60)
        x = np.ones(4)
        if comm.rank == 2:
            try:
                comm.all_reduce(x, op="total")
            except peerheap.InvalidArgument:
                time.sleep(4)
            comm.send(x, 1)
        if comm.rank == 1:
            comm.recv(x, 2)
        comm.all_reduce(x)
    """
    output = "\n".join(lines_of(3, program, PEERHEAP_REPORT_AFTER=2))
    assert output.count("warning: a wait has lasted 2 s") == 1, output
    for phrase in ("rank 0 waits for rank", "rank 1 waits for rank 2 in recv", "rank 2 waits for nobody", "'total'"):
        assert phrase in output


@pytest.mark.parametrize("stops", [False, True])
def test_a_chain_of_waits_is_followed_out_of_the_communicator(stops):
    program = f"""
        comm = peerheap.init("cpu", 3 if os.environ["PEERHEAP_RANK"] == "0" else 60, on_error=lambda _: None)
        pair = comm.split(comm.rank // 2, key=-comm.rank)
        column = comm.split(comm.rank % 2)
        x, pids = np.ones(4), np.zeros(4, np.int64)
        comm.all_gather(np.array([os.getpid()]), pids)
        if comm.rank == 0:  # waits for 1 in their pair, which waits for 3 in their column, which waits for 2
            try:
                pair.all_reduce(x)
            except peerheap.Timeout as error:
                say(error.rank, str(error).partition("The cause is ")[2])
            os.kill(pids[2], signal.SIGCONT)
        if comm.rank == 2:
            os.kill(os.getpid(), signal.SIGSTOP) if {stops} else time.sleep(5)
            pair.send(x, 0)
        if comm.rank == 3:
            pair.recv(x, 1)
        if comm.rank % 2:
            column.all_reduce(x)
        if comm.rank == 1:
            try:
                pair.synchronize()
            except peerheap.Timeout:
                pass
    """
    assert lines_of(4, program) == [
        "0 the job's rank 2: rank 0 waits for the job's rank 3 in all_reduce, collective 1 of another communicator; "
        "the job's rank 3 waits for the job's rank 2 in recv(tag 0), message 1 of another communicator; "
        f"the job's rank 2 {'does not answer' if stops else 'waits for nobody'}"
    ]


def test_a_deadlock_between_two_communicators_is_named():
    program = """
        comm = peerheap.init("cpu", 3 if os.environ["PEERHEAP_RANK"] == "0" else 60, on_error=lambda _: None)
        first, second = comm.split(0), comm.split(0)
        try:
            (second if comm.rank else first).all_reduce(np.ones(1))
        except peerheap.Timeout as error:
            say(str(error).partition(". ")[2])
            second.all_reduce(np.ones(1))
        if comm.rank == 1:
            try:
                first.synchronize()
            except peerheap.Timeout:
                pass
    """
    assert lines_of(2, program) == [
        "The ranks wait for each other: rank 1 waits for rank 0 in all_reduce, collective 1 of another communicator"
    ]


def test_ranks_that_wait_for_each_other_are_told_so():
    program = """
        comm = peerheap.init("cpu", 1, on_error=lambda _: None)
        try:
            comm.recv(np.ones(1), 1) if comm.rank == 0 else comm.all_reduce(np.ones(1))
        except peerheap.Timeout as error:
            say("wait for each other" in str(error), "recv" in str(error), "all_reduce" in str(error))
    """
    assert lines_of(2, program) == ["True True True"] * 2


def test_a_death_in_split_is_named_as_the_caller_numbers_ranks():
    program = """
        comm = peerheap.init("cpu", 60, workspace_bytes=1 << 29, on_error=lambda _: None)

        def die_once_the_vote_is_over():
            while not any("memfd:peerheap" in os.path.realpath(fd.path) for fd in os.scandir("/proc/self/fd")):
                pass
            os.kill(os.getpid(), signal.SIGKILL)

        if comm.rank == 2:
            threading.Thread(target=die_once_the_vote_is_over).start()
        try:
            comm.split(comm.rank % 2)
            comm.barrier()
        except peerheap.PeerLost as error:
            say("survivor", error.rank, "rank 2 died" in str(error))
    """
    _, output = launch(3, program, "--keep-going")
    assert [line for line in output.splitlines() if "survivor" in line] == ["survivor 2 True"] * 2, output


def test_communicators_share_their_threads():
    program = """
        comm = peerheap.init("cpu", workspace_bytes=1 << 20)
        before = len(os.listdir("/proc/self/task"))
        children = [comm.split(0) for _ in range(20)]
        say(len(os.listdir("/proc/self/task")) - before)
    """
    assert lines_of(2, program) == ["0"] * 2


def test_a_new_timeout_holds_and_an_abort_tells_everyone(ranks):
    def work(comm):
        other = comm.split(0)
        comm.check()
        for bad, kind in [(None, TypeError), (0, peerheap.InvalidArgument)]:
            with pytest.raises(kind, match="timeout"):
                comm.set_timeout(bad)
        with other, pytest.raises(peerheap.Timeout, match=r"after 0\.2 s waiting for rank 1"):
            other.set_timeout(0.2)
            if comm.rank == 0:
                other.barrier()
                other.synchronize()
            wait_for_failure(other)
        gather()
        if comm.rank == 1:
            comm.abort()
        with pytest.raises(peerheap.PeerLost, match="rank 1 aborted"):
            comm.barrier()
            comm.synchronize()

    def wait_for_failure(comm):
        for _ in range(3000):
            comm.check()
            time.sleep(0.01)

    ranks(2, work, on_error=lambda _: None)
