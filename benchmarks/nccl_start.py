"""The time and GPU memory that a communicator of PyTorch's "nccl" back end takes, to the end of its first all-reduce.

    [peerheap nccl --] torchrun --standalone --nproc-per-node 4 benchmarks/nccl_start.py

Prints JSON.
"""

import time

import torch
import torch.distributed as dist

from torch_stopwatch import nccl_group, report, slowest, start


def free_mib() -> float:
    dist.barrier()
    free: int = torch.cuda.mem_get_info()[0]
    dist.barrier()
    return free / 2**20


def main() -> None:
    ranks_on_gpu = start()
    x = torch.ones(512, device="cuda")
    results = []
    for which in ("first", "second"):
        group = nccl_group(ranks_on_gpu)
        before, began = free_mib(), time.perf_counter()
        dist.all_reduce(x, group=group)
        torch.cuda.synchronize()
        milliseconds = 1000 * slowest(time.perf_counter() - began)
        taken = (before - free_mib()) / ranks_on_gpu
        results.append({"what": f"start-up of a {which} communicator, in ms", "value": milliseconds})
        results.append({"what": "its GPU memory a rank, in MiB", "value": taken})
    if x[0].item() != dist.get_world_size() ** 2:
        raise SystemExit("the result is wrong")
    report(ranks_on_gpu, results)


if __name__ == "__main__":
    main()
