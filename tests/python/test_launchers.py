"""Every rank joins its own job and no other, under real launchers and in containers."""

import os
import shlex
import shutil
import subprocess
import sys
import textwrap

import pytest

import slurm
from programs import PRELUDE, free_port, run

SUM = """
    time.sleep(float(os.environ.get("DELAY_" + os.environ.get("PMI_RANK", os.environ.get("RANK", "")), 0)))
    with peerheap.init("cpu", timeout=float(os.environ.get("PATIENCE", 60))) as comm:
        total = comm.all_reduce(np.array([int(os.environ.get("ADDEND", 1))]))[0]
        say("sum", total, "of", comm.size, "on", comm.machines)
"""
TORCHRUN = (sys.executable, "-m", "torch.distributed.run")
OPEN_MPI_ANYWAY = (
    "OMPI_ALLOW_RUN_AS_ROOT=1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1",
    "OMPI_MCA_rmaps_base_oversubscribe=1",
)
CONTAINER = ("unshare", "--map-root-user", "--net")


@pytest.fixture
def write(tmp_path):
    def script(program, name="ranks.py"):
        (tmp_path / name).write_text(PRELUDE + textwrap.dedent(program))
        return tmp_path / name

    return script


@pytest.fixture
def rank(write):
    return sys.executable, str(write(SUM))


@pytest.fixture
def container():
    if run(*CONTAINER, "true")[0] != 0:
        pytest.skip("namespaces are refused")
    return CONTAINER


def together(*commands):
    """The status of each, and what each has said about its sum, or else all that it has said."""
    processes = [
        subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        for command in commands
    ]
    try:
        outputs = [process.communicate(timeout=200)[0] for process in processes]
    finally:
        for process in processes:
            process.terminate()
    sums = [[line for line in output.splitlines() if line.startswith("sum")] for output in outputs]
    return [
        (process.returncode, said or output) for process, said, output in zip(processes, sums, outputs, strict=True)
    ]


def behind_a_shell(command):
    """So that each rank has a parent of its own."""
    return "bash", "-c", shlex.join(command) + "; exit $?"


def by_hand(number, size, local, port, *more):
    ours = f"RANK={number} WORLD_SIZE={size} LOCAL_RANK={local} MASTER_ADDR=first-machine MASTER_PORT={port}"
    return "env", *ours.split(), *more


@pytest.fixture(params=["mpirun.openmpi", "mpiexec.hydra", *os.environ.get("PEERHEAP_TEST_MPIEXECS", "").split()])
def mpiexec(request):
    if not shutil.which(request.param):
        pytest.skip(f"{request.param} is not installed")
    return "env", *OPEN_MPI_ANYWAY, request.param, "-n", "2"


@pytest.fixture(scope="module")
def in_slurm(tmp_path_factory):
    with slurm.cluster(tmp_path_factory.mktemp("slurm")) as prefix:
        yield prefix


def test_two_mpi_jobs_in_one_allocation_stay_apart(mpiexec, rank):
    shared = ("env", "SLURM_JOB_ID=7", "SLURM_STEP_ID=0")
    first = ("env", "DELAY_1=2", *mpiexec, *shared, *rank)
    second = ("env", "DELAY_0=3", "ADDEND=100", *mpiexec, *shared, *rank)
    assert together(first, second) == [(0, ["sum 2 of 2 on 1"] * 2), (0, ["sum 200 of 2 on 1"] * 2)]


def test_mpi_ranks_join_from_a_script(mpiexec, rank):
    assert together((*mpiexec, *behind_a_shell(rank))) == [(0, ["sum 2 of 2 on 1"] * 2)]


@pytest.mark.parametrize("stray", ["WORLD_SIZE=1 RANK=0", "WORLD_SIZE=8", "PMI_SIZE=1 PMI_RANK=0"])
def test_mpiexec_wins_over_what_it_has_inherited(mpiexec, rank, stray):
    assert together(("env", *stray.split(), *mpiexec, *rank)) == [(0, ["sum 2 of 2 on 1"] * 2)]


