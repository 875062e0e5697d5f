"""One rank's share of a group of ranks."""

import atexit
import contextlib
import itertools
import sys
import weakref
from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import Any, Literal, NoReturn, SupportsIndex, TypeVar

from peerheap import _arrays, _core, _streams
from peerheap._arrays import Array
from peerheap._buffer import Buffer
from peerheap._collectives import Collectives
from peerheap._errors import Error, refusal, wrong_type
from peerheap._experts import ExpertLayout, Experts
from peerheap._halo import Boundary, Halo
from peerheap._layers import Layers
from peerheap._messages import Recv, Request, Send, in_flight, post
from peerheap._progress import Progress
from peerheap._reporter import Reporter

Seconds = float | timedelta
Shape = SupportsIndex | Sequence[SupportsIndex]

_A = TypeVar("_A", bound=Array)

# A compiled graph can hold a communicator only by name.
by_name: weakref.WeakValueDictionary[str, "Communicator"] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def seconds(timeout: Seconds | None) -> float | None:
    return timeout.total_seconds() if isinstance(timeout, timedelta) else timeout


def _dtype_name(operation: str, dtype: Any) -> str:
    if isinstance(dtype, str):
        return dtype
    if type(dtype).__module__ == "torch":
        return str(dtype).removeprefix("torch.")
    numpy = sys.modules.get("numpy")
    if numpy is not None and dtype is not None:
        with contextlib.suppress(TypeError, ValueError):
            return str(numpy.dtype(dtype))
    raise wrong_type(operation, "dtype", dtype, "a name, or a dtype of PyTorch, NumPy or CuPy")


