"""Registers `init_process_group("peerheap")`, and sets up its groups. Their calls run in adapters/torch/c10d."""

import atexit
import functools
import importlib.util
import os
import sys
from datetime import timedelta
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist

from peerheap import _core
from peerheap.torch import _compile
from peerheap.torch._distributed.joining import GroupComms
from peerheap.torch._distributed.threads import spare_threads

NAME = "peerheap"


class _Exit:
    """Finishes the asynchronous calls at the program's end, and stops the back end's threads before Python's own."""

    def __init__(self, module: ModuleType) -> None:
        self._module, self._pid, self._given_up = module, os.getpid(), False

    def __call__(self) -> None:
        crashed = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
        if os.getpid() == self._pid and not crashed and not self._given_up:  # a forked child has none of the threads
            self._given_up = True  # it stays so after Ctrl-C
            self._module.drain()
            self._given_up = False

    def __del__(self) -> None:
        """`atexit` lets go of its handlers once all have run. Later ones may have made more calls."""
        if os.getpid() != self._pid:
            return
        try:
            self()
        finally:
            self._module.stop()
        for message in self._module.unheard_failures():
            _core.fail_at_exit(message)


@functools.cache
def _native() -> ModuleType:
    spec = importlib.util.spec_from_file_location("peerheap_c10d", _compile.BACKEND.library())
    assert spec is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)  # type: ignore[union-attr]
    if not hasattr(dist, "set_timeout") and dist.is_gloo_available():
        # In such a release, `_set_pg_timeout` passes over a back end unless `isinstance` finds it Gloo's or NCCL's.
        module.pass_for(dist.ProcessGroupGloo)
    atexit.register(_Exit(module))
    return module


class Members(GroupComms):
    """What the native back end asks of Python. It is `Members` in backend.hpp."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta, *, has_cpu: bool) -> None:
        super().__init__(store, rank, size, timeout)
        self._has_cpu = has_cpu
        self._on_one_machine, self._gpu = self.survey()
        self.cpu_threads = -self.most(-spare_threads(size))  # the fewest
        self._handles: list[object] = []

    def open(self) -> Any:
        """Joins now if it can, since a first call that only some ranks make could not do it."""
        backend = _native().Backend(self, self._rank, self._size, self._timeout)
        if self._has_cpu:
            backend.connect("cpu")
        if self._gpu is not None:
            backend.connect(f"cuda:{self._gpu}")
        return backend

    def transport(self, device_name: str) -> object:
        device = torch.device(device_name)
        if device.type == "cpu" and not self._on_one_machine:
            return dist.ProcessGroupGloo(dist.PrefixStore("gloo", self._store), self._rank, self._size, self._timeout)  # type: ignore[arg-type]
        self._handles.append(self.on(device)._core.c_handle())
        return self._handles[-1]

    def subgroup(self, store: dist.Store | None, name: str, rank: int, size: int, timeout: timedelta) -> Any:
        return Members(dist.PrefixStore(name, store or self._store), rank, size, timeout, has_cpu=self._has_cpu).open()


def _serves_cpu(store: Any) -> bool:
    """PyTorch tells a back end its first device only as the prefix of its store."""
    store.set("peerheap/device", "")
    return not store.underlying_store.check(["cuda//peerheap/device"])


def _create(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
    _native()  # before the ranks' deadline for each other starts
    return Members(store, rank, size, timeout, has_cpu=_serves_cpu(store)).open()


def register() -> None:
    """PyTorch calls it through the package's entry point, in the releases that have those."""
    dist.Backend.register_backend(NAME, _create, devices=["cpu", "cuda"])
