"""peerheap.torch: process groups, autograd and torch.compile."""

import functools
import re

import pytest
import torch
import torch.distributed as dist
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import peerheap
import peerheap.torch as pt
from arrays import full
from compiling import compile_whole

TOGETHER = {"sum": torch.sum, "average": torch.mean, "min": torch.amin, "max": torch.amax, "product": torch.prod}


def test_starts_from_a_process_group_or_a_subgroup(ranks, tmp_path):
    def work(comm):
        with pytest.raises(peerheap.InvalidArgument, match="no process group yet"):
            pt.init()
        dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=comm.rank, world_size=3)
        try:
            world = pt.init(device=comm.device, memory=comm.memory)
            group = dist.new_group([1, 2])
            with pytest.raises(TypeError, match="group must be a ProcessGroup"):
                pt.init([1, 2])
            if comm.rank == 0:
                with pytest.raises(peerheap.InvalidArgument, match="not a member"):
                    pt.init(group)
            pair = pt.init(group, timeout=60, memory=comm.memory) if comm.rank else None
            dist.barrier()
        finally:
            dist.destroy_process_group()
        return [c and (c.rank, pt.all_reduce(c, full(c, (), 10**comm.rank)).item()) for c in (world, pair)]

    assert ranks(3, work) == [[(0, 111), None], [(1, 111), (0, 110)], [(2, 111), (1, 110)]]


@pytest.mark.parametrize("op", list(TOGETHER))
def test_the_gradient_is_that_of_all_ranks_losses(ranks, op):
    def work(comm):
        torch.manual_seed(0)
        values = torch.randint(-2, 3, (3, 8, 25)).double().to(comm.device).requires_grad_()  # with ties and zeros
        weights = torch.randn(3, 25, 8, dtype=torch.float64).to(comm.device)
        expected = TOGETHER[op](values, 0)
        (expected.T * weights).sum().backward()

        x = values[comm.rank].detach().requires_grad_()
        y = pt.all_reduce(comm, x, op)
        # Only rank 0's gradient arrives transposed.
        loss = y.T * weights[comm.rank] if comm.rank == 0 else y * weights[comm.rank].T.contiguous()
        loss.sum().backward()
        torch.testing.assert_close((y, x.grad), (expected, values.grad[comm.rank]))

        def reduce(x):
            return pt.all_reduce(comm, x, op)

        x, tangents = x.detach(), weights.mT
        expected_tangent = torch.func.jvp(lambda all_ranks: TOGETHER[op](all_ranks, 0), (values,), (tangents,))[1]
        torch.testing.assert_close(torch.func.jvp(reduce, (x,), (tangents[comm.rank],))[1], expected_tangent)
        with forward_ad.dual_level():
            dual = reduce(forward_ad.make_dual(x, tangents[comm.rank]))
            torch.testing.assert_close(forward_ad.unpack_dual(dual).tangent, expected_tangent)
        gradient = torch.func.grad(lambda x: (reduce(x) * tangents[comm.rank]).sum())(x)
        torch.testing.assert_close((gradient, torch.vmap(reduce, 1, 1)(x)), (values.grad[comm.rank], expected))

    ranks(3, work)


def test_takes_any_strides_and_keeps_a_dense_layout(ranks):
    def work(comm):
        base = torch.arange(120.0, device=comm.device).view(2, 3, 4, 5)
        last = base.contiguous(memory_format=torch.channels_last)
        for x in (base[:, 1], base[..., ::2], base[0, 0, 0].expand(7, 5), base[:0], base[0, 0, 0, 1], last):
            assert torch.equal(pt.all_reduce(comm, x), 2 * x)
        assert pt.all_reduce(comm, last).stride() == last.stride()

        inbox = pt.empty(comm, (5, 4))
        pt.put_signal(comm, inbox, base[comm.rank, 0].T, 1 - comm.rank)
        pt.wait_signal(comm, 1 - comm.rank)
        assert torch.equal(inbox, base[1 - comm.rank, 0].T)

    ranks(2, work)


def test_the_operators_pass_pytorchs_own_checks():
    comm = peerheap.init("cpu")
    x, inbox = torch.ones(4, 3).T.requires_grad_(), pt.empty(comm, (3, 4)).zero_()
    torch.library.opcheck(torch.ops.peerheap.all_reduce, (x, "sum", comm._name))
    assert pt.get(comm, inbox.requires_grad_(), 0).requires_grad is False


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_every_tracer_sees_the_operator():
    comm = peerheap.init("cpu")

    class Reduce(torch.nn.Module):
        def forward(self, x):
            return pt.all_reduce(comm, x)

    x = torch.ones(2, 3)
    traces = [make_fx(Reduce())(x), torch.export.export(Reduce(), (x,))]
    if hasattr(torch.jit, "trace"):  # newer releases have dropped it
        traces.append(torch.jit.trace(Reduce(), x))
    for traced in traces:
        assert re.search(r"peerheap\W+all_reduce", str(traced.graph))


