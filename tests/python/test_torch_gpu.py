"""What PyTorch has only on a GPU: streams, graphs and allocators."""

import itertools
import os

import pytest
import torch

import peerheap
import peerheap.torch as pt
from arrays import full, native, symmetric
from programs import lines_of
from ranks import gather, hear_of

pytestmark = pytest.mark.gpu
BUSY = 200_000_000  # cycles that hold a stream, so that work which is not ordered behind it overtakes


@pytest.fixture(params=["cuda", "pinned"])
def ranks(request, gpu_ranks):
    return lambda size, work, **options: gpu_ranks(size, work, memory=request.param, **options)


@pytest.mark.parametrize("how", ["tensor", "buffer", "cupy", "given", "given by cupy"])
def test_goes_on_the_current_stream_unless_one_is_given(ranks, how):
    def work(comm):
        cupy = native(comm)
        buffer = comm.empty(1000, "float32")
        x = torch.from_dlpack(buffer).zero_()
        array = cupy.from_dlpack(buffer)
        torch.cuda.synchronize()
        stream = torch.cuda.Stream()
        borrowed = cupy.cuda.ExternalStream(stream.cuda_stream)
        with torch.cuda.stream(stream):
            torch.cuda._sleep(BUSY)
            x.fill_(comm.rank + 1)
            if how in ("tensor", "buffer"):
                comm.all_reduce(x if how == "tensor" else buffer)
        if how == "cupy":
            with borrowed:
                comm.all_reduce(array)
        elif how.startswith("given"):
            comm.all_reduce(x, stream=stream if how == "given" else borrowed)
        comm.synchronize(stream)
        return x.unique().tolist()

    assert ranks(2, work) == [[3], [3]]


@pytest.mark.parametrize("cap", [32, 9])
def test_a_timeout_shows_the_cap_on_blocks_and_leaves_the_gpu_fit_for_a_matmul(gpu_ranks, cap):
    def work(comm):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PEERHEAP_MAX_BLOCKS", str(cap))
            brief = peerheap.init(timeout=3, rank=comm.rank, size=4, all_gather=gather, on_error=lambda error: None)
        x, said = full(comm, (1 << 22,), 1), ""
        with brief:
            if comm.rank != 0:
                with pytest.raises(peerheap.Timeout, match=f"waiting for rank 0.* on {cap} blocks") as caught:
                    brief.all_reduce(x)
                    brief.synchronize()
                said = str(caught.value)
            gather()
            hear_of(peerheap.Timeout, brief)
        ones = full(comm, (64, 64), 1)
        assert (ones @ ones).unique().item() == 64
        crowded = "CUDA_MPS_PIPE_DIRECTORY" in os.environ and torch.cuda.device_count() == 1
        return said, crowded and torch.cuda.get_device_capability() >= (9, 0)

    said, crowded = gpu_ranks(4, work)[1]
    assert ("PEERHEAP_MAX_BLOCKS=" in said) == (crowded and cap == 32), said


def test_returns_while_the_other_rank_has_yet_to_call(ranks):
    def work(comm):
        x = full(comm, (8,), 1)
        if comm.rank == 1:
            gather()
        comm.all_reduce(x)
        if comm.rank == 0:
            gather()
        return x.tolist()

    assert ranks(2, work) == [[2] * 8] * 2


def test_replays_in_a_cuda_graph_between_eager_calls(ranks):
    def work(comm):
        x, inbox, other = full(comm, (1000,), 0), symmetric(comm, 1000), 1 - comm.rank
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = pt.all_reduce(comm, comm.all_reduce(x + 1))
            comm.put_signal(inbox, y + comm.rank, other)
            comm.wait_signal(other)
            z = inbox * 2
            comm.barrier()
        for step in range(20):
            x.fill_(step)
            graph.replay()
            assert comm.all_reduce(full(comm, (step,), 1)).sum() == 2 * step
            assert z.unique().tolist() == [2 * (4 * (step + 1) + other)]

    ranks(2, work)