class Communicator(Collectives, Progress, Layers):
    """One rank's share of a group of ranks, from `init`.

    Every rank must make the same collective calls in the same order. On a GPU an operation is queued on `stream`, or
    else on the current stream of its arrays' framework, and can be captured in a CUDA graph. On the CPU it returns
    complete. Arrays are anything that exports DLPack, and must be dense, in any order of their axes.

    After a failure, every call but `peer`, `shrink`, `abort`, `set_timeout` and `close` raises that failure again.
    """

    __module__ = "peerheap"

    def __init__(self, core: _core.Rank, reporter: Reporter | None = None) -> None:
        if not isinstance(core, _core.Rank):
            raise TypeError("a Communicator comes from peerheap.init")
        self._core, self._reporter = core, reporter
        self._given_up = False  # on waiting for the queued operations
        self._rank, self._size, self._gpu, self._memory = core.rank, core.size, core.gpu, core.memory
        self._machines = core.machines
        self._device = "cpu" if core.gpu is None else f"cuda:{core.gpu}"
        self._name = f"comm{next(_numbers)}"
        by_name[self._name] = self

    @property
    def rank(self) -> int:
        return self._rank

    @property
    def size(self) -> int:
        return self._size

    @property
    def device(self) -> str:
        """Where operations run: "cpu", or such as "cuda:0"."""
        return self._device

    @property
    def memory(self) -> str:
        """Where symmetric memory lies: "cuda", "pinned", "nccl" or "host"."""
        return self._memory

    @property
    def machines(self) -> int:
        """How many machines the ranks are on."""
        return max(self._machines) + 1

    def machine_of(self, rank: int) -> int:
        """Machines are numbered in the order of their first ranks."""
        if not isinstance(rank, SupportsIndex):
            raise wrong_type("machine_of", "rank", rank, "an integer")
        if not 0 <= rank < self._size:
            raise refusal("machine_of", f"rank {rank} is out of range for {self._size} ranks")
        return self._machines[rank]

    def nccl_comm(self) -> int:
        """On "nccl" memory: the address of the ncclComm_t of this machine's ranks, which is valid until `close`."""
        return self._core.nccl_comm()

    def nccl_window(self, x: Array) -> tuple[int, int]:
        """On "nccl" memory: the ncclWindow_t that the symmetric `x` lies in, and its offset there in bytes. Local."""
        return self._core.nccl_window(x)

    def empty(self, shape: Shape, dtype: object) -> Buffer:
        """Allocates an uninitialised array on every rank. Collective; blocks the host; fails on all ranks or none.

        `dtype` is a name such as "bfloat16", or a dtype of PyTorch, NumPy or CuPy.
        """
        lengths = list(shape) if isinstance(shape, Sequence) else [shape]
        return Buffer._of(self._core.empty(lengths, _dtype_name("empty", dtype)))

    def peer(self, x: _A, rank: int) -> _A:
        """`rank`'s copy of the symmetric `x`, which may be any view of a buffer. Local.

        A tensor or an array of NumPy or CuPy gives another, and anything else a Buffer. Order its reads and writes with
        the owner's by a signal or a barrier.
        """
        result: _A = _arrays.like(x, Buffer._of(self._core.peer(x, rank)))
        return result

    def barrier(self, *, stream: object = None) -> None:
        """Holds the stream until all ranks' have got here, and makes their earlier writes visible. Collective."""
        self._core.barrier(_streams.choose("barrier", self._gpu, stream))

    def put(self, dst: Array, src: Array, peer: int, *, stream: object = None) -> None:
        """Copies `src` into `peer`'s copy of the symmetric `dst`, for it to read after a signal or a barrier."""
        self._core.put(dst, src, peer, _streams.choose("put", self._gpu, stream, dst, src))

    def get(self, dst: Array, src: Array, peer: int, *, stream: object = None) -> None:
        """Copies `peer`'s copy of the symmetric `src` into `dst`."""
        self._core.get(dst, src, peer, _streams.choose("get", self._gpu, stream, dst, src))

    def put_signal(self, dst: Array, src: Array, peer: int, channel: int = 0, *, stream: object = None) -> None:
        """`put`, then `signal`."""
        self._core.put_signal(dst, src, peer, channel, _streams.choose("put_signal", self._gpu, stream, dst, src))

    def signal(self, peer: int, channel: int = 0, *, stream: object = None) -> None:
        """Counts one signal on `peer`, once the stream's earlier writes are visible there. It never waits."""
        self._core.signal(peer, channel, _streams.choose("signal", self._gpu, stream))

    def wait_signal(self, peer: int, channel: int = 0, *, stream: object = None) -> None:
        """Holds the stream until `peer`'s next signal on `channel`: the n-th wait takes the n-th signal."""
        self._core.wait_signal(peer, channel, _streams.choose("wait_signal", self._gpu, stream))

    def connect(self, peer: int) -> None:
        """Sets up the buffers for messages of all sizes to and from `peer`, so that no later call allocates.

        It blocks the host, but the peer need call nothing. Without it, a call sets up what its own size needs.
        """
        self._core.connect(peer)

    def send(self, x: Array, peer: int, tag: int = 0, *, copy_engine: bool = False, stream: object = None) -> None:
        """Sends `x` to `peer`'s earliest receive with this tag. Above 128 KiB the stream may wait for it.

        `copy_engine` leaves this end's copying of such a message to one, and the multiprocessors to other work.
        """
        post(self, "send", [Send(x, peer, tag, copy_engine=copy_engine)], stream)

    def recv(
        self,
        x: _A,
        peer: int | None,
        tag: int = 0,
        *,
        up_to: bool = False,
        length: Array | None = None,
        copy_engine: bool = False,
        stream: object = None,
    ) -> _A:
        """Receives `peer`'s earliest message with this tag into `x`, and returns `x`. A peer of None is any rank.

        Another size, dtype or order of axes than the sender's is a Mismatch. With `up_to`, any message that fits will
        do, and fills the front of `x`. `length`, an array of one int64, then gets its number of elements.
        """
        post(self, "recv", [Recv(x, peer, tag, up_to=up_to, length=length, copy_engine=copy_engine)], stream)
        return x

    def isend(self, x: Array, peer: int, tag: int = 0, *, copy_engine: bool = False, stream: object = None) -> Request:
        """`send`, after the stream's earlier work and beside its later work; on the CPU, in the background."""
        return post(self, "isend", [Send(x, peer, tag, copy_engine=copy_engine)], stream)

    def irecv(
        self,
        x: Array,
        peer: int | None,
        tag: int = 0,
        *,
        up_to: bool = False,
        length: Array | None = None,
        copy_engine: bool = False,
        stream: object = None,
    ) -> Request:
        """`recv`, after the stream's earlier work and beside its later work; on the CPU, in the background."""
        return post(self, "irecv", [Recv(x, peer, tag, up_to=up_to, length=length, copy_engine=copy_engine)], stream)

    def batch(self, messages: Iterable[Send | Recv], *, stream: object = None) -> Request:
        """Any number of sends and receives as one request, which completes whatever order each side lists them in.

        Messages with the same peer and tag match in the order of the list.
        """
        if not isinstance(messages, Iterable):
            raise wrong_type("batch", "messages", messages, "a list of Send and Recv")
        return post(self, "batch", list(messages), stream)

    def halo(
        self,
        field: Array | Sequence[Array],
        grid: Sequence[int],
        width: Sequence[int],
        periodic: bool | Sequence[bool] = False,
        *,
        boundary: Boundary | Sequence[Boundary] = "keep",
        corners: bool = False,
        algorithm: Literal["automatic", "push", "one_shot"] = "automatic",
        max_blocks: int = 0,
    ) -> Halo:
        """Plans the exchange of the halos of arrays with the shape, strides and dtype of `field`, or of several fields.

        Collective; blocks the host; fails on all ranks or none. Ranks may differ in strides and along split axes.

        Args:
            field: This rank's part, with its padding. Its values are not used.
            grid: For each axis, how many ranks it is split over. Ranks fill the grid in row-major order.
            width: For each axis, the padding at each end.
            periodic: For each axis or for all, whether the edge of the grid wraps round.
            boundary: Likewise, whether a halo beyond an edge that does not wrap is left as it is, or set to zero.
            corners: Also fills the cells in the padding of several axes, which a 9-point stencil or 3x3 kernel reads.
        """
        return Halo._plan(self, field, grid, width, periodic, boundary, corners, algorithm, max_blocks)

    def experts(
        self,
        num_experts: int,
        top_k: int,
        hidden: int,
        max_tokens: int,
        dtype: Any = "bfloat16",
        *,
        layout: ExpertLayout = "packed",
        capacity: int = 0,
        alignment: int = 1,
        fp8: bool = False,
        max_blocks: int = 0,
    ) -> Experts:
        """Plans dispatch and combine for a mixture of experts, of which rank r owns the r-th share.

        Collective; blocks the host; fails on all ranks or none.

        Args:
            max_tokens: The most that one rank passes to one call.
            layout: Whether each expert's rows follow those of the one before, or have `capacity` rows of their own.
            capacity: The rows that a rank can receive, or one padded expert. More fail the communicator. With 0 there
                is room for any routing, except that a padded expert has room for each token once.
            alignment: Rows of zeros fill each expert's rows up to a multiple of this.
            fp8: Dispatch delivers float8_e4m3fn, with a scale for each 128 values.
        """
        name, fp8 = _dtype_name("experts", dtype), bool(fp8)
        sizes = num_experts, top_k, hidden, max_tokens
        core = self._core.experts(*sizes, name, layout, capacity, alignment, fp8, max_blocks)
        return Experts._of(self, core, hidden, name, layout, fp8)

    def synchronize(self, stream: object = None) -> None:
        """Waits for all work in `stream`, then raises the communicator's failure if there is one.

        Without a stream it waits for the current one, and for this communicator's operations on all others.
        """
        chosen = _streams.choose("synchronize", self._gpu, stream)
        self._given_up = True  # it stays so if a signal handler raises
        self._core.synchronize(chosen, stream is None)
        self._given_up = False
        in_flight.sweep()

    def check(self) -> None:
        """Raises the communicator's failure, if one is known by now. It does not wait."""
        self._core.check()

    def set_timeout(self, timeout: Seconds) -> None:
        """Changes this rank's deadline, also for operations that are queued or captured. Not collective."""
        self._core.set_timeout(seconds(timeout))

    def abort(self) -> None:
        """Fails the communicator with PeerLost on all ranks, which ends every wait. Not collective.

        It does not wait, and any thread may call it. Here the failure counts as raised, so `close` is quiet.
        """
        self._core.abort()

    def split(self, color: int | None, key: int = 0) -> "Communicator | None":
        """Gives the ranks of each `color` their own communicator, ordered by `key` and then by rank. Collective.

        A rank that passes None is no member, and gets None.
        """
        core = self._core.split(color, key)
        return None if core is None else Communicator(core, self._reporter)

    def shrink(self, timeout: Seconds | None = None) -> "Communicator":
        """Gives the ranks that call this within `timeout` of each other a new communicator, in their old order.

        The default is the communicator's own timeout; nobody waits for a dead rank. One that is late gets Timeout.
        That rank has then left, as has one that is interrupted while it waits for the others, and cannot try again.
        """
        return Communicator(self._core.shrink(seconds(timeout)), self._reporter)

    def close(self) -> None:
        """Waits for this rank's operations, and leaves. Not collective. Closing twice is harmless.

        It cancels the receives of requests that no message has matched. Once it has left, it raises the communicator's
        failure, unless an earlier call has. A message that it has not received is such a failure.
        """
        try:
            self._core.close()
        finally:
            in_flight.sweep()
            if self._reporter:
                self._reporter.flush()

    def __enter__(self) -> "Communicator":
        if self._core.closed:
            raise refusal("with", "the communicator is closed")
        return self

    def __exit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        if kind is KeyboardInterrupt or (kind is SystemExit and self._given_up):
            self._core.drop()  # the operations that are queued may be just what the user has given up on
        # The exception that is on its way already says that something went wrong.
        with contextlib.suppress(Error) if kind not in (None, SystemExit) else contextlib.nullcontext():
            self.close()

    def __repr__(self) -> str:
        state = ", closed" if self._core.closed else ""
        return f"<peerheap.Communicator: rank {self.rank} of {self.size} on {self.device}{state}>"

    def __deepcopy__(self, memo: object) -> "Communicator":
        """The copy of a model that holds a communicator shares it."""
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Communicator cannot be pickled or copied; each process calls peerheap.init")


@atexit.register
def _finish_queued_work() -> None:
    """The other ranks need what a program has queued just before its end. After an exception, they get PeerLost."""
    crashed = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
    if crashed and isinstance(sys.last_value, KeyboardInterrupt):
        _core.leave_when_python_ends()  # by the signal, and so without the handlers of C's exit
    in_flight.abandon()
    _core.skip_finishing_at_exit()
    for comm in list(by_name.values()):
        if not crashed and not comm._given_up:
            with contextlib.suppress(Error):  # it is closed, or a parent's
                comm._core.finish(_streams.choose("exit", comm._gpu, None))
        if comm._reporter:
            comm._reporter.flush()
