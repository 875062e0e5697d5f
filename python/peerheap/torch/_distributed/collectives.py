"""torch.distributed's collectives on a communicator, for tensors of any strides and dtype."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from peerheap import _core
from peerheap._collectives import ReduceOp
from peerheap._communicator import Communicator
from peerheap._errors import refusal
from peerheap._messages import Recv, Send
from peerheap.torch._distributed.threads import LARGE_BYTES

OWN_TAG = 2**31 - 1
"""For the collectives that are made of messages. Users' tags stay below it."""

_Kind: Any = dist.ReduceOp.RedOpType
_OPS: dict[Any, ReduceOp] = {
    _Kind.SUM: "sum",
    _Kind.AVG: "average",
    _Kind.MIN: "min",
    _Kind.MAX: "max",
    _Kind.PRODUCT: "product",
    _Kind.PREMUL_SUM: "sum",
}
_BITWISE = {_Kind.BAND: torch.bitwise_and, _Kind.BOR: torch.bitwise_or, _Kind.BXOR: torch.bitwise_xor}
_NATIVE = {it for name, it in vars(torch).items() if isinstance(it, torch.dtype) and _core.can_reduce(name)}
_NARROW = (torch.bool, torch.int8, torch.uint8, torch.int16)


def flat(x: Tensor) -> Tensor:
    """Its elements in row-major order: a view if they lie so."""
    if x.requires_grad:
        x = x.detach()
    if not x.is_contiguous() or x.is_conj() or x.is_neg():
        x = x.resolve_conj().resolve_neg().contiguous()
    return x if x.dim() == 1 else x.view(-1)


def overlap(a: Tensor, b: Tensor) -> bool:
    """Of two that are contiguous."""
    return a.data_ptr() < b.data_ptr() + b.nbytes and b.data_ptr() < a.data_ptr() + a.nbytes


def is_misplaced(comm: Communicator, shard: Tensor, whole: Tensor) -> bool:
    """Whether the shard lies in the whole, but not in this rank's place."""
    return overlap(shard, whole) and shard.data_ptr() != whole.data_ptr() + comm.rank * shard.nbytes


def store(x: Tensor, values: Tensor) -> None:
    """Unless `values` is a view of `x` from `flat`."""
    if values.data_ptr() != x.data_ptr():
        x.detach().copy_(values.view(x.shape))


@contextlib.contextmanager
def writing(x: Tensor) -> Iterator[Tensor]:
    values = flat(x)
    yield values
    store(x, values)


class Reduction:
    """A ReduceOp on a dtype, in terms of what a communicator can reduce."""

    def __init__(self, operation: str, op: Any, dtype: torch.dtype) -> None:
        self.kind, self.dtype = op.op, dtype
        self.factor = op.__getstate__()[1] if self.kind == _Kind.PREMUL_SUM else None
        if dtype not in _NATIVE and dtype not in _NARROW:
            raise refusal(operation, f"it cannot reduce {dtype}")
        if self.kind in _BITWISE and dtype.is_floating_point:
            raise refusal(operation, f"{self.kind.name} takes integers or bool, not {dtype}")
        if self.kind not in _OPS and self.kind not in _BITWISE:
            raise refusal(operation, f"it has no ReduceOp {self.kind.name}")
        if dtype == torch.bool and self.kind == _Kind.AVG:
            raise refusal(operation, "it has no average of bool")

    def run(
        self, comm: Communicator, x: Tensor, out: Tensor, collective: Callable[[Tensor, Tensor, ReduceOp], Any]
    ) -> None:
        """`collective` takes the flat `x` and `out`, or stand-ins for them."""
        op = _OPS.get(self.kind, "max")
        if self.kind in _BITWISE:
            # All ranks then have the result, and the collective only puts it where it is wanted.
            every = comm.all_gather(x, x.new_empty(comm.size, len(x)))
            x = functools.reduce(_BITWISE[self.kind], every.unbind())
        elif self.factor is not None:
            x = (x * self.factor).to(self.dtype)
        if self.dtype in _NATIVE:
            collective(x, out, op)
            return
        # Sums and products wrap to the same bits either way.
        wide = out.to(torch.int32)
        collective(x.to(torch.int32), wide, op)
        out.copy_(wide)


