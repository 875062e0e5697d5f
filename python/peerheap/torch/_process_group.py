"""Starting from torch.distributed."""

import contextlib
from typing import Any

import torch
import torch.distributed as dist

import peerheap
from peerheap import _core
from peerheap._communicator import Communicator, Seconds
from peerheap._errors import InvalidArgument, refusal, wrong_type
from peerheap._join import chosen_gpu, place


def _choose_gpu() -> None:
    """Left to itself, the library would go by the rank in the subgroup, and so put two groups on the same GPUs."""
    if torch.cuda.is_available() and chosen_gpu() is None:
        local_rank = dist.get_rank()
        with contextlib.suppress(InvalidArgument):  # the group may not have come from these variables
            job = _core.Job.from_environment()
            local_rank = job.local_rank if job.size == dist.get_world_size() else local_rank
        torch.cuda.set_device(local_rank % torch.cuda.device_count())


def checked_group(operation: str, group: dist.ProcessGroup | None) -> dist.ProcessGroup:
    """None is the default group."""
    if not dist.is_initialized():
        raise refusal(operation, "there is no process group yet; call init_process_group, or use peerheap.init")
    if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise refusal(operation, "this process is not a member of group")
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise wrong_type(operation, "group", group, "a ProcessGroup")
    return group or dist.distributed_c10d._get_default_group()


def init(
    group: dist.ProcessGroup | None = None, device: object = None, timeout: Seconds | None = None, **options: Any
) -> Communicator:
    """Joins the members of a process group, or of the default one, with the ranks that they have there.

    Collective over that group. The other arguments are those of `peerheap.init`.
    The communicator does not need the group afterwards.
    """
    group = checked_group("init", group)
    size = dist.get_world_size(group)
    _, gpu = place(device, options.get("memory"), None)

    def all_gather(mine: bytes) -> list[bytes]:
        parts = [b""] * size
        with torch.cuda.device(gpu) if gpu is not None else contextlib.nullcontext():  # NCCL goes by the current one
            dist.all_gather_object(parts, mine, group)
        return parts

    if device is None or str(device) == "cuda":
        _choose_gpu()
    return peerheap.init(device, timeout, rank=dist.get_rank(group), size=size, all_gather=all_gather, **options)