def test_a_scripts_default_of_one_rank_is_refused_under_mpiexec(mpiexec, rank):
    [(status, output)] = together((*mpiexec, *behind_a_shell(("env", "WORLD_SIZE=1", "RANK=0", *rank))))
    assert status != 0 and "two jobs: RANK=0 WORLD_SIZE=1" in output and "_SIZE=2" in output


def test_the_innermost_launcher_counts(mpiexec, rank):
    launch = (sys.executable, "-m", "peerheap", "launch", "-n")
    assert together((*launch, "2", "--", *mpiexec, *rank)) == [(0, ["sum 2 of 2 on 1"] * 4)]
    assert together((*mpiexec, *launch, "3", "--", *rank)) == [(0, ["sum 3 of 3 on 1"] * 6)]


def test_a_job_that_nothing_names_is_refused(container, rank):
    apart = (*container, "--pid", "--fork", "--mount-proc")
    [(status, output)] = together(("env", "PMI_RANK=0", "PMI_SIZE=2", *apart, *rank))
    assert status != 0 and "PMI_RANK=0 PMI_SIZE=2" in output and "PEERHEAP_JOB" in output


def test_a_launcher_that_gives_no_size_is_refused(rank):
    [(status, output)] = together(("env", "PMIX_RANK=0", *rank))
    assert status != 0 and "PMIX_RANK is set, but nothing says how many" in output


@pytest.mark.parametrize("mpi", ["none", "pmi2"])
def test_two_steps_of_srun_stay_apart(in_slurm, rank, mpi):
    # What enroot adds is the same in all steps of a job.
    hook = "export RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS MASTER_ADDR=first-machine MASTER_PORT=61001; "
    step = shlex.join(["srun", f"--mpi={mpi}", "--overlap", "-n2", "bash", "-c", hook + shlex.join(rank) + "; exit $?"])
    script = f"DELAY_1=2 {step} & DELAY_0=3 ADDEND=100 {step}; wait"
    [(status, sums)] = together((*in_slurm, "salloc", "-n4", "bash", "-c", script))
    assert (status, sorted(sums)) == (0, ["sum 2 of 2 on 1"] * 2 + ["sum 200 of 2 on 1"] * 2)


def test_srun_starts_ranks_or_torchruns_and_its_allocation_is_no_rank(in_slurm, rank):
    assert together((*in_slurm, "srun", "-n3", *rank)) == [(0, ["sum 3 of 3 on 1"] * 3)]
    assert together((*in_slurm, "salloc", "-n3", *rank)) == [(0, ["sum 1 of 1 on 1"])]
    torchrun = (*TORCHRUN, "--standalone", "--nproc-per-node=2", rank[1])
    assert together((*in_slurm, "srun", "-n1", *torchrun)) == [(0, ["sum 2 of 2 on 1"] * 2)]


@pytest.mark.parametrize(
    "variables",
    [
        "FLUX_TASK_RANK={0} FLUX_TASK_LOCAL_ID={0} FLUX_JOB_SIZE=2 FLUX_JOB_NNODES=1 FLUX_JOB_ID=\u0192{1}",
        "PALS_RANKID={0} PALS_LOCAL_RANKID={0} PALS_LOCAL_SIZE=2 PALS_APID={1} PMI_RANK={0} PMI_SIZE=2",
        "RANK={0} WORLD_SIZE=2 LOCAL_RANK={0} MASTER_ADDR=first-machine MASTER_PORT={1}",
    ],
    ids=["Flux", "PALS", "by hand"],
)
def test_ranks_join_by_their_variables(rank, variables):
    job = free_port()
    commands = [("env", *variables.format(number, job).split(), *rank) for number in range(2)]
    assert together(*commands) == [(0, ["sum 2 of 2 on 1"])] * 2


def test_ranks_find_out_that_they_are_on_two_machines(container, fake_nccl, rank, tmp_path):
    port = free_port()
    nccl = (f"FAKE_NCCL_DIRECTORY={tmp_path}", *(f"{name}={value}" for name, value in fake_nccl.items()), "PATIENCE=8")
    first = [(*by_hand(number, 3, number, port, *nccl), *rank) for number in range(2)]
    assert together(*first, (*by_hand(2, 3, 0, port, *nccl), *container, *rank)) == [(0, ["sum 3 of 3 on 2"])] * 3


