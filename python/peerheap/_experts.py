"""A plan for sending tokens to their experts, and summing the results."""

import itertools
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, NoReturn

from peerheap import _arrays, _streams
from peerheap._arrays import Array
from peerheap._core import ExpertPlan
from peerheap._errors import refusal, wrong_type

if TYPE_CHECKING:
    from peerheap._communicator import Communicator

ExpertLayout = Literal["packed", "padded"]
FP8_GROUP = 128
WHOLE, BEGIN, END = range(3)

# A compiled graph can hold a plan only by name.
by_name: "weakref.WeakValueDictionary[str, Experts]" = weakref.WeakValueDictionary()
_numbers = itertools.count()


class Routed(NamedTuple):
    """What `Experts.dispatch` gives. The arrays are of the framework of its `x`."""

    tokens: Any
    """[capacity, hidden], or padded [local experts, capacity, hidden]: by expert, then source rank, then token."""
    offsets: Any
    """int32 [local experts]: the row at which each expert's rows end, as a grouped matmul takes them."""
    counts: Any
    """int32 [local experts]: how many rows each has, without the zeros that `alignment` adds."""
    scales: Any
    """With `fp8`, a float32 for each 128 values of `tokens`. Otherwise None."""
    route: Any
    """Tells `combine` where each row came from."""
    expert_ids: Any
    """Those that were dispatched."""


