"""Ranks on several machines, and `nccl` memory. On the CPU, tests/nccl/fake_nccl.cpp plays NCCL."""

import os
import shutil
import subprocess
import sys
import textwrap

import pytest
import torch
import torch.distributed as dist

import peerheap
import peerheap.torch
from arrays import full, symmetric
from peerheap.compat import apex
from programs import PRELUDE, free_port, launch
from ranks import Ranks, gather
from real_nccl import real_nccl
from test_pipeline import CASES, train

LETTERS = "abba"


@pytest.fixture(scope="module", params=["host", pytest.param("cuda", marks=pytest.mark.gpu)])
def machines(request):
    """The first ranks of LETTERS."""
    settings = request.getfixturevalue("fake_nccl") if request.param == "host" else real_nccl(len(LETTERS))
    ranks = Ranks(request.param, machines=LETTERS, **settings)
    yield ranks
    ranks.close()


@pytest.fixture(scope="module", params=["host", pytest.param("cuda", marks=pytest.mark.gpu)])
def on_nccl(request):
    ranks = Ranks(
        "nccl", **(request.getfixturevalue("fake_nccl") if request.param == "host" else real_nccl(len(LETTERS)))
    )
    yield ranks
    ranks.close()


def test_collectives_cross_and_pointers_do_not(machines):
    def work(comm):
        assert (comm.machines, [comm.machine_of(rank) for rank in range(4)]) == (2, [0, 1, 1, 0])
        x = symmetric(comm, (2, 3), fill=comm.rank)
        near, far = 3 - comm.rank, comm.rank ^ 1
        comm.barrier()
        assert comm.peer(x, near).unique().item() == near
        with pytest.raises(peerheap.InvalidArgument, match=f"rank {far} is on another machine"):
            comm.peer(x, far)
        with pytest.raises(peerheap.InvalidArgument, match="out of range"):
            comm.machine_of(4)
        whole = comm.all_gather(x.to(torch.int16), torch.empty(8, 3, dtype=torch.int16, device=comm.device))
        assert whole[::2, 0].tolist() == [0, 1, 2, 3]
        assert comm.all_reduce(x, op="average").unique().item() == 1.5
        with pytest.raises(peerheap.InvalidArgument, match="rank 2"):
            comm.empty(-1 if comm.rank == 2 else 1, "float32")
        with comm.split(comm.machine_of(comm.rank)) as here:
            return here.machines, here.all_reduce(full(comm, (), 10**comm.rank)).item()

    assert machines(4, work) == [(1, 1001), (1, 110), (1, 110), (1, 1001)]


@pytest.mark.parametrize(("size", "chunks", "microbatches"), [case for case in CASES if case[0] > 1])
def test_a_pipeline_gives_the_bits_of_one_rank(machines, size, chunks, microbatches):
    def work(comm):
        train(comm, chunks, microbatches, 5000)
        train(comm, chunks, microbatches, 3, forward_only=True)

    machines(size, work)


def test_apexs_exchangers_and_a_process_group_span_them(machines, tmp_path):
    def work(comm):
        dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=comm.rank, world_size=4)
        try:
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("PEERHEAP_MEMORY", comm.memory)
                with peerheap.torch.init() as again:
                    assert again.machines == 2
                exchanger = apex.HaloExchangerSendRecv(range(4), comm.rank)
            own = full(comm, (1, 1, 5, 8), comm.rank + 1)
            got = [halo.unique().item() for halo in exchanger.left_right_halo_exchange(own, own + 10)]
            gather()
            return got
        finally:
            dist.destroy_process_group()

    assert machines(4, work) == [[0, 2], [11, 3], [12, 4], [13, 0]]


def test_nccl_memory_gives_its_handles_and_takes_a_communicator(on_nccl):
    def work(comm):
        x = symmetric(comm, (4, 8), fill=comm.rank)
        (window, offset), (same, later) = comm.nccl_window(x), comm.nccl_window(x[1])
        assert window == same != 0 and later - offset == 32
        comm.barrier()
        assert comm.peer(x, 1 - comm.rank).unique().item() == 1 - comm.rank
        with peerheap.init(nccl_comm=comm.nccl_comm()) as second:
            assert (second.rank, second.memory, second.device) == (comm.rank, "nccl", comm.device)
            assert second.nccl_comm() != comm.nccl_comm()
            return second.all_reduce(full(comm, (), comm.rank + 1)).item(), offset

    first, second = on_nccl(2, work)
    assert first == second and first[0] == 3


