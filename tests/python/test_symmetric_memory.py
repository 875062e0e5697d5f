"""torch.distributed._symmetric_memory on peerheap's memory. The cases follow those of PyTorch's own tests."""

import gc
import itertools
import os

import pytest
import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symm
from torch.testing import assert_close

import peerheap
import peerheap.torch
from groups import operators
from peerheap.torch._compile import SYMMETRIC_MEMORY
from ranks import Ranks, gather


@pytest.fixture(scope="module")
def cpu_ranks():
    """Of their own, since the back end stays for the life of a process."""
    SYMMETRIC_MEMORY.library()
    ranks = Ranks("host")
    yield ranks
    ranks.close()


@pytest.fixture(scope="module")
def gpu_ranks():
    SYMMETRIC_MEMORY.library()
    ranks = Ranks("cuda")
    yield ranks
    ranks.close()


@pytest.fixture
def symmetric(in_group):
    def run(size, work, backend="peerheap"):
        def prepared(rank, device):
            peerheap.torch.use_for_symmetric_memory()
            result = work(rank, device)
            gather()
            return result

        return in_group(size, prepared, backend)

    return run


def needs_gpu(in_group):
    if not in_group.on_gpu:
        pytest.skip("PyTorch has this only for GPUs")


def meet(tensor, group=None):
    return symm.rendezvous(tensor, group or dist.group.WORLD)


@pytest.mark.parametrize("backend", ["peerheap", "gloo"])
def test_the_handle_describes_zeroed_buffers_and_pads(symmetric, backend):
    def work(rank, device):
        x = symm.empty(64, 63, device=device)
        handle = meet(x)
        assert symm.get_backend(device) == "PEERHEAP" and handle is meet(x[3:])
        assert (handle.rank, handle.world_size, handle.buffer_size, handle.offset) == (rank, 3, 64 * 63 * 4, 0)
        assert handle.buffer_ptrs[rank] == x.data_ptr() and len(set(handle.signal_pad_ptrs)) == 3
        assert handle.multicast_ptr == 0 and not handle.has_multicast_support(torch._C._autograd.DeviceType.CUDA, 0)
        assert not x.any()
        pad = handle.get_signal_pad(rank)
        assert (pad.dtype, pad.numel() * 4, pad.view(torch.int32).any()) == (
            torch.uint32,
            handle.signal_pad_size,
            False,
        )
        assert handle.get_signal_pad(0, (8, 8)).shape == (8, 8)
        assert handle.get_signal_pad(0, dtype=torch.uint64).numel() * 8 == handle.signal_pad_size
        for address, expected in [
            (handle.buffer_ptrs_dev, handle.buffer_ptrs),
            (handle.signal_pad_ptrs_dev, handle.signal_pad_ptrs),
        ]:
            storage = torch._C._construct_storage_from_data_pointer(address, device, 24)
            assert torch.empty(0, dtype=torch.int64, device=device).set_(storage).tolist() == expected
        assert symm._SymmetricMemory.rendezvous(torch.ones(4, device=device), dist.group.WORLD.group_name) is None

    symmetric(3, work, backend)


@pytest.mark.skipif(not hasattr(symm, "is_symm_mem_tensor"), reason="this PyTorch cannot ask")
def test_pytorch_knows_its_tensors_from_others(symmetric):
    def work(rank, device):
        x = symm.empty(64, device=device)
        return [symm.is_symm_mem_tensor(each) for each in (x, x[3:], x.clone())]

    assert symmetric(1, work) == [[True, True, False]]


@pytest.mark.skipif(not hasattr(symm._SymmetricMemory, "group_name"), reason="this PyTorch cannot ask")
@pytest.mark.parametrize("backend", ["peerheap", "gloo"])
def test_a_handle_names_its_group(symmetric, backend):
    def work(rank, device):
        x, groups = symm.empty(1, device=device), [dist.group.WORLD, dist.new_group()]
        assert [meet(x, group).group_name for group in groups] == [group.group_name for group in groups]

    symmetric(2, work, backend)


def test_signals_and_barriers_hand_data_over_after_the_tensor_is_gone(symmetric):
    def work(rank, device):
        x = symm.empty(64, 64, device=device)
        handle = meet(x)
        del x
        gc.collect()
        after, before = (rank + 1) % 3, (rank - 1) % 3
        for step in range(20):
            handle.get_buffer(after, (64, 64), torch.float32).fill_(10 * step + rank)
            handle.put_signal(after, channel=step % 2)
            handle.wait_signal(before, channel=step % 2)
            assert handle.get_buffer(rank, (64, 64), torch.float32).unique().item() == 10 * step + before
            handle.barrier(channel=2)
        assert handle.get_buffer(rank, (2,), torch.float32, 4094).tolist() == [190 + before] * 2
        gather()
        assert not handle.get_signal_pad(rank).view(torch.int32).any()

    symmetric(3, work)


