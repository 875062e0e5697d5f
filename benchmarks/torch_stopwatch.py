"""What the benchmarks in Python share. They run under torchrun, and the hosts talk through Gloo."""

import ctypes
import json
import os
import random
import statistics
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symm_mem

RUNS = 5
PYTORCHS_BLOCKS = 24  # the most that its kernels on symmetric memory take


def start() -> int:
    """Joins the ranks and gives each its GPU. Returns how many share one, or 0 if there is none."""
    dist.init_process_group("gloo")
    gpus = torch.cuda.device_count()
    if gpus == 0:
        return 0
    ranks_on_gpu = -(-dist.get_world_size() // gpus)
    if ranks_on_gpu > 1:
        os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
    torch.cuda.set_device(dist.get_rank() % gpus)
    return ranks_on_gpu


def pytorchs_grids_fit(ranks_on_gpu: int) -> bool:
    """PyTorch's kernels wait without limit, and so hang if their grids are not resident together."""
    return bool(PYTORCHS_BLOCKS * ranks_on_gpu <= torch.cuda.get_device_properties().multi_processor_count)


def nccl_can_run(ranks_on_gpu: int) -> bool:
    """Ranks that share a GPU need NCCL 2.30, which only LD_PRELOAD puts in the place of PyTorch's own."""
    version = ctypes.c_int()
    ctypes.CDLL("libnccl.so.2").ncclGetVersion(ctypes.byref(version))
    return ranks_on_gpu == 1 or version.value >= 23000


def nccl_group(ranks_on_gpu: int, blocks: int = 0) -> Any:
    """Ranks that share a GPU get `blocks` each, or else their whole share."""
    if ranks_on_gpu > 1:
        share = (torch.cuda.get_device_properties().multi_processor_count - 4) // ranks_on_gpu
        settings = {
            "MULTI_RANK_GPU_ENABLE": 1,
            "NVLS_ENABLE": 0,
            "MAX_CTAS": blocks or share,
            "SOCKET_IFNAME": "lo",
            "IB_DISABLE": 1,
        }
        for name, value in settings.items():
            os.environ.setdefault(f"NCCL_{name}", str(value))
    return dist.new_group(backend="nccl")


def pytorchs_symmetric(count: int) -> tuple[torch.Tensor, str]:
    """A bf16 tensor in PyTorch's own symmetric memory, and the name of its group."""
    group = dist.distributed_c10d._get_default_group().group_name
    tensor = symm_mem.empty(count, dtype=torch.bfloat16, device=torch.device("cuda"))
    symm_mem.rendezvous(tensor, group)
    return tensor, group


def slowest(value: float) -> float:
    tensor = torch.tensor([value], dtype=torch.float64)
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor.item()


def values(count: int, seed: int, rank: int) -> torch.Tensor:
    generator = torch.Generator("cuda").manual_seed(seed * 64 + rank)
    return torch.randn(count, device="cuda", generator=generator).bfloat16()


def time_once(work: Callable[[], object], just_before: Callable[[], object] = lambda: None) -> float:
    """The microseconds that the slowest rank takes."""
    start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda.synchronize()
    dist.barrier()
    work()  # warms up, lines the ranks up, and keeps the GPU busy while the host queues the rest
    just_before()
    start.record()
    work()
    stop.record()
    torch.cuda.synchronize()
    return slowest(start.elapsed_time(stop) * 1e3)


def time_in_graph(call: Callable[[], object], source: torch.Tensor, result: torch.Tensor) -> float:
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

    def refresh(fresh: torch.Tensor) -> None:
        source.copy_(fresh)
        call()

    runs = []
    for seed in range(1, RUNS + 1):
        fresh = values(len(source), seed, rank)
        runs.append(time_once(graph.replay, partial(refresh, fresh)) / calls)
    return statistics.median(runs)


def captured(work: Callable[[], object]) -> Callable[[], object]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph.replay


def race(
    variants: Mapping[str, Callable[[], object]], calls: int, modes: Sequence[str] = ("graph",)
) -> dict[str, dict[str, float]]:
    """Microseconds a call, by mode and variant. They take turns in random order, since a GPU slows as it warms up."""

    def repeat(call: Callable[[], object]) -> None:
        for _ in range(calls):
            call()

    works: dict[tuple[str, str], Callable[[], object]] = {}
    for name, call in variants.items():
        call()
        for mode in modes:
            works[mode, name] = captured(partial(repeat, call)) if mode == "graph" else partial(repeat, call)
    orders = (random.Random(seed).sample(list(works), len(works)) for seed in range(2 * RUNS + 1))
    runs = [{key: time_once(works[key]) / calls for key in order} for order in orders]
    return {mode: {name: statistics.median(run[mode, name] for run in runs) for name in variants} for mode in modes}


def report(ranks_on_gpu: int, results: Sequence[object], **more: object) -> None:
    """Prints the JSON on rank 0, and leaves the process group."""
    if dist.get_rank() == 0:
        setting = {
            "version": 1,
            "torch": torch.__version__,
            "hardware": torch.cuda.get_device_name() if ranks_on_gpu else "CPU",
            "ranks": dist.get_world_size(),
            "shared_gpu": ranks_on_gpu > 1,
        }
        print(json.dumps({**setting, **more, "results": results}, indent=2))
    dist.destroy_process_group()