@pytest.mark.gpu
def test_nccl_memory_serves_pytorchs_nccl_group_and_pool(gpu_ranks, tmp_path):
    real_nccl(len(LETTERS))

    def work(comm):
        dist.init_process_group("nccl", f"file://{tmp_path}/store", rank=comm.rank, world_size=2)
        try:
            with peerheap.torch.init(memory="nccl") as ours:
                pool = peerheap.torch.mem_pool(ours)
                with torch.cuda.use_mem_pool(pool):
                    y = full(ours, (1000,), 1)
                peerheap.torch.rendezvous(ours, y)
                x = symmetric(ours, (1000,), fill=comm.rank + 1)
                dist.all_reduce(x)
                ours.all_reduce(x.add_(0.5))
                dist.all_reduce(x.mul_(ours.all_reduce(y) / 2))
                return x.unique().item()
        finally:
            dist.destroy_process_group()

    assert gpu_ranks(2, work) == [14, 14]


@pytest.mark.parametrize("root", ["", "127.0.0.1:"], ids=["in the store", "in NCCL"])
def test_two_torchruns_of_one_and_two_ranks_find_each_other(fake_nccl, tmp_path, root):
    script = tmp_path / "ranks.py"
    program = """
        for _ in range(2):
            with peerheap.init("cpu", timeout=60) as comm:
                total = comm.all_reduce(np.array([10**comm.rank]))[0]
                say("rank", comm.rank, "of machine", comm.machine_of(comm.rank), "has", total)
        assert "NCCL_COMM_ID" not in os.environ
    """
    script.write_text(PRELUDE + textwrap.dedent(program))
    common = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1"]
    common.append(f"--master-port={free_port()}")
    port = free_port()
    nodes = [
        subprocess.Popen(
            [*common, f"--node-rank={node}", f"--nproc-per-node={node + 1}", script],
            env={**os.environ, **fake_nccl, "PEERHEAP_HOST_ID": str(node), "PEERHEAP_ROOT": root and f"{root}{port}"},
            stdout=subprocess.PIPE,
            text=True,
        )
        for node in range(2)
    ]
    lines = sorted(line for node in nodes for line in node.communicate(timeout=200)[0].splitlines())
    assert [node.returncode for node in nodes] == [0, 0]
    assert lines == [f"rank {rank} of machine {min(rank, 1)} has 111" for rank in (0, 0, 1, 1, 2, 2)]


@pytest.mark.parametrize(
    ("settings", "phrase"),
    [
        ({"FAKE_NCCL_VERSION": 22703}, "NCCL 2.27.3 is too old"),
        ({"FAKE_NCCL_NO_MAPPINGS": 1}, "without mapping it into the peers"),
        ({"PEERHEAP_NCCL_LIBRARY": "/no/such/libnccl.so"}, "NCCL cannot be loaded"),
        ({"PEERHEAP_NCCL_LIBRARY": "libm.so.6"}, "it has no ncclGetVersion"),
    ],
)
def test_a_nccl_that_will_not_do_is_named_on_every_rank(fake_nccl, settings, phrase):
    program = """
        try:
            peerheap.init(memory="nccl")
        except peerheap.Error as error:
            say(error)
    """
    status, output = launch(2, program, CUDA_VISIBLE_DEVICES="", **{**fake_nccl, **settings})
    assert (status, output.count(phrase)) == (0, 2), output


def test_a_second_copy_of_nccl_is_refused(fake_nccl, tmp_path):
    first = fake_nccl["PEERHEAP_NCCL_LIBRARY"]
    program = f"""
        import ctypes
        ctypes.CDLL({first!r}, ctypes.RTLD_GLOBAL)
        say(peerheap.init(memory="nccl").memory)
    """
    assert launch(1, program, CUDA_VISIBLE_DEVICES="", **fake_nccl) == (0, "nccl\n")
    status, output = launch(1, program, PEERHEAP_NCCL_LIBRARY=shutil.copy(first, tmp_path))
    assert status != 0 and f"already has NCCL from {first}" in output, output


def test_cpu_ranks_on_two_machines_are_refused_with_the_reason():
    status, output = launch(2, "peerheap.init('cpu')", "--machines=1,1", "--keep-going", PEERHEAP_NCCL_LIBRARY="")
    assert status != 0 and output.count("NCCL cannot serve the CPU") == 2, output
