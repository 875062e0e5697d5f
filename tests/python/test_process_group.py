"""The "peerheap" back end of torch.distributed. What Gloo can do is compared with it, call for call."""

from datetime import timedelta
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed import ReduceOp
from torch.testing import assert_close

import peerheap
from groups import values
from ranks import gather

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.int8, torch.uint8, torch.int32, torch.int64]
BITWISE = [ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR]


def compare(call, device):
    """`call(group, device)` gives its outputs."""
    if not hasattr(compare, "gloo") or compare.world is not dist.group.WORLD:
        compare.world, compare.gloo = dist.group.WORLD, dist.new_group(backend="gloo")
    assert_close(call(None, device), call(compare.gloo, "cpu"), rtol=0, atol=0, check_device=False)


def test_reductions_of_every_dtype_and_op_are_gloos(in_group):
    def work(rank, device):
        for dtype in [*FLOATS, *INTEGERS, torch.bool, torch.complex64]:
            ops = [ReduceOp.SUM] + [ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX] * (not dtype.is_complex)
            for op in ops + BITWISE * (dtype in [*INTEGERS, torch.bool]):

                def call(group, device, op=op, dtype=dtype):
                    x, y, whole = (values(rank, n, 5, dtype=dtype).to(device) for n in (7, 2, 6))
                    dist.all_reduce(x, op, group)
                    if dtype.is_complex:
                        return [x]
                    dist.reduce(y, 1, op, group)
                    shard = torch.empty(2, 5, dtype=dtype, device=device)
                    dist.reduce_scatter_tensor(shard, whole, op, group)
                    return [x, shard] + [y] * (rank == 1)

                compare(call, device)

    in_group(3, work)


@pytest.mark.parametrize("async_op", [False, True])
def test_copies_of_every_dtype_are_gloos(in_group, async_op):
    def work(rank, device):
        for dtype in [*FLOATS, *INTEGERS, torch.bool, torch.complex64]:

            def call(group, device, dtype=dtype):
                def make(*shape):
                    return values(rank, *shape, dtype=dtype).to(device)

                def zeros(*shape):
                    return torch.zeros(shape, dtype=dtype, device=device)

                x, whole, turned, uneven = make(4, 3), zeros(6, 5), zeros(6, 2), zeros(3 * rank, 2)
                parts, gathered, scattered = [zeros(3) for _ in range(3)], [zeros(2) for _ in range(3)], zeros(7)
                options = {"group": group, "async_op": async_op}
                works = [
                    dist.broadcast(x, 2, **options),
                    dist.all_gather(parts, make(3), **options),
                    dist.all_gather_into_tensor(whole, make(2, 5), **options),
                    dist.all_to_all_single(turned, make(6, 2), **options),
                    dist.all_to_all_single(uneven, make(3, 2), [rank] * 3, [0, 1, 2], **options),
                    dist.scatter(scattered, list(make(3, 7)) if rank == 0 else None, 0, **options),
                    dist.barrier(**options),
                ]
                if not dtype.is_complex:
                    works.append(dist.gather(make(2), gathered if rank == 1 else None, 1, **options))
                assert all(each.wait() if async_op else each is None for each in works)
                return x, parts, whole, turned, uneven, gathered, scattered

            compare(call, device)

    in_group(3, work)


def test_coalesced_functional_and_object_collectives_are_gloos(in_group):
    def work(rank, device):
        def call(group, device):
            group = group or dist.group.WORLD
            x, y = values(rank, 6).to(device), values(rank, 3).to(device)
            wholes, shards = [x.new_zeros(18), x.new_zeros(9)], [x.new_zeros(2), x.new_zeros(1)]
            for collective, outs in [(dist.all_gather_into_tensor, wholes), (dist.reduce_scatter_tensor, shards)]:
                with dist._coalescing_manager(group):
                    collective(outs[0], x, group=group)
                    collective(outs[1], y, group=group)
            made = [
                *functional.all_reduce_coalesced([x, y], "sum", group),
                *functional.all_gather_into_tensor_coalesced([x, y], group),
                *functional.reduce_scatter_tensor_coalesced([x, y], "sum", [0, 0], group),
                functional.all_to_all_single(x, None, None, group),
                functional.broadcast(x, 1, group),
            ]
            every, gathered, scattered, sent = [0] * 3, [0] * 3, [0], [rank]
            dist.all_gather_object(every, 1000**rank, group)
            dist.gather_object(1000**rank, gathered if rank == 1 else None, 1, group)
            dist.scatter_object_list(scattered, [4, 5, 6], 2, group)
            dist.broadcast_object_list(sent, 2, group)
            return wholes, shards, [each + 0 for each in made], every, gathered, scattered, sent

        compare(call, device)

    in_group(3, work)


