"""Ordinary PyTorch programs on peerheap's back end and on NCCL's, both with their defaults. Prints JSON.

    torchrun --standalone --nproc-per-node 2 benchmarks/torch_jobs.py calls|training

A time is that of the slowest rank by the host's clock, until its GPU is idle, so it counts the host and the GPU.
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import peerheap.torch  # noqa: F401 (it registers the back end)
from torch_stopwatch import RUNS, nccl_can_run, nccl_group, report, slowest, start

Work = Callable[[], object]
Result = dict[str, object]
SIZES = (1 << 10, 1 << 17, 1 << 20, 1 << 23, 1 << 25, 1 << 28)


def race(works: Mapping[str, Work], repeats: int) -> dict[str, float]:
    """Microseconds a call: the median of runs that are taken in random order, after one that warms up."""

    def once(work: Work) -> float:
        torch.cuda.synchronize()
        dist.barrier()
        begin = time.perf_counter()
        for _ in range(repeats):
            work()
        torch.cuda.synchronize()
        return slowest((time.perf_counter() - begin) / repeats * 1e6)

    orders = (random.Random(seed).sample(list(works), len(works)) for seed in range(2 * RUNS + 2))
    runs = [{name: once(works[name]) for name in order} for order in orders]
    return {name: statistics.median(run[name] for run in runs[1:]) for name in works}


def calls_on(group: Any, size: int) -> dict[str, Work]:
    """`size` is the bytes of the largest tensor. Each call is checked once, and then repeated on zeros."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    x, y = (torch.empty(size // 2 // ranks * ranks, dtype=torch.bfloat16, device="cuda") for _ in range(2))
    shard = x[: len(x) // ranks]

    def exchange() -> None:
        batch = [
            dist.P2POp(dist.isend, x, (rank + 1) % ranks, group),
            dist.P2POp(dist.irecv, y, (rank - 1) % ranks, group),
        ]
        for work in dist.batch_isend_irecv(batch):
            work.wait()

    total = ranks * (ranks + 1) // 2
    calls: dict[str, tuple[Work, torch.Tensor, int]] = {
        "all_reduce": (lambda: dist.all_reduce(x, group=group), x, total),
        "all_reduce, async_op": (lambda: dist.all_reduce(x, group=group, async_op=True).wait(), x, total),
        "all_gather_into_tensor": (lambda: dist.all_gather_into_tensor(y, shard, group), y[-len(shard) :], ranks),
        "reduce_scatter_tensor": (lambda: dist.reduce_scatter_tensor(shard, y, group=group), shard, total),
        "batch_isend_irecv": (exchange, y, (rank - 1) % ranks + 1),
    }
    for name, (call, result, expected) in calls.items():
        x.fill_(rank + 1)
        y.fill_(rank + 1)
        call()
        if not result.eq(expected).all():
            raise SystemExit(f"{dist.get_backend(group)} gives a wrong result for {name}")
    x.zero_()
    y.zero_()
    return {name: call for name, (call, _, _) in calls.items()}


def time_calls(groups: Mapping[str, Any], sizes: tuple[int, ...] = SIZES) -> list[Result]:
    results: list[Result] = []
    for size in sizes:
        calls = {name: calls_on(group, size) for name, group in groups.items()}
        for call in next(iter(calls.values())):
            times = race({name: calls[name][call] for name in groups}, max(min((128 << 20) // size, 100), 2))
            results.append({"call": call, "bytes": size, "microseconds": times})
    return results


def training_step(kind: str, group: Any) -> Work:
    """Of a transformer with 100 million parameters, on 4 sequences of 512 tokens for each rank."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        layers = [nn.TransformerEncoderLayer(1024, 16, 4096, 0.0, batch_first=True) for _ in range(8)]
        x = torch.randn(4, 512, 1024)
    model: nn.Module = nn.Sequential(*layers)
    if kind == "DDP":
        model = nn.parallel.DistributedDataParallel(model, process_group=group)
    else:
        mesh = dist.DeviceMesh.from_group(group, "cuda")
        for part in (*layers, model):
            fully_shard(part, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    def step() -> None:
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(x).float().square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def time_training(groups: Mapping[str, Any]) -> list[Result]:
    steps = {kind: partial(training_step, kind) for kind in ("DDP", "FSDP2")}
    return [
        {"step": kind, "microseconds": race({name: make(group) for name, group in groups.items()}, 4)}
        for kind, make in steps.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=("calls", "training"))
    job = parser.parse_args().job
    ranks_on_gpu = start()
    if ranks_on_gpu == 0:
        raise SystemExit("it needs a GPU; benchmarks/process_group.py is for the CPU")
    groups = {"peerheap": dist.new_group(backend="peerheap")}
    if nccl_can_run(ranks_on_gpu):
        groups["nccl"] = nccl_group(ranks_on_gpu)
    report(ranks_on_gpu, time_calls(groups) if job == "calls" else time_training(groups))


if __name__ == "__main__":
    main()
