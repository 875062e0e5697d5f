"""The process group behind `init_process_group("peerheap")`. Its methods have the names that PyTorch calls."""

# PyTorch's stubs list overloads that its C++ turns into these forms before it calls a subclass.
# mypy: disable-error-code="override"

import functools
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from peerheap._communicator import Communicator
from peerheap._errors import refusal
from peerheap.torch._distributed import batches, collectives
from peerheap.torch._distributed.collectives import Reduction
from peerheap.torch._distributed.joining import Defaults, GroupComms
from peerheap.torch._distributed.threads import spare_threads
from peerheap.torch._distributed.work import CoalescedWork, CpuRunner, GpuRunner, Job, Work

NAME = "peerheap"
_CPU = torch.device("cpu")
Tensors = Sequence[Tensor]


def _lacks(call: str) -> NoReturn:
    raise NotImplementedError(f"the peerheap back end has no {call}")


def _only(operation: str, given: Tensor | Sequence[Any]) -> Any:
    if isinstance(given, Tensor):
        return given
    if len(given) != 1:
        _lacks(f"{operation} of several devices' tensors at once")
    return given[0]


def _each(collective: Callable[..., None], calls: Sequence[tuple[Any, ...]]) -> Job:
    def job(comm: Communicator) -> None:
        for arguments in calls:
            collective(comm, *arguments)

    return job


def _reduction(operation: str, opts: Any, x: Tensor) -> Reduction:
    """PyTorch's own groups also take the operation in place of the options."""
    op = getattr(opts, "reduceOp", dist.ReduceOp.SUM if opts is None else opts)
    return Reduction(
        operation, op if isinstance(op, dist.ReduceOp) and hasattr(op, "op") else dist.ReduceOp(op), x.dtype
    )


@functools.cache
def _guard_rendezvous() -> None:
    """PyTorch's own symmetric memory takes a group's store in C++, where one that is written in Python has a null."""
    memory: Any = torch._C._distributed_c10d._SymmetricMemory
    rendezvous = memory.rendezvous

    def guarded(tensor: Tensor, group_name: Any = None) -> Any:
        if Defaults.memory is None and group_name:
            group = dist.distributed_c10d._resolve_process_group(group_name)
            if isinstance(group, ProcessGroup):
                _lacks("rendezvous of PyTorch's own memory; first call peerheap.torch.use_for_symmetric_memory()")
        return rendezvous(tensor, group_name)

    memory.rendezvous = staticmethod(guarded)


