"""What a kernel is given, as small tensors. Make them once: each is a copy to the GPU."""

import torch

from peerheap._arrays import Array
from peerheap._communicator import Communicator

FIELDS = ("first", "stride", "counters", "status", "poll_pause_ns", "rank", "size")


def _table(comm: Communicator, numbers: list[int], keeps: object) -> torch.Tensor:
    table = torch.tensor(numbers, dtype=torch.int64, device=comm.device)
    table._peerheap_keeps = keeps  # type: ignore[attr-defined]
    return table


def device_view(comm: Communicator) -> torch.Tensor:
    """The communicator as an argument for `signal` and the waits. It keeps the communicator alive. Local."""
    fields, memory = comm._core.kernel_handle()
    return _table(comm, [fields[name] for name in FIELDS], (comm, memory))


def peer_offsets(comm: Communicator, x: Array) -> torch.Tensor:
    """The bytes from the symmetric `x` to each rank's copy, for `peer_pointer`. It keeps those copies mapped. Local."""
    offsets, memory = comm._core.peer_offsets(x)
    return _table(comm, offsets, memory)