def test_a_token_lies_where_pytorchs_kernels_look_for_it(symmetric):
    def work(rank, device):
        handle = meet(symm.empty(1, device=device))
        pad = handle.get_signal_pad(rank).view(torch.int32)
        if rank == 1:
            handle.put_signal(0, channel=5)
        dist.barrier()
        assert pad.nonzero().tolist() == [[5 * 2 + 1]] * (rank == 0)
        pad[3 * 2 + 1 - rank] = 1
        handle.wait_signal(1 - rank, channel=3)
        assert pad[3 * 2 + 1 - rank].item() == 0

    symmetric(2, work)


@pytest.mark.parametrize("call", ["barrier", "put_signal", "wait_signal"])
def test_a_timeout_is_an_error_that_leaves_the_device_usable(symmetric, call):
    def work(rank, device):
        handle = meet(symm.empty(1, device=device))
        if rank == 0:
            with pytest.raises(
                RuntimeError, match=rf"after 0.3 s waiting for rank 1 in the signal pad's {call}\(channel 4"
            ):
                for _ in range(2):  # a first put finds room
                    getattr(handle, call)(*[1] * (call != "barrier"), channel=4, timeout_ms=300)
                if torch.device(device).type == "cuda":
                    torch.cuda.current_stream().synchronize()
                handle.wait_signal(1)  # the next call raises it, whichever that is
        return torch.ones(2, device=device).sum().item()

    assert symmetric(2, work) == [2, 2]


def test_bad_arguments_and_sizes_that_differ_are_refused(symmetric):
    def work(rank, device):
        handle = meet(symm.empty(1, device=device))
        channels = handle.signal_pad_size // 8
        handle.barrier(channels - 1)
        for call, phrase in [
            (lambda: handle.barrier(channels), f"channel {channels} is out of range"),
            (lambda: handle.barrier(-1), "channel -1 is out of range"),
            (lambda: handle.put_signal(2), "peer 2 is out of range"),
            (lambda: meet(symm.empty(10 + rank, device=device)), "40 bytes.*44 bytes|44 bytes.*40 bytes"),
            (lambda: peerheap.torch.use_for_symmetric_memory("pinned"), "for '(cuda|nccl)' memory already"),
            (lambda: peerheap.torch.use_for_symmetric_memory("host"), "must be 'cuda'"),
        ]:
            with pytest.raises(RuntimeError, match=phrase):
                call()
        handle.barrier()

    symmetric(2, work)


