"""How ranks come together."""

import os
import re
import sys
import warnings
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Literal

from peerheap import _core
from peerheap._communicator import Communicator, Seconds, seconds
from peerheap._errors import refusal, wrong_type
from peerheap._reporter import Handler, Reporter
from peerheap._store import Rounds

Memory = Literal["cuda", "pinned", "nccl", "host"]
Joined = tuple[_core.Rank, list[str]]


def place(device: object, memory: str | None, default_gpu: int | None) -> tuple[str, int | None]:
    """The memory and the GPU to ask the library for. Arguments win over PEERHEAP_MEMORY."""
    preset = os.environ.get("PEERHEAP_MEMORY") or "automatic"
    if device is None:
        return memory or "automatic", None if (memory or preset) == "host" else default_gpu

    name = f"cuda:{device}" if type(device) is int else str(device)
    match = re.fullmatch(r"cpu(?::0)?|cuda(?::(\d+))?", name, re.ASCII)
    if match is None:
        raise refusal("init", f"device is {device!r}, and must be 'cpu', 'cuda', or such as 'cuda:1'")
    on_cpu = name.startswith("cpu")
    if memory in (("cuda", "pinned", "nccl") if on_cpu else ("host",)):
        raise refusal("init", f"memory {memory!r} does not go with device {name!r}")
    if on_cpu:
        return memory or "host", None
    gpu = int(match[1]) if match[1] else default_gpu
    return memory or ("cuda" if preset in ("automatic", "host") else "automatic"), gpu


def chosen_gpu() -> int | None:
    """PyTorch's current GPU, if the program has chosen or used it. Merely asking for a GPU's name makes it say 0."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return None
    gpu: int = torch.cuda.current_device()
    return gpu if gpu != 0 or torch._C._cuda_hasPrimaryContext(0) else None


_joins = Rounds("peerheap/init")


def _in_torchruns_store(timeout: float | None) -> tuple[int, int, Callable[[bytes], list[bytes]]] | None:
    """For a job of several agents. It is a surer place to meet than a port of NCCL's own."""
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True" or os.environ.get("PEERHEAP_ROOT"):
        return None
    job = _core.Job.from_environment()
    if job.launcher != "torchrun" or job.on_one_machine:
        return None
    from torch.distributed import TCPStore

    patience = _core.timeout_seconds(timeout)
    store = TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=timedelta(seconds=patience))
    return job.rank, job.size, _joins.through(store, job.rank, job.size, patience)


def _open(join: Callable[[_core.Failures | None], Joined], on_error: Handler | None) -> tuple[Communicator, list[str]]:
    if on_error is not None and not callable(on_error):
        raise wrong_type("init", "on_error", on_error, "callable")
    failures = None if on_error is None else _core.Failures()
    core, cautions = join(failures)
    return Communicator(core, Reporter(failures, on_error) if failures and on_error else None), cautions


def _joined_bytes(all_gather: Callable[[bytes], Iterable[bytes]], mine: bytes) -> bytes:
    parts = all_gather(mine)
    try:
        return b"".join(parts)
    except TypeError:
        raise refusal("init", "all_gather must return each rank's bytes, in rank order") from None


def init(
    device: object = None,
    timeout: Seconds | None = None,
    *,
    memory: Memory | None = None,
    max_blocks: int = 0,
    workspace_bytes: int = 0,
    dependent_launch: bool = True,
    on_error: Handler | None = None,
    rank: int | None = None,
    size: int | None = None,
    all_gather: Callable[[bytes], Iterable[bytes]] | None = None,
    nccl_comm: int | None = None,
) -> Communicator:
    """Joins the processes that `peerheap launch`, torchrun, mpirun, srun or the like started.

    Collective; may be called again. Without a launcher it gives a communicator of one rank.

    Args:
        device: "cpu", "cuda", "cuda:1", a GPU's number or a torch.device. The default is a GPU if there is one: the
            current one if the thread has used CUDA, and else the rank's number on its machine modulo the visible GPUs,
            which becomes current.
        timeout: The deadline of every wait, in seconds. The default is PEERHEAP_TIMEOUT, or else 10 minutes.
        memory: Where symmetric memory lies. The default is PEERHEAP_MEMORY, or else the device's own.
        max_blocks: The most blocks, or CPU threads, that an operation takes. 0 means 1 on the CPU, and on a GPU
            PEERHEAP_MAX_BLOCKS or else 32.
        workspace_bytes: Each rank's room for messages in flight. 0 means 48 MiB on a GPU and 4 MiB on the CPU.
        dependent_launch: Lets a kernel be set up while the one before it still runs. Stream order holds either way.
        on_error: Called with the error, on a thread of its own, when this communicator fails or one that `split` or
            `shrink` makes of it. The default prints to standard error.
        rank, size, all_gather: To join through a collective of your own instead, such as mpi4py's `allgather`. It is
            called with this rank's bytes, and returns each rank's in order: once, or twice if they span machines.
        nccl_comm: To join the ranks of a ncclComm_t instead, given as its address. The default memory is then "nccl".
            Nothing else may use it during this call, and it is not needed afterwards.
    """
    if len({rank is None, size is None, all_gather is None}) != 1:
        raise refusal("init", "rank, size and all_gather go together")
    if all_gather is not None and not callable(all_gather):
        raise wrong_type("init", "all_gather", all_gather, "callable")
    if nccl_comm is not None and all_gather is not None:
        raise refusal("init", "nccl_comm does not go with all_gather")
    where = place(device, memory, chosen_gpu()) if nccl_comm is None else place(device, memory or "nccl", None)
    settings = _core.Settings(seconds(timeout), *where, max_blocks, workspace_bytes, bool(dependent_launch))

    if all_gather is None and nccl_comm is None and (meeting := _in_torchruns_store(seconds(timeout))):
        rank, size, all_gather = meeting

    def join(failures: _core.Failures | None) -> Joined:
        if nccl_comm is not None:
            return settings.from_nccl(nccl_comm, failures)
        if all_gather is None:
            return settings.from_env(failures)
        return settings.from_all_gather(rank, size, lambda mine: _joined_bytes(all_gather, mine), failures)

    comm, cautions = _open(join, on_error)
    for caution in cautions:
        warnings.warn(caution, RuntimeWarning, stacklevel=2)
    return comm


def init_threads(
    size: int,
    device: object = None,
    timeout: Seconds | None = None,
    *,
    memory: Memory | None = None,
    max_blocks: int = 0,
    workspace_bytes: int = 0,
    dependent_launch: bool = True,
    on_error: Handler | None = None,
) -> list[Communicator]:
    """Makes all `size` ranks in this process, for you to drive from a thread each. The options are those of `init`.

    Unless `device` names one GPU, ranks take the visible ones in turn.
    """
    ranks = _core.ThreadRanks(size)
    settings = _core.Settings(
        seconds(timeout), *place(device, memory, None), max_blocks, workspace_bytes, bool(dependent_launch)
    )

    def join(rank: int) -> tuple[Communicator, list[str]]:
        return _open(lambda failures: settings.from_threads(ranks, rank, failures), on_error)

    # No worker is free before all have joined, so each rank gets a new thread, which has no current GPU.
    with ThreadPoolExecutor(size) as pool:
        joined = list(pool.map(join, range(size)))
    for caution in dict.fromkeys(caution for _, cautions in joined for caution in cautions):
        warnings.warn(caution, RuntimeWarning, stacklevel=2)
    return [comm for comm, _ in joined]
