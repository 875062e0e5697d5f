"""Times `torch.distributed.all_reduce` of float32 on the CPU, on peerheap's back end and on Gloo, and prints JSON.

It also times PyTorch's back end that does nothing, which shows what `torch.distributed` itself costs.

torchrun --standalone --nproc-per-node 2 benchmarks/process_group.py
"""

import statistics
import time
from typing import Any

import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg

import peerheap.torch  # noqa: F401 (it registers the back end)
from torch_stopwatch import RUNS, report, slowest


def microseconds(group: Any, x: torch.Tensor, calls: int) -> float:
    """The values stay finite however often they are added, and are checked."""
    x.zero_()
    dist.all_reduce(x, group=group)
    begin = time.perf_counter()
    for _ in range(calls):
        dist.all_reduce(x, group=group)
    taken = time.perf_counter() - begin
    dist.all_reduce(x.add_(dist.get_rank() + 1), group=group)
    if dist.get_backend(group) != "fake" and not x.eq(sum(range(dist.get_world_size() + 1))).all():
        raise SystemExit(f"{dist.get_backend(group)} gives a wrong sum")
    return slowest(taken / calls * 1e6)


def main() -> None:
    dist.init_process_group("gloo")
    groups = {"peerheap": dist.new_group(backend="peerheap"), "gloo": dist.group.WORLD}
    groups["nothing"] = dist.new_group(backend="fake")
    results = []
    for size in (1 << shift for shift in range(10, 25, 2)):
        x, calls = torch.empty(size // 4), max(min((64 << 20) // size, 200), 10)
        runs = [{name: microseconds(group, x, calls) for name, group in groups.items()} for _ in range(2 * RUNS + 1)]
        times = {name: statistics.median(run[name] for run in runs) for name in groups}
        results.append({"bytes": size, "microseconds": times, "speed_up": times["gloo"] / times["peerheap"]})
    report(0, results)


if __name__ == "__main__":
    main()
