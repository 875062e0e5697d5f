"""torch.distributed on the tests' ranks."""

import contextlib
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

_kept = []


def keep(group):
    """Gloo aborts the process if a future's callback, on a thread of the group's, drops the group's last reference."""
    _kept.append(group)


@pytest.fixture(params=["host", pytest.param("cuda", marks=pytest.mark.gpu)])
def in_group(request, tmp_path):
    """`in_group(3, work)` runs `work(rank, device)` on a default group, by default of peerheap's back end."""
    ranks = request.getfixturevalue("cpu_ranks" if request.param == "host" else "gpu_ranks")
    stores = (f"file://{tmp_path}/store{number}" for number in range(100))

    def run(size, work, backend="peerheap", timeout=60):
        store = next(stores)

        def joined(comm):
            import peerheap.torch  # noqa: F401

            if comm.device != "cpu":
                torch.cuda.set_device(comm.device)
            with contextlib.ExitStack() as stack:
                dist.init_process_group(backend, store, timedelta(seconds=timeout), size, comm.rank)
                stack.callback(dist.destroy_process_group)
                if backend == "gloo":
                    keep(dist.group.WORLD)
                result = work(comm.rank, torch.device(comm.device))
                comm.barrier()
                comm.synchronize()
                return result

        return ranks(size, joined)

    run.on_gpu = request.param != "host"
    return run


def values(rank, *shape, dtype=torch.float32):
    """Small enough for every order of adding and multiplying to be exact."""
    generator = torch.Generator().manual_seed(rank + 10 * sum(shape))
    whole = torch.randint(0 if dtype in (torch.uint8, torch.bool) else -3, 4, shape, generator=generator)
    return (whole * 60 if dtype in (torch.int8, torch.uint8) else whole).to(dtype)


def operators(namespace):
    """Work that names `torch.ops` cannot be pickled."""
    return getattr(torch.ops, namespace)
