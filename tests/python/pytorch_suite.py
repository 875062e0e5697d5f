"""One rank of PyTorch's own distributed tests, which come from the installed package. Rank 0 writes the outcomes.

    peerheap launch -n 3 -- python pytorch_suite.py BACKEND WRITTEN_FOR FOLDER [TEST...]

The tests that PyTorch runs on the back end WRITTEN_FOR, which is gloo or nccl, run on BACKEND instead. The ranks stay
up between them, where PyTorch's harness would start new ones.
"""

import contextlib
import functools
import json
import os
import re
import sys
import time
import traceback
import unittest
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode

import peerheap.torch  # noqa: F401

TIMEOUT = timedelta(seconds=10)


def on_first_gpu(device):
    is_gpu = type(device) is int or (isinstance(device, str | torch.device) and str(device).startswith("cuda:"))
    return torch.device("cuda", 0) if is_gpu else device


class OneGpu(TorchFunctionMode):
    """The tests take a rank's number for its GPU's."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = {name: on_first_gpu(it) if name == "device" else it for name, it in (kwargs or {}).items()}
        if function in (torch.Tensor.cuda, torch.Tensor.to) and len(args) > 1:
            args = (args[0], on_first_gpu(args[1]), *args[2:])
        return function(*args, **kwargs)


def share_one_gpu(size):
    from torch.testing._internal import common_distributed as common

    def with_first_gpu(function):
        return lambda device=None: function(on_first_gpu(device))

    def data_parallel(
        self, module, device_ids=None, *args, original=torch.nn.parallel.DistributedDataParallel.__init__, **kwargs
    ):
        original(self, module, device_ids and [0], *args, **kwargs)

    torch.nn.parallel.DistributedDataParallel.__init__ = data_parallel
    for name in ("set_device", "synchronize", "current_stream"):
        setattr(torch.cuda, name, with_first_gpu(getattr(torch.cuda, name)))
    torch.cuda._exchange_device = lambda _: 0
    common.skip_if_no_gpu = lambda test: test
    common.skip_if_lt_x_gpu = lambda count, **_: unittest.skipIf(count > size, "too few ranks")
    common.init_multigpu_helper = lambda *_: {rank: [0] for rank in range(size)}
    return OneGpu()


def substitute(backend, written_for):
    """In the groups that the tests make themselves. On Gloo, one that asks for Gloo by name keeps it."""
    init, new_group = dist.init_process_group, dist.new_group

    def init_instead(*args, **kwargs):
        kwargs.pop("backend", None)
        return init(backend, *args[1:], **{**kwargs, "timeout": min(kwargs.get("timeout", TIMEOUT), TIMEOUT)})

    def new_group_instead(ranks=None, timeout=None, backend=None, **kwargs):
        named = None if backend == written_for == "nccl" else backend
        return new_group(ranks, min(timeout or TIMEOUT, TIMEOUT), named, **kwargs)

    dist.init_process_group = init_instead
    dist.new_group = dist.distributed_c10d.new_group = new_group_instead


def outcome_of(test):
    try:
        test()
    except (unittest.SkipTest, SystemExit):
        return "skipped"
    except Exception:
        return traceback.format_exc(limit=-3)[-1500:]
    return "passed"


def main(backend, written_for, folder, *chosen):
    rank, size, folder = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), Path(folder)
    os.environ.update(BACKEND=written_for, TEMP_DIR=str(folder))
    del sys.argv[1:]
    for name in ("barrier", "test_dir", "stores"):
        (folder / name).mkdir(exist_ok=True)
    devices = share_one_gpu(size) if 0 < torch.cuda.device_count() < size else contextlib.nullcontext()

    from torch.testing._internal.common_utils import TestCase
    from torch.testing._internal.distributed import distributed_test as theirs

    class Case(TestCase, theirs.DistributedTest._DistTestBase):
        world_size = str(size)

    substitute(backend, written_for)
    theirs.PROFILING_SUPPORTED_BACKENDS.append(backend)
    theirs.SEND_RECV_PROFILING_SUPPORTED_BACKENDS.append(backend)
    store = dist.FileStore(str(folder / "stores" / "outcomes"), size)

    def gather(key, mine):
        store.set(f"{key}/{rank}", mine)
        return [store.get(f"{key}/{peer}").decode() for peer in range(size)]

    def run(name):
        torch.manual_seed(0)  # the tests expect all ranks to draw the same numbers
        case = Case(name)
        case.rank, case.file_name = rank, str(folder / "stores" / name)
        case.init_method = f"file://{case.file_name}"
        dist.init_process_group(init_method=case.init_method, world_size=size, rank=rank)
        try:
            with devices:
                getattr(case, name)()
            gather(f"{name}/end", "")
        finally:
            store.set(f"{name}/end/{rank}", "")
            if dist.is_initialized():
                dist.destroy_process_group()

    outcomes, seconds = {}, {}
    for name in (name for name in dir(Case) if name.startswith("test_")):
        if (chosen and not any(re.fullmatch(pattern, name) for pattern in chosen)) or getattr(
            getattr(Case, name), "__unittest_skip__", False
        ):
            continue
        if rank == 0:
            theirs.Barrier.init()
        theirs.Barrier.barrier_id, environment, start = 0, dict(os.environ), time.monotonic()
        gather(f"{name}/start", "")
        every = gather(name, outcome_of(functools.partial(run, name)))
        os.environ.clear()
        os.environ.update(environment)
        dist.set_debug_level(dist.DebugLevel.OFF)
        failures = [f"rank {peer}: {it}" for peer, it in enumerate(every) if it not in ("passed", "skipped")]
        outcomes[name] = "\n".join(failures) or ("skipped" if "skipped" in every else "passed")
        seconds[name] = round(time.monotonic() - start, 1)
        if rank == 0:
            (folder / "outcomes.json").write_text(json.dumps({"outcomes": outcomes, "seconds": seconds}, indent=1))
    sys.stdout.flush()
    os._exit(0)  # some tests leave a failure behind on purpose


if __name__ == "__main__":
    main(*sys.argv[1:])