@pytest.mark.skipif(not hasattr(dist, "gather_single"), reason="this PyTorch has no gather_single")
def test_a_gather_into_one_tensor_is_gloos_gather(in_group):
    def work(rank, device):
        def call(group, device):
            x, stacked = values(rank, 2, 5).to(device), torch.zeros(3, 2, 5, device=device)
            if group is not None:
                dist.gather(x, list(stacked) if rank == 1 else None, 1, group)
                return stacked, stacked, stacked * (rank == 1)
            strided, in_place = torch.zeros(5, 6, device=device).T, x.repeat(3, 1)
            dist.gather_single(x, stacked if rank == 1 else None, 1)
            dist.gather_single(x, strided, 1, async_op=True).wait()
            dist.gather_single(in_place[:2], in_place, 1)
            dist.gather_single(x[:0], x[:0], 1)
            return stacked, strided.reshape(3, 2, 5), in_place.view(3, 2, 5) * (rank == 1)

        compare(call, device)
        with pytest.raises(peerheap.InvalidArgument, match="has 4 elements, and must have 6"):
            dist.gather_single(torch.ones(2, device=device), torch.ones(4, device=device), rank)

    in_group(3, work)


def test_what_gloo_lacks_or_scrambles_has_its_plain_meaning(in_group):
    def work(rank, device):
        def of_all(*shape, dtype=torch.float32):
            return torch.stack([values(peer, *shape, dtype=dtype) for peer in range(3)]).to(device)

        every = of_all(4, 6)
        turned = every[rank].clone() if rank else every[0].T.contiguous().T
        column = every[rank].clone()
        dist.all_reduce(turned)
        dist.all_reduce(column[:, 1], ReduceOp.MAX)
        assert torch.equal(turned, every.sum(0)) and torch.equal(column[:, 1], every[:, :, 1].amax(0))
        assert torch.equal(column[:, 2:], every[rank, :, 2:])

        mean, scaled, short = every[rank] * 3, every[rank].clone(), of_all(5, dtype=torch.int16)[rank]
        dist.all_reduce(mean, ReduceOp.AVG)
        dist.all_reduce(scaled, dist._make_nccl_premul_sum(0.5))
        dist.all_reduce(short)
        assert torch.equal(mean, every.sum(0)) and torch.equal(scaled, every.sum(0) / 2)
        assert torch.equal(short, of_all(5, dtype=torch.int16).sum(0, dtype=torch.int16))

        parts = [torch.empty(peer, 6, device=device) for peer in range(3)]
        dist.all_gather(parts, every[rank, :rank])
        assert_close(parts, [every[peer, :peer] for peer in range(3)])
        dist.all_to_all(parts, [every[rank, :rank] + peer for peer in range(3)])
        assert_close(parts, [every[peer, :peer] + rank for peer in range(3)])
        dist.reduce_scatter(parts[rank], [every[rank, :peer] for peer in range(3)])
        assert torch.equal(parts[rank], every.sum(0)[:rank])
        in_place = every[rank, :3].clone()
        dist.all_to_all_single(in_place, in_place)
        assert torch.equal(in_place, every[:, rank])

        first, second = every[rank].clone(), torch.tensor(rank, device=device)
        with dist._coalescing_manager(device=device, async_ops=True) as manager:
            dist.all_reduce(first)
            dist.all_reduce(second)
        manager.wait()
        assert torch.equal(first, every.sum(0)) and second.item() == 3

        objects = [None] * 3
        dist.all_gather_object(objects, "x" * rank)
        assert objects == ["", "x", "xx"] and dist.get_backend() == "peerheap"

    in_group(3, work)


