"""apex's halo exchangers. All that communicate use peerheap's one-launch exchange."""

from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch import Tensor

from peerheap._errors import Mismatch, refusal, wrong_type
from peerheap._halo import Halo
from peerheap.compat.apex._ranks import join, own_rank

_KEPT = 32  # plans


class _Row:
    """Ranks in a row, whose two ends get zeros."""

    def __init__(self, operation: str, ranks: Sequence[int], rank_in_group: int) -> None:
        if not 0 <= rank_in_group < len(ranks) or ranks[rank_in_group] != own_rank(operation):
            raise refusal(
                operation, f"this is rank {own_rank(operation)}, and not entry {rank_in_group} of {list(ranks)}"
            )
        self._comm = join(operation, ranks)
        # Ranks plan and evict together, so the key is only what all see alike. Strides are each rank's own.
        self._by_face: OrderedDict[object, tuple[Halo, dict[object, Halo]]] = OrderedDict()
        self._captured: set[Halo] = set()

    def exchange(self, *given: Tensor) -> None:
        """Takes the left input, the left and right outputs, and the right input."""
        comm, rows = self._comm, [row.detach() if row.requires_grad else row for row in given]
        capturing = comm.device != "cpu" and torch.cuda.is_current_stream_capturing()
        face, strides = (rows[1].shape, rows[1].dtype), tuple(row.stride() for row in rows)
        if capturing and (face not in self._by_face or strides not in self._by_face[face][1]):
            raise refusal("halo", "a CUDA graph cannot capture the first exchange of a shape; make one call before")
        if face not in self._by_face:
            self._by_face[face] = self._plan(rows[1]), {}
            if len(self._by_face) > _KEPT:
                self._by_face.popitem(last=False)
        self._by_face.move_to_end(face)

        plan, by_strides = self._by_face[face]
        if strides not in by_strides:
            if len(by_strides) == _KEPT:
                by_strides.clear()
            by_strides[strides] = Halo._of(comm, plan._core.for_rows(comm._core, rows))
        if capturing:
            self._captured.add(by_strides[strides])
        by_strides[strides].exchange(rows)

    def _plan(self, face: Tensor) -> Halo:
        comm, axes = self._comm, face.dim()
        if axes > 4:
            raise refusal("halo", f"a halo has shape {tuple(face.shape)}, and may have at most 4 axes")
        try:
            comm.barrier()  # a rank that knows its shape is in an exchange instead, and both are told at once
            comm.synchronize()
        except Mismatch as error:
            error.args = (f"only some ranks have halos of the new shape {tuple(face.shape)}: {error}",)
            raise
        like = torch.empty_like(face, device="meta")
        field = face.new_empty_strided((4, *face.shape), (face.numel(), *like.stride()))
        return comm.halo(field, (comm.size, *[1] * axes), (1, *[0] * axes), boundary="zero")


class PeerHaloExchanger1d:
    """Fills the halos of a tensor that is padded by `half_halo` along its height or width. It needs no pool."""

    def __init__(self, ranks: Sequence[int], rank_in_group: int, peer_pool: object, half_halo: int) -> None:
        if half_halo < 1:
            raise refusal("PeerHaloExchanger1d", f"half_halo is {half_halo}, and must be at least 1")
        self._row = _Row("PeerHaloExchanger1d", ranks, rank_in_group)
        self.ranks, self.peer_rank, self.peer_group_size = ranks, rank_in_group, len(ranks)
        self.peer_pool, self.half_halo = peer_pool, half_halo
        self.low_neighbor, self.high_neighbor = (rank_in_group - 1) % len(ranks), (rank_in_group + 1) % len(ranks)
        self.low_zero, self.high_zero = rank_in_group == 0, rank_in_group == len(ranks) - 1

    def __call__(
        self, y: Tensor, H_split: bool = True, explicit_nhwc: bool = False, numSM: int = 0, diagnostics: bool = False
    ) -> None:
        """In place. The plan chooses the blocks, so `numSM` is ignored, and so is `diagnostics`."""
        if not isinstance(y, Tensor):
            raise wrong_type("PeerHaloExchanger1d", "y", y, "a Tensor")
        axis, width = (1 if explicit_nhwc else 2) + (0 if H_split else 1), self.half_halo
        if y.dim() != 4 or y.shape[axis] < 3 * width:
            raise refusal(
                "PeerHaloExchanger1d",
                f"y has shape {tuple(y.shape)}, and needs 4 axes, "
                f"of which axis {axis} has two halos of {width} and an interior as wide",
            )
        starts = (0, width, y.shape[axis] - 2 * width, y.shape[axis] - width)
        self._row.exchange(*(y.narrow(axis, start, width) for start in starts))