def test_teardown_in_any_order_with_a_graph(ranks):
    def work(comm):
        for order in itertools.permutations(["graph", "tensor", "group"]):
            held = {"group": comm.split(0), "graph": torch.cuda.CUDAGraph()}
            held["tensor"] = symmetric(held["group"], 1000, fill=1)
            with torch.cuda.graph(held["graph"]):
                held["group"].all_reduce(held["tensor"])
            held["graph"].replay()
            assert held["tensor"].sum() == 2000
            for name in order[:: 1 - 2 * comm.rank]:
                del held[name]
        return comm.all_reduce(full(comm, (), 1)).item()

    assert ranks(2, work) == [2, 2]


def test_a_matmul_writes_straight_into_symmetric_memory(ranks):
    def work(comm):
        a, b = full(comm, (512, 64), comm.rank + 1, torch.bfloat16), full(comm, (64, 1024), 1, torch.bfloat16)
        a @ b  # so that cuBLAS takes its workspace from elsewhere
        pool = pt.mem_pool(comm)
        with torch.cuda.use_mem_pool(pool):
            y = a @ b
        with pytest.raises(peerheap.InvalidArgument, match="must lie in a symmetric buffer"):
            comm.peer(y, 0)
        pt.rendezvous(comm, y)
        comm.barrier()
        assert comm.peer(y, 1 - comm.rank).unique().tolist() == [64 * (2 - comm.rank)]
        comm.barrier()
        assert comm.all_reduce(y, algorithm="two_shot").unique().tolist() == [192]

        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=pool.id):
            z = a @ b
            pt.rendezvous(comm, z)
            comm.all_reduce(z, algorithm="two_shot")
        a.fill_(2)
        graph.replay()
        assert z.unique().tolist() == [256]

    ranks(2, work)


def test_a_pool_gives_its_memory_back_and_runs_out_as_pytorchs_does(gpu_ranks):
    def work(comm):
        def cycle():
            pool = pt.mem_pool(comm)
            with torch.cuda.use_mem_pool(pool):
                pt.rendezvous(comm, torch.empty(256 << 20, dtype=torch.uint8, device=comm.device))
                with pytest.raises(torch.OutOfMemoryError):
                    torch.empty(1 << 39, dtype=torch.uint8, device=comm.device)
            del pool
            torch.cuda.empty_cache()
            return torch.cuda.mem_get_info()[0]

        before = cycle()
        assert min(cycle() for _ in range(4)) >= before - (300 << 20)

    gpu_ranks(1, work)


@pytest.mark.parametrize(
    "setting", ["expandable_segments:True", "expandable_segments:False", "backend:cudaMallocAsync"]
)
def test_ordinary_tensors_work_with_each_allocator(setting):
    program = """
        import torch
        import peerheap.torch
        comm = peerheap.init("cuda", timeout=60)
        for count in (1000, 30_000_001):  # the larger spans several of the allocator's mappings
            x = torch.full((count,), comm.rank + 1.0, device=comm.device)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                y = peerheap.torch.all_reduce(comm, x * 2)
            comm.all_reduce(x)
            graph.replay()
            say(x.unique().tolist(), y.unique().tolist())
    """
    assert lines_of(2, program, PYTORCH_CUDA_ALLOC_CONF=setting, PYTHONWARNINGS="ignore") == ["[3.0] [12.0]"] * 4


def test_threads_on_one_gpu_work_on_streams_of_their_own():
    program = """
        import torch
        comms = peerheap.init_threads(2, "cuda:0", timeout=30)
        arrays, streams = [torch.ones(8, device="cuda:0") for _ in comms], [torch.cuda.Stream(0) for _ in comms]
        torch.cuda.synchronize()
        try:
            comms[0].all_reduce(arrays[0])
        except peerheap.InvalidArgument as error:
            say("default stream" in str(error))
        for comm, x, stream in zip(comms, arrays, streams):
            comm.all_reduce(x, stream=stream)
        for comm, x in zip(comms, arrays):
            comm.synchronize()
            say(x.sum().item())
    """
    assert lines_of(1, program, CUDA_DEVICE_MAX_CONNECTIONS=32, PYTHONWARNINGS="ignore") == ["16.0", "16.0", "True"]