def test_refuses_bad_arguments():
    comm = peerheap.init("cpu")
    x = torch.ones(3)
    for call, kind, phrase in [
        (lambda: pt.all_reduce(x, comm), TypeError, "comm must be a Communicator"),
        (lambda: pt.all_reduce(comm, x.numpy()), TypeError, "x must be a Tensor"),
        (lambda: pt.all_reduce(comm, x.bool()), ValueError, "x has dtype bool"),
        (lambda: pt.all_reduce(comm, x, "mean"), ValueError, "op is 'mean'"),
        (lambda: pt.put(comm, x, x, 0), ValueError, "dst must lie in"),
        (lambda: pt.put(comm, pt.empty(comm, 2), x.double()[::2], 0), ValueError, "dst has dtype float32"),
        (lambda: pt.put_signal(comm, x, x, 0, None), TypeError, "channel must be an integer"),
        (lambda: pt.signal(comm, 0.5), TypeError, "peer must be an integer"),
        (lambda: pt.empty(None, 3), TypeError, "comm must be a Communicator"),
        (lambda: pt.mem_pool(comm), ValueError, "comm runs on the CPU"),
        (lambda: pt.rendezvous(comm, x), ValueError, "nor from a peerheap pool"),
        (lambda: pt.rendezvous(comm, x[:0]), ValueError, "x is empty"),
        (lambda: (comm.close(), pt.barrier(comm)), ValueError, "the communicator is closed"),
    ]:
        with pytest.raises(kind, match=phrase):
            call()


def test_compiles_whole_with_dynamic_shapes_forwards_and_backwards(ranks, options):
    def work(comm):
        def layer(x, weight):
            return (pt.all_reduce(comm, x) * pt.all_reduce(comm, x @ weight, "average")).sum()

        compiled = compile_whole(layer, dynamic=True, **options)
        torch.manual_seed(comm.rank)
        weight = torch.randn(8, 8, device=comm.device, requires_grad=True)
        for step, rows in enumerate([5, 9, 300, 9, 9, 9]):
            x = torch.randn(rows, 8, device=comm.device, requires_grad=True)
            expected = layer(x, weight)
            with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
                result = compiled(x, weight)
            torch.testing.assert_close(
                (result, *torch.autograd.grad(result, (x, weight))),
                (expected, *torch.autograd.grad(expected, (x, weight))),
                rtol=1e-4,
                atol=1e-2,
            )

    ranks(2, work, timeout=200)


def test_compiled_calls_with_no_result_are_kept_in_order(ranks, options):
    def work(comm):
        inbox = pt.empty(comm, (2, 8))
        other = 1 - comm.rank

        def exchange(x, inbox):
            pt.barrier(comm)  # the other rank has read the last round
            pt.put(comm, inbox[0], x + 1, other)
            pt.signal(comm, other, 3)
            pt.all_reduce(comm, x[:1])  # unused, and the same twice
            pt.all_reduce(comm, x[:1])
            pt.put_signal(comm, inbox[1], x * 2, other)
            pt.wait_signal(comm, other, 3)
            pt.wait_signal(comm, other)
            return pt.get(comm, inbox, comm.rank).sum(0)

        # Rank 1 runs it as it is, so a call that rank 0's compiler dropped or moved would be a mismatch or a timeout.
        function = exchange if comm.rank else compile_whole(exchange, **options)
        for step in range(5):
            result = function(full(comm, (8,), 10 * step + comm.rank), inbox)
            assert result.tolist() == [3 * (10 * step + other) + 1] * 8

    ranks(2, work, timeout=200)


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_a_checkpoint_compiles_if_it_saves_the_operators_results(backend):
    comm = peerheap.init("cpu")
    policy = functools.partial(create_selective_checkpoint_contexts, [torch.ops.peerheap.all_reduce.default])

    def layer(x):
        return checkpoint(lambda x: pt.all_reduce(comm, x @ x).sin(), x, use_reentrant=False, context_fn=policy).sum()

    x = torch.rand(3, 3, requires_grad=True)
    gradients = [
        torch.autograd.grad(loss, x) for loss in (compile_whole(layer, backend=backend)(x), (x @ x).sin().sum())
    ]
    torch.testing.assert_close(*gradients)