class Experts:
    """A plan from `Communicator.experts`. Each call is one launch, on a stream as for the communicator's own.

    One thread at a time may use a plan, and it must outlive the CUDA graphs that use it.
    """

    __module__ = "peerheap"
    first_expert: int
    local_experts: int
    capacity: int
    workspace_bytes: int
    """The memory that the plan holds on this rank."""

    _comm: "Communicator"
    _core: ExpertPlan
    _name: str
    _dtype: str
    _hidden: int
    _fp8: bool
    _rows: tuple[int, ...]
    _route_size: int
    _begun: tuple[str, Callable[[int, object], Any]] | None = None

    def __init__(self) -> None:
        raise TypeError("an Experts comes from Communicator.experts")

    @classmethod
    def _of(cls, comm: "Communicator", core: ExpertPlan, hidden: int, dtype: str, layout: str, fp8: bool) -> "Experts":
        plan = cls.__new__(cls)
        plan._comm, plan._core, plan._name = comm, core, f"experts{next(_numbers)}"
        plan.first_expert, plan.local_experts = core.first_expert, core.local_experts
        plan.capacity, plan.workspace_bytes, plan._route_size = core.capacity, core.workspace_bytes, core.route_size
        plan._hidden, plan._dtype, plan._fp8 = int(hidden), dtype, fp8
        plan._rows = (core.local_experts, core.capacity) if layout == "padded" else (core.capacity,)
        by_name[plan._name] = plan
        return plan

    def _new_routed(self, x: Any, expert_ids: Any, stream: object = None) -> Routed:
        new = _arrays.allocator("experts.dispatch", x, stream)
        return Routed(
            new((*self._rows, self._hidden), "float8_e4m3fn" if self._fp8 else self._dtype),
            new((self.local_experts,), "int32"),
            new((self.local_experts,), "int32"),
            new((*self._rows, self._hidden // FP8_GROUP), "float32") if self._fp8 else None,
            new((self._route_size,), "int32"),
            expert_ids,
        )

    def _dispatcher(
        self, x: Array, expert_ids: Array, out: Routed | None, stream: object, weights: Array | None = None
    ) -> Callable[[int, object], Routed]:
        operation = "experts.dispatch"
        _arrays.check_no_gradient(operation, "peerheap.torch.dispatch", x=x)
        if out is not None and not isinstance(out, Routed):
            raise wrong_type(operation, "out", out, "a Routed")
        routed = self._new_routed(x, expert_ids, stream) if out is None else out._replace(expert_ids=expert_ids)
        arrays = x, expert_ids, weights, routed.tokens, routed.offsets, routed.counts, routed.route, routed.scales

        def run(half: int, stream: object) -> Routed:
            chosen = _streams.choose(operation, self._comm._gpu, stream, *arrays)
            self._core.dispatch(self._comm._core, half, *arrays, chosen)
            return routed

        return run

    def _combiner(
        self, routed: Routed, expert_out: Array, weights: Array | None, out: Any, stream: object, parts: Any = None
    ) -> Callable[[int, object], Any]:
        operation = "experts.combine"
        if not isinstance(routed, Routed):
            raise wrong_type(operation, "routed", routed, "what dispatch gave")
        _arrays.check_no_gradient(operation, "peerheap.torch.combine", expert_out=expert_out, weights=weights)
        if out is None:
            new = _arrays.allocator(operation, expert_out, stream)
            out = new((routed.expert_ids.shape[0], self._hidden), self._dtype)
        arrays = routed.route, expert_out, weights, out, parts

        def run(half: int, stream: object) -> Any:
            chosen = _streams.choose(operation, self._comm._gpu, stream, *arrays)
            self._core.combine(self._comm._core, half, *arrays, chosen)
            return out

        return run

    def _begin(self, name: str, run: Callable[[int, object], Any], stream: object) -> None:
        run(BEGIN, stream)
        self._begun = name, run

    def _end(self, name: str, stream: object) -> Any:
        if self._begun is None or self._begun[0] != name:
            raise refusal(f"experts.{name}", f"this plan has not begun a {name}")
        result = self._begun[1](END, stream)
        self._begun = None
        return result

    def dispatch(self, x: Array, expert_ids: Array, *, out: Routed | None = None, stream: object = None) -> Routed:
        """Sends each token to the ranks that own its experts, and gives the rows of this rank's. Collective.

        Args:
            x: [tokens, hidden]. Ranks may differ in their tokens.
            expert_ids: int32 or int64 [tokens, top_k], where -1 is no expert. Any other id that is out of range fails
                the communicator.
            out: An earlier result, whose arrays are then written in place of new ones.
        """
        return self._dispatcher(x, expert_ids, out, stream)(WHOLE, stream)

    def combine(
        self, routed: Routed, expert_out: Array, weights: Array | None, *, out: Any = None, stream: object = None
    ) -> Any:
        """Sends each row of `expert_out` back, and gives each token's weighted sum, [tokens, hidden]. Collective.

        The products are added in top-k order in fp32, and the sum is rounded once.

        Args:
            expert_out: Laid out as `routed.tokens`, in the plan's dtype.
            weights: [tokens, top_k], in float32 or the plan's dtype. With None, all are 1.
        """
        return self._combiner(routed, expert_out, weights, out, stream)(WHOLE, stream)

    def begin_dispatch(self, x: Array, expert_ids: Array, *, out: Routed | None = None, stream: object = None) -> None:
        """The first half of `dispatch`: sends, and waits for nobody."""
        self._begin("dispatch", self._dispatcher(x, expert_ids, out, stream), stream)

    def end_dispatch(self, *, stream: object = None) -> Routed:
        """The second half, which must be this plan's next call. Collective."""
        routed: Routed = self._end("dispatch", stream)
        return routed

    def begin_combine(
        self, routed: Routed, expert_out: Array, weights: Array | None, *, out: Any = None, stream: object = None
    ) -> None:
        """The first half of `combine`. Its arrays must stay as they are until the second."""
        self._begin("combine", self._combiner(routed, expert_out, weights, out, stream), stream)

    def end_combine(self, *, stream: object = None) -> Any:
        """The second half, which must be this plan's next call. Collective."""
        return self._end("combine", stream)

    def __deepcopy__(self, memo: object) -> "Experts":
        """The copy of a model that holds a plan shares it."""
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("an Experts cannot be pickled or copied; each rank calls Communicator.experts")