def test_a_cpu_rank_on_a_second_machine_says_why_it_cannot_join(rank):
    [(status, output)] = together((*by_hand(1, 2, 0, free_port(), "PATIENCE=2"), *rank))
    assert status != 0 and "NCCL cannot serve the CPU" in output and "PEERHEAP_SOCKET_DIR" in output


def test_two_jobs_that_meet_at_one_address_are_told(fake_nccl, rank):
    step = "SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NUM_NODES=2 SLURM_JOB_ID=5 SLURM_PROCID={0} SLURM_STEP_ID={0}"
    shared = (f"PEERHEAP_ROOT=127.0.0.1:{free_port()}", *(f"{name}={value}" for name, value in fake_nccl.items()))
    for status, output in together(*(("env", *shared, *step.format(number).split(), *rank) for number in range(2))):
        assert status != 0 and "ranks of two jobs have met" in output


@pytest.mark.parametrize("machines", [1, 2])
def test_containers_on_one_host_join(container, fake_nccl, write, tmp_path, machines):
    program = f"""
        from pathlib import Path
        number, rounds = int(sys.argv[1]), iter("ab")

        def all_gather(mine):
            paths = [Path({str(tmp_path)!r}, f"{{name}}{{peer}}") for name in next(rounds) for peer in range(2)]
            paths[number].with_suffix(".new").write_bytes(mine)
            paths[number].with_suffix(".new").rename(paths[number])
            while not all(path.exists() for path in paths):
                time.sleep(0.01)
            return [path.read_bytes() for path in paths]

        with peerheap.init("cpu", 20, rank=number, size=2, all_gather=all_gather) as comm:
            say("sum", comm.all_reduce(np.ones(1, "int32"))[0], "on", comm.machines)
    """
    directory = f"{'PEERHEAP_SOCKET_DIR' if machines == 1 else 'FAKE_NCCL_DIRECTORY'}={tmp_path}"
    settings = ("env", directory, *(f"{name}={value}" for name, value in fake_nccl.items()))
    commands = [(*settings, *container, sys.executable, write(program), number) for number in range(2)]
    assert together(*commands) == [(0, [f"sum 2 on {machines}"])] * 2


ONCE_DEAD = """
    import datetime, torch, torch.distributed as dist
    import peerheap.torch

    if os.environ["RANK"] == sys.argv[1] and not os.path.exists(sys.argv[2]):
        open(sys.argv[2], "x").close()
        time.sleep(2)  # while the other leaves its keys in the store
        os._exit(1)
    with peerheap.init("cpu", 60) if sys.argv[3] == "both" else open(os.devnull):
        dist.init_process_group("peerheap", timeout=datetime.timedelta(seconds=60))
    x = torch.ones(1)
    dist.all_reduce(x)
    say("sum", x.item())
"""


@pytest.mark.parametrize("victim", [0, 1])
def test_torchrun_restarts_a_job_whose_rank_died_before_init(write, tmp_path, victim):
    command = (*TORCHRUN, "--standalone", "--nproc-per-node=2", "--max-restarts=1")
    assert together((*command, write(ONCE_DEAD), victim, tmp_path / "died", "group")) == [(0, ["sum 2.0"] * 2)]


def test_two_agents_join_when_only_one_has_restarted(write, tmp_path):
    agent = (*TORCHRUN, "--nnodes=2", "--max-restarts=1", "--master-addr=127.0.0.1", f"--master-port={free_port()}")
    commands = [(*agent, f"--node-rank={node}", write(ONCE_DEAD), 1, tmp_path / "died", "both") for node in range(2)]
    assert together(*commands) == [(0, ["sum 2.0"])] * 2


def test_two_agents_of_one_machine_need_no_store(rank):
    variables = "TORCHELASTIC_RUN_ID=none TORCHELASTIC_RESTART_COUNT={0} RANK={0} LOCAL_RANK=0 LOCAL_WORLD_SIZE=1"
    shared = ("env", "WORLD_SIZE=2", "MASTER_ADDR=127.0.0.1", f"MASTER_PORT={free_port()}")
    commands = [(*shared, *variables.format(number).split(), *rank) for number in range(2)]
    assert together(*commands) == [(0, ["sum 2 of 2 on 1"])] * 2
