"""Times the all-reduces of PyTorch's symmetric memory the way `peerheap bench` times ours, and prints JSON.

    torchrun --standalone --nproc-per-node 2 benchmarks/torch_all_reduce.py --sizes 1024,16384

Ranks that share a GPU need MPS. PyTorch's kernels wait without limit, so a size whose grids would not be resident
together is left out.
"""

import argparse
import json
import os
import statistics
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symm_mem

MOST_BLOCKS = 24  # PyTorch's cap
SMALL = 16 << 10  # takes two blocks at most
RUNS = 5


def slowest(value: float) -> float:
    tensor = torch.tensor([value], dtype=torch.float64)
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor.item()


def values(count: int, seed: int, rank: int) -> torch.Tensor:
    generator = torch.Generator("cuda").manual_seed(seed * 64 + rank)
    return torch.randn(count, device="cuda", generator=generator).bfloat16()


def measure(call: Callable[[], object], source: torch.Tensor, result: torch.Tensor) -> float:
    """Microseconds a call. An in-place sum overflows as it is repeated, so one call is checked beforehand."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    result.fill_(float("nan"))
    source.copy_(values(len(source), 0, rank))
    call()
    expected = sum(values(len(source), 0, peer).float() for peer in range(ranks))
    torch.testing.assert_close(result.float(), expected, atol=ranks * ranks / 128, rtol=0)

    calls = 200 if len(source) < 1 << 22 else 50
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(calls):
            call()
    runs = []
    for seed in range(1, RUNS + 1):
        fresh = values(len(source), seed, rank)
        start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda.synchronize()
        dist.barrier()
        graph.replay()  # warms up, lines the ranks up, and keeps the GPU busy while the host queues the rest
        source.copy_(fresh)
        call()
        start.record()
        graph.replay()
        stop.record()
        torch.cuda.synchronize()
        runs.append(slowest(start.elapsed_time(stop) * 1e3 / calls))
    return statistics.median(runs)


def variants(size: int) -> dict[str, float]:
    group = dist.distributed_c10d._get_default_group().group_name
    source = symm_mem.empty(size // 2, dtype=torch.bfloat16, device="cuda")
    symm_mem.rendezvous(source, group)
    out = torch.empty(size // 2, dtype=torch.bfloat16, device="cuda")
    ops = torch.ops.symm_mem
    one_shot = partial(ops.one_shot_all_reduce_out, source, "sum", group, out)
    two_shot = partial(ops.two_shot_all_reduce_, source, "sum", group)
    return {"one_shot": measure(one_shot, source, out), "two_shot": measure(two_shot, source, source)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", default="1024,16384,131072,1048576,33554432", help="bytes a rank")
    sizes = [int(size) for size in parser.parse_args().sizes.split(",")]

    dist.init_process_group("gloo")
    gpus = torch.cuda.device_count()
    ranks_on_gpu = -(-dist.get_world_size() // gpus)
    if ranks_on_gpu > 1:
        os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
    torch.cuda.set_device(dist.get_rank() % gpus)

    full_grids_fit = MOST_BLOCKS * ranks_on_gpu <= torch.cuda.get_device_properties().multi_processor_count

    results = []
    for size in sizes:
        found = variants(size) if full_grids_fit or size <= SMALL else {}
        results.append({"bytes": size, "microseconds": min(found.values(), default=None), "variants": found})
    if dist.get_rank() == 0:
        report = {
            "version": 1,
            "torch": torch.__version__,
            "hardware": torch.cuda.get_device_name(),
            "ranks": dist.get_world_size(),
            "shared_gpu": ranks_on_gpu > 1,
            "results": results,
        }
        print(json.dumps(report, indent=2))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
