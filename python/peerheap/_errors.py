"""The exceptions. They mirror those of peerheap/errors.hpp."""


class Error(RuntimeError):
    """The base of peerheap's errors. Raised as itself when the system or CUDA refuses a request."""

    __module__ = "peerheap"

    rank: int | None = None
    """The rank that died, was late, disagreed or ran out of memory."""

    operation: str | None = None
    """The operation that was under way, such as "all_reduce"."""

    sequence: int | None = None
    """Which of the communicator's collectives, or of a channel's signals, it was. Counts from 1."""


class Timeout(Error):
    """A rank missed the deadline. The communicator has failed; `shrink` gives a new one."""

    __module__ = "peerheap"


class PeerLost(Error):
    """A rank died, was interrupted, or left while another waited for it. `shrink` gives a new communicator."""

    __module__ = "peerheap"


class Mismatch(Error):
    """Ranks made different calls at the same step. The message shows both."""

    __module__ = "peerheap"


class InvalidArgument(Error, ValueError):
    """A call was refused before it wrote or sent anything."""

    __module__ = "peerheap"


class OutOfMemory(Error, MemoryError):
    """An allocation did not fit on one rank, and so failed on all. The communicator stays usable."""

    __module__ = "peerheap"


_BY_NAME = {kind.__name__: kind for kind in (Error, *Error.__subclasses__())}


def make(kind: str, message: bytes, rank: int, operation: str, sequence: int) -> Error:
    """The exception for an error of the library."""
    error = _BY_NAME[kind](message.decode(errors="replace"))
    error.rank = rank if rank >= 0 else None
    error.operation = operation or None
    error.sequence = sequence or None
    return error


def _noted(message: str) -> str:
    """The ranks that are left waiting for this one will be told."""
    from peerheap import _core  # which imports this module

    _core.note_refusal(message.encode(errors="replace"))
    return message


def refusal(operation: str, message: str) -> InvalidArgument:
    error = InvalidArgument(_noted(f"{operation}: {message}"))
    error.operation = operation
    return error


def wrong_type(operation: str, name: str, value: object, wanted: str) -> TypeError:
    return TypeError(_noted(f"{operation}: {name} must be {wanted}, not {type(value).__qualname__}"))