class HaloExchanger:
    """The base of the four below."""

    def __init__(self, ranks: Sequence[int], rank_in_group: int) -> None:
        self.ranks, self.rank_in_group, self.group_size = ranks, rank_in_group, len(ranks)
        self.left_zero, self.right_zero = rank_in_group == 0, rank_in_group == len(ranks) - 1
        self.left_rank = -1 if self.left_zero else ranks[rank_in_group - 1]
        self.right_rank = -1 if self.right_zero else ranks[rank_in_group + 1]
        self.wrap_around_left_rank_in_group = (rank_in_group - 1) % len(ranks)
        self.wrap_around_right_rank_in_group = (rank_in_group + 1) % len(ranks)
        streams = [torch.cuda.Stream() if torch.cuda.is_available() else None for _ in range(3)]
        self.stream1, self.stream2, self.stream3 = streams

    def _exchange(self, left_in: Tensor, left_out: Tensor, right_out: Tensor, right_in: Tensor) -> None:
        left_in.copy_(right_out)
        right_in.copy_(left_out)

    def left_right_halo_exchange(
        self,
        left_output_halo: Tensor,
        right_output_halo: Tensor,
        left_input_halo: Tensor | None = None,
        right_input_halo: Tensor | None = None,
    ) -> tuple[Tensor, Tensor] | None:
        """Sends the outputs, and puts what the neighbours send into the inputs, or else returns it."""
        if left_input_halo is not None and right_input_halo is not None:
            self._exchange(left_input_halo, left_output_halo, right_output_halo, right_input_halo)
            return None
        if left_input_halo is not None or right_input_halo is not None:
            raise refusal("left_right_halo_exchange", "left_input_halo and right_input_halo go together")
        left, right = torch.empty_like(right_output_halo), torch.empty_like(left_output_halo)
        self._exchange(left, left_output_halo, right_output_halo, right)
        return left, right


class HaloExchangerNoComm(HaloExchanger):
    """Swaps this rank's own halos, for timing a model without communication. The results are wrong."""


class HaloExchangerSendRecv(HaloExchanger):
    """Exchanges with the neighbours in `ranks`. The two ends of the row get zeros."""

    def __init__(self, ranks: Sequence[int], rank_in_group: int) -> None:
        self._row = _Row(type(self).__name__, ranks, rank_in_group)
        super().__init__(ranks, rank_in_group)

    def _exchange(self, left_in: Tensor, left_out: Tensor, right_out: Tensor, right_in: Tensor) -> None:
        self._row.exchange(left_in, left_out, right_out, right_in)


class HaloExchangerAllGather(HaloExchangerSendRecv):
    """The same. It does not need the process group `comm`."""

    def __init__(self, ranks: Sequence[int], rank_in_group: int, comm: object) -> None:
        super().__init__(ranks, rank_in_group)
        self.comm = comm


class HaloExchangerPeer(HaloExchangerSendRecv):
    """The same. It takes nothing from the pool, reads the layout from the strides, and chooses its own blocks."""

    def __init__(
        self, ranks: Sequence[int], rank_in_group: int, peer_pool: object, explicit_nhwc: bool, numSM: int = 0
    ) -> None:
        super().__init__(ranks, rank_in_group)
        self.peer_pool, self.explicit_nhwc, self.numSM, self.diagnostics = peer_pool, explicit_nhwc, numSM, False