def test_types_that_the_library_does_not_reduce_itself(in_group):
    def work(rank, device):
        for dtype in (torch.float8_e4m3fn, torch.float8_e5m2, torch.uint16, torch.uint32):
            x = torch.tensor([1.0, rank], device=device).to(dtype)
            dist.all_reduce(x)
            assert x.float().tolist() == [3, 3]
        parts = [torch.full((peer,), complex(rank, 1), device=device) for peer in range(3)]
        shard = torch.empty_like(parts[rank])
        dist.reduce_scatter(shard, parts)
        assert shard.tolist() == [3 + 3j] * rank

    in_group(3, work)


def test_many_small_tensors_are_reduced_as_one_beside_the_large(in_group):
    def work(rank, device):
        def call(group, device):
            xs = [values(rank, n, 3).to(device) for n in (0, 1, 2, 3, 4, 5, 6, 30_000)]
            xs[2] = xs[2].T.contiguous().T
            with dist._coalescing_manager(group):
                for x in xs:
                    dist.all_reduce(x, group=group)
            return xs

        compare(call, device)

    in_group(3, work)


def test_shapes_match_by_count(in_group):
    def work(rank, device):
        x = torch.arange(6.0, device=device).view((2, 3) if rank else (3, 2))
        whole = x.new_empty((12,) if rank else (4, 3))
        dist.all_reduce(x)
        dist.all_gather_into_tensor(whole, x)
        return whole.flatten().tolist()

    assert in_group(2, work) == [[0, 2, 4, 6, 8, 10] * 2] * 2


def test_lists_whose_outputs_overlap_their_inputs(in_group):
    def work(rank, device):
        def rows(owner):
            return torch.arange(3.0, device=device)[:, None].repeat(1, 50_000) + 10 * owner

        for shift in range(3):
            x = rows(rank)
            outs = [x[(peer + shift) % 3] for peer in range(3)]
            dist.all_to_all(outs, list(x))
            assert_close(outs, [rows(peer)[rank] for peer in range(3)])

            x = rows(rank)
            dist.scatter(x[shift], list(x) if rank == 1 else None, 1)
            assert torch.equal(x[shift], rows(1)[rank])

            x = rows(rank)
            dist.gather(x[shift], list(x) if rank == 1 else None, 1)
            assert rank != 1 or torch.equal(x, torch.stack([rows(peer)[shift] for peer in range(3)]))

    in_group(3, work)


def test_sparse_sums_are_gloos(in_group):
    def work(rank, device):
        def call(group, device):
            dense = [values(rank, 6, 4) * (rank != 1), values(rank, 6, 4), torch.zeros(5)]
            xs = [x.to(device).to_sparse(axes) for x, axes in zip(dense, (2, 1, 1), strict=True)]
            works = [dist.all_reduce(x, group=group, async_op=True) for x in xs]
            assert all(each.wait() for each in works)
            return [x.to_dense() for x in xs]

        compare(call, device)
        with pytest.raises(peerheap.Mismatch, match="sparse tensor has shape"):
            dist.all_reduce(torch.ones(3 + rank, device=device).to_sparse())

    in_group(3, work)


def test_numpys_integers_serve_as_splits_and_peers(in_group):
    def work(rank, device):
        x, out = torch.arange(3.0, device=device) + 10 * rank, torch.zeros(2 + 2 * rank, device=device)
        dist.all_to_all_single(out, x, np.array([1 + rank] * 2), np.array([1, 2]))
        (dist.recv if rank else dist.send)(x, np.int64(1 - rank))
        return out.tolist(), x.tolist()

    assert in_group(2, work) == [([0, 10], [0, 1, 2]), ([1, 2, 11, 12], [0, 1, 2])]


def test_results_may_be_asked_for_with_the_gil_held_and_under_autocast(in_group):
    def work(rank, device):
        for _ in range(200):
            assert dist.all_reduce(torch.ones(2, device=device), async_op=True).result()[0].tolist() == [2, 2]
        parts = list(torch.ones(3, 2, dtype=torch.float16, device=device))
        with torch.autocast(device.type, torch.bfloat16):
            dist.reduce_scatter(parts[2], parts[:2])
        return parts[2].tolist()

    assert in_group(2, work) == [[2, 2]] * 2


