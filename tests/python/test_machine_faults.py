"""Deaths and `shrink` across machines. Ranks are killed, so on a GPU this must not run under MPS."""

import textwrap

import pytest

from programs import launch
from real_nccl import real_nccl

START = """
comm = peerheap.init(os.environ["DEVICE"], timeout=100, on_error=lambda error: None)
me = comm.rank
if os.environ["DEVICE"] == "cuda":
    import cupy as np

def total(comm):
    x = np.full(1000, 10.0**me, "float32")
    comm.all_reduce(x)
    comm.synchronize()
    return f"{x[0].item():.0f}"

def die_if(condition):
    if condition:
        time.sleep(0.3)
        os.kill(os.getpid(), signal.SIGKILL)

total(comm)
"""


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def run(request):
    """Gives what each rank said, by its first number."""
    settings = request.getfixturevalue("fake_nccl") if request.param == "cpu" else real_nccl(4)

    def run(machines, program):
        options = f"--machines={','.join(map(str, machines))}", "--keep-going"
        # NCCL would try a dead process's address for a minute.
        environment = {**settings, "DEVICE": request.param, "NCCL_SOCKET_RETRY_CNT": 5}
        _, output = launch(sum(machines), START + textwrap.dedent(program), *options, **environment)
        print(output)
        return {int(line.split()[1]): line.split(maxsplit=2)[2] for line in output.splitlines() if line.startswith("@")}

    return run


@pytest.mark.parametrize(
    ("machines", "dead", "call", "pause"),
    [
        ((2, 2), 3, "total(comm)", 0),
        ((2, 2), 0, "total(comm)", 1),
        ((2, 2), 2, "comm.empty(8, 'float32')", 0),
        ((1, 2, 2), 2, "total(comm)", 0),
    ],
    ids=["in a sum", "between calls", "in an allocation", "on three machines"],
)
def test_every_survivor_names_the_dead_rank_and_goes_on(run, machines, dead, call, pause):
    program = f"""
        die_if(me == {dead})
        time.sleep({pause})
        try:
            {call}
        except peerheap.PeerLost as error:
            with comm.shrink() as rest:
                say("@", me, error.rank, rest.rank, rest.size, rest.machines, total(rest), error)
    """
    said = run(machines, program)
    survivors = [rank for rank in range(sum(machines)) if rank != dead]
    assert sorted(said) == survivors
    for new, rank in enumerate(survivors):
        assert said[rank].startswith(f"{dead} {new} {len(survivors)} {len(machines)} {sum(10**it for it in survivors)}")
        # With no neighbour to hear the reason for it, a rank may know only whom it has lost.
        assert f"rank {dead} died" in said[rank] or (rank == 0 and machines[0] == 1)


@pytest.mark.parametrize(("machines", "dead"), [((2, 2), (0, 1)), ((1, 2, 1), (1, 2))], ids=["of two", "of three"])
def test_survivors_go_on_without_a_whole_machine(run, machines, dead):
    program = f"""
        die_if(me in {dead})
        try:
            total(comm)
        except peerheap.PeerLost as error:
            with comm.shrink() as rest:
                say("@", me, rest.size, rest.machines, total(rest))
    """
    survivors = [rank for rank in range(4) if rank not in dead]
    assert run(machines, program) == dict.fromkeys(
        survivors, f"2 {len(machines) - 1} {sum(10**it for it in survivors)}"
    )


def test_a_second_death_is_survived_too(run):
    program = """
        os.environ["NCCL_COMM_ID"] = "127.0.0.1:1"  # which NCCL would put in the place of every id
        for dead in (1, 2):
            die_if(me == dead)
            try:
                total(comm)
            except peerheap.PeerLost:
                comm = comm.shrink()
        say("@", me, comm.rank, comm.machines, total(comm))
    """
    assert run((2, 2), program) == {0: "0 2 1001", 3: "1 2 1001"}


def test_a_late_machine_is_dropped_and_does_not_go_on_alone(run, tmp_path):
    program = f"""
        done = {str(tmp_path / "done")!r}
        while me == 0 and not os.path.exists(done):
            time.sleep(0.05)
        try:
            with comm.shrink(timeout=0.5) as rest:
                say("@", me, rest.size, total(rest))
                open(done, "w").close()
        except peerheap.Timeout as error:
            say("@", me, error)
    """
    said = run((1, 1, 1), program)
    assert "came too late" in said.pop(0)
    assert said == {1: "2 110", 2: "2 110"}
