"""What watches, traces or captures the calls of the "peerheap" back end."""

import json

import pytest
import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as native

from groups import operators
from ranks import gather


def some_calls(rank, device):
    x = torch.ones(4, device=device)
    dist.all_reduce(x)
    dist.broadcast(x, 0, async_op=True).wait()
    dist.all_gather_into_tensor(x.new_empty(8), x)
    (dist.recv if rank else dist.send)(x, 1 - rank)


def test_the_profiler_sees_each_call(in_group):
    def work(rank, device):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
            some_calls(rank, device)
        return [(it.name, it.input_shapes) for it in profile.events() if it.name.startswith("peerheap:")]

    for seen, last in zip(in_group(2, work), ("send", "recv"), strict=True):
        assert seen == [(f"peerheap:{name}", [[4]]) for name in ("all_reduce", "broadcast", "all_gather", last)]


def test_comm_debug_mode_counts_each_collective(in_group):
    def work(rank, device):
        from torch.distributed.tensor.debug import CommDebugMode

        with CommDebugMode() as mode:
            some_calls(rank, device)
        return {str(op): count for op, count in mode.get_comm_counts().items()}

    for counts in in_group(2, work):
        assert counts["c10d.allreduce_"] == counts["c10d.broadcast_"] == 1 and sum(counts.values()) >= 3


@pytest.mark.skipif(not hasattr(native, "FlightRecorderHook"), reason="this PyTorch records only its own back ends")
def test_the_flight_recorder_sees_each_call_and_which_is_stuck(in_group):
    def work(rank, device):
        def recorded():
            entries = json.loads(native._dump_fr_trace_json(backend="peerheap")).get("entries", [])
            return [(entry["profiling_name"], entry["retired"]) for entry in entries]

        before = len(recorded())
        some_calls(rank, device)
        stuck = dist.all_reduce(torch.ones(1, device=device), async_op=True) if rank == 0 else None
        seen = recorded()[before:]
        gather()
        stuck.wait() if stuck else dist.all_reduce(torch.ones(1, device=device))
        return seen

    seen = in_group(2, work)[0]
    assert len(seen) == 5 and seen[0] == ("peerheap:all_reduce", True) and seen[4] == ("peerheap:all_reduce", False)


def test_meta_and_fake_tensors_and_the_operators_themselves_work_as_on_gloo(in_group):
    def work(rank, device):
        from torch._subclasses import FakeTensorMode

        def attempt(call):
            try:
                return call()
            except (NotImplementedError, RuntimeError) as error:
                return type(error).__name__

        def reduced(x):
            dist.all_reduce(x)
            return tuple(x.shape)

        def faked():
            with FakeTensorMode():
                return reduced(torch.ones(3, device=device))

        x = torch.full((2,), float(rank), device=device)
        _, work = operators("c10d").broadcast_([x], dist.group.WORLD.boxed(), 1, 0, True, -1)
        work.wait()
        return attempt(lambda: reduced(torch.ones(3, device="meta"))), attempt(faked), x.tolist()

    ours = in_group(2, work)
    assert ours == in_group(2, work, backend="gloo") and ours[0][2] == [1, 1]


def test_a_graph_replays_calls_of_every_kind(in_group):
    def work(rank, device):
        x, y, whole = (
            torch.zeros(256, device=device),
            torch.zeros(2, 256, device=device),
            torch.zeros(512, device=device),
        )

        def calls():
            dist.all_reduce(x)
            dist.all_gather_into_tensor(whole, x, async_op=True).wait()
            dist.all_reduce(x, async_op=True).get_future().wait()
            batch = [dist.P2POp(dist.isend, x + rank, 1 - rank), dist.P2POp(dist.irecv, y.T[:128], 1 - rank)]
            for each in dist.batch_isend_irecv(batch):
                each.wait()

        calls()
        graph, seen = torch.cuda.CUDAGraph(), []
        with torch.cuda.graph(graph):
            calls()
        for value in (1, 10):
            x.fill_(value)
            graph.replay()
            seen.append([it.unique().item() for it in (x, whole, y[:, :128])])
        return seen

    if not in_group.on_gpu:
        pytest.skip("CUDA graphs need a GPU")
    assert in_group(2, work) == [[[4, 2, 5 - rank], [40, 20, 41 - rank]] for rank in range(2)]