def test_one_tensor_serves_a_subgroup_and_the_world(symmetric):
    def work(rank, device):
        half = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])][rank // 2]
        x = symm.empty(64, device=device).fill_(rank)
        near, world = meet(x, half), meet(x)
        world.barrier()
        seen = [
            [h.get_remote_tensor(peer, (1,), x.dtype).item() for peer in range(h.world_size)] for h in (near, world)
        ]
        return near.rank, seen

    assert symmetric(4, work) == [(rank % 2, [[rank & 2, rank | 1], [0, 1, 2, 3]]) for rank in range(4)]


def test_a_signal_of_one_group_does_not_end_a_wait_of_another_on_the_same_tensor(symmetric):
    def work(rank, device):
        x, groups = symm.empty(1, device=device), [dist.new_group([other, 2]) for other in (0, 1)]
        handles = [meet(x, group) if rank in (other, 2) else None for other, group in enumerate(groups)]
        if rank == 0:
            handles[0].put_signal(1)
        dist.barrier()
        if rank == 2:
            with pytest.raises(RuntimeError, match="timed out"):
                handles[1].wait_signal(0, timeout_ms=300)
                peerheap.torch.communicator_of(groups[1], device).synchronize()
            handles[0].wait_signal(0)

    symmetric(3, work)


def test_a_tensor_outlives_many_groups_of_one_name(symmetric):
    def work(rank, device):
        kept = vars(torch).setdefault("kept_by_a_test", [])
        x = kept[0] if kept else symm.empty(1, device=device).fill_(rank)
        kept[:] = [x]
        handle = meet(x)
        handle.barrier()
        storage = torch._C._construct_storage_from_data_pointer(handle.buffer_ptrs_dev, device, 16)
        assert torch.empty(0, dtype=torch.int64, device=device).set_(storage).tolist() == handle.buffer_ptrs
        return handle.get_buffer(1 - rank, (1,), x.dtype).item()

    for _ in range(6):
        assert symmetric(2, work) == [1, 0]


def test_pad_sizes_persistent_buffers_and_two_gibibytes(symmetric, in_group):
    large = 2 << 30 if in_group.on_gpu else 64 << 20

    def work(rank, device):
        usual = symm.get_signal_pad_size()
        symm.set_signal_pad_size(2 * usual)
        try:
            handle = meet(symm.empty(large, dtype=torch.uint8, device=device))
            handle.barrier(2 * usual // 8 - 1)
            assert handle.buffer_size == large and handle.get_signal_pad(rank).numel() * 4 == 2 * usual
        finally:
            symm.set_signal_pad_size(usual)

        def persistent():
            name = dist.group.WORLD.group_name
            return symm._SymmetricMemory.empty_strided_p2p((8,), (1,), torch.float32, device, name, os.getpid())

        x = persistent()
        address = x.data_ptr()
        with pytest.raises(RuntimeError):
            persistent()
        del x
        assert persistent().data_ptr() == address

    symmetric(2, work)


def test_our_operations_take_its_tensors_as_symmetric(symmetric):
    def work(rank, device):
        x = symm.empty(1000, device=device).fill_(rank + 1)
        meet(x)
        comm = peerheap.torch.communicator_of(device=device)
        comm.barrier()
        comm.put(x[:10], torch.full((10,), 5.0, device=device), 1 - rank)
        comm.barrier()
        dist.all_reduce(x)
        assert comm.peer(x, 1 - rank).data_ptr() == meet(x).buffer_ptrs[1 - rank]
        return x[[0, 10]].tolist()

    assert symmetric(2, work) == [[10, 3]] * 2


def test_memory_goes_back_with_the_last_tensor_or_handle(symmetric):
    def work(rank, device):
        def descriptors():
            for _ in range(10):
                meet(symm.empty(1 << 18, device=device)).barrier()
            dist.barrier()
            return len(os.listdir("/proc/self/fd"))

        return -descriptors() + descriptors()

    assert all(growth <= 2 for growth in symmetric(2, work))


def test_pytorchs_all_reduces_run_on_it(symmetric, in_group):
    needs_gpu(in_group)

    def work(rank, device):
        name, ops = dist.group.WORLD.group_name, operators("symm_mem")
        for dtype, size, offset in itertools.product([torch.float32, torch.bfloat16], [4, 8192, 8196], [0, 16]):
            whole = symm.empty(16384, dtype=dtype, device=device).fill_(7)
            meet(whole)
            x = whole[offset : offset + size // dtype.itemsize]
            pattern = (torch.arange(len(x), device=device) % 5).to(dtype)
            x.copy_(pattern + rank)
            assert torch.equal(ops.one_shot_all_reduce(x, "sum", name), 4 * pattern + 6)
            assert torch.equal(ops.one_shot_all_reduce_copy(x, pattern, "sum", name), 4 * pattern)
            assert torch.equal(ops.two_shot_all_reduce_(x, "sum", name), 4 * pattern)
            assert whole[:offset].eq(7).all() and whole[offset + len(x) :].eq(7).all()
        x = symm.empty(2048, device=device).fill_(rank)
        assert ops.reduce_scatter_out(x, name, False, x.new_empty(512)).unique().item() == 6
        for source in (x.fill_(rank), x.clone()):
            whole = operators("_c10d_functional").wait_tensor(ops._low_contention_all_gather(source, name))
            assert whole[::2048].tolist() == [0, 1, 2, 3]

    symmetric(4, work)


def test_pytorchs_fused_matmuls_and_its_pool_run_on_it(symmetric, in_group):
    needs_gpu(in_group)

    def work(rank, device):
        name, ops = dist.group.WORLD.group_name, operators("symm_mem")
        torch.manual_seed(0)
        every, weights = torch.randn(2, 8, 64, 32, device=device), list(torch.randn(3, 32, 16, device=device))
        for axis in (0, 1):
            whole, products = ops.fused_all_gather_matmul(every[rank], weights, axis, name)
            assert_close(
                [whole, *products], [x := torch.cat(list(every), axis), *(x @ w for w in weights)], atol=1e-4, rtol=1e-4
            )
            shard = ops.fused_matmul_reduce_scatter(every[rank], weights[0], "avg", axis, name)
            assert_close(shard, (every @ weights[0]).mean(0).chunk(2, axis)[rank], atol=1e-4, rtol=1e-4)
        with torch.cuda.use_mem_pool(symm.get_mem_pool(device)):
            product = torch.ones(1, 1024, device=device) @ torch.full((1024, 1024), rank + 1.0, device=device)
        assert ops.one_shot_all_reduce(product, "sum", name).unique().item() == 3 * 1024

        handle, graph = meet(product), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            handle.barrier()
            theirs = handle.get_buffer(1 - rank, (1,), torch.float32).clone()
            handle.barrier()
        for step in range(3):
            product.fill_(10 * step + rank)
            graph.replay()
            assert theirs.item() == 10 * step + 1 - rank

    symmetric(2, work)


@pytest.mark.parametrize(("compiler", "phrase"), [("/no/such/c++", "No such file"), ("false", "status is 1")])
def test_a_build_that_fails_says_why_and_leaves_no_library(monkeypatch, tmp_path, compiler, phrase):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CXX", compiler)
    with pytest.raises(peerheap.Error, match=f"compiled for PyTorch .*{phrase}"):
        peerheap.torch.use_for_symmetric_memory()
    assert [path.suffix for path in (tmp_path / "peerheap").iterdir()] == [".lock"]
