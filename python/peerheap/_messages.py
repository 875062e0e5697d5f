"""The parts of a batch, requests, and the arrays that they keep alive."""

import sys
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, NoReturn

from peerheap import _core, _streams
from peerheap._arrays import Array
from peerheap._errors import wrong_type

if TYPE_CHECKING:
    from peerheap._communicator import Communicator


@dataclass(frozen=True, eq=False)
class Send:
    """A send in a batch, with the arguments of `Communicator.send`."""

    __module__ = "peerheap"

    x: Array
    peer: int
    tag: int = 0
    _: KW_ONLY
    copy_engine: bool = False


@dataclass(frozen=True, eq=False)
class Recv:
    """A receive in a batch, with the arguments of `Communicator.recv`."""

    __module__ = "peerheap"

    x: Array
    peer: int | None
    tag: int = 0
    _: KW_ONLY
    up_to: bool = False
    length: Array | None = None
    copy_engine: bool = False


class _InFlight:
    """Holds arrays that a request still uses, since their allocator knows nothing of the stream that it runs on."""

    def __init__(self) -> None:
        self._arrays: dict[_core.Request, tuple[Communicator, list[Array]]] = {}
        self._sweep_at = 0

    def add(self, request: _core.Request, comm: "Communicator", arrays: list[Array]) -> None:
        """It holds the communicator too, so that the program's end finds the request and finishes it."""
        if len(self._arrays) >= self._sweep_at:
            self.sweep()
        self._arrays[request] = (comm, arrays)

    def release(self, request: _core.Request) -> None:
        self._arrays.pop(request, None)

    def sweep(self) -> None:
        for request in list(self._arrays):
            if request.over:
                self.release(request)
        # Each time while they are few, since they may be large.
        self._sweep_at = 0 if len(self._arrays) < 16 else 2 * len(self._arrays)

    def abandon(self) -> None:
        """For the interpreter's end, which would free them under a transfer."""
        _core.keep_for_ever(dict(self._arrays))


in_flight = _InFlight()


def _safe_to_free(arrays: list[Array], gpu: int | None, stream: int | None) -> bool:
    """Whether their allocator will leave them alone until that stream has got here. They may come from another."""
    if gpu is None:
        return True
    torch = sys.modules.get("torch")
    if torch is None or not all(isinstance(x, torch.Tensor) and x.is_cuda for x in arrays):
        return False
    current = torch.cuda.current_stream(gpu)
    if current.cuda_stream != stream:
        return False
    for x in arrays:
        x.record_stream(current)  # type: ignore[attr-defined]
    return True


class Request:
    """Transfers that run beside their stream, from `isend`, `irecv`, `batch` or `all_gather_with_progress`.

    Leave their arrays alone until a `wait` has passed. You may drop them, and the request too: neither cancels it.
    """

    __module__ = "peerheap"

    def __init__(self, comm: "Communicator", core: _core.Request, arrays: list[Array], stream: int | None) -> None:
        if not isinstance(core, _core.Request):
            raise TypeError("a Request comes from isend, irecv or batch")
        self._comm, self._core, self._arrays, self._stream = comm, core, arrays, stream

    def wait(self, *, stream: object = None) -> None:
        """Makes the stream's later work wait for the request, and never the host. On the CPU it returns complete.

        A graph must capture both a request and its wait, or neither.
        """
        chosen = _streams.choose("wait", self._comm._gpu, stream, *self._arrays)
        self._core.wait(self._comm._core, chosen)
        if chosen == self._stream and _safe_to_free(self._arrays, self._comm._gpu, chosen):
            in_flight.release(self._core)
            self._arrays = []

    def done(self) -> bool:
        """Whether the request is complete, without waiting. Not for one that a graph has captured."""
        return self._core.done(self._comm._core)

    def length(self, index: int = 0) -> int:
        """The number of elements of the request's message `index`, for which an `up_to` receive blocks the host.

        For a captured request it is that of the last replay, which you must have synchronised with.
        """
        return self._core.length(self._comm._core, index)

    def source(self, index: int = 0) -> int:
        """The rank that sends the request's message `index`. For a receive from any rank it waits, as `length` does."""
        return self._core.source(self._comm._core, index)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Request cannot be pickled or copied")


def post(comm: "Communicator", operation: str, messages: Sequence[Send | Recv], stream: object) -> Request:
    arrays: list[Array] = []
    arguments: list[tuple[bool, object, object, object, bool, object, bool]] = []
    for message in messages:
        if not isinstance(message, Send | Recv):
            raise wrong_type(operation, f"message {len(arguments)}", message, "a Send or a Recv")
        up_to, length = (message.up_to, message.length) if isinstance(message, Recv) else (False, None)
        sends = isinstance(message, Send)
        arguments.append((sends, message.x, message.peer, message.tag, bool(up_to), length, bool(message.copy_engine)))
        arrays += [message.x] if length is None else [message.x, length]

    chosen = _streams.choose(operation, comm._gpu, stream, *arrays)
    core = comm._core.post(operation, arguments, chosen)
    return Request(comm, core, arrays, chosen) if operation in ("send", "recv") else follow(comm, core, arrays, chosen)


def follow(comm: "Communicator", core: _core.Request, arrays: list[Array], stream: int | None) -> Request:
    """The request for work that runs beside its stream, whose arrays it keeps until that is over."""
    if torch := sys.modules.get("torch"):  # a tensor can be given other memory, through `data` or `set_`
        arrays = [x.detach() if isinstance(x, torch.Tensor) else x for x in arrays]
    in_flight.add(core, comm, arrays)
    return Request(comm, core, arrays, stream)
