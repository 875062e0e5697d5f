"""The collectives of a Communicator."""

from collections.abc import Sequence
from typing import Literal, TypeVar, overload

from peerheap import _core, _streams
from peerheap._arrays import Array

ReduceOp = Literal["sum", "average", "min", "max", "product"]
ReduceOrder = Literal["by_rank", "any"]
Algorithm = Literal["automatic", "push", "one_shot", "two_shot", "pipelined"]
ShardAlgorithm = Literal["automatic", "push", "one_shot", "pipelined"]
ReduceAlgorithm = Algorithm | Literal["ring"]

_A = TypeVar("_A", bound=Array)


class Collectives:
    _core: _core.Rank
    _gpu: int | None

    @overload
    def all_reduce(
        self,
        x: _A,
        out: None = None,
        op: ReduceOp = "sum",
        *,
        order: ReduceOrder = "by_rank",
        algorithm: ReduceAlgorithm = "automatic",
        max_blocks: int = 0,
        stream: object = None,
    ) -> _A: ...

    @overload
    def all_reduce(
        self,
        x: Array,
        out: _A,
        op: ReduceOp = "sum",
        *,
        order: ReduceOrder = "by_rank",
        algorithm: ReduceAlgorithm = "automatic",
        max_blocks: int = 0,
        stream: object = None,
    ) -> _A: ...

    def all_reduce(
        self,
        x: Array,
        out: Array | None = None,
        op: ReduceOp = "sum",
        *,
        order: ReduceOrder = "by_rank",
        algorithm: ReduceAlgorithm = "automatic",
        max_blocks: int = 0,
        stream: object = None,
    ) -> Array:
        """Combines all ranks' `x` into `out`, or in place without it, and returns that array. Collective.

        The result has the same bits on every rank, whatever the algorithm. Any memory will do; an array that is
        symmetric must be the same part of the same buffer on all ranks. `max_blocks` replaces the communicator's cap.
        `order="any"` allows the ring, whose bits depend on the size and the number of ranks.
        """
        self._core.all_reduce(
            x, out, op, order, algorithm, max_blocks, _streams.choose("all_reduce", self._gpu, stream, x, out)
        )
        return x if out is None else out

    def reduce(
        self,
        x: Array,
        root: int,
        out: Array | None = None,
        op: ReduceOp = "sum",
        *,
        order: ReduceOrder = "by_rank",
        algorithm: ReduceAlgorithm = "automatic",
        max_blocks: int = 0,
        stream: object = None,
    ) -> None:
        """`all_reduce`, but only `root` gets the result. The other ranks' arrays stay as they are. Collective."""
        chosen = _streams.choose("reduce", self._gpu, stream, x, out)
        self._core.reduce(x, out, root, op, order, algorithm, max_blocks, chosen)

    def broadcast(
        self, x: _A, root: int, *, algorithm: Algorithm = "automatic", max_blocks: int = 0, stream: object = None
    ) -> _A:
        """Copies the root's `x` into every other rank's, and returns `x`. Collective.

        A symmetric `x` is faster if it is large, and must be the same part of the same buffer on all ranks.
        """
        self._core.broadcast(x, root, algorithm, max_blocks, _streams.choose("broadcast", self._gpu, stream, x))
        return x

    def all_gather(
        self,
        x: Array,
        out: _A,
        *,
        sizes: Sequence[int] | None = None,
        algorithm: ShardAlgorithm = "automatic",
        max_blocks: int = 0,
        stream: object = None,
    ) -> _A:
        """Joins all ranks' `x` on axis 0 of `out`, or stacks them if that has one axis more. Returns it. Collective.

        `sizes` gives each rank's length on that axis, if they differ. `x` may be this rank's place in `out`.
        A symmetric `out` is faster if it is large, and must be the same part of the same buffer on all ranks.
        """
        chosen = _streams.choose("all_gather", self._gpu, stream, x, out)
        self._core.all_gather(x, out, sizes, algorithm, max_blocks, chosen)
        return out

    def reduce_scatter(
        self,
        x: Array,
        out: _A,
        op: ReduceOp = "sum",
        *,
        sizes: Sequence[int] | None = None,
        algorithm: ShardAlgorithm = "automatic",
        max_blocks: int = 0,
        stream: object = None,
    ) -> _A:
        """Puts this rank's shard of what `all_reduce` would give into `out`, and returns that. Collective.

        The shapes and `sizes` are those of `all_gather`, the other way round. `out` may be this rank's shard of `x`.
        A symmetric `x` is faster if it is large, and must be the same part of the same buffer on all ranks.
        """
        chosen = _streams.choose("reduce_scatter", self._gpu, stream, x, out)
        self._core.reduce_scatter(x, out, op, sizes, algorithm, max_blocks, chosen)
        return out

    def all_to_all(
        self,
        x: Array,
        out: _A,
        *,
        splits: Array | None = None,
        received_splits: Array | None = None,
        algorithm: ShardAlgorithm = "automatic",
        max_blocks: int = 0,
        stream: object = None,
    ) -> _A:
        """Cuts axis 0 into equal parts: part j of rank i's `x` is part i of rank j's `out`. Returns it. Collective.

        `splits` is an array on the communicator's device, with an int64 for each rank: how many rows go to it. The
        host never reads it. What comes is packed at the start of `out`, and `received_splits` gets the rows from each
        rank. If they overflow `out`, the communicator fails with InvalidArgument.

        A symmetric `out` is faster if it is large, and must be the same part of the same buffer on all ranks.
        """
        chosen = _streams.choose("all_to_all", self._gpu, stream, x, out, splits, received_splits)
        self._core.all_to_all(x, out, splits, received_splits, algorithm, max_blocks, chosen)
        return out