class ProcessGroup(dist.ProcessGroup):
    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg, arg-type]
        self._store, self._rank, self._size = store, rank, size
        self._name = self._description = ""
        self._members = GroupComms(store, rank, size, timeout)
        self._runners: dict[str, CpuRunner | GpuRunner] = {}
        self._open = threading.local()  # the batch that this thread is collecting
        self._on_one_machine, gpu = self._members.survey()
        self._cpu_threads = -self._members.most(-spare_threads(size))  # the fewest
        # Now if possible, since a first call that only some ranks make could not do it.
        if self._on_one_machine:
            self._runner("init", _CPU)
        if gpu is not None:
            self._runner("init", torch.device("cuda", gpu))
        _guard_rendezvous()

    def _runner(self, operation: str, device: torch.device) -> CpuRunner | GpuRunner:
        runner = self._runners.get(device.type)
        if runner is None:
            if device.type not in ("cpu", "cuda"):
                raise refusal(operation, f"the tensors are on {device}, and must be on the CPU or a CUDA device")
            runner = (CpuRunner if device.type == "cpu" else GpuRunner)(self._members.on(device))
            self._runners[device.type] = runner
        return runner

    def _check(self, operation: str, tensors: Tensors) -> torch.device:
        first = tensors[0].device
        for x in tensors:
            if x.layout != torch.strided:
                _lacks(f"{operation} of sparse tensors")
            if x.device != first:
                raise refusal(operation, f"the tensors are on {first} and {x.device}, and must be on one device")
        return first

    def _run(self, operation: str, job: Job, outputs: Tensors, inputs: Tensors, opts: Any) -> Work:
        runner = self._runner(operation, self._check(operation, [*outputs, *inputs]))
        work = runner.run(job, outputs, inputs, getattr(opts, "asyncOp", True))
        if batch := getattr(self._open, "batch", None):
            batch.collectives.append(work)
        return work

    def _check_parts(self, operation: str, parts: Tensors, own: Tensor) -> None:
        """A list with a tensor for each rank."""
        if len(parts) != self._size:
            raise refusal(
                operation, f"the list has {len(parts)} tensors, and must have one for each of {self._size} ranks"
            )
        if any(part.dtype != own.dtype for part in parts) or parts[self._rank].numel() != own.numel():
            raise refusal(
                operation, f"the list must be of {own.dtype}, with {own.numel()} elements in this rank's place"
            )

    def allreduce(self, tensors: Any, opts: Any = None) -> Work:
        return self.allreduce_coalesced([_only("all_reduce", tensors)], opts)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Work:
        calls = [(x, _reduction("all_reduce", opts, x), self._cpu_threads) for x in tensors]
        return self._run("all_reduce", _each(collectives.all_reduce, calls), tensors, [], opts)

    def reduce(self, tensors: Any, opts: Any = None) -> Work:
        x = _only("reduce", tensors)
        root, how = getattr(opts, "rootRank", 0), _reduction("reduce", opts, x)
        return self._run("reduce", lambda comm: collectives.reduce(comm, x, root, how), [x], [], opts)

    def broadcast(self, tensors: Any, opts: Any = None) -> Work:
        x, root = _only("broadcast", tensors), opts if isinstance(opts, int) else getattr(opts, "rootRank", 0)
        return self._run("broadcast", lambda comm: collectives.broadcast(comm, x, root), [x], [], opts)

    def allgather(self, output_tensors: Any, input_tensors: Any, opts: Any = None) -> Work:
        x = _only("all_gather", input_tensors)
        outs = output_tensors if isinstance(input_tensors, Tensor) else _only("all_gather", output_tensors)
        self._check_parts("all_gather", outs, x)
        return self._run("all_gather", lambda comm: collectives.all_gather(comm, outs, x), outs, [x], opts)

    def allgather_coalesced(self, output_lists: Sequence[Tensors], input_list: Tensors, opts: Any = None) -> Work:
        pairs = list(zip(zip(*output_lists, strict=True), input_list, strict=True))
        for outs, x in pairs:
            self._check_parts("all_gather_coalesced", outs, x)
        every = [out for outs in output_lists for out in outs]
        return self._run("all_gather", _each(collectives.all_gather, pairs), every, input_list, opts)

    def _allgather_base(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.allgather_into_tensor_coalesced([output], [input], opts)

    def allgather_into_tensor_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        pairs = list(zip(outputs, inputs, strict=True))
        return self._run("all_gather", _each(collectives.all_gather_into, pairs), outputs, inputs, opts)

    def reduce_scatter(self, output_tensors: Any, input_tensors: Any, opts: Any = None) -> Work:
        out = _only("reduce_scatter", output_tensors)
        parts = input_tensors if isinstance(output_tensors, Tensor) else _only("reduce_scatter", input_tensors)
        self._check_parts("reduce_scatter", parts, out)
        how = _reduction("reduce_scatter", opts, out)
        return self._run(
            "reduce_scatter", lambda comm: collectives.reduce_scatter(comm, out, parts, how), [out], parts, opts
        )

    def _reduce_scatter_base(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_tensor_coalesced([output], [input], opts)

    def reduce_scatter_tensor_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        calls = [(out, x, _reduction("reduce_scatter", opts, x)) for out, x in zip(outputs, inputs, strict=True)]
        return self._run(
            "reduce_scatter",
            _each(collectives.reduce_scatter, calls),
            outputs,
            inputs,
            opts,
        )

    # The names since PyTorch 2.13. For the coalesced forms and all_to_all_single it falls back on the old ones.
    all_gather_single = _allgather_base
    reduce_scatter_single = _reduce_scatter_base

    def _exchange(self, operation: str, outs: dict[int, Tensor], sent: dict[int, Tensor], opts: Any) -> Work:
        outputs, inputs = list(outs.values()), list(sent.values())
        return self._run(operation, lambda comm: collectives.exchange(comm, outs, sent), outputs, inputs, opts)

    def gather(self, output_tensors: Any, input_tensors: Any, opts: Any = None) -> Work:
        x, root = _only("gather", input_tensors), getattr(opts, "rootRank", 0)
        outs = _only("gather", output_tensors) if root == self._rank else []
        if root == self._rank:
            self._check_parts("gather", outs, x)
        return self._exchange("gather", dict(enumerate(outs)), {root: x}, opts)

    def gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        root = getattr(opts, "rootRank", 0)
        if root == self._rank and output.numel() != self._size * input.numel():
            raise refusal(
                "gather_single", f"the output has {output.numel()} elements, and must have {self._size * input.numel()}"
            )
        outputs = [output] if root == self._rank else []
        return self._run(
            "gather", lambda comm: collectives.gather_into(comm, output, input, root), outputs, [input], opts
        )

    def scatter(self, output_tensors: Any, input_tensors: Any, opts: Any = None) -> Work:
        out, root = _only("scatter", output_tensors), getattr(opts, "rootRank", 0)
        parts = _only("scatter", input_tensors) if root == self._rank else []
        if root == self._rank:
            self._check_parts("scatter", parts, out)
        return self._exchange("scatter", {root: out}, dict(enumerate(parts)), opts)

    def alltoall(self, output_tensors: Tensors, input_tensors: Tensors, opts: Any = None) -> Work:
        if len(input_tensors) != self._size:
            raise refusal(
                "all_to_all", f"it has {len(input_tensors)} inputs, and must have one for each of {self._size} ranks"
            )
        self._check_parts("all_to_all", output_tensors, input_tensors[self._rank])
        return self._exchange("all_to_all", dict(enumerate(output_tensors)), dict(enumerate(input_tensors)), opts)

    def alltoall_base(
        self,
        output: Tensor,
        input: Tensor,
        output_split_sizes: list[int],
        input_split_sizes: list[int],
        opts: Any = None,
    ) -> Work:
        for name, x, splits in (("output", output, output_split_sizes), ("input", input, input_split_sizes)):
            rows = len(x) if x.dim() else 1
            if (len(splits) != self._size or sum(splits) != rows or min(splits) < 0) if splits else rows % self._size:
                how = f"as {splits}" if splits else "evenly"
                raise refusal(
                    "all_to_all_single", f"the {name}'s {rows} rows do not split {how} among {self._size} ranks"
                )

        def job(comm: Communicator) -> None:
            collectives.all_to_all(comm, output, input, output_split_sizes, input_split_sizes)

        return self._run("all_to_all_single", job, [output], [input], opts)

    def barrier(self, opts: Any = None) -> Work:
        """As with NCCL, the host also waits for the GPU's current stream."""
        if "cuda" in self._runners or not self._on_one_machine:
            named = getattr(opts, "device", _CPU)
            comm = self._runner(
                "barrier",
                named if named.type == "cuda" else torch.device("cuda" if Defaults.gpu is None else Defaults.gpu),
            ).comm
            comm.barrier()
            comm.synchronize(torch.cuda.current_stream(comm.device))
        if "cpu" not in self._runners:
            return Work([])
        return self._runners["cpu"].run(Communicator.barrier, [], [], getattr(opts, "asyncOp", True))

    def _message(self, message: batches.Message) -> dist.Work:
        batch = getattr(self._open, "batch", None) or batches.Batch(batches.length_of_enclosing_batch() or 1)
        batch.messages.append(message)
        self._open.batch = batch
        return self._end_coalescing() if len(batch.messages) == batch.length else batch

    def send(self, tensors: Tensors, dstRank: int, tag: int = 0) -> dist.Work:
        return self._message(batches.Message(True, _only("send", tensors), dstRank, tag))

    def recv(self, tensors: Tensors, srcRank: int, tag: int = 0) -> dist.Work:
        return self._message(batches.Message(False, _only("recv", tensors), srcRank, tag))

    def _start_coalescing(self, device: torch.device | None = None) -> None:
        self._open.batch = batches.Batch()

    def _end_coalescing(self, device: torch.device | None = None) -> dist.Work:
        batch: batches.Batch = self._open.batch
        self._open.batch = None
        if not batch.messages:
            return CoalescedWork(batch.collectives)
        where = self._check("send or recv", [message.x for message in batch.messages])
        batch.transfer = batches.post(self._runner("send or recv", where).comm, batch.messages)
        return CoalescedWork([*batch.collectives, batch.transfer]) if batch.collectives else batch.transfer

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> NoReturn:
        _lacks("recv without src")

    def monitored_barrier(self, *arguments: Any, **keywords: Any) -> NoReturn:
        _lacks("monitored_barrier; its barrier names the rank that is late")

    def splitGroup(self, *arguments: Any) -> NoReturn:
        _lacks("split_group; use new_group")

    def mergeRemoteGroup(self, *arguments: Any) -> NoReturn:
        _lacks("merge_remote_group")

    def set_timeout(self, timeout: timedelta) -> NoReturn:
        _lacks("set_timeout; give it when the group is made")

    def get_backend(self, device: torch.device) -> NoReturn:
        _lacks("get_backend_impl")

    def new_window(self, *arguments: Any) -> NoReturn:
        _lacks("windows; use symmetric memory")

    def reconfigure(self, *arguments: Any) -> NoReturn:
        _lacks("reconfigure")

    get_reconfigure_handle = reconfigure
    supports_window = supports_reconfigure = False

    def _leave(self, *, waits: bool) -> None:
        for runner in self._runners.values():
            if waits:
                runner.join()
            runner.stop()
        self._members.close(waits=waits)

    def shutdown(self) -> None:
        self._leave(waits=True)

    def abort(self) -> None:
        self._leave(waits=False)

    # What PyTorch would otherwise ask of the back ends within a group, of which this has none.

    @property
    def _device_types(self) -> list[torch.device]:
        # PyTorch attaches its flight recorder, which needs a native back end, to a new group that has any.
        if self not in dist.distributed_c10d._world.pg_map:
            return []
        return [_CPU] * self._on_one_machine + [torch.device("cuda")] * torch.cuda.is_available()

    def _get_backend(self, device: torch.device) -> Any:
        """PyTorch asks a new group for that of `device_id`, which is the only way to learn it in time."""
        if device.type == "cuda" and device.index is not None:
            Defaults.gpu = device.index
            self._runner("init", device)
        return SimpleNamespace(name=self.getBackendName, supports_splitting=False, supports_coalescing=False)

    def get_group_store(self) -> dist.Store:
        return self._store

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description


if dist.is_available():
    dist.Backend.register_backend(NAME, ProcessGroup, devices=["cpu", "cuda"])
