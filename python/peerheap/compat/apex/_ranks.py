"""A communicator for a list of torch.distributed's ranks, which is all that apex's classes are given."""

from collections.abc import Sequence

import torch.distributed as dist

import peerheap
from peerheap._errors import Timeout, refusal
from peerheap._store import Rounds


def own_rank(operation: str) -> int:
    if not dist.is_initialized():
        raise refusal(operation, "there is no process group yet; call init_process_group")
    return dist.get_rank()


def join(operation: str, ranks: Sequence[int]) -> peerheap.Communicator:
    """Collective over `ranks` alone, which `new_group` would not be."""
    members = tuple(int(rank) for rank in ranks)
    if own_rank(operation) not in members:
        raise refusal(operation, f"this is rank {dist.get_rank()}, which is not among {list(members)}")
    if len(set(members)) != len(members) or not all(0 <= rank < dist.get_world_size() for rank in members):
        raise refusal(
            operation, f"{list(members)} must be different ranks of the {dist.get_world_size()} that there are"
        )
    world = dist.group.WORLD
    assert world is not None
    store, rank = world.get_group_store(), members.index(dist.get_rank())
    seconds = store.timeout.total_seconds()  # type: ignore[attr-defined]
    in_store = Rounds(f"peerheap/{members}").through(store, rank, len(members), seconds)

    def all_gather(mine: bytes) -> list[bytes]:
        try:
            return in_store(mine)
        except Timeout as error:  # which has the place in the list, and not the rank
            peer = members[error.rank or 0]
            late = Timeout(f"{operation}: rank {peer} did not join in time")
            late.rank, late.operation = peer, operation
            raise late from None

    # Halos and pools have memory of their own, so the smallest workspace will do.
    return peerheap.init(rank=rank, size=len(members), all_gather=all_gather, workspace_bytes=1 << 20)
