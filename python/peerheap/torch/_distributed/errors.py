"""A group's failures. They are also PyTorch's DistBackendError, which is what programs catch of NCCL's."""

from torch.distributed import DistBackendError

from peerheap import _errors


class Timeout(_errors.Timeout, DistBackendError):
    pass


class PeerLost(_errors.PeerLost, DistBackendError):
    pass


class Mismatch(_errors.Mismatch, DistBackendError):
    pass


def make(kind: str, message: bytes, rank: int, operation: str, sequence: int) -> _errors.Error:
    """For the native back end."""
    error = _errors.make(kind, message, rank, operation, sequence)
    error.__class__ = {it.__name__: it for it in (Timeout, PeerLost, Mismatch)}.get(kind, type(error))
    return error
