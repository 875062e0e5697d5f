"""One rank's exchanges with the stages before and after it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

import torch
from torch import Tensor
from typing_extensions import Unpack

from peerheap._communicator import Communicator
from peerheap._errors import refusal, wrong_type
from peerheap._messages import Recv, Request, Send

Shape = Sequence[int] | None


class Keywords(TypedDict, total=False):
    dtype: torch.dtype | None
    async_comm: bool
    sync_batch_comm: bool
    batch_p2p_comm: bool
    sequence_parallel_enabled: bool
    timers: object


@dataclass
class Transfer:
    """An exchange that is under way."""

    stage: "Stage"
    request: Request
    synchronizes: bool
    waited: bool = False

    def finish(self) -> None:
        if self.waited:
            return
        self.request.wait()
        self.waited = True
        if self.synchronizes:
            if self.stage.comm.device != "cpu":
                torch.cuda.synchronize(self.stage.comm.device)
            self.stage.comm.synchronize()


class FutureTensor:
    """A tensor that is being received, from an exchange with `async_comm`."""

    def __init__(self, tensor: Tensor, transfer: Transfer) -> None:
        self._tensor, self._transfer = tensor, transfer

    def get(self) -> Tensor:
        """The tensor, with the current stream ordered after its exchange."""
        self._transfer.waited = self._transfer.waited and self._transfer.synchronizes  # each caller's stream must wait
        self._transfer.finish()
        return self._tensor


class Stage:
    """The pipeline stage of this rank. Rank 0 of `comm` is the first, and the ring closes behind the last.

    Activations travel with `tag` and gradients with `tag + 1`, so they cannot cross when both neighbours are one rank.
    Received tensors are new, have `tensor_shape`, and require a gradient if their dtype can. None is not sent.

    Every exchange is one batch on the current stream, and takes these keywords:
        dtype: Of what it receives. None means float32.
        async_comm: Gives a FutureTensor for each receive, and does not wait for sends.
        sync_batch_comm: Synchronises the whole device after the wait, which is never needed.
        batch_p2p_comm, sequence_parallel_enabled, timers: Have no effect, and nor has apex's switch for scatter-gather.
    With `overlap_p2p_comm`, the ring's exchanges return a list of requests as well, for you to wait for.
    """

    def __init__(self, comm: Communicator, tag: int = 32766) -> None:
        if not isinstance(comm, Communicator):
            raise wrong_type("Stage", "comm", comm, "a Communicator")
        if not isinstance(tag, int):
            raise wrong_type("Stage", "tag", tag, "an integer")
        if not 0 <= tag <= 2**31 - 2:
            raise refusal("Stage", f"tag is {tag}, and must be from 0 to {2**31 - 2}")
        self._comm, self._tag = comm, tag
        self._previous, self._next = (comm.rank - 1) % comm.size, (comm.rank + 1) % comm.size

    @property
    def comm(self) -> Communicator:
        return self._comm

    @property
    def is_first(self) -> bool:
        return self._comm.rank == 0

    @property
    def is_last(self) -> bool:
        return self._comm.rank == self._comm.size - 1

    def recv_forward(
        self,
        tensor_shape: Shape,
        override_scatter_gather_tensors_in_pipeline: bool = False,
        **keywords: Unpack[Keywords],
    ) -> Any:
        """The previous stage's output; None on the first stage."""
        return self._exchange(None, None, not self.is_first, False, tensor_shape, keywords)[0]

    def recv_backward(self, tensor_shape: Shape, **keywords: Unpack[Keywords]) -> Any:
        """The gradient from the next stage; None on the last stage."""
        return self._exchange(None, None, False, not self.is_last, tensor_shape, keywords)[1]

    def send_forward(
        self,
        output_tensor: Tensor | None,
        override_scatter_gather_tensors_in_pipeline: bool = False,
        tensor_shape: Shape = None,
        **keywords: Unpack[Keywords],
    ) -> None:
        """Does nothing on the last stage."""
        self._exchange(None if self.is_last else output_tensor, None, False, False, tensor_shape, keywords)

    def send_backward(
        self, input_tensor_grad: Tensor | None, tensor_shape: Shape = None, **keywords: Unpack[Keywords]
    ) -> None:
        """Does nothing on the first stage."""
        self._exchange(None, None if self.is_first else input_tensor_grad, False, False, tensor_shape, keywords)

    def send_forward_recv_backward(
        self, output_tensor: Tensor | None, tensor_shape: Shape, **keywords: Unpack[Keywords]
    ) -> Any:
        """Both with the next stage; None on the last stage."""
        output = None if self.is_last else output_tensor
        return self._exchange(output, None, False, not self.is_last, tensor_shape, keywords)[1]

    def send_backward_recv_forward(
        self, input_tensor_grad: Tensor | None, tensor_shape: Shape, **keywords: Unpack[Keywords]
    ) -> Any:
        """Both with the previous stage; None on the first stage."""
        gradient = None if self.is_first else input_tensor_grad
        return self._exchange(None, gradient, not self.is_first, False, tensor_shape, keywords)[0]

    def send_forward_recv_forward(
        self,
        output_tensor: Tensor | None,
        recv_prev: bool,
        tensor_shape: Shape,
        *,
        overlap_p2p_comm: bool = False,
        **keywords: Unpack[Keywords],
    ) -> Any:
        """Round the ring: what the previous stage sent, if it is asked for."""
        x, _, requests = self._exchange(output_tensor, None, recv_prev, False, tensor_shape, keywords, overlap_p2p_comm)
        return (x, requests) if overlap_p2p_comm else x

    def send_backward_recv_backward(
        self,
        input_tensor_grad: Tensor | None,
        recv_next: bool,
        tensor_shape: Shape,
        *,
        overlap_p2p_comm: bool = False,
        **keywords: Unpack[Keywords],
    ) -> Any:
        """Round the ring: what the next stage sent, if it is asked for."""
        _, gradient, requests = self._exchange(
            None, input_tensor_grad, False, recv_next, tensor_shape, keywords, overlap_p2p_comm
        )
        return (gradient, requests) if overlap_p2p_comm else gradient

    def send_forward_backward_recv_forward_backward(
        self,
        output_tensor: Tensor | None,
        input_tensor_grad: Tensor | None,
        recv_prev: bool,
        recv_next: bool,
        tensor_shape: Shape,
        *,
        overlap_p2p_comm: bool = False,
        **keywords: Unpack[Keywords],
    ) -> Any:
        """Both ways round the ring: what the previous stage sent, and what the next did."""
        result = self._exchange(
            output_tensor, input_tensor_grad, recv_prev, recv_next, tensor_shape, keywords, overlap_p2p_comm
        )
        return result if overlap_p2p_comm else result[:2]

    def _exchange(
        self,
        output: Tensor | None,
        gradient: Tensor | None,
        from_previous: bool,
        from_next: bool,
        shape: Shape,
        keywords: Keywords,
        overlap: bool = False,
    ) -> tuple[Any, Any, list[Request]]:
        for name in keywords.keys() - Keywords.__optional_keys__:
            raise TypeError(f"a pipeline exchange has no keyword {name!r}")
        wanted = [forward for forward, asked in ((True, from_previous), (False, from_next)) if asked]
        sent = [(forward, x) for forward, x in ((True, output), (False, gradient)) if x is not None]
        if not sent and not wanted:
            return None, None, []
        tensors, transfer = self._begin(
            sent, wanted, shape, keywords.get("dtype"), keywords.get("sync_batch_comm", False)
        )
        futures = keywords.get("async_comm", False)
        if not futures and (transfer.synchronizes or not overlap):
            transfer.finish()
        received = {way: FutureTensor(x, transfer) if futures else x for way, x in zip(wanted, tensors, strict=True)}
        return received.get(True), received.get(False), [transfer.request]

    def _begin(
        self,
        sent: Sequence[tuple[bool, Tensor]],
        wanted: Sequence[bool],
        shape: Shape,
        dtype: torch.dtype | None,
        synchronizes: bool,
    ) -> tuple[list[Tensor], Transfer]:
        """Each message has its direction: True for forward."""
        messages: list[Send | Recv] = []
        for forward, x in sent:
            if not isinstance(x, Tensor):
                raise wrong_type("pipeline", "what is sent", x, "a Tensor or None")
            messages.append(
                Send(x.detach().contiguous(), self._next if forward else self._previous, self._tag_of(forward))
            )
        tensors = []
        for forward in wanted:
            if shape is None:
                raise refusal("pipeline", "a receive needs its tensor_shape")
            tensors.append(torch.empty(shape, dtype=dtype or torch.float32, device=self._comm.device))
            messages.append(Recv(tensors[-1], self._previous if forward else self._next, self._tag_of(forward)))
        transfer = Transfer(self, self._batch(messages), synchronizes)
        return [x.requires_grad_(x.is_floating_point() or x.is_complex()) for x in tensors], transfer

    def _tag_of(self, forward: bool) -> int:
        return self._tag if forward else self._tag + 1

    def _batch(self, messages: list[Send | Recv]) -> Request:
        return self._comm.batch(messages)
