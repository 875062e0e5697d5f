"""Times an all-reduce to which one rank comes late, beside NCCL's. Prints JSON.

    torchrun --standalone --nproc-per-node 2 benchmarks/late_rank.py

The ranks take turns to run an idle kernel before the call. So a rank that is slow to end its wait delays the next call,
and the time beyond the idle kernel's is what the all-reduce adds. Ranks that share a GPU need MPS, and NCCL is raced
there only if 2.30 or later is in LD_PRELOAD.
"""

from collections.abc import Callable
from functools import partial
from itertools import product

import torch
import torch.distributed as dist

import peerheap.torch
from torch_stopwatch import nccl_can_run, nccl_group, race, report, start, time_once

SIZES = (16 << 10, 128 << 10, 1 << 20)
DELAYS_US = (500, 3000)


def take_turns(idle: Callable[[], object], call: Callable[[], object]) -> None:
    for late in range(dist.get_world_size()):
        if late == dist.get_rank():
            idle()
        call()


def idle_for_all(idle: Callable[[], object]) -> None:
    for _ in range(dist.get_world_size()):
        idle()


def main() -> None:
    ranks_on_gpu = start()
    comm = peerheap.torch.init(timeout=60)
    calls: dict[str, Callable[[torch.Tensor], object]] = {"peerheap": comm.all_reduce}
    if nccl_can_run(ranks_on_gpu):
        calls["nccl"] = partial(dist.all_reduce, group=nccl_group(ranks_on_gpu))
    cycles_per_us = 10**7 / time_once(partial(torch.cuda._sleep, 10**7))

    results = []
    for size, delay in product(SIZES, DELAYS_US):
        x = torch.empty(size // 2, dtype=torch.bfloat16, device=comm.device)
        idle = partial(torch.cuda._sleep, int(delay * cycles_per_us))
        rounds = {name: partial(take_turns, idle, partial(call, x)) for name, call in calls.items()}
        for name, one_round in rounds.items():
            x.fill_(1)
            one_round()
            torch.testing.assert_close(x, torch.full_like(x, comm.size**comm.size), rtol=0.03, atol=0, msg=name)
        times = race({**rounds, "idle": partial(idle_for_all, idle)}, calls=4)["graph"]
        added = {name: (times[name] - times["idle"]) / comm.size for name in calls}
        results.append({"bytes": size, "delay_microseconds": delay, "microseconds": added})
    comm.synchronize()
    report(ranks_on_gpu, results)


if __name__ == "__main__":
    main()