def test_a_shard_may_lie_anywhere_in_its_whole(in_group):
    def work(rank, device):
        x = torch.arange(4.0, device=device) + 10 * rank
        dist.reduce_scatter_tensor(x[:2], x)
        dist.all_gather_into_tensor(x, x[:2])
        return x.tolist()

    assert in_group(2, work) == [[10, 12, 14, 16]] * 2


def test_asynchronous_calls_return_before_the_peers_have_come(in_group):
    def work(rank, device):
        other = dist.new_group()
        x, y = torch.full((5,), rank + 1.0, device=device), torch.full((5,), rank + 10.0, device=device)
        if rank == 0:
            works = [dist.all_reduce(x, async_op=True), dist.all_reduce(y, group=other, async_op=True)]
            assert not works[0].is_completed()
            with pytest.raises(peerheap.Timeout, match="not complete"):
                works[0].wait(timedelta(milliseconds=20))
        gather()
        if rank == 1:
            works = [dist.all_reduce(y, group=other, async_op=True), dist.all_reduce(x, async_op=True)][::-1]
        doubled = works[0].get_future().then(lambda done: done.value()[0] * 2)
        return doubled.wait().tolist(), works[1].result()[0].tolist()

    assert in_group(2, work) == [([6.0] * 5, [21.0] * 5)] * 2


@pytest.mark.parametrize(
    ("cores", "limits", "helpers"),
    [
        ((64, 64), {"cpu.max": "max 100000"}, 3),
        ((64, 8), {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 1),
        ((2, 64), {}, 0),
        ((64, 64), {"cpu.max": "1250000 100000"}, 2),
        ((64, 64), {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 0),
    ],
)
def test_only_a_large_sum_on_the_cpu_takes_threads_and_only_those_that_all_ranks_can_spare(
    in_group, tmp_path, cores, limits, helpers
):
    (tmp_path / "cpu").mkdir()
    for name, text in limits.items():
        (tmp_path / name).write_text(text + "\n")

    def work(rank, device):
        def threads():
            return {it for it in Path("/proc/self/task").glob("*/comm") if it.read_text() == "peerheap-block\n"}

        with (
            mock.patch("os.sched_getaffinity", return_value=set(range(cores[rank]))),
            mock.patch("peerheap.torch._distributed.threads._CGROUP", tmp_path),
        ):
            group, before, seen = dist.new_group(), threads(), []
        for count in ((1 << 18) - 1, 1 << 18):
            x = torch.full((count,), rank + 1.0)
            dist.all_reduce(x, group=group)
            seen.append((len(threads() - before), x.unique().tolist()))
        dist.destroy_process_group(group)
        return seen

    assert in_group(2, work) == [[(0, [3.0]), (helpers, [3.0])]] * 2


def test_what_it_refuses_is_named(in_group):
    def work(rank, device):
        x = torch.ones(4, device=device)
        for call, phrase in [
            (lambda: dist.all_reduce(x, ReduceOp.BXOR), "takes integers"),
            (lambda: dist.all_reduce(x.to(torch.uint64)), "cannot reduce"),
            (lambda: dist.all_reduce(x.to_sparse(), ReduceOp.MAX), "only sums"),
            (lambda: dist.broadcast(x, group_src=2), "root 2 is out of range"),
            (lambda: dist.isend(x, group_dst=2), "peer 2 is out of range"),
            (lambda: dist.reduce_scatter_tensor(x, x.double().repeat(2)), "one type"),
            (lambda: dist.all_to_all_single(x.clone(), x[:2]), "sends itself 1 elements"),
            (lambda: dist.group.WORLD.set_timeout(timedelta(0)), "must be positive"),
            (lambda: dist.all_gather([x], x), "one for each of 2 ranks"),
            (lambda: dist.all_gather_into_tensor(x.clone(), x), "all_gather"),
            (lambda: dist.all_to_all_single(x.clone(), x, [1, 1], [2, 2]), "4 rows"),
            (lambda: dist.all_to_all_single(x[:3], x[:3]), "evenly"),
            (lambda: dist.isend(x, 1 - rank, tag=-1), "tag is -1"),
        ]:
            with pytest.raises(peerheap.InvalidArgument, match=phrase):
                call()
        dist.all_reduce(x)
        return x.tolist()

    assert in_group(2, work) == [[2.0] * 4] * 2
