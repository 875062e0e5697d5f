"""The functions behind adapters/torch/symmetric_memory.cpp."""

import ctypes
import threading
from collections.abc import Callable
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_long, c_size_t, c_void_p
from typing import Any, Literal

import torch
import torch.distributed as dist

from peerheap import _core, _streams
from peerheap._communicator import Communicator, by_name
from peerheap._errors import refusal
from peerheap.torch import _compile
from peerheap.torch._distributed.joining import Defaults, gpu_memory, members_of
from peerheap.torch._process_group import checked_group

_MEMORIES = {"cuda": 1, "pinned": 2, "nccl": 4}  # as in peerheap/options.hpp
_RAISE = CFUNCTYPE(c_void_p, c_char_p, POINTER(c_size_t))
_MEET = CFUNCTYPE(c_void_p, c_void_p, c_size_t, c_int, c_char_p, c_void_p)
_SIGNAL = CFUNCTYPE(c_void_p, c_long, c_int, c_void_p, c_size_t, c_int, c_int, c_size_t)


class _RendezvousInfo(ctypes.Structure):
    _fields_ = (
        ("rank", c_int),
        ("size", c_int),
        ("communicator", c_long),
        ("mappings", c_void_p),
        ("buffers", c_void_p * 64),
        ("global_ranks", c_int * 64),
    )


class _Hooks(ctypes.Structure):
    _fields_ = (
        ("allocate", c_void_p),
        ("release", c_void_p),
        ("let_go", c_void_p),
        ("raise_to_most", _RAISE),
        ("meet", _MEET),
        ("signal", _SIGNAL),
        ("memory", c_int),
    )


_hooks: list[_Hooks] = []  # which the library calls for ever
_last_error = threading.local()


def _reporting(function: Callable[..., None]) -> Callable[..., int | None]:
    """An exception cannot pass through C, so its words do."""

    def call(*arguments: Any) -> int | None:
        try:
            function(*arguments)
        except BaseException as error:
            _last_error.text = ctypes.create_string_buffer(f"{type(error).__name__}: {error}".encode())
            return ctypes.addressof(_last_error.text)
        return None

    return call


def _group(name: bytes) -> dist.ProcessGroup:
    return dist.distributed_c10d._resolve_process_group(name.decode())  # type: ignore[arg-type]


def _raise_to_most(name: bytes, number: Any) -> None:
    number[0] = members_of(_group(name)).most(number[0])


def _meet(data: int, size: int, gpu: int, name: bytes, result: int) -> None:
    group = _group(name)
    comm = communicator_of(group, "cpu" if gpu < 0 else gpu)
    meeting = ctypes.cast(result, POINTER(_RendezvousInfo)).contents
    buffers, meeting.mappings = comm._core.share_block(data, size)
    meeting.rank, meeting.size, meeting.communicator = comm.rank, comm.size, int(comm._name.removeprefix("comm"))
    meeting.buffers[: comm.size] = buffers
    meeting.global_ranks[: comm.size] = dist.get_process_group_ranks(group)


def _signal(number: int, action: int, pad: int, pad_size: int, peer: int, channel: int, timeout_ms: int) -> None:
    comm = by_name.get(f"comm{number}")
    if comm is None:
        raise refusal("signal pad", "the handle's process group has been destroyed")
    stream = _streams.choose("signal pad", comm._gpu, None)
    comm._core.signal_pad(action, pad, pad_size, peer, channel, timeout_ms, stream)


def use_for_symmetric_memory(memory: Literal["cuda", "nccl", "pinned"] | None = None) -> None:
    """Makes `torch.distributed._symmetric_memory` allocate from peerheap, on GPUs and on the CPU. Local.

    Call it on every rank, before that module allocates anything. The first call on a machine compiles a small library.
    `memory` is the kind on a GPU; the default is PEERHEAP_MEMORY, or else "cuda".
    """
    operation, kind = "use_for_symmetric_memory", memory or gpu_memory()
    if kind not in _MEMORIES:
        raise refusal(operation, f"memory is {kind!r}, and must be 'cuda', 'nccl' or 'pinned'")
    if Defaults.memory is not None:
        if kind != Defaults.memory:
            raise refusal(operation, f"it has been called for {Defaults.memory!r} memory already")
        return
    core = ctypes.CDLL(_core.__file__)
    own = [ctypes.cast(core[f"peerheap_{name}"], c_void_p) for name in ("allocate_zeroed", "release", "let_go")]
    ours = _RAISE(_reporting(_raise_to_most)), _MEET(_reporting(_meet)), _SIGNAL(_reporting(_signal))
    hooks = _Hooks(*own, *ours, _MEMORIES[kind])
    ctypes.CDLL(str(_compile.SYMMETRIC_MEMORY.library())).peerheap_install(ctypes.byref(hooks))
    _hooks.append(hooks)
    Defaults.memory = kind


def communicator_of(
    group: dist.ProcessGroup | None = None, device: torch.device | str | int | None = None
) -> Communicator:
    """The communicator that serves a process group, to which that group's symmetric tensors are symmetric too.

    The first call for a group and a device is collective. The default device is the current GPU, or without one the
    CPU. It belongs to the group, so do not close it.
    """
    where = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if device is None else device)
    return members_of(checked_group("communicator_of", group)).on(where)
