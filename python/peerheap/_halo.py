"""A plan for exchanging halos."""

import itertools
import weakref
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal, NoReturn

from peerheap import _streams
from peerheap._arrays import Array, check_no_gradient
from peerheap._core import HaloPlan, Rank
from peerheap._errors import InvalidArgument, refusal, wrong_type

if TYPE_CHECKING:
    from peerheap._communicator import Communicator

Boundary = Literal["keep", "zero"]
Fields = Array | Sequence[Array]

# A compiled graph can hold a plan only by name.
by_name: "weakref.WeakValueDictionary[str, Halo]" = weakref.WeakValueDictionary()
_numbers = itertools.count()


def _listed(field: Any) -> list[Any]:
    return list(field) if isinstance(field, list | tuple) else [field]


def _per_axis(name: str, values: Any, axes: int | None = None) -> list[Any]:
    try:
        listed = list(values)
    except TypeError:
        raise wrong_type("halo", name, values, "a sequence with an entry for each axis") from None
    if axes is not None and len(listed) != axes:
        raise refusal("halo", f"{name} has {len(listed)} entries, and grid has {axes}")
    return listed


def _choices(name: str, values: object, axes: int, allowed: tuple[object, ...]) -> list[Any]:
    """From one value for all axes, or one for each."""
    for_all = isinstance(values, str) or not isinstance(values, Iterable)
    listed = [values] * axes if for_all else _per_axis(name, values, axes)
    for value in listed:
        if value not in allowed:
            hint = "; to wrap round, pass periodic=True" if value == "periodic" else ""
            raise refusal("halo", f"{name} has {value!r}, and takes {' or '.join(map(repr, allowed))}{hint}")
    return listed


class Halo:
    """A plan from `Communicator.halo`. Each call is one launch, on a stream as for the communicator's own.

    A call takes any arrays with the planned shapes, strides and dtypes: one, or a list in the planned order. Calls of
    different plans and other collectives mix freely, in the same order on all ranks. One thread at a time may use a
    plan, and it must outlive the CUDA graphs that use it.
    """

    __module__ = "peerheap"
    _comm: "Communicator"
    _core: HaloPlan
    _name: str
    _shape: tuple[int, ...]
    _strides: tuple[int, ...]

    def __init__(self) -> None:
        raise TypeError("a Halo comes from Communicator.halo")

    @classmethod
    def _of(cls, comm: "Communicator", core: HaloPlan) -> "Halo":
        halo = cls.__new__(cls)
        halo._comm, halo._core, halo._name = comm, core, f"halo{next(_numbers)}"
        halo._shape, halo._strides = tuple(core.shape), tuple(core.strides)  # of the first field
        by_name[halo._name] = halo
        return halo

    @classmethod
    def _plan(
        cls,
        comm: "Communicator",
        field: Fields,
        grid: object,
        width: object,
        periodic: object,
        boundary: object,
        corners: bool,
        algorithm: str,
        max_blocks: int,
    ) -> "Halo":
        try:
            ranks = _per_axis("grid", grid)
            widths = _per_axis("width", width, len(ranks))
            wrapping = _choices("periodic", periodic, len(ranks), (False, True))
            beyond = _choices("boundary", boundary, len(ranks), ("keep", "zero"))
        except InvalidArgument as error:
            comm._core.refuse_on_all_ranks("halo", str(error))
            raise
        boundaries = ["periodic" if wraps else other for wraps, other in zip(wrapping, beyond, strict=True)]
        axes = list(zip(ranks, widths, boundaries, strict=True))
        return cls._of(comm, comm._core.halo(_listed(field), axes, bool(corners), algorithm, max_blocks))

    def _arguments(self, operation: str, field: Fields, stream: object) -> tuple[Rank, list[Any], int | None]:
        fields = _listed(field)
        for each in fields:
            check_no_gradient(operation, "peerheap.torch.halo_exchange", field=each)
        return self._comm._core, fields, _streams.choose(operation, self._comm._gpu, stream, *fields)

    def exchange(self, field: Fields, *, stream: object = None) -> None:
        """Fills the halos. Collective."""
        self._core.exchange(*self._arguments("halo.exchange", field, stream))

    def begin(self, field: Fields, *, stream: object = None) -> None:
        """The first half of `exchange`: sends the edges, and waits for nobody. Later work may overwrite them."""
        self._core.begin(*self._arguments("halo.begin", field, stream))

    def end(self, field: Fields, *, stream: object = None) -> None:
        """The second half, which must be this plan's next call: fills the halos. Collective."""
        self._core.end(*self._arguments("halo.end", field, stream))

    def reverse(self, field: Fields, *, stream: object = None) -> None:
        """Adds each halo cell to the cell that it is a copy of, and then sets to zero all that `exchange` would write.

        It is the transpose of `exchange`, for gradients and assembly. Sums go in a fixed order. Collective.
        """
        self._core.reverse(*self._arguments("halo.reverse", field, stream))

    def __deepcopy__(self, memo: object) -> "Halo":
        """The copy of a model that holds a plan shares it."""
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Halo cannot be pickled or copied; each rank calls Communicator.halo")