def all_reduce(comm: Communicator, x: Tensor, how: Reduction, cpu_threads: int) -> None:
    values = flat(x)
    shares = values.is_cpu and values.nbytes >= LARGE_BYTES
    how.run(
        comm, values, values, functools.partial(comm.all_reduce, max_blocks=cpu_threads) if shares else comm.all_reduce
    )
    store(x, values)


def reduce(comm: Communicator, x: Tensor, root: int, how: Reduction) -> None:
    with writing(x) as values:
        how.run(comm, values, values, lambda source, out, op: comm.reduce(source, root, out, op))


def broadcast(comm: Communicator, x: Tensor, root: int) -> None:
    if comm.rank == root:  # whose tensor may be one that cannot be written, such as an expanded one
        comm.broadcast(flat(x), root)
        return
    with writing(x) as values:
        comm.broadcast(values, root)


def all_gather_into(comm: Communicator, out: Tensor, x: Tensor) -> None:
    with writing(out) as whole:
        shard = flat(x)
        comm.all_gather(shard.clone() if is_misplaced(comm, shard, whole) else shard, whole)


def all_gather(comm: Communicator, outs: Sequence[Tensor], x: Tensor) -> None:
    sizes = [out.numel() for out in outs]
    whole = comm.all_gather(flat(x), x.new_empty(sum(sizes)), sizes=sizes)
    for out, part in zip(outs, whole.split(sizes), strict=True):
        store(out, part)


def reduce_scatter(comm: Communicator, out: Tensor, parts: Tensor | Sequence[Tensor], how: Reduction) -> None:
    sizes = None if isinstance(parts, Tensor) else [part.numel() for part in parts]
    whole = flat(parts) if isinstance(parts, Tensor) else torch.cat([flat(part) for part in parts])
    shard = flat(out)
    if is_misplaced(comm, shard, whole):
        shard = torch.empty_like(shard)
    how.run(comm, whole, shard, functools.partial(comm.reduce_scatter, sizes=sizes))
    store(out, shard)


def exchange(comm: Communicator, outs: dict[int, Tensor], sent: dict[int, Tensor]) -> None:
    """One message to and from each rank that is named. Empty ones go too, so that a size that differs is an error."""
    with contextlib.ExitStack() as stack:
        messages: list[Send | Recv] = [Send(flat(x), peer, OWN_TAG) for peer, x in sent.items() if peer != comm.rank]
        for peer, out in outs.items():
            if peer != comm.rank:
                messages.append(Recv(stack.enter_context(writing(out)), peer, OWN_TAG))
            else:
                out.detach().copy_(sent[peer].detach().reshape(out.shape))
        comm.batch(messages).wait()


def gather_into(comm: Communicator, out: Tensor, x: Tensor, root: int) -> None:
    if comm.rank != root:
        exchange(comm, {}, {root: x})
        return
    with writing(out) as whole:
        shard = flat(x)
        own = shard.clone() if is_misplaced(comm, shard, whole) else shard
        exchange(comm, dict(enumerate(whole.view(comm.size, len(shard)))), {root: own})


def all_to_all(comm: Communicator, out: Tensor, x: Tensor, out_rows: Sequence[int], rows: Sequence[int]) -> None:
    """Ranks cannot tell whether the others' splits are even, so all must give theirs, or none."""
    with writing(out) as values:
        source = flat(x)
        if overlap(source, values):
            source = source.clone()
        if not out_rows and not rows:
            comm.all_to_all(source, values)
            return

        def parts(whole: Tensor, shape: torch.Size, splits: Sequence[int]) -> dict[int, Tensor]:
            return dict(enumerate(whole.view(shape).split(list(splits) or [shape[0] // comm.size] * comm.size)))

        exchange(comm, parts(values, out.shape, out_rows), parts(source, x.shape, rows))
