"""Runs the microbatches of one training step through the stages."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from peerheap import _streams
from peerheap._errors import refusal, wrong_type
from peerheap.pipeline._stage import Stage
from peerheap.pipeline._timetable import Pass, source, timetable

Forward = Callable[[Tensor | None, int], Tensor]


def one_f_one_b(
    stage: Stage,
    forward: Forward,
    microbatches: int,
    tensor_shape: Sequence[int],
    *,
    dtype: torch.dtype | None = None,
    forward_only: bool = False,
    sync_batch_comm: bool = False,
) -> list[Tensor]:
    """Runs all microbatches forward and backward, and so adds to the parameters' gradients. All stages call it alike.

    A stage holds the activations of at most as many microbatches as there are stages from it to the last.

    Args:
        forward: Called as `forward(x, microbatch)`, where `x` is None on the first stage. It returns a new tensor of
            `tensor_shape` and `dtype` (None means float32), or on the last stage the loss.
        forward_only: Leaves out the backward passes. `forward` may then reuse its result on all but the last
            stage, which may return any tensor.
        sync_batch_comm: Synchronises the whole device after each exchange, which is never needed.

    Returns:
        The detached losses in the order of the microbatches on the last stage, and an empty list on the others.
    """
    return _run("one_f_one_b", stage, [forward], microbatches, tensor_shape, dtype, forward_only, sync_batch_comm)


def interleaved(
    stage: Stage,
    chunks: Sequence[Forward],
    microbatches: int,
    tensor_shape: Sequence[int],
    *,
    dtype: torch.dtype | None = None,
    forward_only: bool = False,
    sync_batch_comm: bool = False,
) -> list[Tensor]:
    """`one_f_one_b` for a model that goes round the stages several times, which leaves them idle for less of a step.

    Chunk `c` of rank `r` is part `c * size + r` of the model. `microbatches` must be a multiple of the stages.
    """
    if not isinstance(chunks, Sequence):
        raise wrong_type("interleaved", "chunks", chunks, "a sequence of functions")
    return _run("interleaved", stage, chunks, microbatches, tensor_shape, dtype, forward_only, sync_batch_comm)


def _check(name: str, stage: Stage, chunks: Sequence[Forward], microbatches: int) -> None:
    if not isinstance(stage, Stage):
        raise wrong_type(name, "stage", stage, "a Stage")
    if not chunks:
        raise refusal(name, "there must be at least one chunk")
    for chunk in chunks:
        if not callable(chunk):
            raise wrong_type(name, "a forward function", chunk, "callable")
    if not isinstance(microbatches, int):
        raise wrong_type(name, "microbatches", microbatches, "an integer")
    if microbatches < 1:
        raise refusal(name, f"microbatches is {microbatches}, and must be at least 1")
    if len(chunks) > 1 and microbatches % stage.comm.size:
        raise refusal(name, f"{microbatches} microbatches are no multiple of {stage.comm.size} stages")


def _backward(name: str, work: Pass, x: Tensor | None, output: Tensor, gradient: Tensor | None) -> Tensor | None:
    if output.requires_grad:  # a first stage may be frozen
        torch.autograd.backward(output, None if gradient is None else gradient.detach())
    if x is None:
        return None
    if x.requires_grad and x.grad is None:
        raise refusal(
            name,
            f"no gradient reached the input of chunk {work.chunk}. Its function must use x unless that is None, "
            "and without autograd the call needs forward_only",
        )
    return torch.zeros_like(x) if x.grad is None else x.grad  # integers have none


def _run(
    name: str,
    stage: Stage,
    chunks: Sequence[Forward],
    microbatches: int,
    shape: Sequence[int],
    dtype: torch.dtype | None,
    forward_only: bool,
    synchronizes: bool,
) -> list[Tensor]:
    _check(name, stage, chunks, microbatches)
    rank, stages = stage.comm.rank, stage.comm.size
    promised = (tuple(shape), dtype or torch.float32)
    inputs: dict[Pass, Tensor] = {}
    saved: dict[Pass, tuple[Tensor | None, Tensor]] = {}
    unsent: list[tuple[bool, Tensor]] = []
    losses = []

    stream = _streams.choose(name, stage.comm._gpu, None)
    stage.comm._core.open_step(stage._tag, microbatches, len(chunks), bool(forward_only), stream)
    for slot in timetable(stages, len(chunks), microbatches, bool(forward_only))[rank]:
        work, transfers = slot.work, []
        # Between machines, a batch's messages can hold each other up.
        for sends, arrivals in slot.in_turn(bool(unsent)) if stage.comm.machines > 1 else [(True, slot.arrivals)]:
            if not arrivals and not (sends and unsent):
                continue
            directions = [each.forward for each in arrivals]
            tensors, transfer = stage._begin(unsent if sends else [], directions, shape, dtype, synchronizes)
            inputs.update(zip(arrivals, tensors, strict=True))
            transfers.append(transfer)
            # Or else it runs beside the pass. Without a backward pass, the function may reuse the tensor that is sent.
            if synchronizes or forward_only or work in arrivals:
                transfer.finish()

        x, undone = inputs.pop(work, None), work._replace(forward=not work.forward)
        if work.forward:
            output = chunks[work.chunk](x, work.microbatch)
            if not isinstance(output, Tensor):
                raise wrong_type(name, "the result of a forward function", output, "a Tensor")
            if not forward_only:
                saved[undone] = (x, output)
            if source(rank, undone, stages, len(chunks)) is None:
                losses.append(output.detach())
                unsent = []
            elif (tuple(output.shape), output.dtype) != promised:
                raise refusal(
                    name,
                    f"chunk {work.chunk} gave {tuple(output.shape)} of {output.dtype}, "
                    f"where tensor_shape and dtype say {promised[0]} of {promised[1]}",
                )
            else:
                unsent = [(True, output)]
        else:
            gradient = _backward(name, work, *saved.pop(work), x)
            unsent = [] if gradient is None else [(False, gradient)]
        for transfer in transfers:
            transfer.finish()

    if unsent:
        stage._begin(unsent, [], shape, dtype, synchronizes)[1].finish()
    return losses
