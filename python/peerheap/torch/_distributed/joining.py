"""Communicators for the members of a process group, who meet in its store."""

import os
import threading
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

import peerheap
from peerheap import _core
from peerheap._communicator import Communicator
from peerheap._store import Rounds


class Defaults:
    """What the process has said about all its groups."""

    memory: str | None = None  # in use_for_symmetric_memory


def gpu_memory() -> str:
    """The kind that a group has on a GPU."""
    preset = os.environ.get("PEERHEAP_MEMORY", "")
    return Defaults.memory or (preset if preset in ("pinned", "nccl") else "cuda")


class GroupComms:
    """A group's communicators, one for each kind of memory. Making one is collective."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta | None = None) -> None:
        self._store, self._rank, self._size, self._timeout = store, rank, size, timeout
        self._gathers: dict[str, Callable[[bytes], list[bytes]]] = {}
        self._made: dict[str, Communicator] = {}
        self._joining = threading.RLock()

    def _all_gather(self, purpose: str) -> Callable[[bytes], list[bytes]]:
        if purpose not in self._gathers:
            seconds = (self._timeout or self._store.timeout).total_seconds()  # type: ignore[attr-defined]
            self._gathers[purpose] = Rounds(f"peerheap/{purpose}").through(self._store, self._rank, self._size, seconds)
        return self._gathers[purpose]

    def survey(self) -> tuple[bool, int | None]:
        """Whether the ranks are on one machine, and this one's GPU if all have chosen theirs. Collective."""
        bound = dist.group.WORLD.bound_device_id if dist.group.WORLD is not None else None
        chosen = bound.index if bound is not None and bound.type == "cuda" else None
        current = torch.cuda.current_device() if torch.cuda.is_initialized() else -1
        gpu = current if chosen is None else chosen
        said = [part.decode().split() for part in self._all_gather("survey")(f"{_core.place()} {gpu}".encode())]
        # Ranks that are all on GPU 0 of several, on one machine, have most likely not chosen it.
        suspect = len({tuple(each) for each in said}) < max(self._size, 2) and all(each[1] == "0" for each in said)
        unchosen = suspect and self.most(chosen is None and torch.cuda.device_count() > 1)
        known = all(each[1] != "-1" for each in said) and not unchosen
        return len({each[0] for each in said}) == 1, gpu if known else None

    def most(self, number: int) -> int:
        """Of all ranks' numbers. Collective."""
        return max(map(int, self._all_gather("survey")(b"%d" % number)))

    def on(self, device: torch.device) -> Communicator:
        kind = "host" if device.type == "cpu" else gpu_memory()

        def join() -> None:
            options: dict[str, Any] = {"memory": kind, "all_gather": self._all_gather(kind)}
            self._made[kind] = peerheap.init(device, self._timeout, rank=self._rank, size=self._size, **options)

        with self._joining:
            if kind not in self._made and device.type == "cpu":
                join()
            elif kind not in self._made:
                with torch.cuda.device(device):
                    _core.run_beside_captures(torch.cuda.current_device(), join)
            return self._made[kind]

    def close(self, *, waits: bool, reports: bool) -> None:
        for comm in self._made.values():
            try:
                comm.close() if waits else comm._core.drop()
            except peerheap.Error as error:  # PyTorch would keep a group whose shutdown raises, and refuse the next
                if reports:
                    _core.fail_at_exit(str(error).encode())


_of_groups: weakref.WeakKeyDictionary[dist.ProcessGroup, GroupComms] = weakref.WeakKeyDictionary()


def members_of(group: dist.ProcessGroup) -> GroupComms:
    """For a group of any back end."""
    for device in group._device_types:
        backend = group._get_backend(device)
        own = getattr(getattr(backend, "wrapped_pg", backend), "members", None)
        if isinstance(own, GroupComms):
            return own
    if group not in _of_groups:
        _of_groups[group] = GroupComms(group.get_group_store(), group.rank(), group.size())
    return _of_groups[group]
