"""PyTorch's "nccl" back end and CuPy on the drop-in libnccl.so.2. The programs import nothing of peerheap's."""

import re
import sys
import textwrap

import pytest

from programs import run
from real_nccl import real_nccl

pytestmark = pytest.mark.gpu
PEERHEAP = sys.executable, "-m", "peerheap"

PYTORCH = """
import os, signal, sys
import torch, torch.distributed as dist
from torch import nn
from torch.testing import assert_close

rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
device = torch.device("cuda", rank % torch.cuda.device_count())
torch.cuda.set_device(device)
"""


def on_ranks(size, program, *options, way="runs on peerheap", **settings):
    environment = {"NCCL_DEBUG": "INFO"} | settings
    launcher = *PEERHEAP, "launch", "--keep-going", "-n", str(size), *options, "--"
    words = [f"{name}={value}" for name, value in environment.items()]
    status, output = run("env", *words, *launcher, *PEERHEAP, "nccl", "--", sys.executable, "-c", program)
    assert set(re.findall(rf"rank (\d) of {size} {way}", output)) == set(map(str, range(size))), output
    return status, output


def test_pytorch_trains_with_ddp_fsdp2_and_a_pipeline():
    program = """
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.pipelining import PipelineStage, Schedule1F1B

        def model():
            torch.manual_seed(0)
            return nn.Sequential(*(nn.Sequential(nn.Linear(256, 256), nn.Tanh()) for _ in range(size))).to(device)

        def loss(output, target):
            return (output - target).square().mean()

        def gradients(module):
            return [p.grad.full_tensor() if hasattr(p.grad, "full_tensor") else p.grad for p in module.parameters()]

        dist.init_process_group("nccl", device_id=device)
        alone = model()
        x, y = torch.randn(2, 1024 * size, 256).to(device)
        loss(alone(x), y).backward()

        replicated = nn.parallel.DistributedDataParallel(model())
        sharded = model()
        for part in (*sharded, sharded):
            fully_shard(part)
        for parallel in (replicated, sharded):
            loss(parallel(x.chunk(size)[rank]), y.chunk(size)[rank]).backward()
            assert_close(gradients(parallel), gradients(alone))

        layer = model()[rank]
        schedule = Schedule1F1B(PipelineStage(layer, rank, size, device), 4, loss_fn=loss)
        schedule.step(x) if rank == 0 else schedule.step(target=y)
        assert_close(gradients(layer), gradients(alone[rank]))
        dist.destroy_process_group()
    """
    status, output = on_ranks(2, PYTORCH + textwrap.dedent(program))
    assert status == 0, output


def test_a_rows_sum_has_the_same_bits_in_any_batch_and_in_a_graph():
    program = """
        dist.init_process_group("nccl")
        torch.manual_seed(rank)
        rows = torch.randn(2048, 4096, dtype=torch.bfloat16, device=device)
        batches = [rows[:count].clone() for count in (1, 7, 2048)]
        for batch in batches:
            dist.all_reduce(batch)
        replayed = torch.empty_like(batches[1])
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
            dist.all_reduce(replayed.copy_(rows[:7]))
        graph.replay()
        assert not torch.equal(batches[0], rows[:1])
        assert all(torch.equal(batch, batches[2][: len(batch)]) for batch in (*batches, replayed))
        del graph
        dist.destroy_process_group()
    """
    status, output = on_ranks(3, PYTORCH + textwrap.dedent(program))
    assert status == 0, output


def test_pytorchs_survivors_raise_and_name_a_rank_that_is_killed():
    program = """
        dist.init_process_group("nccl")
        x = torch.zeros(1024, device=device)
        dist.all_reduce(x)
        torch.cuda.synchronize()
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        try:
            for _ in range(1000):
                dist.all_reduce(x)
                torch.cuda.synchronize()
        except dist.DistBackendError as error:
            os.write(1, f"survivor {rank}: {str(error)!r}\\n".encode())
        os._exit(0)
    """
    # By default PyTorch's watchdog ends the process at an error, which could be before the next call raises it.
    _, output = on_ranks(3, PYTORCH + textwrap.dedent(program), TORCH_NCCL_ASYNC_ERROR_HANDLING=0)
    assert sorted(re.findall(r"survivor (\d): .*rank 1 ", output)) == ["0", "2"], output


@pytest.mark.parametrize("machines", ["2", "1,1"])
def test_cupy_on_one_machine_and_passed_on_across_two(tmp_path, machines):
    way = "runs on peerheap" if machines == "2" else "goes to NVIDIA's NCCL"
    if machines != "2":
        real_nccl(2)
    program = f"""
        import os, pathlib, pickle, time
        import cupy
        from cupy.cuda import nccl

        rank, shared = int(os.environ["RANK"]), pathlib.Path({str(tmp_path / "id")!r})
        cupy.cuda.Device(rank % cupy.cuda.runtime.getDeviceCount()).use()
        if rank == 0:
            shared.with_suffix(".part").write_bytes(pickle.dumps(nccl.get_unique_id()))
            shared.with_suffix(".part").rename(shared)
        while not shared.exists():
            time.sleep(0.01)
        comm = nccl.NcclCommunicator(2, pickle.loads(shared.read_bytes()), rank)
        count, stream, kind = 100_000, cupy.cuda.get_current_stream().ptr, nccl.NCCL_FLOAT32
        x = cupy.full(count, rank + 1, "f")
        total, theirs, both = cupy.empty_like(x), cupy.empty_like(x), cupy.empty((2, count), "f")
        comm.allReduce(x.data.ptr, total.data.ptr, count, kind, nccl.NCCL_SUM, stream)
        comm.allGather(x.data.ptr, both.data.ptr, count, kind, stream)
        nccl.groupStart()
        comm.send(x.data.ptr, count, kind, 1 - rank, stream)
        comm.recv(theirs.data.ptr, count, kind, 1 - rank, stream)
        nccl.groupEnd()
        assert (total.get() == 3).all() and (theirs.get() == 2 - rank).all() and (both.get().T == [1, 2]).all()
        comm.check_async_error()
        comm.destroy()
    """
    status, output = on_ranks(2, textwrap.dedent(program), f"--machines={machines}", way=way)
    assert status == 0, output
